"""Reading a user's callable: its name, parameters and annotations, and whether it is async."""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    NoneType,
    SimpleNamespace,
    UnionType,
)
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from affidavit.contracts.calls import Calls
from affidavit.contracts.plans.program import Function, Parameter, Role
from affidavit.flows.sources import definition_of, innermost, source_digest

_Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef
_NOT_PLAIN = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_WORD = re.compile(r"[^\W\d]\w*")


class Declared:
    """A callable, with what can only be read while it is being declared.

    That is its source, since the file may change, and the local names that its annotations use.
    Annotations are resolved on request, so they may name classes that are defined later.
    """

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call
        self.source = source_digest(call)
        self._inner = innermost(call)
        self._locals = _local_names(self._inner)

    def signature(self) -> inspect.Signature:
        """With every annotation resolved that can be. Others stay as they were written."""
        signature = _signature(self.call)
        return signature.replace(
            parameters=[
                parameter.replace(annotation=self._resolved(parameter.annotation, keep=True))
                for parameter in signature.parameters.values()
            ],
            return_annotation=self._resolved(signature.return_annotation, keep=True),
        )

    def function(self) -> Function:
        signature = _signature(self.call)
        parameters = signature.parameters.values()
        variadics = {
            "**" if p.kind is p.VAR_KEYWORD else p.name: self._annotation(p.annotation)
            for p in parameters
            if p.kind in _VARIADIC
        }
        return Function(
            self.call,
            tuple(self._parameter(p) for p in parameters if p.kind not in _VARIADIC),
            any(p.kind is p.VAR_KEYWORD for p in parameters),
            self._annotation(signature.return_annotation),
            is_function_kind(self.call, inspect.iscoroutinefunction),
            MappingProxyType(variadics),
        )

    def positional_only(self) -> list[str]:
        parameters = _signature(self.call).parameters.values()
        return [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]

    def accepts(self, positional: int) -> bool:
        try:
            _signature(self.call).bind(*range(positional))
        except TypeError:
            return False
        return True

    def _parameter(self, parameter: inspect.Parameter) -> Parameter:
        annotation = self._annotation(parameter.annotation)
        required = parameter.default is parameter.empty
        return Parameter(parameter.name, annotation, _role(annotation), required)

    def _annotation(self, written: Any) -> Any:
        return Any if written is inspect.Parameter.empty else self._resolved(written, keep=False)

    def _resolved(self, written: Any, *, keep: bool) -> Any:
        if type(written) is type:
            return written
        holder = SimpleNamespace(__annotations__={"value": written})
        module = getattr(self._inner, "__globals__", {})
        for names in self._scopes(module):
            try:
                return get_type_hints(holder, module, names, include_extras=True)["value"]
            except Exception:  # An annotation is an arbitrary expression.
                continue
        return written if keep else Any

    def _scopes(self, module: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield self._locals
        # A local class may have been defined since, in a function that is still running.
        ours = {name: value for name, value in _our_names().items() if name not in module}
        yield ours | _local_names(self._inner) | self._locals


def name_of(call: Callable[..., Any]) -> str | None:
    """`None` for a lambda, whose name says nothing."""
    while isinstance(call, partial) and not hasattr(call, "__name__"):
        call = call.func
    name = getattr(call, "__name__", type(call).__name__)
    return None if name == "<lambda>" else name


def is_function_kind(call: Callable[..., Any], test: Callable[[Any], bool]) -> bool:
    """A `test` such as `inspect.iscoroutinefunction`, applied through wrappers and `__call__`.

    Whether a tool is async must be known before it is called, so a plain wrapper's source is read.
    It passes only if all that it returns comes from calls to functions that pass.
    """
    return _is_function_kind(call, test, ())


def _is_function_kind(call: Any, test: Callable[[Any], bool], around: tuple[int, ...]) -> bool:
    while isinstance(call, partial):
        call = call.func
    if test(call) or test(type(call).__call__):
        return True
    if not inspect.isroutine(call) and hasattr(type(call).__call__, "__wrapped__"):
        call = type(call).__call__
    if id(call) in around or not hasattr(call, "__wrapped__") or not test(innermost(call)):
        return False
    called = _returned_calls(call)
    return bool(called) and all(
        _is_function_kind(each, test, (*around, id(call))) for each in called
    )


def _signature(call: Callable[..., Any]) -> inspect.Signature:
    try:
        signature = inspect.signature(call)
    except ValueError:  # Some built-in functions don't say.
        return inspect.signature(lambda *args, **kwargs: None)
    if inspect.isclass(call):
        return signature.replace(return_annotation=call)
    if isinstance(call, partial):
        # What a partial has bound is settled, and no step's output or input may replace it.
        unbound = [p for p in signature.parameters.values() if p.name not in call.keywords]
        return signature.replace(parameters=unbound)
    return signature


def _role(annotation: Any) -> Role:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _role(arguments[0])
    if origin in (Union, UnionType) and len(arguments) == 2 and NoneType in arguments:
        return _role(arguments[arguments[0] is NoneType])
    if _is_context(annotation):
        return Role.CONTEXT
    return Role.CALLS if annotation is Calls else Role.VALUE


def _is_context(annotation: object) -> bool:
    """Its module loads the executors, which a flow that doesn't name it can be declared without."""
    module = sys.modules.get("affidavit.actors.executors.context")
    return annotation is not None and annotation is getattr(module, "Context", None)


def _our_names() -> dict[str, Any]:
    """Known even if imported under TYPE_CHECKING: they decide what a parameter is given."""
    from affidavit.actors.executors.context import Context

    roles = {"Context": Context, "Calls": Calls}
    return roles | dict.fromkeys(("af", "affidavit"), SimpleNamespace(**roles))


def _local_names(function: object) -> dict[str, Any]:
    """What the annotations' words mean in the functions and classes around the definition."""
    if not isinstance(function, FunctionType):
        return {}
    names = {p.__name__: p for p in getattr(function, "__type_params__", ())}
    qualname = function.__code__.co_qualname
    written = [a for a in function.__annotations__.values() if type(a) is not type]
    if "." not in qualname or not written:
        return names
    words = set(_WORD.findall(repr(written)))
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is function.__globals__ and qualname.startswith(
            frame.f_code.co_qualname + "."
        ):
            scope = frame.f_locals
            names = {word: scope[word] for word in words if word in scope} | names
        frame = frame.f_back
    return closure_of(function, words) | names


def closure_of(function: FunctionType, wanted: set[str] | None = None) -> dict[str, Any]:
    """The variables that it closes over and that have a value by now."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if wanted is None or name in wanted:
            try:
                values[name] = cell.cell_contents
            except ValueError:
                continue
    return values


def _returned_calls(wrapper: Callable[..., Any]) -> list[Any]:
    """The callables whose results `wrapper` returns. Empty if it may return anything else."""
    function = wrapper.__func__ if inspect.ismethod(wrapper) else wrapper
    owner = None
    if not isinstance(function, FunctionType):
        function, owner = type(function).__call__, function
    if not isinstance(function, FunctionType) or function.__code__.co_flags & _NOT_PLAIN:
        return []
    if (definition := definition_of(function)) is None:
        return []
    body = _Body(function, list(_own_nodes(definition)), owner)
    if isinstance(definition, ast.Lambda):
        results: list[ast.expr | None] = [definition.body]
    else:
        results = [node.value for node in body.nodes if isinstance(node, ast.Return)]
    called = [each for result in results for each in body.callees(result, frozenset())]
    return called if all(map(callable, called)) else []


class _Body:
    """Works out which functions a wrapper's source calls for its result. `None` is the unknown."""

    def __init__(self, function: FunctionType, nodes: list[ast.AST], owner: object) -> None:
        self.nodes = nodes
        self._function = function
        self._owner = owner

    def callees(self, result: ast.expr | None, followed: frozenset[str]) -> Iterator[object]:
        match result:
            case ast.Call(func=callee):
                yield self._value(callee)
            case ast.IfExp(body=one, orelse=other):
                yield from self.callees(one, followed)
                yield from self.callees(other, followed)
            case ast.Name(id=name) if name not in followed:
                for value in self._assigned(name) or [None]:
                    yield from self.callees(value, followed | {name})
            case _:
                yield None

    def _assigned(self, name: str) -> list[ast.expr | None]:
        values: dict[ast.AST, ast.expr | None] = {}
        for node in self.nodes:
            if isinstance(node, ast.Assign):
                values.update(dict.fromkeys(node.targets, node.value))
            elif isinstance(node, ast.AnnAssign | ast.NamedExpr):
                values[node.target] = node.value
        return [
            values.get(node)
            for node in self.nodes
            if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)
        ]

    def _value(self, expression: ast.expr) -> object:
        match expression:
            case ast.Name(id=name):
                return self._variable(name)
            case ast.Attribute(value=inner, attr=name):
                return inspect.getattr_static(self._value(inner), name, None)
        return None

    def _variable(self, name: str) -> object:
        code = self._function.__code__
        if self._owner is not None and code.co_argcount and name == code.co_varnames[0]:
            return self._owner
        if name in code.co_freevars:
            cell = (self._function.__closure__ or ())[code.co_freevars.index(name)]
            try:
                return cell.cell_contents
            except ValueError:  # It has no value yet.
                return None
        if name not in (*code.co_varnames, *code.co_cellvars):
            return self._function.__globals__.get(name)
        inner = [c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name]
        if len(inner) != 1:
            return None
        # Never called: it only shows whether a function that the wrapper defines is async.
        return FunctionType(inner[0], {}, closure=tuple(CellType() for _ in inner[0].co_freevars))


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _Scope):
            yield child
            yield from _own_nodes(child)

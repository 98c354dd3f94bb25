"""`af.tool`: declaring a function whose calls the runtime governs and records."""

import functools
import inspect
import math
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing
from datetime import timedelta
from hashlib import sha256
from types import MappingProxyType, ModuleType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Never,
    ParamSpec,
    Protocol,
    TypeVar,
    get_args,
    overload,
)

from attrs import evolve

from affidavit.contracts.budgets import Cost, Retry, as_retry
from affidavit.contracts.names import as_printed, checked_name
from affidavit.contracts.plans.manifest import TOOL_EFFECTS, Remote, ToolSpec, as_remote, chosen
from affidavit.contracts.plans.program import Function, GrantedTool, Role, Tool
from affidavit.contracts.record.waits import checked_timeout
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.vocabulary import Effect
from affidavit.flows.functions import Declared, is_function_kind, name_of
from affidavit.flows.undos import check_undo

if TYPE_CHECKING:
    from affidavit.actors.executors.context import Context

P = ParamSpec("P")
R = TypeVar("R")

_TOOL = "__affidavit_tool__"
_TOOLS = "__affidavit_tools__"
_DECLARED = "__affidavit_declared__"


class ToolDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[Concatenate["Context", P], R], /) -> Callable[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Callable[P, R]: ...


def tool(
    *bare: Never,
    effect: Effect | str = "",
    name: str | None = None,
    idempotent: bool = False,
    repeatable: bool = False,
    approval: bool | Callable[..., bool] = False,
    approval_timeout: float | timedelta | None = None,
    reserve: Cost | Callable[..., Cost] | None = None,
    cost: Cost | Callable[[Any], Cost | None] | None = None,
    raises: type[Exception] | Iterable[type[Exception]] = (),
    reconcile: Callable[..., Any] | None = None,
    undo: Callable[..., Any] | None = None,
    identity: Callable[..., Any] | None = None,
    once_per: Callable[..., Any] | None = None,
    unrecorded: str | Iterable[str] = (),
    timeout: float | None = None,
    retry: Retry | int | None = None,
    simulate: Callable[..., Any] | None = None,
    remote: Remote | bool = False,
) -> ToolDecorator:
    """Declare a tool. It keeps its docstring, its `async` and its signature, less `af.Context`.

    `effect` is required: "read", "model" (paid or random, changes nothing) or "write".
    Functions given as `approval`, `reserve`, `identity` and `reconcile` take, by name, whichever
    of the call's arguments they ask for. One given as `cost` takes the result. `raises` lists the
    errors that prove that nothing happened. `timeout` is in seconds. `simulate` stands in for the
    tool in a dry run, and takes arguments as `approval` does. `remote` runs it on a worker.
    `repeatable` lets identical writes be under way at once without asking a person. A call that
    isn't approved within `approval_timeout` is denied. `once_per` takes arguments as `approval`
    does, and gives a key: the tool writes once for each, whichever run asks.

    `undo` is a write tool that takes this one back if its run fails. It takes, by name, any of the
    call's arguments and `result`.
    """
    if bare or effect == "":
        raise _invalid(
            'af.tool needs an effect. Write @af.tool(effect="read"), or "model" or "write".'
        )
    options = ToolSpec(
        name="",
        effect=chosen("a tool's effect", effect, TOOL_EFFECTS, "tool.invalid"),
        idempotent=_option("idempotent", idempotent, bool, "True or False"),
        approval=_option("approval", approval, bool, "True, False", or_function=True) is not False,
        approval_timeout_seconds=checked_timeout(
            "approval_timeout", approval_timeout, "tool.invalid"
        ),
        reserve=_constant("reserve", reserve),
        cost=_constant("cost", cost),
        timeout_seconds=_timeout(timeout),
        retry=_retry(retry),
        remote=as_remote(remote),
    )
    if approval_timeout is not None and not options.approval:
        raise _invalid("approval_timeout= needs approval=True, or a function that decides it.")
    _check_recovery(options, reconcile)
    if once_per is not None and options.effect is not Effect.WRITE:
        raise _invalid('once_per allows one write for each key, so it needs effect="write".')
    _option("repeatable", repeatable, bool, "True or False")
    if (undoer := granted(undo)) is None and undo is not None:
        raise _invalid(f'undo={undo!r:.80} is no tool. Declare it with af.tool(effect="write").')
    errors = _errors(raises)
    simulator = _option("simulate", simulate, type(None), "None", or_function=True)
    hidden = one_or_several(unrecorded)
    given = {"approval": approval, "reserve": reserve, "cost": cost}
    rules: dict[str, Any] = {key: rule for key, rule in given.items() if callable(rule)}
    for key, rule in (("identity", identity), ("reconcile", reconcile), ("once_per", once_per)):
        if rule is not None:
            rules[key] = _option(key, rule, (), "None", or_function=True)

    def declare(function: Callable[..., Any], /) -> Any:
        _check_function(function)
        spec = evolve(options, name=_name(name, function))
        declared = Declared(function)
        built = _built(declared, spec, rules, errors, hidden)
        if undoer is not None:
            check_undo(built, undoer)
            built = evolve(built, spec=evolve(built.spec, undo=undoer.tool.spec), undo=undoer)
        return _stand_in(declared, evolve(built, simulate=simulator, repeatable=repeatable))

    return declare


def granted(given: object) -> GrantedTool | None:
    """The tool behind a function that `tool` returned, or behind a bound method of one."""
    found = getattr(given, _TOOL, None)
    if not isinstance(found, Tool):
        return None
    return GrantedTool(found, (given.__self__,) if inspect.ismethod(given) else ())


def tools_in(given: object) -> list[Any]:
    """One or several tools, where an object such as a governed client stands for all of its own."""
    several = (given,) if hasattr(given, _TOOLS) else one_or_several(given)
    return [tool for one in several for tool in getattr(one, _TOOLS, (one,))]


def refresh_annotations(given: object) -> None:
    """Resolve a tool's annotations again, for classes that were defined after it.

    The `Tool` is changed in place because calls are matched to grants by its identity.
    """
    found: Tool = getattr(given, _TOOL)
    function = found.function
    annotations = (p.annotation for p in function.parameters)
    if any(each is Any for each in (function.returns, *annotations, *function.variadics.values())):
        object.__setattr__(found, "function", _function(getattr(given, _DECLARED)))


def _invalid(message: str) -> Refusal:
    return Refusal("tool.invalid", message)


def _option(key: str, value: Any, kind: Any, wanted: str, *, or_function: bool = False) -> Any:
    if isinstance(value, kind) or (or_function and callable(value) and value is not Cost):
        return value
    wanted += " or a function" * or_function
    raise _invalid(f"A tool can't have {key}={value!r:.80}. Give {wanted}.")


def _constant(key: str, value: object) -> Cost | None:
    _option(key, value, Cost | None, "an af.Cost(tokens=, usd=)", or_function=True)
    return value if isinstance(value, Cost) else None


def _timeout(seconds: object) -> float | None:
    if seconds is None:
        return None
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, int | float)
        or not 0 < seconds < math.inf
    ):
        raise _invalid(f"A tool can't have timeout={seconds!r:.80}. Give seconds, more than zero.")
    return float(seconds)


def _retry(retry: Retry | int | None) -> Retry | None:
    try:
        return as_retry(retry)
    except Refusal:
        raise _invalid(
            f"A tool can't have retry={retry!r:.80}. Give one or more attempts, or an af.Retry."
        ) from None


def one_or_several(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def _errors(raises: object) -> tuple[type[BaseException], ...]:
    errors = one_or_several(raises)
    for error in errors:
        if error in (Exception, BaseException, ExceptionGroup, BaseExceptionGroup):
            raise _invalid(
                f"raises={error.__name__} would say that nothing happened whatever went wrong, and "
                "a write could then be repeated. List only the errors that prove it."
            )
        if not (isinstance(error, type) and issubclass(error, Exception)):
            raise _invalid(f"raises lists subclasses of Exception, and {error!r:.80} isn't one.")
    return errors


def _check_recovery(spec: ToolSpec, reconcile: object) -> None:
    if spec.effect is not Effect.WRITE and (spec.idempotent or reconcile is not None):
        key = "idempotent" if spec.idempotent else "reconcile"
        raise _invalid(
            f"{key} says how to recover a write whose outcome is unknown, and a {spec.effect} tool "
            'has none. Remove it, or declare effect="write".'
        )


def _check_function(function: object) -> None:
    if isinstance(function, classmethod | staticmethod):
        raise _invalid(f"Put @{type(function).__name__} above @af.tool, not below it.")
    if not callable(function):
        raise _invalid(f"af.tool decorates a function, and {function!r:.80} isn't one.")
    if (found := granted(function)) is not None:
        raise _invalid(f"{found.tool.spec.name!r} is a tool already. Decorate a plain function.")
    if is_function_kind(function, inspect.isgeneratorfunction):
        raise _invalid(
            f"Tool {name_of(function)!r} is a plain generator. Make it `async def` to stream, or "
            "return a list."
        )


def _name(name: str | None, function: Callable[..., Any]) -> str:
    if name is None and (name := name_of(function)) is None:
        raise _invalid("A lambda has no name to be a tool's. Give af.tool a name=.")
    return checked_name("a tool's name", as_printed(name), forbidden="/")


def _function(declared: Declared) -> Function:
    function = declared.function()
    if is_function_kind(declared.call, inspect.isasyncgenfunction):
        chunk = next(iter(get_args(function.returns)), Any)
        return evolve(function, returns=chunk, is_async=True)
    return function


def _built(
    declared: Declared,
    spec: ToolSpec,
    rules: Mapping[str, Callable[..., Any]],
    errors: tuple[type[BaseException], ...],
    hidden: tuple[Any, ...],
) -> Tool:
    function = _function(declared)
    contexts = {p.name for p in function.parameters if p.role is Role.CONTEXT}
    whole = declared.signature()
    signature = whole.replace(
        parameters=[p for p in whole.parameters.values() if p.name not in contexts]
    )
    read = {key: Declared(rule) for key, rule in sorted(rules.items())}
    sources = [declared.source, *(f"{key}={rule.source}" for key, rule in read.items())]
    asking = {
        key: _rule(spec.name, key, rule, signature) for key, rule in read.items() if key != "cost"
    }
    preset = _preset(declared.call)
    return Tool(
        preset=MappingProxyType({n: value for n, value in preset.items() if n not in hidden}),
        spec=evolve(
            spec,
            raises=tuple(sorted({error.__name__ for error in errors})),
            unrecorded=_unrecorded(spec.name, hidden, signature, preset),
            rules=tuple(read),
            source=sha256(" ".join(sources).encode()).hexdigest(),
        ),
        function=function,
        signature=signature,
        streams=is_function_kind(declared.call, inspect.isasyncgenfunction),
        raises=errors,
        approval=asking.get("approval"),
        reserve=asking.get("reserve"),
        identity=asking.get("identity"),
        reconcile=asking.get("reconcile"),
        once_per=asking.get("once_per"),
        cost=_cost(spec, read.get("cost")),
    )


def _preset(call: Callable[..., Any]) -> dict[str, Any]:
    """What a `partial` has bound, by the names of its function's parameters."""
    if not isinstance(call, functools.partial):
        return {}
    try:
        given = inspect.signature(call.func).bind_partial(*call.args).arguments
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        given = {"args": call.args}
    named = {**_preset(call.func), **given, **call.keywords}
    return {name: value for name, value in named.items() if name not in ("self", "cls")}


def _unrecorded(
    name: str, hidden: tuple[Any, ...], signature: inspect.Signature, preset: Iterable[str]
) -> tuple[str, ...]:
    """The parameters that are kept out of the record. Those that a partial binds aren't listed."""
    parameters = list(signature.parameters)
    hidden = tuple(parameter for parameter in hidden if parameter not in [*preset])
    for parameter in hidden:
        if parameter not in parameters:
            raise _invalid(
                f"Tool {name!r} has no parameter {parameter!r:.80} to leave unrecorded."
                + suggestion(str(parameter), parameters)
            )
    return tuple(sorted({*hidden, *{"self", "cls"}.intersection(parameters[:1])}))


def _rule(name: str, key: str, rule: Declared, signature: inspect.Signature) -> Function:
    function = rule.function()
    place = f"The {key} function of tool {name!r}"
    if key != "reconcile" and (
        function.is_async or any(p.role is Role.CONTEXT for p in function.parameters)
    ):
        raise _invalid(f"{place} can't be async or take af.Context. Decide from the arguments.")
    if unnamed := rule.positional_only():
        raise _invalid(f"{place} gets arguments by name, so {unnamed[0]!r} can't be before a '/'.")
    if not function.parameters and not function.takes_rest and rule.accepts(1):
        raise _invalid(f"{place} gets arguments by name, so *args would be empty. Use **kwargs.")
    offered = signature.parameters
    for parameter in function.parameters:
        if (
            parameter.role is not Role.CONTEXT
            and parameter.required
            and parameter.name not in offered
        ):
            raise _invalid(
                f"{place} asks for {parameter.name!r}, but the tool's parameters are "
                f"({', '.join(offered)}). Ask for some of those by name, or for all with **kwargs."
                + suggestion(parameter.name, offered)
            )
    asked = (p for p in function.parameters if p.role is Role.CONTEXT or p.name in offered)
    return evolve(function, parameters=tuple(asked))


def _cost(spec: ToolSpec, rule: Declared | None) -> Callable[[Any], Cost | None] | None:
    if rule is None:
        return None if spec.cost is None else lambda _: spec.cost
    if rule.function().is_async or not rule.accepts(1):
        raise _invalid(
            f"The cost function of tool {spec.name!r} must be a plain function that takes the "
            "result as its one argument."
        )
    return rule.call


@functools.cache
def _entry() -> ModuleType:
    """It loads the executors, which declaring a tool doesn't need."""
    from affidavit.actors.executors import entry

    return entry


def _stand_in(declared: Declared, built: Tool) -> Callable[..., Any]:
    """What a step calls: a real function, async if the tool is, since frameworks test for that."""

    async def stream(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        async with aclosing(_entry().call_stream(built, args, kwargs)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await _entry().call_async(built, args, kwargs)

    def plain(*args: Any, **kwargs: Any) -> Any:
        return _entry().call_sync(built, args, kwargs)

    stand_in: Any = stream if built.streams else awaited if built.function.is_async else plain
    stand_in.__name__ = stand_in.__qualname__ = built.spec.name
    # An object's attributes are its state, and aren't the stand-in's to copy.
    copied = ("__dict__",) if inspect.isfunction(declared.call) else ()
    functools.update_wrapper(stand_in, declared.call, updated=copied)
    # __wrapped__ tells get_type_hints whose globals to use. These two hide its Context.
    signature = stand_in.__signature__ = built.signature
    written = {p.name: p.annotation for p in signature.parameters.values()}
    written["return"] = signature.return_annotation
    stand_in.__annotations__ = {k: v for k, v in written.items() if v is not signature.empty}
    setattr(stand_in, _TOOL, built)
    setattr(stand_in, _DECLARED, declared)
    return stand_in  # type: ignore[no-any-return]

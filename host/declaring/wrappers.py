"""Whether a decorator's plain wrapper hands on a coroutine or stream, or runs it itself.

A tool's colour must be known before it is called, so this is read from the wrapper's source.
Whatever can't be shown to hand one on counts as a plain function, which may block.
"""

import ast
import inspect
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from affidavit.declaring.sources import definition_of

_Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef
_NOT_PLAIN = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def returned_calls(wrapper: Callable[..., Any]) -> list[Any]:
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
    called = [each for result in results for each in body.makers(result, frozenset())]
    return called if all(map(callable, called)) else []


class _Body:
    """What a function's expressions stand for, as far as can be told. `None` is the unknown."""

    def __init__(self, function: FunctionType, nodes: list[ast.AST], owner: object) -> None:
        self.nodes = nodes
        self._function = function
        self._owner = owner

    def makers(self, result: ast.expr | None, followed: frozenset[str]) -> Iterator[object]:
        match result:
            case ast.Call(func=callee):
                yield self._value(callee)
            case ast.IfExp(body=one, orelse=other):
                yield from self.makers(one, followed)
                yield from self.makers(other, followed)
            case ast.Name(id=name) if name not in followed:
                for value in self._assigned(name) or [None]:
                    yield from self.makers(value, followed | {name})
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
        # Never called: it only shows the colour of a function that the wrapper defines.
        return FunctionType(inner[0], {}, closure=tuple(CellType() for _ in inner[0].co_freevars))


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _Scope):
            yield child
            yield from _own_nodes(child)

"""Which event loop to use when no one has chosen: a run's own, or what a flow's code points to."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

from affidavit.actors.resolution import checked_flow
from affidavit.contracts.record.events import RunResumed, RunStarted
from affidavit.defaults import BACKENDS
from affidavit.flows.flow import Flow
from affidavit.flows.sources import imported_among, innermost, is_installed

Scope: TypeAlias = dict[str, Any]
"""A module's globals."""


def last_backend(events: Iterable[tuple[str, Mapping[str, Any]]]) -> str | None:
    """The loop that a run was last on, or the other one if its code couldn't run there.

    `events` are its kinds and bodies. One of format 1 names no loop until it is resumed.
    """
    first = backend = None
    for kind, body in events:
        if kind == RunStarted.kind:
            first = backend = body.get("backend")
        elif kind == RunResumed.kind:
            backend = body.get("backend") or first
        elif backend and (body.get("stop") or {}).get("code") == "backend.mismatch":
            backend = "asyncio" if backend == "trio" else "trio"
    return backend if backend in BACKENDS else None


def default_backend(*flows: Flow) -> str:
    """The loop for a runtime that is to run all of these. It imports and executes nothing."""
    if any(checked_flow(flow).own_code.awaits_integration for flow in flows):
        return "asyncio"
    search = _Search()
    for flow in flows:
        search.add_flow(flow)
    return search.backend()


def default_backend_of_factory(make_flow: Callable[[], Flow]) -> str:
    """As `default_backend`, from the modules of a function that is not called."""
    search = _Search()
    search.add_functions([make_flow])
    return search.backend()


class _Search:
    """Goes from flows through the user's own modules, and notes the libraries that they import.

    A module is the user's own if it isn't installed, or if its package declares a flow or a step.
    """

    def __init__(self) -> None:
        self._imported: set[str] = set()
        self._packages: set[str] = set()
        self._seen: set[int] = set()
        self._waiting: list[Scope] = []

    def add_flow(self, flow: Flow) -> None:
        if id(flow) in self._seen:
            return
        self._seen.add(id(flow))
        code = flow.own_code
        if code.lists_integration:
            self._imported.add("asyncio")
        scopes = [*_named([code.module]), *_scopes_of(code.steps)]
        self._packages.update(map(_package, scopes))
        self._waiting += scopes
        self.add_functions(code.others)

    def add_functions(self, functions: Iterable[Callable[..., Any]]) -> None:
        self._waiting += _scopes_of(functions)

    def backend(self) -> str:
        while self._waiting:
            scope = self._waiting.pop()
            if id(scope) not in self._seen and self._is_own(scope):
                self._seen.add(id(scope))
                self._read(scope)
        wanted = "asyncio" in self._imported and "trio" not in self._imported
        return "asyncio" if wanted else "trio"

    def _is_own(self, scope: Scope) -> bool:
        package, file = _package(scope), scope.get("__file__")
        if package == "affidavit":
            return False
        if not isinstance(file, str):
            # A notebook's, or a folder of modules with no `__init__.py`.
            return package in self._packages or (
                "__path__" in scope and not any(map(is_installed, scope["__path__"]))
            )
        if package in sys.stdlib_module_names:
            return not is_installed(file)
        return package in self._packages or not is_installed(file)

    def _read(self, scope: Scope) -> None:
        values = list(scope.values())
        modules = set(filter(None, map(_module_of, values)))
        self._imported.update(name.partition(".")[0] for name in modules)
        self._imported.update(_loops_imported_by(scope.get("__file__")))
        self._waiting += _named(modules)
        for value in values:
            if issubclass(type(value), Flow):  # It may be run as a child.
                self.add_flow(value)


def _module_of(value: Any) -> str | None:
    """By `type`, since `isinstance` and attributes would wake proxies and lazy modules."""
    kind = type(value)
    if kind is ModuleType:
        name = vars(value).get("__name__")
    else:
        named = value if kind is FunctionType or issubclass(kind, type) else kind
        name = getattr(named, "__module__", None)
    return name if isinstance(name, str) else None


def _named(names: Iterable[str]) -> Iterator[Scope]:
    return (vars(module) for name in names if type(module := sys.modules.get(name)) is ModuleType)


def _scopes_of(functions: Iterable[Callable[..., Any]]) -> Iterator[Scope]:
    inner = map(innermost, functions)
    return (function.__globals__ for function in inner if isinstance(function, FunctionType))


def _package(scope: Scope) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def _loops_imported_by(file: object) -> set[str]:
    if not isinstance(file, str) or not file.endswith(".py"):
        return set()
    return imported_among(BACKENDS, Path(file))

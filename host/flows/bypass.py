"""Finding code that would call a manifest's plain tool function behind the runtime's back."""

import dis
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from inspect import getattr_static
from types import FunctionType, MethodType
from typing import Any

from affidavit.flows.functions import closure_of
from affidavit.flows.sources import codes_in, innermost
from affidavit.flows.tools import granted


def direct_uses(call: Callable[..., Any], plain: Mapping[str, Callable[..., Any]]) -> list[str]:
    """The names in `plain` whose function `call` refers to, itself or through its helpers.

    This reads names, so it catches a slip. It isn't a sandbox.
    """
    wanted = {id(_function(function)): name for name, function in plain.items()}
    start = innermost(call)
    # Libraries can't know the user's tools, and reading all of them would be slow.
    scopes = {id(getattr(innermost(f), "__globals__", None)) for f in (call, *plain.values())}
    found = {name for key, name in wanted.items() if key == id(_function(call))}
    seen, pending = {id(start)}, [start]
    while pending:
        for value in map(_function, _referred_to(pending.pop())):
            if id(value) in wanted:
                found.add(wanted[id(value)])
            elif isinstance(value, FunctionType) and id(value) not in seen and not granted(value):
                seen.add(id(value))
                inner = innermost(value)
                if id(getattr(inner, "__globals__", None)) in scopes:
                    pending.append(inner)
    return sorted(found)


def _function(value: object) -> object:
    while isinstance(value, partial | MethodType | staticmethod | classmethod):
        value = value.func if isinstance(value, partial) else value.__func__
    return value


def _referred_to(function: object) -> Iterator[object]:
    if not isinstance(function, FunctionType):
        return
    globals_read, attributes, modules = _names(function)
    scope = function.__globals__
    values = [
        *(scope[name] for name in globals_read if name in scope),
        *(sys.modules[name] for name in modules if name in sys.modules),
        *closure_of(function).values(),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    ]
    opened: set[int] = set()
    while values:
        yield (value := values.pop())
        if id(value) in opened or isinstance(value, FunctionType):
            continue
        opened.add(id(value))
        if isinstance(value, dict | list | tuple):
            values.extend(filter(callable, value.values() if isinstance(value, dict) else value))
        else:
            values.extend(getattr_static(value, name, None) for name in attributes)


def _names(function: FunctionType) -> tuple[set[str], set[str], set[str]]:
    """The globals, attributes and modules that a function's code reads."""
    globals_read, attributes, modules = set(), set(), set()
    for code in codes_in(function.__code__):
        for instruction in dis.get_instructions(code):
            match instruction.opname:
                case "LOAD_GLOBAL" | "LOAD_NAME":
                    globals_read.add(instruction.argval)
                case "LOAD_ATTR" | "LOAD_METHOD" | "IMPORT_FROM":
                    attributes.add(instruction.argval)
                case "IMPORT_NAME":
                    modules.add(instruction.argval)
    return globals_read, attributes, modules

"""A tool's arguments, out of whatever an instrumentor wrapped them in."""

import ast
import json
from contextlib import suppress
from typing import Any

from affidavit.flows.documents import unquoted
from affidavit.importers.fields import Fields
from affidavit.importers.mentions import as_mention

_MOST_LAYERS = 5
_LONGEST_LITERAL = 100_000
_MAY_WRAP = frozenset(("arguments", "kwargs", "tool_input", "tool_args"))
_MAY_WRAP_ALONE = _MAY_WRAP | {"input", "inputs", "args"}


def unwrapped(given: object, tool: str, asked: Fields | None) -> Fields | None:
    """The arguments by name, or `None` unless they are surely that.

    `asked` has those that a model gave for this call. They tell a wrapper from a parameter of the
    same name, and show up a wrapper that isn't known here.
    """
    for _ in range(_MOST_LAYERS):
        given = _spelled(given)
        if isinstance(given, dict) and given == asked:
            return given
        if (inner := _inside(given, tool, asked)) is given:
            break
        given = inner
    else:
        return None
    if not isinstance(given, dict) or (asked and asked.keys().isdisjoint(given)):
        return None
    return given


def _inside(given: Any, tool: str, asked: Fields | None) -> object:
    """What one wrapper holds, or `None` if that can't be had, or `given` if it is no wrapper."""
    match given:
        case {"input_str": text, "kwargs": _}:  # OpenLLMetry, for LangChain's tools.
            return text if given.get("inputs") is None else given["inputs"]
        case {"args": list(by_position), "kwargs": dict(by_name), **rest}:
            # OpenInference adds this key for smolagents.
            return None if by_position or rest.keys() - {"sanitize_inputs_outputs"} else by_name
        case {"kwargs": dict(by_name)} if len(given) == 1 and "kwargs" not in (asked or ()):
            return by_name
        case {"method": "tools/call", "params": inner}:
            return inner
        case [{"role": "tool", "content": inner}] | [{"role": "tool", "parts": [inner]}]:
            return inner
        case dict() if (call := as_mention(given)) and call.name == tool:
            return call.arguments
        case dict() if asked is None and _may_be_wrapper(given):
            return None
        case dict() if asked is not None and len(given) == 1 and asked.keys().isdisjoint(given):
            [inner] = given.values()
            return inner if isinstance(_spelled(inner), dict) else given
    return given


def _may_be_wrapper(given: Fields) -> bool:
    """Whether a key may as well be a wrapper's as the name of a parameter."""
    if list(given) == ["args"] and isinstance(given["args"], list):
        return True
    keys = given.keys() & (_MAY_WRAP_ALONE if len(given) == 1 else _MAY_WRAP)
    return any(isinstance(_spelled(given[key]), dict) for key in keys)


def _spelled(value: object) -> object:
    """The object that a text spells in JSON, or as Python prints one. LangChain passes that on."""
    value = unquoted(value)
    if isinstance(value, str) and value.startswith("{'") and len(value) <= _LONGEST_LITERAL:
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            literal = ast.literal_eval(value)
            if (plain := unquoted(json.dumps(literal))) == literal:
                return plain
    return value

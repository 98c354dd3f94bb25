"""Finding what looks like a tool call in the parts of a file that an importer passed over."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from affidavit.flows.documents import unquoted

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LONGEST_KEY = 200

# These match a key or a type once `_words` has spelled it in snake case.
_CALL_TYPE = re.compile(r"(.*_)?(call|tool_?(call|use|invocation|request)s?|function_?calls?)")
_CALL_KEY = re.compile(r"(.*_)?(tool|function)_?(call|invocation|request)s?(_chunks)?|tool_?uses?")
_FLATTENED_CALL = re.compile(r"(.*_)?(tool_calls?|function_call)_(function_)?(name|arguments)")
_RESULT = re.compile(r"(.*_)?(tool|function|call)_?(use_)?(result|output|response)s?")
_KINDS = ("type", "kind", "part_kind", "event", "role")
_NAMES = ("name", "tool", "tool_name", "function", "function_name", "recipient_name")
_ARGUMENTS = ("arguments", "args", "input", "tool_input", "tool_args", "params", "parameters")


def holds_call(passed_over: object) -> bool:
    """Whether anything in this JSON, or in JSON that it quotes, looks like a call in any format.

    Tools' definitions and the contents of their results don't count. Leave out what you have read
    as a call's arguments or result, since those may hold anything.
    """
    pending = [passed_over]
    while pending:
        value = unquoted(pending.pop())
        if isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, Mapping) and not _is_schema(value):
            fields = [(_words(str(key)), item) for key, item in value.items() if item is not None]
            kinds = [_words(v) for key, v in fields if key in _KINDS and isinstance(v, str)]
            if any(map(_RESULT.fullmatch, kinds)) or value.get("role") in ("tool", "function"):
                continue
            if any(map(_CALL_TYPE.fullmatch, kinds)) or _is_call(fields):
                return True
            pending += (item for key, item in fields if not _RESULT.fullmatch(key))
    return False


def without(fields: Mapping[str, Any], *read: str) -> dict[str, Any]:
    """What is left of an object once these keys have been read."""
    return {key: value for key, value in fields.items() if key not in read}


def _is_call(fields: list[tuple[str, Any]]) -> bool:
    named = given = False
    for key, value in fields:
        if _FLATTENED_CALL.fullmatch(key) or (_CALL_KEY.fullmatch(key) and _has_objects(value)):
            return True
        named |= key in _NAMES and isinstance(value, str)
        given |= key in _ARGUMENTS and not _describes_arguments(key, value, fields)
    return named and given


def _has_objects(value: object) -> bool:
    """Unlike a count of calls, a list of their ids, or an option such as "auto"."""
    value = unquoted(value)
    items = value if isinstance(value, list) else [value]
    return any(item and isinstance(unquoted(item), dict | list) for item in items)


def _describes_arguments(key: str, value: object, fields: list[tuple[str, Any]]) -> bool:
    described = key == "parameters" and any(other == "description" for other, _ in fields)
    return described or _is_schema(unquoted(value))


def _is_schema(value: object) -> bool:
    return isinstance(value, Mapping) and (
        value.get("type") in ("object", "OBJECT") and isinstance(value.get("properties"), Mapping)
    )


def _words(name: str) -> str:
    return _snake_case(name[-_LONGEST_KEY:])


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return "_".join(_WORD.findall(name)).lower()

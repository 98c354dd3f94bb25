"""Finding what looks like a tool call in the parts of a file that an importer passed over."""

import re
from collections.abc import Container, Mapping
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
_IDS = ("id", "call_id", "tool_use_id")
_WRAPPED_NAMES = ("tool", "tool_name")
_WRAPPED_ARGUMENTS = ("arguments", "args", "tool_input", "tool_args", "parameters")

# How models write a call in their text, where a server or an agent has to parse it out.
_CALL_IN_TEXT = re.compile(
    r"<(tool_call|tool_use|function_calls?|use_mcp_tool)>|<function=|<invoke name=|\[TOOL_CALLS\]"
    r"|<\|(python_tag|tool_call\w{0,20})\|>|\bto=functions\.|^Action Input:"
    r"|'type': '(tool_use|function_call)'|\bToolUseBlock\("
    r'|"(name|tool|tool_name|action)": ?"[^"]{1,200}",\s{0,80}"(arguments|args|action_input)":',
    re.MULTILINE,
)


def holds_call(passed_over: object, read: Container[str] = ()) -> bool:
    """Whether anything in this JSON, or in JSON that it quotes, looks like a call in any format.

    Tools' definitions and the contents of their results don't count. Leave out what you have read
    as a call's arguments or result, since those may hold anything. A call whose id is in `read` is
    only a copy.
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
                if not any(key in _IDS and isinstance(v, str) and v in read for key, v in fields):
                    return True
                fields = [(k, v) for k, v in fields if k not in (*_ARGUMENTS, "result", "output")]
            pending += (item for key, item in fields if not _RESULT.fullmatch(key))
    return False


def spells_call(reply: str) -> bool:
    """Whether a model's text has a call written out in it."""
    return bool(_CALL_IN_TEXT.search(reply)) or holds_call(reply)


def wraps_call(arguments: Mapping[str, Any]) -> bool:
    """Whether these are the arguments of a tool that only hands a call on to another."""
    fields = {_words(key): value for key, value in arguments.items()}
    named = any(isinstance(fields.get(key), str) for key in _WRAPPED_NAMES)
    if named and not fields.keys().isdisjoint(_WRAPPED_ARGUMENTS):
        return True
    return any(_CALL_KEY.fullmatch(key) and _has_objects(value) for key, value in fields.items())


def without(fields: Mapping[str, Any], *read: str) -> dict[str, Any]:
    """What is left of an object once these keys have been read."""
    return {key: value for key, value in fields.items() if key not in read}


def _is_call(fields: list[tuple[str, Any]]) -> bool:
    named = given = False
    for key, value in fields:
        if _FLATTENED_CALL.fullmatch(key) or (_CALL_KEY.fullmatch(key) and _has_objects(value)):
            return True
        named |= key in (*_NAMES, "tool_call_id") and isinstance(value, str)
        given |= key in _ARGUMENTS and not _describes_arguments(key, value, fields)
    return named and given


def _has_objects(value: object) -> bool:
    """Unlike a count of calls, a list of their ids, or an option such as "auto"."""
    value = unquoted(value)
    items = value if isinstance(value, list) else [value]
    return any(item and isinstance(unquoted(item), dict | list) for item in items)


def _describes_arguments(key: str, value: object, fields: list[tuple[str, Any]]) -> bool:
    described = key == "parameters" and any(other == "description" for other, _ in fields)
    value = unquoted(value)
    bare = key == "parameters" and value in ({"type": "object"}, {"type": "OBJECT"})
    return described or bare or _is_schema(value)


def _is_schema(value: object) -> bool:
    return isinstance(value, Mapping) and (
        value.get("type") in ("object", "OBJECT") and isinstance(value.get("properties"), Mapping)
    )


def _words(name: str) -> str:
    return _snake_case(name[-_LONGEST_KEY:])


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return "_".join(_WORD.findall(name)).lower()

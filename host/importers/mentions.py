"""The tool calls that messages tell of, in whatever form a provider or a framework wrote them."""

import json
import re

from attrs import frozen

from affidavit.flows.documents import unquoted
from affidavit.importers.fields import Fields, as_text
from affidavit.importers.unread import holds_call

_NAMES = ("name", "toolName", "tool_name", "tool")
_ARGUMENTS = ("arguments", "args", "input", "tool_input", "tool_kwargs", "arguments_json")
_IDS = ("call_id", "toolCallId", "tool_call_id", "toolUseId", "tool_id", "id")
_CALL = re.compile(r"(tool|function)[-_]?(call|use)s?$", re.IGNORECASE)
_RESULT = re.compile(r"(tool|function|call)[-_.]?(result|output|response|return)s?$", re.IGNORECASE)
_SPREAD = re.compile(
    r"((?:.*\.)?(?:tool_calls\.\d+|function_call))[._](?:tool_call\.)?(?:function\.)?(\w+)"
)
_DEEPEST = 60


@frozen
class Mention:
    name: str
    id: str | None
    arguments: Fields | None
    """`None` if they are left out, or aren't an object."""


def mentions_in(value: object) -> tuple[list[Mention], bool]:
    """The calls in this JSON, and whether anything else in it looks like one."""
    found: list[Mention] = []
    rest = _without_calls(value, "", found, _DEEPEST)
    return found, holds_call(rest)


def as_mention(fields: Fields, under: str = "") -> Mention | None:
    """`under` is the key that holds it, which may be all that says it is a call."""
    inner = unquoted(fields.get("function") or fields.get("custom"))
    call = inner if isinstance(inner, dict) else fields
    name = next((call[key] for key in _NAMES if isinstance(call.get(key), str)), None)
    given = next((call[key] for key in _ARGUMENTS if call.get(key) is not None), None)
    is_marked = _CALL.search(under) or _CALL.search(str(fields.get("type")))
    if not name or (given is None and not is_marked):
        return None
    key = next((as_text(fields[key]) for key in _IDS if fields.get(key)), None)
    arguments = unquoted(given)
    return Mention(name, key, arguments if isinstance(arguments, dict) else None)


def spelling(arguments: Fields | None) -> str:
    """The same text for the same arguments, in whatever order."""
    return json.dumps(arguments, sort_keys=True)


def _without_calls(value: object, under: str, found: list[Mention], depth: int) -> object:
    value = unquoted(value)
    if not depth or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [_without_calls(item, under, found, depth - 1) for item in value]
    if _is_result(value):
        return None
    if mention := as_mention(value, under):
        found.append(mention)
        return None
    rest = _without_spread_calls(value, found)
    return {
        key: _without_calls(item, key, found, depth - 1)
        for key, item in rest.items()
        if not _RESULT.search(key)
    }


def _is_result(fields: Fields) -> bool:
    kind = fields.get("type")
    return (
        fields.get("role") in ("tool", "function")
        or (kind == "tool" and fields.get("tool_call_id") is not None)
        or (isinstance(kind, str) and bool(_RESULT.search(kind)))
    )


def _without_spread_calls(fields: Fields, found: list[Mention]) -> Fields:
    """Attributes are flat, so a call may be spread over `tool_calls.0.name` and the like."""
    parts = {key: m for key in fields if "_call" in key and (m := _SPREAD.fullmatch(key))}
    calls: dict[str, Fields] = {}
    for key, part in parts.items():
        calls.setdefault(part[1], {})[part[2]] = fields[key]
    read = {at: mention for at, call in calls.items() if (mention := as_mention(call, "tool_call"))}
    found += read.values()
    return {k: v for k, v in fields.items() if k not in parts or parts[k][1] not in read}

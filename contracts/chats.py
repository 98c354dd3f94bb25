"""Reading chat messages, as OpenAI, Anthropic, LangChain and pydantic-ai spell them.

A message is a dict or an SDK's object. Nothing here refuses: what is absent or of the wrong shape
reads as `None` or as empty. The context compiler, the transcript importer and the viewer each
decide which forms they take.
"""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Any

from attrs import frozen

SYSTEM_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "function")
"""The roles of a message that is itself a tool's result."""
ROLES = (*SYSTEM_ROLES, "user", "assistant", *RESULT_ROLES)

_DEEPEST = 4
_FRAMEWORK_ROLES = {
    **dict.fromkeys(("human", "request"), "user"),
    **dict.fromkeys(("ai", "response"), "assistant"),
    "system": "system",
    "tool": "tool",
}


class Form(Enum):
    """How a message spells a tool call."""

    BLOCK = auto()
    """Anthropic's `tool_use` block."""
    HOSTED_BLOCK = auto()
    """A block such as `server_tool_use`, for a tool that the provider runs."""
    FUNCTION = auto()
    """An entry of `tool_calls`, OpenAI's or LangChain's."""
    CUSTOM = auto()
    """An entry of `tool_calls` for one of OpenAI's tools that take free text."""
    LEGACY = auto()
    """OpenAI's `function_call` field, which has no id."""
    ITEM = auto()
    """An item of OpenAI's Responses API that is itself the call."""


@frozen
class ToolCall:
    form: Form
    id: Any
    name: Any
    arguments: Any
    is_complete: bool
    """Whether it has both a name and arguments."""


def field_of(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def type_of(holder: Any) -> str:
    kind = field_of(holder, "type")
    return kind if isinstance(kind, str) else ""


def is_provider_message(item: Any) -> bool:
    """Whether it is OpenAI's or Anthropic's. Any other `role` could be a person's job."""
    if field_of(item, "role") not in ROLES:
        return type_of(item).endswith(("_call", "_call_output")) or type_of(item) == "reasoning"
    return bool(awaited_ids(item)) or _has(item, "content")


def speaker_of(item: Any) -> str | None:
    """The role of a dict that is a provider's or a framework's message, and otherwise `None`."""
    if not isinstance(item, dict) or item.keys().isdisjoint(("content", "tool_calls", "parts")):
        return None
    if isinstance(role := item.get("role"), str):
        return role
    name = item.get("kind" if "parts" in item else "type")
    return _FRAMEWORK_ROLES.get(name) if isinstance(name, str) else None


def messages_in(value: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    """The messages in a model call's arguments or result."""
    if is_message(value):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if key == "input" and isinstance(inner, str):  # OpenAI's Responses API
                yield {"role": "user", "content": inner}
            else:
                yield from messages_in(inner, depth - 1)


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and bool(speaker_of(item) or is_provider_message(item))


def tool_calls(message: Any) -> Iterator[ToolCall]:
    yield from filter(None, map(call_in_block, _list_at(message, "content")))
    yield from map(listed_call, _list_at(message, "tool_calls"))
    if (function := field_of(message, "function_call")) is not None:
        yield _call(Form.LEGACY, None, function, "arguments")
    if type_of(message).endswith("_call"):
        yield _call(Form.ITEM, field_of(message, "call_id"), message, "arguments")


def call_in_block(block: Any) -> ToolCall | None:
    if not (kind := type_of(block)).endswith("tool_use"):
        return None
    form = Form.BLOCK if kind == "tool_use" else Form.HOSTED_BLOCK
    return _call(form, field_of(block, "id"), block, "input")


def listed_call(entry: Any) -> ToolCall:
    """Read an entry of a message's `tool_calls`."""
    call_id = field_of(entry, "id")
    if type_of(entry) == "custom":
        return _call(Form.CUSTOM, call_id, field_of(entry, "custom"), "input")
    if (function := field_of(entry, "function")) is not None:
        return _call(Form.FUNCTION, call_id, function, "arguments")
    return _call(Form.FUNCTION, call_id, entry, "args")


def result_blocks(message: Any) -> list[Any]:
    """Anthropic's blocks with tools' results, also of the tools that the provider runs."""
    return [b for b in _list_at(message, "content") if type_of(b).endswith("tool_result")]


def awaited_ids(message: Any) -> set[str | None]:
    """The ids of its calls that a later message must answer. A call with no id gives `None`."""
    return {
        _id(call.id)
        for call in tool_calls(message)
        if call.form is not Form.HOSTED_BLOCK
        and (call.form is not Form.LEGACY or field_of(message, "function_call"))
    }


def answered_ids(message: Any) -> set[str | None]:
    """The ids of the earlier messages' calls that it answers."""
    if field_of(message, "role") in RESULT_ROLES:
        return {_id(field_of(message, "tool_call_id"))}
    if type_of(message).endswith("_call_output"):
        return {_id(field_of(message, "call_id"))}
    blocks = (block for block in result_blocks(message) if type_of(block) == "tool_result")
    return {_id(field_of(block, "tool_use_id")) for block in blocks}


def _call(form: Form, call_id: Any, holder: Any, arguments_key: str) -> ToolCall:
    name, arguments = field_of(holder, "name"), field_of(holder, arguments_key)
    is_complete = _has(holder, "name") and _has(holder, arguments_key)
    return ToolCall(form, call_id, name, arguments, is_complete)


def _has(holder: Any, name: str) -> bool:
    return name in holder if isinstance(holder, Mapping) else hasattr(holder, name)


def _list_at(message: Any, name: str) -> list[Any]:
    items = field_of(message, name)
    return list(items) if isinstance(items, list | tuple) else []


def _id(given: Any) -> str | None:
    return None if given is None else str(given)

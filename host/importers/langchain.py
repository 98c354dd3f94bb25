"""LangChain's serialised messages, as plain ones with a `role`."""

from typing import Any

from affidavit.importers.fields import Fields

_ROLES = {
    "human": "user",
    "ai": "assistant",
    "system": "system",
    "tool": "tool",
    "function": "function",
}


def plain_messages(value: Any) -> Any:
    """The messages in a chat model's input or output. Anything else stays as it is."""
    match value:
        case {"messages": [list(messages)]}:
            return [_message(message) or message for message in messages]
        case {"generations": [list(generations)]}:
            return [_generated(generation) for generation in generations]
    return value


def tool_message(value: object) -> Fields | None:
    """The message in which LangChain wraps what a tool returned, if this is one."""
    message = _message(value) or {}
    is_one = message.get("role") == "tool" and message.keys() >= {"content", "tool_call_id"}
    return message if is_one else None


def _generated(generation: object) -> object:
    match generation:
        case {"message": message}:
            return _message(message) or generation
    return generation


def _message(value: Any) -> Fields | None:
    match value:
        case {"lc": _, "id": [*_, str(kind)], "kwargs": dict(fields)}:
            return _with_role(kind, fields)
        case {"type": str(kind), "data": dict(fields)} | {"type": str(kind), **fields}:
            return _with_role(kind, fields)
    return None


def _with_role(kind: str, fields: dict[Any, Any]) -> Fields | None:
    role = _ROLES.get(kind.removesuffix("Chunk").removesuffix("Message").lower())
    return {"role": role, **{k: v for k, v in fields.items() if k != "type"}} if role else None

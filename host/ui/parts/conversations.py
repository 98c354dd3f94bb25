"""Finding chat messages in a value, as OpenAI, Anthropic, LangChain and pydantic-ai spell them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import frozen

from affidavit.contracts.phrases import exact

_SPEAKERS = {"human": "user", "ai": "assistant", "request": "user", "response": "assistant"}
_KNOWN = ("user", "assistant", "system", "tool")
_DEEPEST = 4
_GONE = object()


@frozen
class Part:
    text: str
    label: str | None = None
    """Set on what is not speech, such as a tool call."""


@frozen
class Message:
    role: str
    parts: tuple[Part, ...]

    @property
    def side(self) -> str:
        return self.role if self.role in _KNOWN else "other"


@frozen
class Split:
    messages: tuple[Message, ...]
    rest: Any
    """The value less its messages."""
    has_rest: bool


def split(value: Any) -> Split:
    found: list[Message] = []
    rest = _without_messages(value, found, _DEEPEST)
    return Split(tuple(found), None if rest is _GONE else rest, rest is not _GONE)


def _without_messages(value: Any, found: list[Message], depth: int) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    if items and all(map(_role, items)):
        found += map(_message, items)
        return _GONE
    if not (depth and value and isinstance(value, dict | list)):
        return value
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    inner = ((key, _without_messages(item, found, depth - 1)) for key, item in pairs)
    kept = {key: item for key, item in inner if item is not _GONE}
    if not kept:
        return _GONE
    return kept if isinstance(value, dict) else list(kept.values())


def _role(item: Any) -> str | None:
    if not isinstance(item, dict) or item.keys().isdisjoint(("content", "tool_calls", "parts")):
        return None
    if isinstance(role := item.get("role"), str):
        return role
    name = item.get("kind" if "parts" in item else "type")
    return _SPEAKERS.get(name, name) if name in (*_SPEAKERS, "system", "tool") else None


def _message(item: Mapping[Any, Any]) -> Message:
    parts = [*_content(item.get("content")), *_content(item.get("parts"))]
    calls = item.get("tool_calls")
    parts += map(_tool_call, calls if isinstance(calls, list) else [calls] * bool(calls))
    spoken = ("role", "content", "parts", "tool_calls")
    if others := {
        key: v for key, v in item.items() if key not in spoken and v not in (None, [], {})
    }:
        parts.append(Part(exact(others), ""))
    return Message(_role(item) or "", tuple(parts))


def _content(content: Any) -> Iterator[Part]:
    blocks: Sequence[Any] = content if isinstance(content, list | tuple) else [content]
    for block in blocks:
        match block:
            case None | "":
                pass
            case str(text) | {"type": "text", "text": str(text)}:
                yield Part(text)
            case {"part_kind": "text" | "user-prompt" | "system-prompt", "content": str(text)}:
                yield Part(text)
            case {"type": "tool_use", "name": str(name), "input": arguments}:
                yield Part(exact(arguments), f"calls {name}")
            case {"type": str(kind), **rest} | {"part_kind": str(kind), **rest}:
                yield Part(exact(rest), kind)
            case _:
                yield Part(exact(block), "")


def _tool_call(call: Any) -> Part:
    match call:
        case {"function": {"name": name, "arguments": given}} | {"name": name, "args": given}:
            return Part(given if isinstance(given, str) else exact(given), f"calls {name}")
    return Part(exact(call), "calls")

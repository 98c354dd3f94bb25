"""Finding the chat messages in a call's arguments and result, to show them as a conversation."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

from attrs import frozen

import affidavit as af
from affidavit.contracts import chats
from affidavit.contracts.phrases import exact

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
    """Take the chat messages out of a value."""
    found: list[Message] = []
    rest = _without_messages(value, found, _DEEPEST)
    return Split(tuple(found), None if rest is _GONE else rest, rest is not _GONE)


def _without_messages(value: Any, found: list[Message], depth: int) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    if items and all(map(chats.speaker_of, items)):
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


def _message(item: Mapping[Any, Any]) -> Message:
    parts = [*_content(item.get("content")), *_content(item.get("parts"))]
    calls = item.get("tool_calls")
    parts += map(_tool_call, calls if isinstance(calls, list) else [calls] * bool(calls))
    spoken = ("role", "content", "parts", "tool_calls")
    if others := {
        key: v for key, v in item.items() if key not in spoken and v not in (None, [], {})
    }:
        parts.append(Part(exact(others), ""))
    return Message(chats.speaker_of(item) or "", tuple(parts))


def _content(content: Any) -> Iterator[Part]:
    blocks: Sequence[Any] = content if isinstance(content, list | tuple) else [content]
    return (_block(block) for block in blocks if block not in (None, ""))


def _block(block: Any) -> Part:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return Part(text)
        case {"part_kind": "text" | "user-prompt" | "system-prompt", "content": str(text)}:
            return Part(text)
    match chats.call_in_block(block):
        case chats.ToolCall(chats.Form.BLOCK, name=str(name), is_complete=True) as call:
            return Part(exact(call.arguments), f"calls {name}")
    match block:
        case {"type": str(kind), **rest} | {"part_kind": str(kind), **rest}:
            return Part(exact(rest), kind)
    return Part(exact(block), "")


def _tool_call(entry: Any) -> Part:
    call = chats.listed_call(entry)
    if call.form is not chats.Form.FUNCTION or not call.is_complete:
        return Part(exact(entry), "calls")
    given = call.arguments
    return Part(given if isinstance(given, str) else exact(given), f"calls {call.name}")


@frozen
class ShownCall:
    """A call, with the messages in its arguments set apart."""

    call: af.CallTrace
    arguments: Split
    repeated: int
    """How many of its messages the last call of that tool was sent too. They are left out."""


@frozen
class ShownStep:
    """A step's calls, and the conversation that they add up to."""

    calls: list[ShownCall]
    conversation: tuple[Message, ...]
    """What the last model call was sent, and its reply."""


def shown_step(step: af.StepTrace) -> ShownStep:
    calls, conversation = [], tuple[Message, ...]()
    last_sent: dict[tuple[str, str], tuple[Message, ...]] = {}
    for call in step.calls:
        sent, key = split(dict(call.arguments)), (call.path, call.tool)
        repeated = sum(takewhile(bool, map(eq, sent.messages, last_sent.get(key, ()))))
        last_sent[key] = sent.messages
        new = Split(sent.messages[repeated:], sent.rest, sent.has_rest)
        calls.append(ShownCall(call, new, repeated))
        if call.effect is af.Effect.MODEL and sent.messages:
            conversation = (*sent.messages, *split(call.result).messages)
    return ShownStep(calls, conversation)

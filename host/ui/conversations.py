"""A value with its chat messages drawn in their places. Unlike `speech.py`, it hides no key."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from operator import eq
from secrets import token_hex
from typing import Any

from attrs import frozen

from affidavit.contracts import chats
from affidavit.contracts.phrases import counted, exact

_KNOWN = ("user", "assistant", "system", "tool")
_DEEPEST = 4
_EMPTY: tuple[Any, ...] = (None, "", [], {})


@frozen
class Part:
    text: str
    label: str | None = None
    """Set on what is not speech, such as a tool call."""


@frozen
class Message:
    role: str
    parts: tuple[Part, ...]
    unsaid: str = ""
    """As JSON, the keys that `parts` leave out, such as ids and empty ones."""

    @property
    def side(self) -> str:
        return self.role if self.role in _KNOWN else "other"


@frozen
class Chat:
    """Messages, at their place in a value."""

    messages: tuple[Message, ...]
    repeated: int = 0
    """How many items come before them which the last call had too. They are left out."""


def pieces(value: Any, before: Any = None) -> list[str | Chat]:
    """A value as JSON text, but for a `Chat` in the place of a message or of a list of them.

    `before` is the same value in the last call, whose messages aren't shown again.
    """
    found: list[Chat] = []
    mark = token_hex(16)

    def marked(value: Any, before: Any, depth: int) -> Any:
        if chats.speaker_of(value):
            found.append(Chat((_message(value),)))
            return mark
        if isinstance(value, list | tuple) and any(map(chats.speaker_of, value)):
            repeated = _repeated(value, before)
            new = value[repeated:]
            if all(map(chats.speaker_of, new)):
                found.append(Chat(tuple(map(_message, new)), repeated))
                return [mark]
            found.extend([Chat((), repeated)] if repeated else ())
            return [mark, *new] if repeated else value
        if depth and isinstance(value, dict):
            had = before if isinstance(before, dict) else {}
            return {key: marked(item, had.get(key), depth - 1) for key, item in value.items()}
        if depth and isinstance(value, list):
            return [marked(item, None, depth - 1) for item in value]
        return value

    first, *texts = exact(marked(value, before, _DEEPEST), indent=2).split(f'"{mark}"')
    every: list[str | Chat] = [first]
    for chat, text in zip(found, texts, strict=True):
        every += [chat, text.removeprefix(",")]
    trimmed = (each.rstrip().lstrip("\n") if isinstance(each, str) else each for each in every)
    return [each for each in trimmed if each]


def raw_text(value: Any, before: Any = None) -> str:
    """All as JSON, but for the messages that `pieces` leaves out, which would fill a page."""
    mark, counts = token_hex(16), []

    def marked(value: Any, before: Any) -> Any:
        if isinstance(value, dict) and isinstance(before, dict):
            return {key: marked(item, before.get(key)) for key, item in value.items()}
        is_chat = isinstance(value, list | tuple) and any(map(chats.speaker_of, value))
        if is_chat and (repeated := _repeated(value, before)):
            counts.append(repeated)
            return [mark, *value[repeated:]]
        return value

    text = exact(marked(value, before), indent=2)
    for count in counts:
        text = text.replace(f'"{mark}"', f"… {counted(count, 'message')} as in the last call", 1)
    return text


def _repeated(items: Sequence[Any], before: Any) -> int:
    return sum(takewhile(bool, map(eq, items, before if isinstance(before, list | tuple) else ())))


def _message(item: Mapping[Any, Any]) -> Message:
    parts, unsaid = [], {key: value for key, value in item.items() if value in _EMPTY}
    for place, entry in (pair for key in ("content", "parts") for pair in _entries(item, key)):
        part, rest = _block(entry)
        parts += [] if entry in (None, "") else [part]
        unsaid |= {place: entry} if entry in (None, "") else _placed(place, rest)
    for place, entry in _entries(item, "tool_calls"):
        part, rest = _tool_call(entry)
        parts.append(part)
        unsaid |= _placed(place, rest)
    spoken = ("content", "parts", "tool_calls", *["role"] * isinstance(item.get("role"), str))
    if others := {key: v for key, v in item.items() if key not in spoken and v not in _EMPTY}:
        parts.append(Part(exact(others), ""))
    return Message(chats.speaker_of(item) or "", tuple(parts), exact(unsaid) if unsaid else "")


def _entries(item: Mapping[Any, Any], key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(given := item.get(key), list | tuple):
        yield from ((f"{key}[{number}]", entry) for number, entry in enumerate(given))
    elif given not in _EMPTY:
        yield key, given


def _placed(place: str, rest: Mapping[Any, Any]) -> dict[str, Any]:
    return {f"{place}.{key}": value for key, value in rest.items()}


def _less(fields: Mapping[Any, Any], *shown: str) -> dict[Any, Any]:
    return {key: value for key, value in fields.items() if key not in shown}


def _block(block: Any) -> tuple[Part, Mapping[Any, Any]]:
    """With the keys that the part doesn't show."""
    match block:
        case str(text):
            return Part(text), {}
        case {"type": "text", "text": str(text), **rest}:
            return Part(text), rest
        case {"type": "input_text" | "output_text", "text": str(text)}:
            return Part(text), _less(block, "text")
        case {"part_kind": "text" | "user-prompt" | "system-prompt", "content": str(text)}:
            return Part(text), _less(block, "content")
    match chats.call_in_block(block):
        case chats.ToolCall(chats.Form.BLOCK, name=str(name), is_complete=True) as call:
            unsaid = _less(block, "type", "name", "input")
            return Part(exact(call.arguments), f"calls {name}"), unsaid
    match block:
        case {"type": str(kind), **rest} | {"part_kind": str(kind), **rest}:
            return Part(exact(rest), kind), {}
    return Part(exact(block), ""), {}


def _tool_call(entry: Any) -> tuple[Part, Mapping[Any, Any]]:
    call = chats.listed_call(entry)
    if call.form is not chats.Form.FUNCTION or not call.is_complete:
        return Part(exact(entry), "calls"), {}
    given, rest = call.arguments, _less(entry, "name", "args")
    if (function := entry.get("function")) is not None:
        rest = _less(entry, "function") | _placed("function", _less(function, "name", "arguments"))
    return Part(given if isinstance(given, str) else exact(given), f"calls {call.name}"), rest

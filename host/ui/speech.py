"""Items and messages as lines of a conversation, without the ids and settings that they carry."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

from attrs import frozen

import affidavit as af
from affidavit.contracts import chats
from affidavit.contracts.phrases import exact

Kind: TypeAlias = Literal["user", "assistant", "system", "act", "value", "hidden"]

_SPEAKERS: Mapping[str, Kind] = {
    "user": "user",
    "assistant": "assistant",
    **dict.fromkeys(chats.SYSTEM_ROLES, "system"),
}
_HIDDEN = {
    "erased": "Erased.",
    "flow": "Withheld: only its own flow may see it.",
    "secret": "Withheld: it is secret.",
}


@frozen
class Line:
    kind: Kind
    """An `act` is a tool's call or result, or an attachment. A `value` is no message at all."""
    label: str
    text: str


def lines_of(items: Iterable[Any]) -> list[Line]:
    """Each item gives at least one line. A result is named after its call, if that is here too."""
    tools: dict[str, str] = {}
    return [line for item in items for line in [*_said(item, tools)] or [as_value("", item)]]


def messages_in_reply(result: Any) -> list[Any]:
    """Of a governed client's stream, only the events that hold a finished item are read."""
    match result:
        case [{"billing": _, "status": _}, *events]:
            data = (chats.field_of(event, "data") for event in events)
            result = [each for each in data if chats.type_of(each) == "response.output_item.done"]
    return list(chats.messages_in(result))


def as_value(label: str, value: Any) -> Line:
    if isinstance(value, af.Withheld):
        return Line("hidden", label, _HIDDEN[value.reason])
    return Line("value", label, value if isinstance(value, str) and value else exact(value))


def _said(item: Any, tools: dict[str, str]) -> Iterator[Line]:
    if not chats.is_message(item):
        return
    role = chats.speaker_of(item)
    if role in chats.RESULT_ROLES:
        name = item.get("name") or tools.get(str(item.get("tool_call_id")))
        yield _result(name, item.get("content"), failed=item.get("status") == "error")
    elif chats.type_of(item).endswith("_call_output"):
        yield _result(tools.get(str(item.get("call_id"))), item.get("output", item))
    elif chats.type_of(item) == "reasoning":
        yield Line("act", "thinks", _text(item.get("summary") or item.get("content") or "…"))
    else:
        for key in ("content", "parts", "refusal"):
            yield from _blocks(role or "assistant", item.get(key), tools)
        for call in chats.tool_calls({**item, "content": None}):
            yield _call(call, tools) if call.is_complete else Line("act", "calls", exact(item))


def _blocks(role: str, content: Any, tools: dict[str, str]) -> Iterator[Line]:
    for block in content if isinstance(content, list | tuple) else [content]:
        match block:
            case None | "":
                pass
            case (
                str(text)
                | {"type": "text" | "input_text" | "output_text", "text": str(text)}
                | {"type": "refusal", "refusal": str(text)}
            ):
                yield Line(_SPEAKERS.get(role, "assistant"), role, text)
            case {"part_kind": "text" | "user-prompt", "content": inner}:
                yield from _blocks(role, inner, tools)
            case {"part_kind": "system-prompt", "content": inner}:
                yield from _blocks("system", inner, tools)
            case _:
                yield _act(role, block, tools)


def _act(role: str, block: Any, tools: dict[str, str]) -> Line:
    if (call := chats.call_in_block(block)) and call.is_complete:
        return _call(call, tools)
    match block:
        case {"part_kind": "thinking", "content": text} | {"type": "thinking", "thinking": text}:
            return Line("act", "thinks", _text(text))
        case {"part_kind": str(), "tool_name": name, "args": given}:
            return Line("act", f"calls {name}", _text(given))
        case {"part_kind": str(kind), "tool_name": name, "content": result}:
            failed = kind == "retry-prompt" or block.get("outcome", "success") != "success"
            return _result(name, result, failed=failed)
        case {"type": "tool_result", "tool_use_id": call_id}:
            name, failed = tools.get(str(call_id)), bool(block.get("is_error"))
            return _result(name, block.get("content"), failed=failed)
        case (
            {"type": str(kind), **rest}
            | {"part_kind": str(kind), **rest}
            | {"kind": str(kind), **rest}
        ):
            return Line("act", f"{role}'s {kind}", exact(rest))
    return as_value(role, block)


def _call(call: chats.ToolCall, tools: dict[str, str]) -> Line:
    tools[str(call.id)] = str(call.name)
    return Line("act", f"calls {call.name}", _text(call.arguments))


def _result(name: object, content: Any, *, failed: bool = False) -> Line:
    return Line("act", f"{name or 'a tool'} {'fails' if failed else 'gives'}", _text(content))


def _text(content: Any) -> str:
    match content:
        case str():
            return content
        case [{"type": str(), "text": str()}, *_]:
            texts = (chats.field_of(block, "text") or block for block in content)
            return "\n".join(map(_text, texts))
    return exact(content)

"""LangChain's values as the record holds them, and back."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage, messages_from_dict
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.tools.base import _normalize_message_content, _stringify
from langgraph.types import Command, Send
from pydantic_core import from_json, to_json

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import AnyLoaded, encode, readable, write
from affidavit.integrations.frameworks.calls import as_saved, with_plain_text
from affidavit.integrations.frameworks.models import Ordinals

_KIND = "langchain"
_GENERATED_ID = "lc_"
_ID = re.compile(r"[\w-]{16,}")
"""A word that is long enough to be a generated id."""
_SALTED = "pii_input_fingerprints"
"""`PIIMiddleware`'s cache, whose digests differ in each process if it has a function to detect."""


def plain(value: Any) -> Any:
    """By way of text, so that no subclass of a built-in type is left for the store to refuse."""
    return from_json(to_json(value, bytes_mode="base64", fallback=str))


def load_message(recorded: Any) -> Any:
    """Format 1 has a message as JSON data."""
    return messages_from_dict([recorded])[0] if isinstance(recorded, dict) else recorded


def or_its_text(result: Any) -> Any:
    """A tool's result, or what the model reads of it where a stored copy can't give the same."""
    parts = result if isinstance(result, list) and result else [result]
    if all(isinstance(part, ToolOutputMixin) for part in parts):
        return result
    with suppress(Refusal):
        stored = write(dump(result), AnyLoaded)
        # A set is written out in another order by each process.
        if b'"$set"' not in stored and b'"$frozenset"' not in stored:
            return result
    content = _normalize_message_content(result)
    return _stringify(result) if content is None else content


def dump(value: Any) -> Any:
    """The value with a form for `Send`, which is no class that the store knows."""
    match value:
        case Command():
            fields = {name: getattr(value, name) for name in ("graph", "update", "resume", "goto")}
            return {_KIND: ["command", dump(fields)]}
        case Send():
            return {_KIND: ["send", dump([value.node, value.arg, value.timeout])]}
        case tuple() | list() if type(value) in (tuple, list):
            return type(value)(dump(item) for item in value)
        case dict() if type(value) is dict and _KIND in value:
            return {_KIND: ["dict", dump(list(value.items()))]}
        case dict() if type(value) is dict:
            return {key: dump(item) for key, item in value.items()}
    return with_plain_text(value)


def load(tree: Any) -> Any:
    match tree:
        case {"langchain": ["message", dumped]}:
            return load_message(dumped)
        case {"langchain": ["document", fields]}:
            return Document(**fields)
        case {"langchain": ["command", fields]}:
            return Command(**load(fields))
        case {"langchain": ["send", [node, arg, *timeout]]}:
            return Send(node, load(arg), timeout=timeout[0] if timeout else None)
        case {"langchain": ["dict", items]}:
            return dict(load(items))
        case tuple() | list() if type(tree) in (tuple, list):
            return type(tree)(load(item) for item in tree)
        case dict() if type(tree) is dict:
            return {key: load(item) for key, item in tree.items()}
    return tree


def steady_state(state: dict[str, Any], history: Any) -> Any:
    """A graph's state as JSON data that is the same on each pass, and that a write may be given.

    One that can't be stored is refused, since no later run could read it. `history` holds the
    states that led to it, whose messages it may still name by id.
    """
    encode(dump(state), AnyLoaded, path="state")
    ids = Ordinals()
    shown = {
        name: [_steady(m, ids) if isinstance(m, BaseMessage) else m for m in value]
        if type(value) is list
        else value
        for name, value in state.items()
        if name != _SALTED
    }
    names = {one: f"(id {n})" for n, one in enumerate(dict.fromkeys(_ids_in([history, state])))}
    # Before `readable` puts sets in order, and again for what it finds in objects.
    return as_saved(_renamed(readable(_renamed(shown, names)), names))


def _ids_in(value: Any) -> Iterator[str]:
    """Those of its messages and their tool calls."""
    if isinstance(value, BaseMessage):
        yield from filter(None, [value.id, *(c["id"] for c in getattr(value, "tool_calls", ()))])
    elif isinstance(value, dict):
        yield from _ids_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _ids_in(item)


def _renamed(value: Any, names: dict[str, str]) -> Any:
    if type(value) is str:
        return _ID.sub(lambda word: names.get(word[0], word[0]), value)
    if type(value) is dict:
        return {_renamed(key, names): _renamed(item, names) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(_renamed(item, names) for item in value)
    return value


def steady_messages(messages: Sequence[BaseMessage]) -> list[Any]:
    """What the model reads of them, without the ids that LangGraph draws anew on each pass."""
    ids = Ordinals()
    return [plain(_steady(message, ids)) for message in messages]


def _steady(message: BaseMessage, ids: Ordinals) -> dict[str, Any]:
    content = message.content
    answered = getattr(message, "tool_call_id", None)
    fields = {
        "type": getattr(message, "role", message.type),
        "name": message.name,
        "content": content if isinstance(content, str) else [_steady_block(b) for b in content],
        "tool_calls": [
            {"name": call["name"], "args": call["args"], "call": ids[call["id"]]}
            for call in getattr(message, "tool_calls", ())
        ]
        or None,
        "call": None if answered is None else ids[answered],
        "status": getattr(message, "status", None),
        "additional_kwargs": message.additional_kwargs or None,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _steady_block(block: Any) -> Any:
    if isinstance(block, dict) and str(block.get("id")).startswith(_GENERATED_ID):
        return {key: value for key, value in block.items() if key != "id"}
    return block

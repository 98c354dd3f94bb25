"""The items of OpenAI's Responses API, rewritten as chat messages."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from affidavit.contracts.chats import type_of
from affidavit.flows.documents import unquoted
from affidavit.importers.conversations import Message, Turn, blocks_of, role_of
from affidavit.importers.fields import as_text, located, objects
from affidavit.importers.observations import Gaps
from affidavit.importers.unread import holds_call, without

_NAMED_CALLS = ("function_call", "custom_tool_call", "mcp_call", "mcp_approval_request")
_HOSTED_CALLS = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
)
_BUILT_IN_CALLS = ("computer_call", "shell_call", "local_shell_call", "apply_patch_call")
_CALLS = (*_NAMED_CALLS, *_HOSTED_CALLS, *_BUILT_IN_CALLS, "tool_search_call", "program")
_OUTPUTS = ("tool_search_output", "program_output", "mcp_approval_response")
_WITHOUT_CALLS = (
    "mcp_list_tools",
    "additional_tools",
    "configuration_update",
    "ghost_snapshot",
    "compaction_trigger",
    "reasoning_deadline",
    "current_time_reminder",
)
_RESULT_KEYS = ("output", "outputs", "result", "results", "tools")
_BOOKKEEPING = (
    "type",
    "id",
    "call_id",
    "status",
    "error",
    "caller",
    "created_by",
    "fingerprint",
    "internal_chat_message_metadata_passthrough",
)
_LISTS = ("input", "output")


def is_item(value: object) -> bool:
    """Whether it is a chat message, or an item that only the Responses API has."""
    return isinstance(value, dict) and ("role" in value or _is_call_or_output(type_of(value)))


def is_response(value: object) -> bool:
    """Whether it is a response, a request, or a request with its response's `output` added."""
    if not isinstance(value, dict) or "role" in value or "type" in value:
        return False
    lists = (value[key] for key in _LISTS if isinstance(value.get(key), list))
    return value.get("object") == "response" or any(any(map(is_item, one)) for one in lists)


def beside_items(response: Message) -> Message:
    lists = (key for key in _LISTS if isinstance(response.get(key), list))
    return without(response, "instructions", *lists)


def turns_in(entries: Sequence[Message], gaps: Gaps) -> list[Turn]:
    """Read a list of chat messages, items and whole responses, in any mix."""
    items = Items(gaps)
    for number, entry in enumerate(_flattened(entries, gaps), start=1):
        with located(place := f"message {number}"):
            if is_response(entry):
                items.add_response(entry, number, place)
            else:
                items.add(entry, number, place)
    return items.turns


def _flattened(entries: Sequence[Message], gaps: Gaps) -> Iterator[Message]:
    """The entries, with each response's instructions and input taken out and put before it."""
    instructions, latest = None, None
    for entry in entries:
        if not is_response(entry):
            yield entry
            continue
        if holds_call(beside_items(entry)):
            gaps.add_unread("beside the messages")
        previous = entry.get("previous_response_id")
        if (previous and previous != latest) or (entry.get("conversation") and not latest):
            gaps.add_unread("before its input", "A response goes on from turns that are not here")
        if entry.get("instructions") not in (None, instructions):
            instructions = entry["instructions"]
            yield from _listed("instructions", instructions, "system")
        yield from _listed("input", entry.get("input"), "user")
        if isinstance(entry.get("output"), list):
            yield {"object": "response", "output": entry["output"], "usage": entry.get("usage")}
        latest = entry.get("id")


def _listed(key: str, value: object, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else objects(key, value)


class Items:
    """Joins the reasoning, text and calls of one reply, which are separate items, into one turn."""

    def __init__(self, gaps: Gaps) -> None:
        self.turns: list[Turn] = []
        self.latest_reply: Message | None = None
        self._gaps = gaps
        self._is_open = False
        """Whether the model's next item belongs to `latest_reply`."""
        self._proposed: dict[str, list[Any]] = {}
        """The name and arguments of each MCP call that waits for approval, by the request's id."""

    def add_response(self, response: Message, number: int, place: str) -> None:
        self._is_open, earlier = False, self.latest_reply
        for item in objects("output", response.get("output")):
            self.add(item, number, place)
            # A shell that OpenAI runs gives its output in the middle of a reply.
            if type_of(item) == "shell_call_output":
                self._is_open = self.latest_reply is not earlier
        if response.get("usage") is not None:
            self._is_open = self.latest_reply is not earlier
            self._reply(number, place)["usage"] = response["usage"]
        self._is_open = False

    def add(self, item: Message, number: int, place: str) -> None:
        kind = type_of(item)
        is_known = _is_call_or_output(kind) or kind in (*_WITHOUT_CALLS, "compaction")
        if is_known and holds_call(
            without(item, "type", "name", "arguments", "input", *_RESULT_KEYS)
        ):
            self._gaps.add_unread(place)
        if kind in _CALLS:
            self._add_call(item, number, place)
        elif _is_output(kind):
            self._add_output(item, number, place)
        elif kind == "reasoning":
            self._add_blocks([item], number, place)
        elif kind in _WITHOUT_CALLS or (kind == "compaction" and self.latest_reply):
            pass
        elif kind in ("compaction", "item_reference"):
            self._gaps.add_unread(place, "An item stands for others that are not here")
        elif "role" in item or not kind:
            self._add_message(item, number, place)
        else:
            self._gaps.add_unread(place, "An item of an unknown type was not read")

    def _add_message(self, message: Message, number: int, place: str) -> None:
        is_reply = role_of(message) == "assistant"
        has_calls = bool(message.get("tool_calls") or message.get("function_call"))
        goes_on = self._is_open and _is_output_text(message) and not message.get("usage")
        if is_reply and not has_calls and goes_on:
            self._add_blocks(message["content"], number, place)
            if holds_call(without(message, "content")):
                self._gaps.add_unread(place)
            return
        self.turns.append(Turn(copy := dict(message), number, place))
        self._is_open = is_reply and not has_calls
        if is_reply:
            self.latest_reply = copy
            if isinstance(copy.get("content"), list):
                copy["content"] = list(copy["content"])

    def _add_blocks(self, blocks: list[Message], number: int, place: str) -> None:
        reply = self._reply(number, place)
        if not isinstance(reply.get("content"), list):
            reply["content"] = blocks_of(reply.get("content"))
        reply["content"] += blocks

    def _reply(self, number: int, place: str) -> Message:
        if not self._is_open or self.latest_reply is None:
            self.latest_reply, self._is_open = {"role": "assistant"}, True
            self.turns.append(Turn(self.latest_reply, number, place))
        return self.latest_reply

    def _add_call(self, item: Message, number: int, place: str) -> None:
        kind, key = item["type"], key_of(item)
        asked = [item.get("name"), unquoted(item.get("arguments"))]
        request = as_text(item.get("approval_request_id"))
        if kind == "mcp_call" and self._proposed.pop(request, None) == asked:
            key = request
        else:
            reply = self._reply(number, place)
            if not reply.get("tool_calls"):
                reply["tool_calls"] = []
            reply["tool_calls"].append(_chat_call(item, key))
        if kind == "mcp_approval_request":
            self._proposed[key] = asked
        elif kind in (*_HOSTED_CALLS, "mcp_call") and _has_ended(item):
            self.turns.append(Turn(_chat_result(item, key), number, place))

    def _add_output(self, item: Message, number: int, place: str) -> None:
        self._is_open &= item.get("execution") == "server"
        if item["type"] != "mcp_approval_response":
            self.turns.append(Turn(_chat_result(item, key_of(item)), number, place))
        elif item.get("approve") is False:
            key = as_text(item.get("approval_request_id"))
            self._proposed.pop(key, None)
            denial = {"error": item.get("reason") or "It was not approved."}
            self.turns.append(Turn(_chat_result(denial, key), number, place))


def key_of(item: Message) -> str:
    """What ties a call to its output. A search for tools that OpenAI runs has nothing."""
    has_none = type_of(item).startswith("tool_search")
    return as_text(item.get("call_id") or (None if has_none else item.get("id")))


def _is_output(kind: str) -> bool:
    return kind in _OUTPUTS or kind.endswith("_call_output")


def _is_call_or_output(kind: str) -> bool:
    return kind in _CALLS or _is_output(kind)


def _is_output_text(message: Message) -> bool:
    blocks = message.get("content")
    return isinstance(blocks, list) and "output_text" in map(type_of, blocks)


def _has_ended(item: Message) -> bool:
    has_result = any(item.get(key) is not None for key in (*_RESULT_KEYS, "error"))
    return has_result or item.get("status") in ("completed", "failed")


def _chat_call(item: Message, key: str) -> Message:
    """An entry of `tool_calls`. A built-in tool is named after its item's type."""
    kind, name, arguments = item["type"], item.get("name"), item.get("arguments")
    origin = {field: item[field] for field in ("namespace", "server_label") if item.get(field)}
    if kind == "custom_tool_call" and item.get("input") is not None:
        custom = {"name": name, "input": item["input"]}
        return {"id": key, "type": "custom", "custom": custom, **origin}
    if kind not in _NAMED_CALLS:
        name = kind.removesuffix("_call")
        fields = without(item, *_BOOKKEEPING, *_RESULT_KEYS)
        given = {field: value for field, value in fields.items() if value is not None}
        arguments = arguments if kind == "tool_search_call" else given or None
    if isinstance(arguments, dict):
        arguments = json.dumps(arguments, ensure_ascii=False, sort_keys=True)
    function = {"name": name, "arguments": arguments}
    return {"id": key, "type": "function", "function": function, **origin}


def _chat_result(item: Message, key: str) -> Message:
    content = next((item[name] for name in _RESULT_KEYS if item.get(name) is not None), None)
    result = {"role": "tool", "tool_call_id": key, "content": content}
    if item.get("error") or item.get("status") == "failed":
        result |= {"is_error": True, "content": item.get("error") or content or "failed"}
    return result

"""OpenAI and Anthropic chat messages as one step, in which every turn is a call."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from attrs import evolve

from affidavit.contracts import chats
from affidavit.contracts.budgets import Cost
from affidavit.contracts.vocabulary import Effect
from affidavit.flows.documents import unquoted
from affidavit.importers.fields import (
    IN_MESSAGES,
    a_text,
    an_object,
    as_text,
    located,
    misshapen,
    objects,
    tokens_in,
)
from affidavit.importers.observations import (
    DEFAULT_STEP,
    NOT_REPORTED,
    Gaps,
    Observation,
    ObservedCall,
    ObservedStep,
    invalid,
)
from affidavit.importers.unread import holds_call, without

MESSAGE_KEYS = ("messages", "traj")

Message = dict[str, Any]

_TURNS = {"system": "system", "developer": "system", "user": "customer", "assistant": "model"}
"""By role, the tool under whose name a message is recorded."""


def read_conversation(record: dict[str, Any] | list[Any], place: str) -> Observation:
    fields = {"messages": record} if isinstance(record, list) else dict(record)
    key, *others = (key for key in MESSAGE_KEYS if key in fields)
    if others:
        raise invalid(f"It has both {key!r} and {others[0]!r}. Keep the one with the messages.")
    if not (messages := objects(key, fields.pop(key))):
        raise invalid("The conversation has no messages. Remove it.")
    conversation = _Conversation()
    if isinstance(fields.get("system"), str | list):
        with located("system"):
            conversation.add({"role": "system", "content": fields.pop("system")}, 0)
    for number, message in enumerate(messages, start=1):
        with located(f"message {number}"):
            conversation.add(message, number)
    gaps = conversation.gaps
    if holds_call(fields):
        gaps.add_unread("beside the messages")
    step = ObservedStep(DEFAULT_STEP, conversation.calls, output=conversation.last_answer)
    return Observation(
        [step], inputs={"metadata": fields}, gaps=gaps, unread=gaps.unread, place=place
    )


class _Conversation:
    def __init__(self) -> None:
        self.calls: list[ObservedCall] = []
        self.gaps = Gaps()
        self.last_answer: Any = NOT_REPORTED
        self._unanswered: dict[str, deque[int]] = {}
        """Indexes into `calls`, by call id. Models reuse ids, so a new turn takes an id over."""

    def add(self, message: Message, number: int) -> None:
        role, place = a_text("'role'", message.get("role")), f"message {number}"
        if role in chats.RESULT_ROLES:
            key = message.get("tool_call_id", message.get("name"))
            return self._add_result(key, message, place)
        if role not in _TURNS:
            known = ", ".join(chats.ROLES)
            raise invalid(f"The role {role!r:.40} is unknown. Use one of: {known}.")
        blocks = _blocks(message.get("content"))
        results = chats.result_blocks(message)
        # Anthropic sends tools' results in the user's name, but the customer didn't say them.
        if role != "user" or not results or len(results) < len(blocks):
            self._add_turn(role, message, blocks, number)
        _check_calls(message, blocks)
        others = [b for b in blocks if b["type"] != "text" and not chats.call_in_block(b)]
        if holds_call([without(message, "content", "tool_calls", "function_call"), others]):
            self.gaps.add_unread(place)
        requests = list(_requests(message))
        if requests and role != "assistant":
            raise invalid(f"A {role} message can't call tools. Correct its role.")
        self._unanswered.update({as_text(key): deque() for key, _, _ in requests})
        for key, name, arguments in requests:
            self._add_call(as_text(key), name, arguments, place)
        for block in results:
            self._add_result(block.get("tool_use_id"), block, place)

    def _add_turn(self, role: str, message: Message, blocks: list[Message], number: int) -> None:
        said = {**message, "content": _text_of(blocks)}
        if isinstance(message.get("content"), list):
            said["blocks"] = blocks
        effect, cost = Effect.READ, None
        if role == "assistant":
            effect, cost = Effect.MODEL, self._cost(message.get("usage"), f"message {number}")
            self.last_answer = said["content"] or self.last_answer
        self.calls.append(
            ObservedCall(_TURNS[role], {"message": number}, result=said, effect=effect, cost=cost)
        )

    def _cost(self, usage: object, place: str) -> Cost | None:
        if usage is None:
            return None
        tokens = tokens_in(an_object("'usage'", usage), IN_MESSAGES, self.gaps, place)
        return None if tokens is None else Cost(tokens=tokens)

    def _add_call(self, key: str, name: object, arguments: object, place: str) -> None:
        tool = a_text("A tool's name", name)
        if tool in _TURNS.values():
            # Or else a tool could speak for the customer.
            self.gaps.add(f"A tool named {tool!r} is recorded as 'tool:{tool}'", place)
            tool = f"tool:{tool}"
        given = {} if arguments == "" else unquoted(arguments)
        if given is not None and not isinstance(given, dict):
            self.gaps.add("A call's arguments are not one JSON object", place)
            given = None
        self._unanswered[key].append(len(self.calls))
        self.calls.append(ObservedCall(tool, given))

    def _add_result(self, key: object, reply: Message, place: str) -> None:
        if not (waiting := self._unanswered.get(as_text(key))):
            return self.gaps.add_unread(place, "A tool result answers no call, and is left out")
        index, content = waiting.popleft(), reply.get("content", NOT_REPORTED)
        if reply.get("is_error") is True:
            error = "" if content is NOT_REPORTED else as_text(content)
            self.calls[index] = evolve(self.calls[index], error=error)
        else:
            self.calls[index] = evolve(self.calls[index], result=content)


def _blocks(content: object) -> list[Message]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if content is not None and not isinstance(content, list):
        raise misshapen("'content'", content, "text or a list of blocks")
    blocks = objects("content", content)
    for index, block in enumerate(blocks):
        a_text(f"content[{index}].type", block.get("type"))
    return blocks


def _text_of(blocks: list[Message]) -> str:
    texts = (b.get("text") for b in blocks if b["type"] in ("text", "input_text", "output_text"))
    return "\n".join(a_text("A text block's 'text'", text) for text in texts)


def _check_calls(message: Message, blocks: list[Message]) -> None:
    """Refuse a call that can't be read. To pass over it would hide it from the flow's rules."""
    for block in blocks:
        if block["type"].replace("-", "_").endswith(("tool_call", "function_call")):
            raise invalid(f"A {block['type']!r:.40} block is neither OpenAI's nor Anthropic's.")
    for index, call in enumerate(objects("tool_calls", message.get("tool_calls"))):
        part = "custom" if call.get("type") == "custom" else "function"
        an_object(f"tool_calls[{index}].{part}", call.get(part))
    if message.get("function_call") is not None:
        an_object("'function_call'", message["function_call"])


def _requests(message: Message) -> Iterator[tuple[object, object, object]]:
    """Each tool call's name and arguments, after the key that its result will name."""
    for call in chats.tool_calls(message):
        if call.form is not chats.Form.ITEM:
            key = call.name if call.form is chats.Form.LEGACY else call.id
            is_text = call.form is chats.Form.CUSTOM
            yield key, call.name, {"input": call.arguments} if is_text else call.arguments

"""OpenAI and Anthropic chat messages as one step, in which every turn is a call.

The readers of other transcripts rewrite them as these messages.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from attrs import evolve, frozen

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
    ObservedCall,
    ObservedStep,
    invalid,
)
from affidavit.importers.tool_names import TURNS, tool_name
from affidavit.importers.unread import holds_call, spells_call, without, wraps_call

Message = dict[str, Any]

_TEXT_BLOCKS = ("text", "input_text", "output_text")


@frozen
class Turn:
    message: Message
    number: int
    place: str
    is_aside: bool = False
    """Whether it is a sub-agent's, whose answer is not the conversation's."""


def step_of(turns: list[Turn], gaps: Gaps) -> ObservedStep:
    conversation = _Conversation(gaps)
    for turn in turns:
        with located(turn.place):
            conversation.add(turn)
    if not conversation.calls:
        raise invalid("The conversation has no messages that can be read. Remove it.")
    return ObservedStep(DEFAULT_STEP, conversation.calls, output=conversation.last_answer)


def role_of(message: Message) -> str:
    return a_text("'role'", message.get("role")).strip().lower()


def blocks_of(content: object) -> list[Message]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if content is not None and not isinstance(content, list):
        raise misshapen("'content'", content, "text or a list of blocks")
    blocks = objects("content", content)
    for index, block in enumerate(blocks):
        a_text(f"content[{index}].type", block.get("type"))
    return blocks


def text_of(blocks: list[Message]) -> str:
    texts = (block.get("text") for block in blocks if block["type"] in _TEXT_BLOCKS)
    return "\n".join(a_text("A text block's 'text'", text) for text in texts)


class _Conversation:
    def __init__(self, gaps: Gaps) -> None:
        self.calls: list[ObservedCall] = []
        self.last_answer: Any = NOT_REPORTED
        self._gaps = gaps
        self._unanswered: dict[str, deque[int]] = {}
        """Indexes into `calls`, by call id. Models reuse ids, so a new turn takes an id over."""

    def add(self, turn: Turn) -> None:
        message, role, place = turn.message, role_of(turn.message), turn.place
        if role in chats.RESULT_ROLES:
            if holds_call([*without(message, "content").values()], self._unanswered):
                self._gaps.add_unread(place)
            key = message.get("tool_call_id", message.get("name"))
            return self._add_result(key, message, place)
        if role not in TURNS:
            known = ", ".join(chats.ROLES)
            raise invalid(f"The role {message['role']!r:.40} is unknown. Use one of: {known}.")
        blocks = blocks_of(message.get("content"))
        results = chats.result_blocks(message)
        # Anthropic sends tools' results in the user's name, but the customer didn't say them.
        if role == "assistant" or not results or len(results) < len(blocks):
            self._add_turn(role, turn, blocks)
        _check_calls(message, blocks)
        if holds_call(list(_passed_over(message, blocks))):
            self._gaps.add_unread(place)
        requests = list(_requests(message))
        if requests and role != "assistant":
            raise invalid(f"A {role} message can't call tools. Correct its role.")
        self._unanswered.update({as_text(key): deque() for key, _, _ in requests})
        for key, name, arguments in requests:
            self._add_call(as_text(key), name, arguments, place)
        for block in results:
            self._add_result(block.get("tool_use_id"), block, place)

    def _add_turn(self, role: str, turn: Turn, blocks: list[Message]) -> None:
        message, text = turn.message, text_of(blocks)
        said = {**message, "role": role, "content": text}
        if isinstance(message.get("content"), list):
            said["blocks"] = blocks
        effect, cost = Effect.READ, None
        if role == "assistant":
            effect, cost = Effect.MODEL, self._cost(message.get("usage"), turn.place)
            if text and not turn.is_aside:
                self.last_answer = text
            if spells_call(text):
                self._gaps.add_unread(turn.place, "A reply's text spells out what may be a call")
        elif role == "user" and "content" not in message:
            self._gaps.add_unread(turn.place, "What the customer said is not under 'content'")
        arguments = {"message": turn.number}
        self.calls.append(
            ObservedCall(TURNS[role], arguments, result=said, effect=effect, cost=cost)
        )

    def _cost(self, usage: object, place: str) -> Cost | None:
        if usage is None:
            return None
        tokens = tokens_in(an_object("'usage'", usage), IN_MESSAGES, self._gaps, place)
        return None if tokens is None else Cost(tokens=tokens)

    def _add_call(self, key: str, name: object, arguments: object, place: str) -> None:
        given = {} if arguments == "" else unquoted(arguments)
        if given is not None and not isinstance(given, dict):
            self._gaps.add("A call's arguments are not one JSON object", place)
            given = None
        if given and wraps_call(given):
            self._gaps.add_unread(place, "A call's arguments wrap a call to another tool")
        self._unanswered[key].append(len(self.calls))
        self.calls.append(ObservedCall(tool_name(name, self._gaps, place), given))

    def _add_result(self, key: object, reply: Message, place: str) -> None:
        if not (waiting := self._unanswered.get(as_text(key))):
            return self._gaps.add_unread(place, "A tool result answers no call, and is left out")
        index, content = waiting.popleft(), reply.get("content", NOT_REPORTED)
        if reply.get("is_error") is True:
            error = "" if content is NOT_REPORTED else as_text(content)
            self.calls[index] = evolve(self.calls[index], error=error)
        else:
            self.calls[index] = evolve(self.calls[index], result=content)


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


def _passed_over(message: Message, blocks: list[Message]) -> Iterator[Message]:
    yield without(message, "content", "tool_calls", "function_call")
    yield without(message.get("function_call") or {}, "name", "arguments")
    for block in blocks:
        is_read = block["type"] in _TEXT_BLOCKS or chats.call_in_block(block)
        yield without(block, "type", "text", "name", "input") if is_read else block
    for call in objects("tool_calls", message.get("tool_calls")):
        part = "custom" if call.get("type") == "custom" else "function"
        yield without(call, "type", "name", part)
        yield without(call[part], "name", "arguments", "input")


def _requests(message: Message) -> Iterator[tuple[object, object, object]]:
    """Each tool call's name and arguments, after the key that its result will name."""
    for call in chats.tool_calls(message):
        if call.form is not chats.Form.ITEM:
            key = call.name if call.form is chats.Form.LEGACY else call.id
            is_text = call.form is chats.Form.CUSTOM
            yield key, call.name, {"input": call.arguments} if is_text else call.arguments

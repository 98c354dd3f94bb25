"""Coding agents' logs whose lines wrap a `message`, as Claude Code, Cursor and pi write them."""

import heapq
import re
from collections import Counter
from collections.abc import Sequence

from attrs import evolve

from affidavit.contracts import chats
from affidavit.importers.conversations import Message, Turn, blocks_of, role_of, text_of
from affidavit.importers.fields import as_text, located
from affidavit.importers.observations import Gaps
from affidavit.importers.unread import holds_call, without

ELSEWHERE = "A sub-agent's calls are not in this file"

_MAIN = ""
_DELEGATING = ("Task", "Agent", "Subagent", "Workflow")
_HANDING_ON = ("CallMcpTool", "CallDynamicTool")
_FLAGS = ("isMeta", "isSynthetic", "isCompactSummary")
_FROM_THE_PROGRAM = re.compile(
    r"\s*<(task-notification|(teammate|agent)-message|local-command-\w+|bash-std(out|err))[ >]"
    r"|\s*<system-reminder>.*</system-reminder>\s*\Z",
    re.DOTALL,
)


def is_log_line(value: object) -> bool:
    if not isinstance(value, dict) or "content" in value:
        return False
    wrapped = value.get("message")
    return isinstance(wrapped, dict | str) and (
        "role" in value or (isinstance(wrapped, dict) and "role" in wrapped)
    )


def turns_in_log(lines: Sequence[Message], gaps: Gaps) -> list[Turn]:
    log = _Log(gaps)
    for number, line in enumerate(lines, start=1):
        with located(place := f"entry {number}"):
            log.add(line, number, place)
    return log.finished()


class _Log:
    def __init__(self, gaps: Gaps) -> None:
        self._gaps = gaps
        self._threads: dict[str, list[tuple[str, Turn]]] = {}
        """The turns of the main agent and of each sub-agent, with their times."""
        self._time = ""
        self._seen: dict[str, Message] = {}
        self._replies: dict[str, tuple[Message, set[str]]] = {}
        """By thread, the reply that a further line may add to, and the calls that it has."""
        self._passed_over: list[tuple[str, Message]] = []
        self._started: dict[str, str] = {}
        """By the id of a call, the sub-agent that it started."""
        self._prompts = Counter[str]()
        """What the sub-agents in the file were asked."""

    def add(self, line: Message, number: int, place: str) -> None:
        if isinstance(line.get("timestamp"), str):
            self._time = line["timestamp"]
        if (message := _message_in(line)) is None:
            if is_log_line(line) and line.get("type") != "api-request-blob":
                self._gaps.add_unread(place, "A message on a line of an unknown type was not read")
            return self._passed_over.append((place, line))
        if message is not line:
            self._passed_over.append((place, without(line, "message", "role")))
        if isinstance(key := line.get("uuid"), str):
            if self._seen.get(key) == (said := without(message, "usage")):
                return None
            self._seen[key] = said
        message, thread = _as_chat(message), _thread_of(line)
        if message["role"] not in chats.ROLES:
            return self._gaps.add_unread(place, "A message of an unknown role was not read")
        self._note_sub_agent(line, message, thread)
        if message["role"] == "assistant" and self._joins_reply(message, thread, place):
            return None
        if message["role"] == "user" and not _only_results(message):
            self._replies.pop(thread, None)
        if message["role"] == "user" and (thread or not _is_typed(line, message)):
            message["role"] = "system"
        self._threads.setdefault(thread, []).append((self._time, Turn(message, number, place)))
        return None

    def finished(self) -> list[Turn]:
        has_main = _MAIN in self._threads
        threads = (
            [(at, evolve(turn, is_aside=has_main and name != _MAIN)) for at, turn in timed]
            for name, timed in self._threads.items()
        )
        # A sub-agent's own log may have been appended, and its calls belong where they happened.
        turns = [turn for _, turn in heapq.merge(*threads, key=lambda t: (t[0], t[1].number))]
        read = set()
        for turn in turns:
            if turn.message.get("usage") and turn.message.get("stop_reason", "") is None:
                self._gaps.add("Usage was logged before the reply ended, so may be low", turn.place)
            for call in chats.tool_calls(turn.message):
                read.add(as_text(call.id))
                if call.name in _DELEGATING and not self._has_sub_agent(call):
                    self._gaps.add_unread(turn.place, ELSEWHERE)
        for place, fields in self._passed_over:
            if holds_call(fields, read):
                self._gaps.add_unread(place)
        return turns

    def _joins_reply(self, message: Message, thread: str, place: str) -> bool:
        """Claude Code logs each block of a reply on a line of its own, each with the usage."""
        reply, calls = self._replies.get(thread, ({}, set()))
        is_more = message.get("id") is not None and message["id"] == reply.get("id")
        blocks = blocks_of(message.get("content"))
        if not is_more or message.get("tool_calls") or reply.get("tool_calls"):
            self._replies[thread] = message, {as_text(b) for b in blocks if "id" in b}
            return False
        if not isinstance(content := reply.get("content"), list):
            content = blocks_of(content)
        content += [block for block in blocks if as_text(block) not in calls]
        calls.update(as_text(block) for block in blocks if "id" in block)
        replaced = {key: reply.get(key) for key in message if key != "content"}
        self._passed_over.append((place, replaced))
        reply |= {key: value for key, value in message.items() if value} | {"content": content}
        return True

    def _note_sub_agent(self, line: Message, message: Message, thread: str) -> None:
        match line.get("toolUseResult") or line.get("tool_use_result"):
            case {"agentId": str(agent)}:
                for block in chats.result_blocks(message):
                    self._started[as_text(block.get("tool_use_id"))] = agent
        if thread and message["role"] == "user":
            self._prompts[text_of(blocks_of(message.get("content")))] += 1

    def _has_sub_agent(self, call: chats.ToolCall) -> bool:
        key, prompt = as_text(call.id), as_text(chats.field_of(call.arguments, "prompt"))
        self._prompts[prompt] -= 1
        if key in self._threads or key in self._started:
            return key in self._threads or self._started[key] in self._threads
        return self._prompts[prompt] >= 0


def _message_in(line: Message) -> Message | None:
    """The line's message if it is a turn. Other lines may hold copies of what was sent."""
    match line:
        case {"attachment": {"type": "queued_command", "prompt": prompt}}:
            return {"role": "user", "content": prompt}
        case {"type": str(kind)} if kind.strip().lower() not in ("message", *chats.ROLES):
            return None
        case {"role": "user", "message": {"content": list(blocks)} as message}:
            return {"role": "user", **message, "content": list(map(_query_in, blocks))}
        case {"message": dict(message)}:
            return {"role": line.get("role", line.get("type")), **message}
        case {"role": role, "message": str(text)}:
            return {"role": role, "content": text}
        case {"role": _}:
            return line
    return None


def _thread_of(line: Message) -> str:
    if parent := line.get("parent_tool_use_id"):
        return as_text(parent)
    return as_text(line.get("agentId") or "sidechain") if line.get("isSidechain") else _MAIN


def _only_results(message: Message) -> bool:
    return 0 < len(chats.result_blocks(message)) == len(blocks_of(message.get("content")))


def _is_typed(line: Message, message: Message) -> bool:
    """Whether a person said it. The program writes its own notes in the user's name too."""
    about = line["attachment"] if isinstance(line.get("attachment"), dict) else line
    texts = [text for b in blocks_of(message.get("content")) if (text := text_of([b]))]
    return not (
        any(about.get(flag) for flag in _FLAGS)
        or about.get("commandMode", "prompt") != "prompt"
        or chats.field_of(about.get("origin"), "kind") not in (None, "human")
        or (texts and all(map(_FROM_THE_PROGRAM.match, texts)))
    )


def _as_chat(message: Message) -> Message:
    """A copy in which each program's own spellings are OpenAI's or Anthropic's."""
    chat = {**message, "role": role_of(message)}
    if chat["role"] == "toolresult":
        result = {"tool_call_id": chat.get("toolCallId"), "is_error": chat.get("isError")}
        return {"role": "tool", "content": chat.get("content"), **result}
    if chat.get("model") == "<synthetic>":
        chat["role"] = "system"  # Claude Code's own report of an error.
    if isinstance(usage := chat.get("usage"), dict) and "totalTokens" in usage:
        chat["usage"] = {**usage, "total_tokens": usage["totalTokens"]}
    if isinstance(chat.get("content"), list) and chat["role"] not in chats.RESULT_ROLES:
        chat["content"] = list(map(_as_block, blocks_of(chat["content"])))
    return chat


def _as_block(block: Message) -> Message:
    match block:
        case {"type": "toolCall"}:
            call = without(block, "arguments")
            return {**call, "type": "tool_use", "input": block.get("arguments")}
        case {"type": "tool_use", "name": "ApplyPatch", "input": str(patch)}:
            return {**block, "input": {"input": patch}}
        case {"type": "tool_use", "name": name, "input": dict(given)} if name in _HANDING_ON:
            return {**block, "name": given.get("toolName"), "input": given.get("arguments")}
    return block


def _query_in(block: object) -> object:
    """Cursor puts the time and attached files around what was typed."""
    match block:
        case {"type": "text", "text": str(text), **rest} if "<user_query>" in text:
            query = text.partition("<user_query>")[2].rsplit("</user_query>", 1)[0]
            return {"type": "text", "text": query.strip(), **rest}
    return block

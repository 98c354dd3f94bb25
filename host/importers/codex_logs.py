"""The Codex CLI's session logs: Responses items, among events that repeat them and give usage."""

import re
from collections.abc import Sequence

from affidavit.contracts import chats
from affidavit.importers.agent_logs import ELSEWHERE
from affidavit.importers.conversations import Message, Turn, blocks_of, role_of, text_of
from affidavit.importers.fields import IN_MESSAGES, an_object, as_text, located, tokens_in
from affidavit.importers.observations import Gaps
from affidavit.importers.responses import Items, key_of
from affidavit.importers.unread import holds_call, without

_HIDING = {"spawn_agent": ELSEWHERE, "exec": "A script may have called tools"}
_TALK = ("UserMessage", "AgentMessage", "Reasoning", "Plan", "ContextCompaction", "HookPrompt")
_FROM_THE_PROGRAM = re.compile(
    r"\s*(# AGENTS\.md instructions|<(environment_context|user_instructions|user_action|skill"
    r"|user_shell_command|turn_aborted|subagent_notification)>)"
)


def is_codex_line(value: object) -> bool:
    return (
        chats.type_of(value) == "response_item" and isinstance(value, dict) and "payload" in value
    )


def turns_in_codex_log(lines: Sequence[Message], gaps: Gaps) -> list[Turn]:
    items, usage, is_sub_agent = Items(gaps), _Usage(gaps), False
    read, passed_over = set(), []
    for number, line in enumerate(lines, start=1):
        with located(place := f"entry {number}"):
            is_item = line.get("type") == "response_item"
            passed_over.append((place, without(line, "payload") if is_item else line))
            match line:
                case {"type": "response_item"}:
                    item = an_object("'payload'", line.get("payload"))
                    items.add(_attributed(item, is_sub_agent), number, place)
                    read.add(key_of(item))
                    if hidden := _HIDING.get(as_text(item.get("name"))):
                        gaps.add_unread(place, hidden)
                case {"payload": {"type": "token_count", "info": dict(info)}}:
                    usage.add(info, place)
                case {"type": "session_meta", "payload": {"source": {"subagent": _}}}:
                    is_sub_agent = True
            usage.charge(items.latest_reply)
    usage.charge(items.latest_reply, is_last=True)
    for place, line in passed_over:
        if holds_call(line, read) or _tells_of_another_call(line.get("payload"), read):
            gaps.add_unread(place)
    return items.turns


def _attributed(item: Message, is_sub_agent: bool) -> Message:
    """The item, as a system message if Codex or another agent wrote it in the user's name."""
    if "role" not in item or role_of(item) != "user":
        return item
    match item.get("internal_chat_message_metadata_passthrough"):
        case {"content_item_kinds": list(kinds)} if kinds and "unknown" not in kinds:
            is_typed = any(as_text(kind).startswith("user.") for kind in kinds)
        case _:
            is_typed = not _FROM_THE_PROGRAM.match(text_of(blocks_of(item.get("content"))))
    return item if is_typed and not is_sub_agent else {**item, "role": "system"}


def _tells_of_another_call(event: object, read: set[str]) -> bool:
    match event:
        case {"call_id": str(key)}:
            return key not in read
        case {"type": "item_completed", "item": {"type": kind, "id": str(key)}}:
            return kind not in _TALK and key not in read
    return False


class _Usage:
    """Codex reports a reply's tokens before or after its items, and may repeat the report."""

    def __init__(self, gaps: Gaps) -> None:
        self._gaps = gaps
        self._total: object = None
        self._uncharged = 0

    def add(self, info: Message, place: str) -> None:
        if info.get("total_token_usage") != self._total:
            self._total = info.get("total_token_usage")
            last = an_object("'last_token_usage'", info.get("last_token_usage"))
            self._uncharged += tokens_in(last, IN_MESSAGES, self._gaps, place) or 0

    def charge(self, reply: Message | None, *, is_last: bool = False) -> None:
        if reply is None or not self._uncharged or ("usage" in reply and not is_last):
            return
        earlier = an_object("'usage'", reply.get("usage", {}))
        charged = tokens_in(earlier, IN_MESSAGES, self._gaps, "the last reply") or 0
        reply["usage"], self._uncharged = {"total_tokens": charged + self._uncharged}, 0

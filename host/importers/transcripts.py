"""Telling which kind of transcript a conversation is, and reading it as an observation."""

from collections.abc import Sequence
from typing import Any

from affidavit.importers.agent_logs import is_log_line, turns_in_log
from affidavit.importers.codex_logs import is_codex_line, turns_in_codex_log
from affidavit.importers.conversations import Message, Turn, step_of
from affidavit.importers.fields import objects
from affidavit.importers.observations import Gaps, Observation, invalid
from affidavit.importers.responses import beside_items, is_item, turns_in
from affidavit.importers.unread import holds_call

_MESSAGE_KEYS = ("messages", "traj")


def is_entry(value: object) -> bool:
    """Whether it is one part of a conversation."""
    if _keys_of_entries(value):
        return False
    return is_item(value) or is_log_line(value) or is_codex_line(value)


def is_conversation(value: object) -> bool:
    return any(map(is_entry, value)) if isinstance(value, list) else bool(_keys_of_entries(value))


def _keys_of_entries(value: object) -> list[str]:
    if not isinstance(value, dict):
        return []
    keys = [key for key in _MESSAGE_KEYS if key in value]
    has_items = isinstance(value.get("items"), list) and any(map(is_item, value["items"]))
    return keys or ["items"] * has_items


def read_conversation(record: dict[str, Any] | list[Any], place: str) -> Observation:
    fields = {"messages": record} if isinstance(record, list) else dict(record)
    key, *others = _keys_of_entries(fields)
    if others:
        raise invalid(f"It has both {key!r} and {others[0]!r}. Keep the one with the messages.")
    if not (entries := objects(key, fields.pop(key))):
        raise invalid("The conversation has no messages. Remove it.")
    gaps, turns = Gaps(), []
    if isinstance(fields.get("system"), str | list):
        turns.append(Turn({"role": "system", "content": fields.pop("system")}, 0, "system"))
    if holds_call(fields):
        gaps.add_unread("beside the messages")
    return _observation(turns + _turns(entries, gaps), fields, gaps, place)


def read_responses(chain: Sequence[Message], place: str) -> Observation:
    """Responses of which each goes on from the one before it, as one conversation."""
    gaps = Gaps()
    if any(response.get("input") is None for response in chain):
        gaps.add("A response doesn't hold its input, so no rule sees that", "'input'")
    return _observation(turns_in(chain, gaps), beside_items(chain[0]), gaps, place)


def _turns(entries: list[Message], gaps: Gaps) -> list[Turn]:
    if any(map(is_codex_line, entries)):
        return turns_in_codex_log(entries, gaps)
    return (
        turns_in_log(entries, gaps) if any(map(is_log_line, entries)) else turns_in(entries, gaps)
    )


def _observation(turns: list[Turn], metadata: Message, gaps: Gaps, place: str) -> Observation:
    steps, inputs = [step_of(turns, gaps)], {"metadata": metadata}
    return Observation(steps, inputs=inputs, gaps=gaps, unread=gaps.unread, place=place)

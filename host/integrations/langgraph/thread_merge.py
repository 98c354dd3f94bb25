"""Putting a pass's turn on top of one that was saved after the pass had read the thread. No I/O."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, TypeAlias

from attrs import frozen
from langchain_core.messages import BaseMessage
from langgraph._internal._constants import TASKS
from langgraph._internal._typing import MISSING
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.constants import START
from langgraph.pregel._checkpoint import _replay

from affidavit.contracts.class_names import stored_as
from affidavit.integrations.langgraph.threads import comparable

Channels: TypeAlias = Mapping[str, Any]

OWN_CHANNELS = ("branch:", "join:", "__pregel_")


@stored_as("affidavit.integrations.langgraph", "Conflict")
class Conflict(Exception):
    """No `ToolError`, so that the run waits for a person and can still save its turn."""

    def __init__(self, why: str) -> None:
        super().__init__(
            f"Another turn reached the thread first, and {why}. To save again, resolve this call "
            "as not having happened. Or add this turn with update_state, and resolve it with the "
            "result {}."
        )


@frozen
class Turn:
    """What a pass did to a thread: the channels' values before and after, and its writes."""

    before: dict[str, Any]
    after: dict[str, Any]
    writes: Sequence[tuple[str, str, Any]]

    def on_top_of(
        self, theirs: dict[str, Any], channels: Channels, histories: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The state that has both turns. `histories` are of their delta channels.

        A checkpoint doesn't hold the values of those.
        """
        state = {}
        for name in {**theirs, **self.after, **histories}:
            channel, writes = channels.get(name), [w for w in self.writes if w[1] == name]
            if isinstance(channel, DeltaChannel):
                rebuilt: Any = _replay(channel, histories[name])
                rebuilt.replay_writes(deepcopy(writes))
                state[name] = _DeltaSnapshot(rebuilt.get())
            elif name == START or name.startswith(OWN_CHANNELS):
                state[name] = self.after.get(name, MISSING)
            else:
                sides = (side.get(name, MISSING) for side in (self.before, self.after, theirs))
                state[name] = _merged(name, channel, [w[2] for w in writes], *sides)
        return {name: value for name, value in state.items() if value is not MISSING}


def is_unfinished(checkpoint: Any, writes: Any) -> bool:
    state = checkpoint["channel_values"]
    is_due = any(name == START or name.startswith("branch:") for name in state)
    return bool(writes or is_due or state.get(TASKS))


def checkpoint_after_both(
    ours: Any, theirs: Any, state: dict[str, Any], after: Callable[..., Any]
) -> Any:
    """Our checkpoint with that state, at a version after both. The same nodes are due."""
    own = ours["channel_versions"]
    versions = [*own.values(), *theirs["channel_versions"].values()]
    new = after(max(versions, default=None), None)
    return {
        **ours,
        "channel_values": state,
        "channel_versions": dict.fromkeys([*own, *theirs["channel_versions"], *state], new),
        "versions_seen": {
            node: {
                name: new if version == own.get(name) else version for name, version in by.items()
            }
            for node, by in ours["versions_seen"].items()
        },
    }


def _merged(name: str, channel: Any, writes: list[Any], *sides: Any) -> Any:
    base, ours, theirs = sides
    if _same(ours, base):
        return theirs
    if _same(theirs, base):
        return ours
    old = [] if base is MISSING else base
    are_lists = type(old) is type(ours) is type(theirs) is list
    items = [*old, *ours, *theirs] if are_lists else [None]
    if all(isinstance(item, BaseMessage) and item.id for item in items):
        return _by_id(old, ours, theirs)
    added = ours[len(old) :] if are_lists and _same(ours[: len(old)], old) else None
    if not isinstance(channel, BinaryOperatorAggregate):
        return theirs + added if added and all(map(_is_message, items)) else ours
    # With durability="exit", LangGraph hands over no writes.
    if _same(_reduced(channel, base, writes), ours):
        return _reduced(channel, theirs, writes)
    if added:
        return _reduced(channel, theirs, [added])
    raise Conflict(f"what this run did to {name!r} can't be told apart from the rest of it")


def _by_id(base: list[Any], ours: list[Any], theirs: list[Any]) -> list[Any]:
    """What we put before the messages that we kept, such as a summary, stays before them."""
    was, now = ({message.id: message for message in side} for side in (base, ours))
    start = next((place for place, message in enumerate(ours) if message.id in was), 0)
    kept = [
        now[message.id] if not _same(now.get(message.id), was.get(message.id)) else message
        for message in theirs
        if message.id in now or message.id not in was
    ]
    placed = {*was, *(message.id for message in kept)}
    first, last = ([m for m in part if m.id not in placed] for part in (ours[:start], ours[start:]))
    return [*first, *kept, *last]


def _reduced(channel: Any, value: Any, writes: list[Any]) -> Any:
    held = channel.from_checkpoint(value if value is MISSING else deepcopy(value))
    for write in deepcopy(writes):
        held.update([write])
    return held.checkpoint()


def _is_message(item: Any) -> bool:
    return isinstance(item, BaseMessage) or (isinstance(item, dict) and "role" in item)


def _same(one: Any, other: Any) -> bool:
    return (
        one is other if one is MISSING or other is MISSING else comparable(one) == comparable(other)
    )

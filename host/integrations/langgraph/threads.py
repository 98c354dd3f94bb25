"""One thread of a checkpointer as a pass sees it: what it read, and what it has added. No I/O."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from attrs import define, field, frozen
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple, writes_sort_key

from affidavit.contracts.calls import ToolError
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.rules import holds_mask
from affidavit.contracts.values.codec import AnyLoaded, Forms, encode
from affidavit.contracts.values.jsontext import dumps
from affidavit.integrations.langgraph import values

Key: TypeAlias = tuple[str, str]
"""A namespace, which is "" but for a subgraph, and the id of a checkpoint in it."""

LATEST, ALL = "latest", "all"
"""In place of an id, in the key of something to read."""


@frozen
class CheckpointEntry:
    """A checkpoint that the pass read or made, with its place in the thread."""

    namespace: str
    checkpoint: Any
    metadata: Any
    parent: str | None
    writes: Sequence[tuple[str, str, Any]] = ()
    """Those that it had when it was read."""
    versions: Any = None
    """Of the channels that changed, if this pass made it."""

    @property
    def key(self) -> Key:
        return self.namespace, self.checkpoint["id"]

    @property
    def enclosing(self) -> set[Key]:
        """For a subgraph that lasts one task, the checkpoints of the graphs around it."""
        return set(self.metadata.get("parents", {}).items()) if ":" in self.namespace else set()


@frozen
class TaskWrites:
    """What one task wrote after a checkpoint."""

    writes: list[tuple[str, Any]]
    task: str
    path: str


@define
class Thread:
    id: str
    label: str
    """What the record calls it."""
    config: RunnableConfig
    read: dict[Key, CheckpointEntry] = field(factory=dict)
    made: dict[Key, CheckpointEntry] = field(factory=dict)
    batches: dict[Key, list[TaskWrites]] = field(factory=dict)
    unsaved: set[Key] = field(factory=set)
    saved_ids: dict[Key, str] = field(factory=dict)
    """The ids under which an earlier pass saved the same checkpoints. Each pass draws new ones."""
    saved: set[Key] = field(factory=set)
    merged: list[str] = field(factory=list)
    """The ids of saves that went on top of another's turn, which this pass doesn't see."""
    _asked: set[Key] = field(factory=set)

    def unread(self, config: RunnableConfig, *, history: bool = False) -> Key | None:
        """What has to be read next before `config` can be looked up."""
        namespace, wanted = key_of(config)
        if self._is_new(config):
            return None
        if history and (namespace, LATEST) in self._asked:
            wanted = ALL if _latest(self.read, namespace) else LATEST
        elif history or (namespace, LATEST) not in self._asked:
            wanted = LATEST
        key = namespace, wanted
        return None if key in self._asked or key in self.read or key in self.made else key

    def learn(self, asked: Key, points: Sequence[CheckpointEntry]) -> None:
        newest = _latest(self.read, asked[0])
        for point in points:
            # What came later is this run's own, perhaps under an earlier pass's ids.
            if asked[1] != ALL or (newest and point.key < newest.key):
                self.read.setdefault(point.key, point)
        self._asked.add(asked)

    def add(self, point: CheckpointEntry) -> None:
        self.made[point.key] = point
        self.unsaved.add(point.key)

    def add_writes(self, key: Key, batch: TaskWrites) -> None:
        self.batches.setdefault(key, []).append(batch)
        self.unsaved.add(key)

    def find(self, key: Key) -> CheckpointEntry | None:
        if key[1] == LATEST:
            return _latest(self.made, key[0]) or _latest(self.read, key[0])
        return self.made.get(key) or self.read.get(key)

    def history(self, namespace: str) -> list[CheckpointEntry]:
        points = {**self.read, **self.made}
        return [points[key] for key in sorted(points, reverse=True) if key[0] == namespace]

    def lineage(self) -> list[CheckpointEntry | None]:
        """The newest checkpoint that the saver had, or `None`, and what the pass put on it."""
        line = [point := self.find(("", LATEST))]
        while point and point.key not in self.read and point.key not in self.saved:
            line.append(point := self.find(("", point.parent)) if point.parent else None)
        return line[::-1]

    def as_tuple(self, point: CheckpointEntry) -> CheckpointTuple:
        namespace, own = point.key
        parent = self.address(namespace, point.parent) if point.parent else None
        config, writes = self.address(namespace, own), self._writes(point)
        return CheckpointTuple(config, point.checkpoint, point.metadata, parent, writes)

    def address(self, namespace: str, checkpoint: str | None) -> RunnableConfig:
        place = {"thread_id": self.id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint}
        return {"configurable": place}

    def _writes(self, point: CheckpointEntry) -> list[tuple[str, str, Any]]:
        """A task's first writes stand, but a later error, interrupt or answer replaces its like."""
        found: dict[tuple[str, int], tuple[str, str, Any]] = {}
        for task, channel, value in point.writes:
            place = WRITES_IDX_MAP.get(channel, sum(t == task and i >= 0 for t, i in found))
            found[task, place] = task, channel, value
        batches = self.batches.get(point.key, [])
        for batch in sorted(batches, key=lambda batch: writes_sort_key(batch.path, batch.task)):
            for index, (channel, value) in enumerate(batch.writes):
                place = WRITES_IDX_MAP.get(channel, index)
                if place < 0 or (batch.task, place) not in found:
                    found[batch.task, place] = batch.task, channel, value
        return list(found.values())

    def _is_new(self, config: RunnableConfig) -> bool:
        """Whether the namespace is named after a task of this pass, and so can't be in the saver.

        Its name differs on each pass, so it must not be an argument of a recorded call.
        """
        namespace, wanted = key_of(config)
        if ":" not in namespace or (namespace, LATEST) in self._asked:
            return False
        if _latest(self.made, namespace):
            return True
        if not (around := config["configurable"].get("checkpoint_map")):
            return _latest(self.made, "") is not None
        return wanted == LATEST and any(key not in self.read for key in around.items())


def key_of(config: RunnableConfig) -> Key:
    configurable = config["configurable"]
    return configurable.get("checkpoint_ns", ""), configurable.get("checkpoint_id") or LATEST


def _latest(points: dict[Key, CheckpointEntry], namespace: str) -> CheckpointEntry | None:
    keys = [key for key in list(points) if key[0] == namespace]
    return points[max(keys)] if keys else None


def masked_items(value: Any) -> list[bytes]:
    """The items in it that hold a mask, at any depth of lists and dicts, in `comparable` form."""
    if isinstance(value, dict):
        return masked_items(list(value.items()))
    if isinstance(value, list | tuple):
        return [found for item in value for found in masked_items(item)]
    return [data] if holds_mask(data := comparable(value)) else []


def hidden_secrets(seen: CheckpointEntry, real: CheckpointTuple) -> set[bytes]:
    """The items of `seen` whose masks stand for secrets that `real` has."""
    masked = masked_items([seen.checkpoint["channel_values"], seen.writes])
    return {*masked} - {*masked_items([real.checkpoint["channel_values"], real.pending_writes])}


def with_secrets_restored(checkpoint: Any, seen: CheckpointEntry, real: CheckpointTuple) -> Any:
    """`checkpoint` with the secrets put back that the pass read as masks.

    It follows `real` in the saver, which the pass read, masked, as `seen`.
    """
    state = dict(checkpoint["channel_values"])
    for channel, value in state.items():
        was_seen = _held(channel, seen.checkpoint, seen.writes)
        was = _held(channel, real.checkpoint, real.pending_writes or ())
        if len(masked_items(was_seen)) > (count := len(masked_items(was))):
            state[channel] = _restored(value, was_seen[0], was[0])
            if len(masked_items(state[channel])) > count:
                raise lost_secret(channel)
    return {**checkpoint, "channel_values": state}


def lost_secret(channel: str) -> ToolError:
    return ToolError(
        f"The thread holds a secret, which the graph got as a mask, and has changed in {channel!r} "
        "or copied there. Nothing was saved, since the mask would replace the secret. Leave it as "
        "it is in a channel of its own, or keep it out of the graph's state."
    )


def _held(channel: str, checkpoint: Any, writes: Any) -> list[Any]:
    written = (value for _, name, value in writes if name == channel)
    return [checkpoint["channel_values"].get(channel), *written]


def _restored(new: Any, seen: Any, real: Any) -> Any:
    if comparable(new) == comparable(seen):
        return real
    if type(new) is type(seen) is type(real) is dict:
        kept = seen.keys() & real.keys()
        return {k: _restored(v, seen[k], real[k]) if k in kept else v for k, v in new.items()}
    if type(new) is type(seen) is type(real) is list:
        reals: dict[bytes, list[Any]] = {}
        for masked, item in zip(seen, real, strict=True):
            reals.setdefault(comparable(masked), []).append(item)
        return [like.pop(0) if (like := reals.get(comparable(item))) else item for item in new]
    return new


def comparable(value: Any) -> bytes:
    """Bytes that are equal for equal values, even with a masked `SecretStr`, which refuses `==`."""
    try:
        return dumps(encode(values.dump(value), AnyLoaded, forms=Forms.CLEAR))
    except Refusal:
        return repr(value).encode(errors="replace")

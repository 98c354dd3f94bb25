"""What is asked of the user's checkpointer, inside the recorded calls that read and save a thread.

Each transfer is a generator of requests, so that blocking and async checkpointers share it.
"""

from collections import defaultdict
from collections.abc import Generator
from typing import Any, TypeAlias

from attrs import evolve
from langchain_core.runnables import RunnableConfig
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.base.id import uuid6
from langgraph.pregel._checkpoint import put_writes_accepts_task_path

from affidavit.actors.executors.step_api import current
from affidavit.contracts.calls import ToolError
from affidavit.integrations.langgraph import thread_merge, threads, values
from affidavit.integrations.langgraph.thread_merge import Channels, Conflict
from affidavit.integrations.langgraph.threads import ALL, LATEST, Key, Point, Thread

Saver: TypeAlias = BaseCheckpointSaver[Any]
Transfer: TypeAlias = Generator[tuple[str, tuple[Any, ...], dict[str, Any]], Any, Any]
"""Yields a method's name with its arguments, and is sent the result."""

_SAVE = "affidavit_save"
"""In a checkpoint's metadata, the idempotency key of the write that saved it."""
_MERGED = "affidavit_merged"
"""There too if it holds two turns. In place of a namespace, it gives that checkpoint's id."""


def blocking(saver: Saver, transfer: Transfer) -> Any:
    result = None
    while True:
        try:
            name, args, kwargs = transfer.send(result)
        except StopIteration as end:
            return end.value
        result = getattr(saver, name)(*args, **kwargs)
        result = list(result) if name == "list" else result


async def awaited(saver: Saver, transfer: Transfer) -> Any:
    result = None
    while True:
        try:
            name, args, kwargs = transfer.send(result)
        except StopIteration as end:
            return end.value
        pending = getattr(saver, f"a{name}")(*args, **kwargs)
        result = [found async for found in pending] if name == "list" else await pending


def reading(thread: Thread, key: Key) -> Transfer:
    namespace, wanted = key
    config = _config(thread, namespace, None if wanted in (LATEST, ALL) else wanted)
    if wanted == ALL:
        found = yield "list", (config,), {}
    else:
        found = [(yield "get_tuple", (config,), {})]
    return values.dump({"thread": thread.id, "found": [_fields(one) for one in found if one]})


def _fields(found: CheckpointTuple) -> dict[str, Any]:
    return {
        "checkpoint": found.checkpoint,
        "metadata": found.metadata,
        "parent": found.parent_config and found.parent_config["configurable"]["checkpoint_id"],
        "writes": list(found.pending_writes or ()),
    }


def due(thread: Thread) -> list[Point]:
    """The checkpoints to save: a subgraph's before those of the graph around it, else in order."""
    points = [
        point
        for key, point in thread.made.items()
        if key in thread.unsaved or point.enclosing & thread.unsaved
    ]
    return sorted(points, key=lambda p: (not p.namespace, -p.namespace.count("|"), p.key))


def saving(saver: Saver, thread: Thread, channels: Channels) -> Transfer:
    """Gives, by namespace, the ids under which the saver now has the checkpoints that were due.

    What an earlier send of this call saved is not saved again, though it has other ids.
    """
    mark = {_SAVE: current().idempotency_key}
    points = yield from _with_real_secrets(thread, due(thread))
    _check_serializable(saver, thread, points)
    landed = yield from _landed(thread, mark)
    if landed[_MERGED]:
        return {_MERGED: landed[_MERGED]}
    merged, roots = None, sum(not point.namespace for point in points)
    if not 0 < roots <= len(landed[""]):
        merged = yield from _merged(saver, thread, channels, landed)
    if merged:
        points = [*(point for point in points if point.namespace), merged]
        landed[""].clear()
    twins, saved = dict(thread.twins), defaultdict[str, list[str]](list)
    skipped = set[Key]()
    for point in points:
        twins.pop(point.key, None)
        if landed[point.namespace]:
            twins[point.key] = landed[point.namespace].pop()
            skipped.add(point.key)
    for key in sorted(thread.unsaved.intersection(thread.read)):
        if key[0] or not merged:
            yield from _writing(saver, thread, key)
    for point in points:
        if point.key not in skipped and not point.enclosing & skipped:
            # Its writes go first, so that a checkpoint that is there is there whole.
            yield from _writing(saver, thread, point.key)
            twin = None if point is merged else twins.get((point.namespace, point.parent or ""))
            # A twin keeps its channels' values under other versions, so none can be left out.
            versions = point.checkpoint["channel_versions"] if twin else point.versions
            config = _config(thread, point.namespace, twin or point.parent)
            yield "put", (config, point.checkpoint, {**point.metadata, **mark}, versions), {}
        saved[point.namespace].append(twins.get(point.key, point.key[1]))
    if merged:
        saved[_MERGED] = saved.pop("")
    return dict(saved)


def note_saved(thread: Thread, saved: dict[str, list[str]]) -> None:
    for point in reversed(due(thread)):
        thread.twins.pop(point.key, None)
        if (ids := saved.get(point.namespace)) and (twin := ids.pop()) != point.key[1]:
            thread.twins[point.key] = twin
    thread.merged += saved.get(_MERGED, ())
    thread.saved |= thread.unsaved
    thread.unsaved.clear()


def _landed(thread: Thread, mark: dict[str, str]) -> Transfer:
    """By namespace, the ids that have this mark, newest first."""
    config = _config(thread, "", None)
    del config["configurable"]["checkpoint_ns"]
    found = yield "list", (config,), {"filter": mark}
    landed = defaultdict(list)
    for one in sorted(found, key=lambda one: one.checkpoint["id"], reverse=True):
        if one.metadata.get(_SAVE) == mark[_SAVE]:
            namespace = one.config["configurable"]["checkpoint_ns"]
            landed[_MERGED if one.metadata.get(_MERGED) else namespace].append(one.checkpoint["id"])
    return landed


def _newest(thread: Thread, namespace: str, landed: dict[str, list[str]]) -> Transfer:
    """The saver's newest checkpoint, and whether this run has neither read nor saved it."""
    newest = yield "get_tuple", (_config(thread, namespace, None),), {}
    known = {key[1] for key in (*thread.read, *thread.made)}
    known.update(thread.twins.values(), thread.merged, landed[namespace])
    return newest, newest is not None and newest.checkpoint["id"] not in known


def _merged(
    saver: Saver, thread: Thread, channels: Channels, landed: dict[str, list[str]]
) -> Transfer:
    """One checkpoint to save in place of the pass's own, if those would hide another's turn."""
    theirs, is_foreign = yield from _newest(thread, "", landed)
    if not (is_foreign or (theirs and thread.merged)):
        return None
    if is_foreign and thread_merge.is_unfinished(theirs.checkpoint, theirs.pending_writes):
        raise Conflict("it has yet to end, so answer its interrupt first")
    for namespace in {p.namespace for p in due(thread) if p.namespace and not p.enclosing}:
        if (yield from _newest(thread, namespace, landed))[1]:
            raise Conflict(f"both turns changed what subgraph {namespace!r} remembers")
    # Their turn follows whatever part of ours a cut save left.
    left = sum(not point.namespace for point in due(thread)) - len(landed[""])
    line = thread.lineage()[-left - 1 :]
    found = [point for point in line if point]
    *earlier, ours = yield from _with_real_secrets(thread, found)
    before = [*earlier, ours][0].checkpoint["channel_values"] if line[0] else {}
    writes = [write for point in earlier for write in thread.as_tuple(point).pending_writes or ()]
    turn = thread_merge.Turn(before, ours.checkpoint["channel_values"], writes)
    histories = yield from _delta_histories(theirs, channels)
    state = turn.on_top_of(theirs.checkpoint["channel_values"], channels, histories)
    checkpoint = thread_merge.following(
        ours.checkpoint, theirs.checkpoint, state, saver.get_next_version
    )
    if checkpoint["id"] <= theirs.checkpoint["id"]:
        # The newest is the one with the greatest id, but tasks are named after that id.
        if thread_merge.is_unfinished(checkpoint, thread.as_tuple(ours).pending_writes):
            raise Conflict("it is newer than the interrupt that this run stopped at")
        checkpoint["id"] = str(uuid6(clock_seq=ours.metadata["step"]))
    metadata = {**ours.metadata, _MERGED: True}
    versions = checkpoint["channel_versions"]
    return Point("", checkpoint, metadata, theirs.checkpoint["id"], versions=versions)


def _delta_histories(found: CheckpointTuple, channels: Channels) -> Transfer:
    held = found.checkpoint["channel_values"]
    names = [name for name, channel in channels.items() if isinstance(channel, DeltaChannel)]
    histories = {name: {"seed": held[name], "writes": []} for name in names if name in held}
    if missing := [name for name in names if name not in held]:
        asked = {"config": found.config, "channels": missing}
        histories.update((yield "get_delta_channel_history", (), asked))
    return histories


def _writing(saver: Saver, thread: Thread, key: Key) -> Transfer:
    takes_path = put_writes_accepts_task_path(saver.put_writes)
    for batch in thread.batches.get(key, ()):
        path = {"task_path": batch.path} if takes_path else {}
        yield "put_writes", (_config(thread, *key), batch.writes, batch.task), path


def _with_real_secrets(thread: Thread, points: list[Point]) -> Transfer:
    for seen in thread.read.values():
        if threads.count([seen.checkpoint["channel_values"], seen.writes]) and (
            real := (yield "get_tuple", (_config(thread, *seen.key),), {})
        ):
            points = [
                evolve(point, checkpoint=threads.lifted(point.checkpoint, seen, real))
                if point.namespace == seen.namespace
                else point
                for point in points
            ]
    return points


def _check_serializable(saver: Saver, thread: Thread, points: list[Point]) -> None:
    """Before anything is saved, while a failure still shows that nothing was."""
    batches = (batch for key in thread.unsaved for batch in thread.batches.get(key, ()))
    try:
        saver.serde.dumps_typed([point.checkpoint for point in points])
        saver.serde.dumps_typed([batch.writes for batch in batches])
    except Exception as error:
        raise ToolError(f"The checkpointer can't store the graph's state: {error}") from error


def _config(thread: Thread, namespace: str, checkpoint: str | None) -> RunnableConfig:
    """With the user's own keys, by which a checkpointer may tell tenants apart."""
    given = thread.config["configurable"].items()
    own = {key: value for key, value in given if not key.startswith(("__", "checkpoint_"))}
    return {"configurable": own | thread.address(namespace, checkpoint)["configurable"]}

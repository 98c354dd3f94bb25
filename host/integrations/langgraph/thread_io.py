"""What is asked of the user's checkpointer, inside the recorded calls that read and save a thread.

Each operation is a generator of requests, so that blocking and async checkpointers share it.
"""

from collections import defaultdict
from collections.abc import Generator
from typing import Any, TypeAlias

from attrs import evolve
from langchain_core.runnables import RunnableConfig
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.base.id import uuid6
from langgraph.constants import START
from langgraph.pregel._checkpoint import put_writes_accepts_task_path

from affidavit.actors.executors.step_api import current
from affidavit.contracts.calls import ToolError
from affidavit.integrations.langgraph import thread_merge, threads, values
from affidavit.integrations.langgraph.thread_merge import OWN_CHANNELS, Channels, Conflict
from affidavit.integrations.langgraph.threads import ALL, LATEST, CheckpointEntry, Key, Thread

Saver: TypeAlias = BaseCheckpointSaver[Any]
Operation: TypeAlias = Generator[tuple[str, tuple[Any, ...], dict[str, Any]], Any, Any]
"""Yields a method's name with its arguments, and is sent the result."""

_SAVE = "affidavit_save"
"""In a checkpoint's metadata, the idempotency key of the write that saved it."""
_MERGED = "affidavit_merged"
"""There too if it holds two turns. In place of a namespace, it gives that checkpoint's id."""


def blocking(saver: Saver, operation: Operation) -> Any:
    """Carry out an operation with a checkpointer's blocking methods."""
    result = None
    while True:
        try:
            name, args, kwargs = operation.send(result)
        except StopIteration as end:
            return end.value
        result = getattr(saver, name)(*args, **kwargs)
        result = list(result) if name == "list" else result


async def awaited(saver: Saver, operation: Operation) -> Any:
    """Carry out an operation with a checkpointer's async methods."""
    result = None
    while True:
        try:
            name, args, kwargs = operation.send(result)
        except StopIteration as end:
            return end.value
        pending = getattr(saver, f"a{name}")(*args, **kwargs)
        result = [found async for found in pending] if name == "list" else await pending


def read_thread(thread: Thread, key: Key) -> Operation:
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


def checkpoints_to_save(thread: Thread) -> list[CheckpointEntry]:
    """The checkpoints to save: a subgraph's before those of the graph around it, else in order."""
    points = [
        point
        for key, point in thread.made.items()
        if key in thread.unsaved or point.enclosing & thread.unsaved
    ]
    return sorted(points, key=lambda p: (not p.namespace, -p.namespace.count("|"), p.key))


def save_thread(saver: Saver, thread: Thread, channels: Channels) -> Operation:
    """Save what the pass added. Gives, by namespace, the ids that the saver now has it under.

    What an earlier send of this call saved is not saved again, though it has other ids.
    """
    mark = {_SAVE: current().idempotency_key}
    points = yield from _with_real_secrets(thread, checkpoints_to_save(thread))
    _check_serializable(saver, thread, points)
    already_saved = yield from _already_saved(thread, mark)
    if already_saved[_MERGED]:
        return {_MERGED: already_saved[_MERGED]}
    merged, roots = None, sum(not point.namespace for point in points)
    if not 0 < roots <= len(already_saved[""]):
        merged = yield from _merged(saver, thread, channels, already_saved)
    if merged:
        points = [*(point for point in points if point.namespace), merged]
        already_saved[""].clear()
    saved_ids, saved = dict(thread.saved_ids), defaultdict[str, list[str]](list)
    skipped = set[Key]()
    for point in points:
        saved_ids.pop(point.key, None)
        if already_saved[point.namespace]:
            saved_ids[point.key] = already_saved[point.namespace].pop()
            skipped.add(point.key)
    for key in sorted(thread.unsaved.intersection(thread.read)):
        if key[0] or not merged:
            yield from _put_writes(saver, thread, key)
    for point in points:
        if point.key not in skipped and not point.enclosing & skipped:
            # Its writes go first, so that a checkpoint that is there is there whole.
            yield from _put_writes(saver, thread, point.key)
            saved_id = (
                None if point is merged else saved_ids.get((point.namespace, point.parent or ""))
            )
            # A parent that an earlier pass saved has other versions, so no channel is left out.
            versions = point.checkpoint["channel_versions"] if saved_id else point.versions
            config = _config(thread, point.namespace, saved_id or point.parent)
            yield "put", (config, point.checkpoint, {**point.metadata, **mark}, versions), {}
        saved[point.namespace].append(saved_ids.get(point.key, point.key[1]))
    if merged:
        saved[_MERGED] = saved.pop("")
    return dict(saved)


def note_saved(thread: Thread, saved: dict[str, list[str]]) -> None:
    """Bring the thread up to date with a save's result, which may come from the record."""
    for point in reversed(checkpoints_to_save(thread)):
        thread.saved_ids.pop(point.key, None)
        if (ids := saved.get(point.namespace)) and (saved_id := ids.pop()) != point.key[1]:
            thread.saved_ids[point.key] = saved_id
    thread.merged += saved.get(_MERGED, ())
    thread.saved |= thread.unsaved
    thread.unsaved.clear()


def _already_saved(thread: Thread, mark: dict[str, str]) -> Operation:
    """By namespace, the ids of the checkpoints that this same call has saved, newest first."""
    config = _config(thread, "", None)
    del config["configurable"]["checkpoint_ns"]
    found = yield "list", (config,), {"filter": mark}
    already_saved = defaultdict(list)
    for one in sorted(found, key=lambda one: one.checkpoint["id"], reverse=True):
        if one.metadata.get(_SAVE) == mark[_SAVE]:
            namespace = one.config["configurable"]["checkpoint_ns"]
            already_saved[_MERGED if one.metadata.get(_MERGED) else namespace].append(
                one.checkpoint["id"]
            )
    return already_saved


def _newest(thread: Thread, namespace: str, already_saved: dict[str, list[str]]) -> Operation:
    """The saver's newest checkpoint, and whether this run has neither read nor saved it."""
    newest = yield "get_tuple", (_config(thread, namespace, None),), {}
    known = {key[1] for key in (*thread.read, *thread.made)}
    known.update(thread.saved_ids.values(), thread.merged, already_saved[namespace])
    return newest, newest is not None and newest.checkpoint["id"] not in known


def _merged(
    saver: Saver, thread: Thread, channels: Channels, already_saved: dict[str, list[str]]
) -> Operation:
    """One checkpoint to save in place of the pass's own, if those would hide another's turn."""
    theirs, is_foreign = yield from _newest(thread, "", already_saved)
    if not (is_foreign or (theirs and thread.merged)):
        return None
    if is_foreign and thread_merge.is_unfinished(theirs.checkpoint, theirs.pending_writes):
        raise Conflict("it has yet to end, so answer its interrupt first")
    for namespace in {
        p.namespace for p in checkpoints_to_save(thread) if p.namespace and not p.enclosing
    }:
        if (yield from _newest(thread, namespace, already_saved))[1]:
            raise Conflict(f"both turns changed what subgraph {namespace!r} remembers")
    # Their turn follows whatever part of ours a cut save left.
    left = sum(not point.namespace for point in checkpoints_to_save(thread)) - len(
        already_saved[""]
    )
    line = thread.lineage()[-left - 1 :]
    found = [point for point in line if point]
    *earlier, ours = yield from _with_real_secrets(thread, found)
    before = [*earlier, ours][0].checkpoint["channel_values"] if line[0] else {}
    writes = [write for point in earlier for write in thread.as_tuple(point).pending_writes or ()]
    turn = thread_merge.Turn(before, ours.checkpoint["channel_values"], writes)
    histories = yield from _delta_histories(theirs, channels)
    state = turn.on_top_of(theirs.checkpoint["channel_values"], channels, histories)
    checkpoint = thread_merge.checkpoint_after_both(
        ours.checkpoint, theirs.checkpoint, state, saver.get_next_version
    )
    if checkpoint["id"] <= theirs.checkpoint["id"]:
        # The newest is the one with the greatest id, but tasks are named after that id.
        if thread_merge.is_unfinished(checkpoint, thread.as_tuple(ours).pending_writes):
            raise Conflict("it is newer than the interrupt that this run stopped at")
        checkpoint["id"] = str(uuid6(clock_seq=ours.metadata["step"]))
    metadata = {**ours.metadata, _MERGED: True}
    versions = checkpoint["channel_versions"]
    return CheckpointEntry("", checkpoint, metadata, theirs.checkpoint["id"], versions=versions)


def _delta_histories(found: CheckpointTuple, channels: Channels) -> Operation:
    held = found.checkpoint["channel_values"]
    names = [name for name, channel in channels.items() if isinstance(channel, DeltaChannel)]
    histories = {name: {"seed": held[name], "writes": []} for name in names if name in held}
    if missing := [name for name in names if name not in held]:
        asked = {"config": found.config, "channels": missing}
        histories.update((yield "get_delta_channel_history", (), asked))
    return histories


def _put_writes(saver: Saver, thread: Thread, key: Key) -> Operation:
    takes_path = put_writes_accepts_task_path(saver.put_writes)
    for batch in thread.batches.get(key, ()):
        path = {"task_path": batch.path} if takes_path else {}
        yield "put_writes", (_config(thread, *key), batch.writes, batch.task), path


def _with_real_secrets(thread: Thread, points: list[CheckpointEntry]) -> Operation:
    """The checkpoints with each secret that the pass read as a mask put back."""
    hidden = defaultdict[str, set[bytes]](set)
    for seen in thread.read.values():
        if threads.masked_items([seen.checkpoint["channel_values"], seen.writes]) and (
            real := (yield "get_tuple", (_config(thread, *seen.key),), {})
        ):
            hidden[seen.namespace] |= threads.hidden_secrets(seen, real)
            points = [
                evolve(
                    point, checkpoint=threads.with_secrets_restored(point.checkpoint, seen, real)
                )
                if point.namespace == seen.namespace
                else point
                for point in points
            ]
    # A mask that is left was copied from another channel, which may no longer have the secret.
    for point in (point for point in points if point.namespace in hidden):
        for channel, value in point.checkpoint["channel_values"].items():
            is_users = channel != START and not channel.startswith(OWN_CHANNELS)
            if is_users and hidden[point.namespace].intersection(threads.masked_items(value)):
                raise threads.lost_secret(channel)
    return points


def _check_serializable(saver: Saver, thread: Thread, points: list[CheckpointEntry]) -> None:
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

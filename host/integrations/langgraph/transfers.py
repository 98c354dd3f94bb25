"""What is asked of the user's checkpointer, inside the recorded calls that read and save a thread.

Each transfer is a generator of requests, so that blocking and async checkpointers share it.
"""

from collections import defaultdict
from collections.abc import Generator
from typing import Any, TypeAlias

from attrs import evolve
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.pregel._checkpoint import put_writes_accepts_task_path

from affidavit.actors.executors.access import current
from affidavit.contracts.calls import ToolError
from affidavit.integrations.langgraph import masks, values
from affidavit.integrations.langgraph.threads import ALL, LATEST, Key, Point, Thread

Saver: TypeAlias = BaseCheckpointSaver[Any]
Transfer: TypeAlias = Generator[tuple[str, tuple[Any, ...], dict[str, Any]], Any, Any]
"""Yields a method's name with its arguments, and is sent the result."""

_SAVE = "affidavit_save"
"""In a checkpoint's metadata, the idempotency key of the write that saved it."""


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


def saving(saver: Saver, thread: Thread) -> Transfer:
    """Gives, by namespace, the ids under which the saver now has the checkpoints that were due.

    What an earlier send of this call saved is not saved again, though it has other ids.
    """
    mark = {_SAVE: current().idempotency_key}
    points = yield from _with_real_secrets(thread, due(thread))
    _check_serializable(saver, thread, points)
    landed = yield from _landed(thread, mark)
    yield from _check_unmoved(thread, landed[""])
    twins, saved = dict(thread.twins), defaultdict[str, list[str]](list)
    skipped = set[Key]()
    for point in points:
        twins.pop(point.key, None)
        if landed[point.namespace]:
            twins[point.key] = landed[point.namespace].pop()
            skipped.add(point.key)
    for key in sorted(thread.unsaved.intersection(thread.read)):
        yield from _writing(saver, thread, key)
    for point in points:
        if point.key not in skipped and not point.enclosing & skipped:
            # Its writes go first, so that a checkpoint that is there is there whole.
            yield from _writing(saver, thread, point.key)
            twin = twins.get((point.namespace, point.parent or ""))
            # A twin keeps its channels' values under other versions, so none can be left out.
            versions = point.checkpoint["channel_versions"] if twin else point.versions
            config = _config(thread, point.namespace, twin or point.parent)
            yield "put", (config, point.checkpoint, {**point.metadata, **mark}, versions), {}
        saved[point.namespace].append(twins.get(point.key, point.key[1]))
    return dict(saved)


def note_saved(thread: Thread, saved: dict[str, list[str]]) -> None:
    for point in reversed(due(thread)):
        thread.twins.pop(point.key, None)
        if (ids := saved.get(point.namespace)) and (twin := ids.pop()) != point.key[1]:
            thread.twins[point.key] = twin
    thread.unsaved.clear()


def _landed(thread: Thread, mark: dict[str, str]) -> Transfer:
    """By namespace, the ids that have this mark, newest first."""
    config = _config(thread, "", None)
    del config["configurable"]["checkpoint_ns"]
    found = yield "list", (config,), {"filter": mark}
    landed = defaultdict(list)
    for one in sorted(found, key=lambda one: one.checkpoint["id"], reverse=True):
        if one.metadata.get(_SAVE) == mark[_SAVE]:
            landed[one.config["configurable"]["checkpoint_ns"]].append(one.checkpoint["id"])
    return landed


def _check_unmoved(thread: Thread, landed: list[str]) -> Transfer:
    """Saving after another's turn would hide that turn from all later ones."""
    latest = yield "get_tuple", (_config(thread, "", None),), {}
    known = {*(key[1] for key in (*thread.read, *thread.made)), *thread.twins.values(), *landed}
    if latest and latest.checkpoint["id"] not in known:
        raise ToolError(
            f"Thread {thread.id!r} was added to after this run had read it, so the run's own turn "
            "was not saved. Let one run at a time use a thread."
        )


def _writing(saver: Saver, thread: Thread, key: Key) -> Transfer:
    takes_path = put_writes_accepts_task_path(saver.put_writes)
    for batch in thread.batches.get(key, ()):
        path = {"task_path": batch.path} if takes_path else {}
        yield "put_writes", (_config(thread, *key), batch.writes, batch.task), path


def _with_real_secrets(thread: Thread, points: list[Point]) -> Transfer:
    for seen in thread.read.values():
        if masks.count([seen.checkpoint["channel_values"], seen.writes]) and (
            real := (yield "get_tuple", (_config(thread, *seen.key),), {})
        ):
            points = [
                evolve(point, checkpoint=masks.lifted(point.checkpoint, seen, real))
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

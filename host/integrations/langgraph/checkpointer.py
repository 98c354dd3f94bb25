"""What a graph in a step has in place of the user's checkpointer.

It reads through recorded calls, and keeps what the graph adds until `save`, which is one write.
"""

from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, get_checkpoint_metadata
from langgraph.checkpoint.memory import InMemorySaver

from affidavit.actors.executors.step_api import Step, refused
from affidavit.contracts.secrets.rules import MASK
from affidavit.contracts.values.codec import AnyLoaded
from affidavit.flows.tools import tool
from affidavit.integrations.frameworks.calls import WrappedCall
from affidavit.integrations.frameworks.governance import must_be_governed
from affidavit.integrations.langgraph import thread_io, values
from affidavit.integrations.langgraph.thread_io import Operation, Saver
from affidavit.integrations.langgraph.thread_merge import OWN_CHANNELS, Channels
from affidavit.integrations.langgraph.threads import (
    LATEST,
    CheckpointEntry,
    Key,
    TaskWrites,
    Thread,
    key_of,
)
from affidavit.integrations.own_tools import outside_the_plan


@outside_the_plan
@tool(effect="read", name="langgraph.read_thread", unrecorded="send", simulate=dict)
def _read(send: Callable[..., Any], /, thread: str, namespace: str, checkpoint: str) -> AnyLoaded:
    return send({})


@outside_the_plan
@tool(
    effect="write",
    name="langgraph.save_thread",
    unrecorded="send",
    idempotent=True,
    repeatable=True,
)
def _save(send: Callable[..., Any], /, thread: str, state: Any) -> dict[str, list[str]]:
    saved: dict[str, list[str]] = send({})
    return saved


TOOLS = _read, _save


class _Checkpointers(dict[int, "RecordedCheckpointer"]):
    pass


def saver_here(saver: Saver, *, governed_in_step: bool) -> Saver:
    """What a graph that has `saver` is to use here."""
    step, in_memory = Step.here(), isinstance(saver, InMemorySaver)
    if step is None or step.in_call or isinstance(saver, RecordedCheckpointer):
        return saver
    if step.has_format_1_calls:
        # Such a run has recorded no thread, so it began each pass with an empty one.
        return step.local(InMemorySaver) if step.is_replay and not in_memory else saver
    if must_be_governed("langgraph"):
        numbered = in_memory and governed_in_step
        return step.local(_Checkpointers).setdefault(
            id(saver), RecordedCheckpointer(saver, numbered=numbered)
        )
    if in_memory:
        return saver
    raise refused(
        "a checkpointer",
        "call.undeclared",
        f"This graph's {type(saver).__name__} was not used, since a replay would write to it "
        "again. List the Governance in the step's tools=[...].",
    )


class RecordedCheckpointer(BaseCheckpointSaver[Any]):
    """Stands for the user's `saver` during one pass of a step.

    With `numbered`, threads are recorded by number and not by id, since the saver may be new on
    each pass, and its threads' ids random.
    """

    def __init__(self, saver: Saver, *, numbered: bool) -> None:
        super().__init__(serde=saver.serde)
        self._original = saver  # Found by its `id`, which must not pass to another.
        self._saver, self._numbered = saver, numbered
        self._threads: dict[str, Thread] = {}

    def save(self, config: RunnableConfig, channels: Channels) -> None:
        if (thread := self._thread(config)).unsaved:
            save_thread = partial(thread_io.save_thread, self._saver, thread, channels)
            thread_io.note_saved(thread, self._blocking(_save_of(thread), save_thread))

    async def asave(self, config: RunnableConfig, channels: Channels) -> None:
        if (thread := self._thread(config)).unsaved:
            save_thread = partial(thread_io.save_thread, self._saver, thread, channels)
            thread_io.note_saved(thread, await self._awaited(_save_of(thread), save_thread))

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return _found(self._loaded(config), config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return _found(await self._aloaded(config), config)

    def list(self, config: Any, **options: Any) -> Iterator[CheckpointTuple]:
        return iter(_listed(self._loaded(config, history=True), config, **options))

    async def alist(self, config: Any, **options: Any) -> AsyncIterator[CheckpointTuple]:
        for found in _listed(await self._aloaded(config, history=True), config, **options):
            yield found

    def put(self, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> RunnableConfig:
        thread, (namespace, parent) = self._thread(config), key_of(config)
        point = CheckpointEntry(
            namespace,
            deepcopy(checkpoint),
            deepcopy(get_checkpoint_metadata(config, metadata)),
            None if parent == LATEST else parent,
            versions=dict(new_versions),
        )
        thread.add(point)
        return thread.address(*point.key)

    async def aput(
        self, config: Any, checkpoint: Any, metadata: Any, new_versions: Any
    ) -> RunnableConfig:
        return self.put(config, checkpoint, metadata, new_versions)

    def put_writes(
        self, config: Any, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        # A checkpointer keeps only an error's text, and not every error can be copied.
        kept = [(c, repr(v) if isinstance(v, BaseException) else deepcopy(v)) for c, v in writes]
        self._thread(config).add_writes(key_of(config), TaskWrites(kept, task_id, task_path))

    async def aput_writes(
        self, config: Any, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.put_writes(config, writes, task_id, task_path)

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self._saver.get_next_version(current, channel)

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        self._saver = self._original.with_allowlist(extra_allowlist)
        return self

    def _thread(self, config: RunnableConfig) -> Thread:
        name = str(config["configurable"]["thread_id"])
        label = f"#{len(self._threads) + 1}" if self._numbered else name
        return self._threads.setdefault(name, Thread(name, label, config))

    def _loaded(self, config: RunnableConfig, *, history: bool = False) -> Thread:
        thread = self._thread(config)
        while key := thread.unread(config, history=history):
            read = self._blocking(
                _read_of(thread, key), partial(thread_io.read_thread, thread, key)
            )
            if because := _learn(thread, key, read):
                Step.required("A checkpointer").stop_blocking(because)
        return thread

    async def _aloaded(self, config: RunnableConfig, *, history: bool = False) -> Thread:
        thread = self._thread(config)
        while key := thread.unread(config, history=history):
            read_thread = partial(thread_io.read_thread, thread, key)
            if because := _learn(
                thread, key, await self._awaited(_read_of(thread, key), read_thread)
            ):
                await Step.required("A checkpointer").stop(because)
        return thread

    def _blocking(self, call: WrappedCall, operation: Callable[[], Operation]) -> Any:
        if Step.required("A checkpointer").on_loop:
            raise refused(
                "a checkpointer",
                "call.on_loop",
                "A graph's thread is read and saved by recorded calls, which here would block the "
                "event loop. Await ainvoke, aget_state or aupdate_state, or use a `def` step.",
            )
        return call.blocking(lambda: thread_io.blocking(self._saver, operation()))

    async def _awaited(self, call: WrappedCall, operation: Callable[[], Operation]) -> Any:
        return await call.awaited(lambda: thread_io.awaited(self._saver, operation()))


def _read_of(thread: Thread, key: Key) -> WrappedCall:
    return WrappedCall(_read, {"thread": thread.label, "namespace": key[0], "checkpoint": key[1]})


def _save_of(thread: Thread) -> WrappedCall:
    """The call that saves a thread. It records the state, since checkpoints differ on each pass."""
    latest = thread.find(("", LATEST))
    channels = latest.checkpoint["channel_values"] if latest else {}
    state = {name: value for name, value in channels.items() if not name.startswith(OWN_CHANNELS)}
    history = [
        sorted(point.checkpoint["channel_values"].items(), key=lambda item: item[0])
        for point in reversed(thread.history(""))
    ]
    return WrappedCall(
        _save, {"thread": thread.label, "state": values.steady_state(state, history)}
    )


def _learn(thread: Thread, key: Key, recorded: Any) -> str | None:
    """Add what was read to the thread. Gives the reason to stop, if it is of another thread."""
    read = values.load(recorded)
    points = [CheckpointEntry(key[0], **fields) for fields in read.get("found", ())]
    if points and read["thread"] != thread.id and not MASK.search(read["thread"]):
        return f"The graph asked for another thread than it had as {thread.label}."
    thread.learn(key, points)
    return None


def _found(thread: Thread, config: RunnableConfig) -> CheckpointTuple | None:
    point = thread.find(key_of(config))
    return None if point is None else deepcopy(thread.as_tuple(point))


def _listed(
    thread: Thread, config: Any, filter: Any = None, before: Any = None, limit: int | None = None
) -> list[CheckpointTuple]:
    namespace, only = key_of(config)
    points = [
        point
        for point in thread.history(namespace)
        if only in (LATEST, point.key[1]) and (before is None or point.key[1] < key_of(before)[1])
        if all(point.metadata.get(name) == value for name, value in (filter or {}).items())
    ]
    return [deepcopy(thread.as_tuple(point)) for point in points[:limit]]

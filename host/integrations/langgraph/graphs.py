"""A copy of a compiled graph, of a subclass that knows when the graph starts and returns."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import aclosing, closing
from functools import cache
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph._internal._config import ensure_config
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER, INTERRUPT
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel
from langgraph.pregel._read import PregelNode
from langgraph.store.base import BaseStore, Op, PutOp, Result

from affidavit.actors.executors.step_api import Step, refused
from affidavit.integrations.langgraph.callbacks import graph_metadata
from affidavit.integrations.langgraph.checkpointer import RecordedCheckpointer, saver_here

G = TypeVar("G", bound=Pregel[Any, Any, Any, Any])


def governed_graph(graph: G, nodes: dict[str, PregelNode]) -> G:
    cls: Any = type(graph)
    if not issubclass(cls, _Governed):
        cls = _subclass(cls, in_step=Step.here() is not None)
    governed: G = object.__new__(cls)
    vars(governed).update(vars(graph), nodes=nodes)
    return governed


@cache
def _subclass(base: Any, *, in_step: bool) -> Any:
    members = {"__module__": base.__module__, "_governed_in_step": in_step}
    return type(base.__name__, (_Governed, base), members)


class _Governed:
    """Every way to run a graph ends in `stream` or `astream`, and to update it in `bulk_update`."""

    config: RunnableConfig | None
    checkpointer: Any
    channels: dict[str, Any]
    _governed_in_step: bool

    def stream(self, input: Any, config: Any = None, **kwargs: Any) -> Iterator[Any]:
        Step.required("A governed graph")
        recorded, whole = self._to_save(config)
        held: list[Any] = []
        with closing(
            self._base.stream(input, _with_graph_metadata(config, whole), **kwargs)
        ) as chunks:
            for chunk in chunks:
                if held or (recorded and _tells_of_an_interrupt(chunk)):
                    held.append(chunk)
                else:
                    yield chunk
        if recorded:
            recorded.save(whole, self.channels)
        yield from held

    async def astream(self, input: Any, config: Any = None, **kwargs: Any) -> AsyncIterator[Any]:
        Step.required("A governed graph")
        recorded, whole = self._to_save(config)
        held: list[Any] = []
        async with aclosing(
            self._base.astream(input, _with_graph_metadata(config, whole), **kwargs)
        ) as chunks:
            async for chunk in chunks:
                if held or (recorded and _tells_of_an_interrupt(chunk)):
                    held.append(chunk)
                else:
                    yield chunk
        if recorded:
            await recorded.asave(whole, self.channels)
        for chunk in held:
            yield chunk

    def bulk_update_state(self, config: Any, supersteps: Any) -> Any:
        recorded, whole = self._to_save(config)
        updated = self._base.bulk_update_state(config, supersteps)
        if recorded:
            recorded.save(whole, self.channels)
        return updated

    async def abulk_update_state(self, config: Any, supersteps: Any) -> Any:
        recorded, whole = self._to_save(config)
        updated = await self._base.abulk_update_state(config, supersteps)
        if recorded:
            await recorded.asave(whole, self.channels)
        return updated

    def _resolve_checkpointer(self, config: RunnableConfig) -> Any:
        """Swap ours in before LangGraph's own method runs, which copies the saver each time."""
        configurable = config.get("configurable", {})
        saver = configurable.get(CONFIG_KEY_CHECKPOINTER, self.checkpointer)
        if self.checkpointer is not False and isinstance(saver, BaseCheckpointSaver):
            saver = saver_here(saver, governed_in_step=self._governed_in_step)
            config = {"configurable": {**configurable, CONFIG_KEY_CHECKPOINTER: saver}}
        if isinstance(saver, RecordedCheckpointer):
            _check_channels(self.channels)
        return self._base._resolve_checkpointer(config)

    def _defaults(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple(map(_guarded, self._base._defaults(*args, **kwargs)))

    def _to_save(self, config: Any) -> tuple[RecordedCheckpointer | None, RunnableConfig]:
        """The checkpointer to save when the graph returns, and the whole config.

        A subgraph has none to save, since it inherits that of the graph around it.
        """
        whole = ensure_config(self.config, config)
        saver = self._resolve_checkpointer(whole)
        is_inherited = saver is whole["configurable"].get(CONFIG_KEY_CHECKPOINTER)
        if isinstance(saver, RecordedCheckpointer) and not is_inherited:
            return saver, whole
        return None, whole

    @property
    def _base(self) -> Any:
        return super()


def _with_graph_metadata(config: RunnableConfig | None, whole: RunnableConfig) -> RunnableConfig:
    return {**(config or {}), "metadata": graph_metadata(whole["metadata"])}


def _guarded(part: Any) -> Any:
    is_bare = isinstance(part, BaseStore) and not isinstance(part, GuardedStore)
    return GuardedStore(part) if is_bare else part


def _tells_of_an_interrupt(chunk: Any) -> bool:
    """A reader often stops there, so such a chunk waits until the thread is saved."""
    match chunk:
        case tuple((*_, last)):
            return _tells_of_an_interrupt(last)
        case {"type": str(), "ns": tuple(), "data": data, **rest}:
            return bool(rest.get("interrupts")) or _tells_of_an_interrupt(data)
    return isinstance(chunk, dict) and INTERRUPT in chunk


def _check_channels(channels: dict[str, Any]) -> None:
    for name, channel in channels.items():
        if isinstance(channel, TranscriptChannel):
            raise refused(
                "a checkpointer",
                "value.unsupported",
                f"Channel {name!r} is a TranscriptChannel, whose entries can't be recorded. Use "
                "add_messages or a DeltaChannel.",
            )


class GuardedStore(BaseStore):
    """The graph's store, which refuses a write from a node's own code."""

    def __init__(self, store: BaseStore) -> None:
        self._store = store
        self.supports_ttl, self.ttl_config = store.supports_ttl, store.ttl_config

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_store"), name)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return self._store.batch(_checked(list(ops)))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await self._store.abatch(_checked(list(ops)))


def _checked(ops: list[Op]) -> list[Op]:
    step = Step.here()
    if step is None or step.in_call or (step.has_format_1_calls and not step.is_replay):
        return ops
    if any(isinstance(op, PutOp) for op in ops):
        raise refused(
            "a store",
            "call.ungoverned",
            "A node's own code can't write to the graph's store, since each resume and replay "
            "would write again. Put or delete inside a write tool.",
        )
    return ops

"""Keeping LangGraph from running a node again once that node has begun a write.

A retry policy, and the answer to an `interrupt`, start a node again from its top within one pass.
To the runtime, the writes that it then makes would be new ones.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast
from uuid import UUID

from attrs import define, field
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal._runnable import RunnableCallable
from langgraph.errors import GraphBubbleUp
from langgraph.pregel._write import ChannelWrite

from affidavit.actors.executors.step_api import Step
from affidavit.contracts.refusals import Refusal
from affidavit.integrations.langgraph.callbacks import watching_node


@define
class _Writes:
    """What one of LangGraph's tasks has begun, over all its tries."""

    tools: list[str] = field(factory=list)
    error: Exception | None = None
    inner_tries: dict[str, int] = field(factory=dict)
    """For each task inside it that wrote, such as an `@task`, the try that did."""
    before_chain: dict[UUID, int] = field(factory=dict)
    """For each runnable inside it, how many writes had been begun when it started."""

    def note(self, tool: str) -> None:
        task, attempt = _task_and_try(var_child_runnable_config.get())
        if self.inner_tries.setdefault(task, attempt) != attempt:
            raise _repeat(f"Task {task.rpartition('|')[2].partition(':')[0]!r}", tool)
        self.tools.append(tool)

    def note_chain(self, chain: UUID, retried_by: UUID | None) -> None:
        self.before_chain[chain] = len(self.tools)
        if retried_by is not None and (since := self.tools[self.before_chain.get(retried_by, 0) :]):
            raise _repeat("A runnable under with_retry", since[0])


class _Tasks(dict[str, _Writes]):
    pass


class GovernedNode(Runnable[Any, Any]):
    def __init__(self, name: str, bound: Runnable[Any, Any]) -> None:
        self.name: str = name
        self.bound = bound

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with _watching(self.name, config, from_the_top=True):
            return self.bound.invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with _watching(self.name, config, from_the_top=True):
            return await self.bound.ainvoke(input, config, **kwargs)


def governed_writer(node: str, writer: Runnable[Any, Any]) -> Runnable[Any, Any]:
    """A conditional edge runs after its node as part of the same task, and can make calls too."""
    if isinstance(writer, ChannelWrite) or not isinstance(writer, RunnableCallable):
        return writer
    route, aroute = cast(Any, writer.func), cast(Any, writer.afunc)

    def func(input: Any, **kwargs: Any) -> Any:
        with _watching(node, kwargs.get("config"), from_the_top=False):
            return route(input, **kwargs)

    async def afunc(input: Any, **kwargs: Any) -> Any:
        with _watching(node, kwargs.get("config"), from_the_top=False):
            return await aroute(input, **kwargs)

    edge = copy.copy(writer)
    edge.func, edge.afunc = func, afunc
    return edge


@contextmanager
def _watching(node: str, config: RunnableConfig | None, *, from_the_top: bool) -> Iterator[None]:
    if not from_the_top and Step.here() is None:  # `update_state` follows edges too.
        yield
        return
    step = Step.required(f"Node {node!r} of a governed graph")
    task, _ = _task_and_try(config)
    writes = step.local(_Tasks).setdefault(task, _Writes())
    if from_the_top and writes.tools:
        raise writes.error or _repeat(f"Node {node!r}", writes.tools[0])
    metadata = (config or {}).get("metadata", {})
    try:
        with step.watching_writes(writes.note), watching_node(writes.note_chain, metadata):
            yield
    except Exception as error:
        if writes.tools and not isinstance(error, GraphBubbleUp):
            error.add_note(f"Node {node!r} is not retried: it had called {writes.tools[0]}.")
            writes.error = error
        raise


def _task_and_try(config: RunnableConfig | None) -> tuple[str, int]:
    configurable = (config or {}).get("configurable", {})
    info = getattr(configurable.get("__pregel_runtime"), "execution_info", None)
    return configurable.get("checkpoint_ns", ""), info.node_attempt if info else 1


def _repeat(what: str, tool: str) -> Refusal:
    return Refusal(
        "call.repeated",
        f"{what} was started again after it had called {tool}, and would repeat that write. Give "
        "the write a node of its own, with retry= or approval= on the tool itself.",
    )

"""LangChain callbacks that refuse the tool, chat model or graph that the user forgot to govern."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook
from langgraph._internal._constants import PULL

from affidavit.actors.executors.step_api import Step, refused
from affidavit.integrations.frameworks.governance import in_a_call, must_be_governed, ungoverned

MARK = "affidavit_governed"
"""In the metadata of a governed tool or model. Their own metadata is not inherited."""
_THREAD, _DEPTH = "__affidavit_thread", "__affidavit_depth"
"""In the metadata of a governed graph, and so of all that runs in it.

A graph that a node runs is a subgraph, watched as part of that node, unless it has another thread.
"""

Metadata = Mapping[str, Any]
OnChain = Callable[[UUID, UUID | None], None]
"""Told of each runnable that starts, and of the `with_retry` that is trying it again, if one is."""


class _Handler(BaseCallbackHandler):
    raise_error = True
    run_inline = True

    def __init__(self, on_chain: OnChain, node: Metadata) -> None:
        self._on_chain, self._node = on_chain, node

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        metadata, tags = kwargs.get("metadata") or {}, kwargs.get("tags") or ()
        if _is_ungoverned_graph(metadata, tags, self._node) and must_be_governed("langgraph"):
            raise ungoverned(
                "a graph",
                f"{kwargs.get('name')!r} is, or is in, a graph that isn't governed, so it was not "
                "run. Call the copy that Governance.graph(...) returns.",
            )
        retried = any(tag.startswith("retry:attempt:") for tag in tags)
        self._on_chain(run_id, kwargs.get("parent_run_id") if retried else None)

    def on_tool_start(self, serialized: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if not in_a_call():  # It is covered by the effect of the tool around it.
            _check(f"Tool {serialized.get('name')!r}", "tools([...])", kwargs)

    def on_chat_model_start(self, serialized: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        _check(f"Chat model {serialized.get('name')!r}", "model(...)", kwargs)

    def on_llm_start(self, serialized: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        _check(f"Model {serialized.get('name')!r}", "model(...), as a chat model", kwargs)

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        if step := Step.here():
            for choice in (choice for choices in response.generations for choice in choices):
                for call in getattr(getattr(choice, "message", None), "tool_calls", ()):
                    step.local(_IdUses)[_task(), call["name"], call["id"]] += 1


class _IdUses(Counter[Hashable]):
    """By task, how often a model has used each tool call's id, as it may in a node's loop."""


class _Hook:
    """LangChain adds what `get` returns to the handlers of every call, even one with no config."""

    _outside_nodes = _Handler(lambda chain, retried_by: None, {})

    def get(self) -> _Handler | None:
        return _node_handler.get() or (
            self._outside_nodes if must_be_governed("langgraph") else None
        )


_node_handler: ContextVar[_Handler | None] = ContextVar("affidavit_node_handler", default=None)
register_configure_hook(cast(Any, _Hook()), inheritable=True)


@contextmanager
def watching_node(on_chain: OnChain, node: Metadata) -> Iterator[None]:
    token = _node_handler.set(_Handler(on_chain, node))
    try:
        yield
    finally:
        _node_handler.reset(token)


def graph_metadata(metadata: Metadata) -> dict[str, Any]:
    """The metadata for a governed graph that is about to start."""
    thread = str(metadata.get("thread_id"))
    return {**metadata, _THREAD: thread, _DEPTH: metadata.get(_DEPTH, 0) + 1}


def request_key(tool: str, call_id: str) -> Hashable:
    """Tells the request that is being answered here from all others of the step."""
    request = _task(), tool, call_id
    return request, Step.required(f"Tool {tool!r}").local(_IdUses)[request]


def _task() -> str:
    config = var_child_runnable_config.get() or {}
    return str(config.get("configurable", {}).get("checkpoint_ns", ""))


def check_graph_is_governed(what: str) -> None:
    config = var_child_runnable_config.get() or {}
    in_graph = "langgraph_node" in config.get("metadata", {})
    if in_graph and _node_handler.get() is None and not in_a_call():
        raise refused(
            "a model or tool",
            "call.ungoverned",
            f"{what} was called by a graph that isn't governed, whose tools and retries could "
            "repeat a write. Run the copy that Governance.graph(...) returns.",
        )


def _is_ungoverned_graph(metadata: Metadata, tags: Sequence[str], node: Metadata) -> bool:
    """`metadata` is that of a runnable that starts, and `node` of the governed node around it."""
    if "ls_integration" not in metadata:
        return False
    if metadata.get(_THREAD) != str(metadata.get("thread_id")):
        return True
    if in_a_call():  # Its tools would go unseen here, so not even a subgraph may run.
        is_node = any(tag.startswith("graph:step:") for tag in tags)
        return (
            is_node and PULL in metadata["langgraph_path"] and metadata[_DEPTH] == node.get(_DEPTH)
        )
    # Given a thread of its own, it may inherit its caller's id here. Its first node then shows it.
    task = metadata.get("langgraph_checkpoint_ns", "|")
    return (
        "|" not in task
        and PULL in metadata["langgraph_path"]
        and metadata[_DEPTH] == node.get(_DEPTH)
        and task != node["langgraph_checkpoint_ns"]
    )


def _check(what: str, remedy: str, kwargs: dict[str, Any]) -> None:
    is_governed = (kwargs.get("metadata") or {}).get(MARK)
    if not is_governed and (not in_a_call() or must_be_governed("langgraph")):
        raise ungoverned(
            "a model or tool",
            f"{what} isn't governed, so it was not run. Call the copy that Governance.{remedy} "
            "returns.",
        )

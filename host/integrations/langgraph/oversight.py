"""Refusing the tool, chat model or graph that the user forgot to govern."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook

from affidavit.actors.executors.access import Step, refused

MARK = "affidavit_governed"
"""In the metadata of a governed tool or model. Their own metadata is not inherited."""

OnChain = Callable[[UUID, UUID | None], None]
"""Told of each runnable that starts, and of the `with_retry` that is trying it again, if one is."""


class _Lookout(BaseCallbackHandler):
    raise_error = True
    run_inline = True

    def __init__(self, on_chain: OnChain) -> None:
        self._on_chain = on_chain

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        retried = any(tag.startswith("retry:attempt:") for tag in kwargs.get("tags") or ())
        self._on_chain(run_id, kwargs.get("parent_run_id") if retried else None)

    def on_tool_start(self, serialized: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        _check(f"Tool {serialized.get('name')!r}", "tools([...])", kwargs)

    def on_chat_model_start(self, serialized: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        _check(f"Chat model {serialized.get('name')!r}", "model(...)", kwargs)

    def on_llm_start(self, serialized: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        _check(f"Model {serialized.get('name')!r}", "model(...), as a chat model", kwargs)


_lookout: ContextVar[_Lookout | None] = ContextVar("affidavit_lookout", default=None)
# LangChain adds the variable's handler, if it has one, to every call: also to one given no config.
register_configure_hook(_lookout, inheritable=True)


@contextmanager
def looking_out(on_chain: OnChain) -> Iterator[None]:
    token = _lookout.set(_Lookout(on_chain))
    try:
        yield
    finally:
        _lookout.reset(token)


def check_graph_is_governed(what: str) -> None:
    config = var_child_runnable_config.get() or {}
    in_graph = "langgraph_node" in config.get("metadata", {})
    if in_graph and _lookout.get() is None and not _in_a_call():
        raise refused(
            "a model or tool",
            "call.ungoverned",
            f"{what} was called by a graph that isn't governed, whose tools and retries could "
            "repeat a write. Run the copy that Governance.graph(...) returns.",
        )


def _in_a_call() -> bool:
    step = Step.here()
    return step is not None and step.in_call


def _check(what: str, remedy: str, kwargs: dict[str, Any]) -> None:
    # What a recorded call does inside itself is covered by its own effect and cost.
    if not (kwargs.get("metadata") or {}).get(MARK) and not _in_a_call():
        raise refused(
            "a model or tool",
            "call.ungoverned",
            f"{what} isn't governed, so it was not run. Call the copy that Governance.{remedy} "
            "returns.",
        )

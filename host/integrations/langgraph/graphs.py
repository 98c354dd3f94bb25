"""A copy of a compiled graph, of a subclass that knows when the graph starts and returns."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from functools import cache
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph._internal._config import ensure_config
from langgraph.pregel import Pregel
from langgraph.pregel._read import PregelNode

from affidavit.integrations.langgraph.oversight import marked

G = TypeVar("G", bound=Pregel[Any, Any, Any, Any])


def governed_graph(graph: G, nodes: dict[str, PregelNode]) -> G:
    cls: Any = type(graph)
    governed: G = object.__new__(cls if issubclass(cls, _Governed) else _subclass(cls))
    vars(governed).update(vars(graph), nodes=nodes)
    return governed


@cache
def _subclass(base: Any) -> Any:
    return type(base.__name__, (_Governed, base), {"__module__": base.__module__})


class _Governed:
    """Every way to run a graph ends in `stream` or `astream`."""

    config: RunnableConfig | None

    def stream(self, input: Any, config: Any = None, **kwargs: Any) -> Iterator[Any]:
        yield from self._base.stream(input, self._marked(config), **kwargs)

    async def astream(self, input: Any, config: Any = None, **kwargs: Any) -> AsyncIterator[Any]:
        async with aclosing(self._base.astream(input, self._marked(config), **kwargs)) as chunks:
            async for chunk in chunks:
                yield chunk

    @property
    def _base(self) -> Any:
        return super()

    def _marked(self, config: RunnableConfig | None) -> RunnableConfig:
        metadata = ensure_config(self.config, config)["metadata"]
        return {**(config or {}), "metadata": marked(metadata)}

"""A blocking runtime that runs each flow on the event loop that its code points to."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from affidavit.flows.backends import default_backend
from affidavit.flows.flow import Flow
from affidavit.runtime.startup import StorePath
from affidavit.runtime.sync import SyncRuntime, open_sync_runtime


def _on_its_loop(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def call(self: "_TwoLoops", /, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        each = (one for arg in given for one in (arg if isinstance(arg, list | tuple) else [arg]))
        backend = default_backend(*(one for one in each if isinstance(one, Flow)))
        return method(self._on_asyncio() if backend == "asyncio" else self, *args, **kwargs)

    return call


class _TwoLoops(SyncRuntime):
    """The runtime on trio, which hands asyncio's flows to a second one on the same store."""

    def __init__(self, on_trio: SyncRuntime, on_asyncio: Callable[[], SyncRuntime]) -> None:
        super().__init__(on_trio._portal, on_trio._runtime)
        self._on_trio, self._on_asyncio = on_trio, on_asyncio

    def for_tenant(self, tenant: str) -> Self:
        on_trio = self._on_trio.for_tenant(tenant)
        return type(self)(on_trio, lambda: self._on_asyncio().for_tenant(tenant))

    run = _on_its_loop(SyncRuntime.run)
    start = _on_its_loop(SyncRuntime.start)
    resume = _on_its_loop(SyncRuntime.resume)
    start_resume = _on_its_loop(SyncRuntime.start_resume)
    resume_all = _on_its_loop(SyncRuntime.resume_all)
    upgrade = _on_its_loop(SyncRuntime.upgrade)
    fork = _on_its_loop(SyncRuntime.fork)
    replay = _on_its_loop(SyncRuntime.replay)
    replay_all = _on_its_loop(SyncRuntime.replay_all)
    experiment = _on_its_loop(SyncRuntime.experiment)
    observe = _on_its_loop(SyncRuntime.observe)
    observe_all = _on_its_loop(SyncRuntime.observe_all)
    observe_file = _on_its_loop(SyncRuntime.observe_file)


@contextmanager
def open_on_either_loop(store: StorePath) -> Iterator[SyncRuntime]:
    """The runtime on asyncio is opened when a flow first needs it."""
    with ExitStack() as opened:
        lock = threading.Lock()

        @functools.cache
        def second() -> SyncRuntime:
            return opened.enter_context(open_sync_runtime(store, backend="asyncio"))

        def on_asyncio() -> SyncRuntime:
            with lock:
                return second()

        yield _TwoLoops(opened.enter_context(open_sync_runtime(store, backend="trio")), on_asyncio)

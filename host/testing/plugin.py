"""The pytest plugin. It adds fixtures, all named `affidavit_...`, and nothing else.

Every run of pytest imports it, so it loads the runtime only when a fixture is used.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import pytest
from attrs import evolve

import affidavit as af
from affidavit.testing import CrashReport, check_recovery, check_replay

__all__ = [
    "affidavit_backend",
    "affidavit_crashes",
    "affidavit_replays",
    "affidavit_runtime",
    "affidavit_simulate",
    "affidavit_store",
    "affidavit_sync_runtime",
]

P = ParamSpec("P")
R = TypeVar("R")


@pytest.fixture
def affidavit_backend() -> str:
    """The event loop under the blocking fixtures. Override it to return "asyncio"."""
    return "trio"


@pytest.fixture
def affidavit_store(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The folder of this test's own store."""
    return tmp_path_factory.mktemp("affidavit") / "store"


@pytest.fixture
async def affidavit_runtime(anyio_backend: Any, affidavit_store: Path) -> AsyncIterator[af.Runtime]:
    """An af.Runtime on a temporary store, for tests marked `anyio`."""
    async with af.open_runtime(affidavit_store) as runtime:
        yield runtime


@pytest.fixture
def affidavit_sync_runtime(
    affidavit_backend: str, affidavit_store: Path
) -> Iterator[af.SyncRuntime]:
    """An af.SyncRuntime on a temporary store."""
    with af.open_sync_runtime(affidavit_store, backend=affidavit_backend) as runtime:
        yield runtime


@pytest.fixture
def affidavit_simulate(affidavit_sync_runtime: af.SyncRuntime) -> Callable[..., af.Trace]:
    """`(flow, inputs, simulators)`: the trace of a dry run, in which no tool executes."""

    def simulate(
        flow: af.Flow,
        inputs: Mapping[str, Any] | None = None,
        simulators: Mapping[Any, Any] | None = None,
    ) -> af.Trace:
        run = affidavit_sync_runtime.run(flow, inputs, mode="dry-run", simulators=simulators)
        return evolve(affidavit_sync_runtime.trace(run.id), run=run)

    return simulate


@pytest.fixture
def affidavit_replays(affidavit_backend: str) -> Callable[..., af.ReplayReport]:
    """`(packet, flow)`: fails unless the flow still replays the packet's run."""
    return _blocking(check_replay, affidavit_backend)


@pytest.fixture
def affidavit_crashes(affidavit_backend: str) -> Callable[..., CrashReport]:
    """`(flow, inputs, reset=, world=)`: fails unless the flow recovers from every crash."""
    return _blocking(check_recovery, affidavit_backend)


def _blocking(check: Callable[P, Awaitable[R]], backend: str) -> Callable[P, R]:
    from affidavit.running.portal import run_to_end

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        __tracebackhide__ = True
        try:
            return run_to_end(lambda: check(*args, **kwargs), backend)
        except AssertionError as failure:
            # The report says it all, and the event loop's frames would bury it.
            raise failure.with_traceback(None) from None

    return call

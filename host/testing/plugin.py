"""The pytest plugin. It adds fixtures, all named `affidavit_...`, and nothing else.

Every run of pytest imports it, so it loads the runtime only when a fixture is used.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pytest
from attrs import evolve

import affidavit as af
from affidavit.flows.backends import default_backend, default_backend_of_factory
from affidavit.testing import CrashReport, check_experiment, check_recovery, check_replay

__all__ = [
    "affidavit_backend",
    "affidavit_crashes",
    "affidavit_experiment",
    "affidavit_replays",
    "affidavit_runtime",
    "affidavit_simulate",
    "affidavit_store",
    "affidavit_sync_runtime",
]

R = TypeVar("R")


class _Default(str):
    """A backend that no one chose, so a fixture that is given a flow may take another."""


@pytest.fixture
def affidavit_backend() -> str:
    """The event loop under the blocking fixtures: by default, what each flow points to.

    Override it to return "asyncio" or "trio", and all of them use that.
    """
    return _Default("trio")


@pytest.fixture
def affidavit_store(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The folder of this test's own store. Override it to give a PostgreSQL URL."""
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
    from affidavit.testing.flow_loops import open_on_either_loop

    with (
        open_on_either_loop(affidavit_store)
        if isinstance(affidavit_backend, _Default)
        else af.open_sync_runtime(affidavit_store, backend=affidavit_backend)
    ) as runtime:
        yield runtime


@pytest.fixture
def affidavit_simulate(affidavit_sync_runtime: af.SyncRuntime) -> Callable[..., af.Trace]:
    """`(flow, inputs, simulators)`: the trace of a dry run, in which no tool executes."""
    runtime = affidavit_sync_runtime

    def simulate(
        flow: af.Flow,
        inputs: Mapping[str, Any] | None = None,
        simulators: Mapping[Any, Any] | None = None,
        session: str | None = None,
    ) -> af.Trace:
        run = runtime.run(flow, inputs, session=session, mode="dry-run", simulators=simulators)
        return evolve(runtime.trace(run.id), run=run)

    return simulate


@pytest.fixture
def affidavit_replays(affidavit_backend: str) -> Callable[..., af.ReplayReport]:
    """`(packet, flow)`: fails unless the flow still replays the packet's run."""
    from affidavit.offline import recorded_backend

    def replays(packet: str | Path, flow: af.Flow, **options: Any) -> af.ReplayReport:
        __tracebackhide__ = True
        backend = affidavit_backend
        if isinstance(backend, _Default):
            reading = {name: options[name] for name in ("key", "max_bytes") if name in options}
            backend = recorded_backend(packet, **reading) or default_backend(flow)
        return _checked(partial(check_replay, packet, flow, **options), backend)

    return replays


@pytest.fixture
def affidavit_experiment(affidavit_backend: str) -> Callable[..., af.ExperimentReport]:
    """`(store, flow, budget=)`: fails unless the flow would have acted as the store's runs did."""
    from affidavit.storage.addresses import place_of

    def experiment(store: str | Path, flow: af.Flow, **options: Any) -> af.ExperimentReport:
        __tracebackhide__ = True
        backend = affidavit_backend
        if isinstance(backend, _Default):
            backend = default_backend(flow, *filter(None, [options.get("baseline")]))
        # pytest prints the arguments in a traceback, and an address shows no password.
        return _checked(partial(check_experiment, place_of(store), flow, **options), backend)

    return experiment


@pytest.fixture
def affidavit_crashes(affidavit_backend: str) -> Callable[..., CrashReport]:
    """`(flow, inputs, reset=, world=)`: fails unless the flow recovers from every crash."""

    def crashes(flow: af.Flow | Callable[[], af.Flow], *args: Any, **options: Any) -> CrashReport:
        __tracebackhide__ = True
        backend = affidavit_backend
        if isinstance(backend, _Default):
            backend = _backend_of_factory(flow) if callable(flow) else default_backend(flow)
        return _checked(partial(check_recovery, flow, *args, **options), backend)

    return crashes


def _backend_of_factory(make_flow: Callable[[], af.Flow]) -> str:
    """Only the flow shows that it lists a `Governance`. Making one may itself need a loop."""

    async def of_its_flow() -> str:
        return default_backend(make_flow())

    if default_backend_of_factory(make_flow) == "asyncio":
        return "asyncio"
    return _checked(of_its_flow, "trio")


def _checked(check: Callable[[], Awaitable[R]], backend: str) -> R:
    from affidavit.runtime.portal import run_to_end

    __tracebackhide__ = True
    try:
        return run_to_end(check, backend)
    except AssertionError as failure:
        # The report says it all, and the event loop's frames would bury it.
        raise failure.with_traceback(None) from None

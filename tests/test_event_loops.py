"""What the other tests rely on: who runs them, and that virtual time waits for threads."""

import asyncio
import time
from datetime import timedelta

import anyio
import pytest
import sniffio
import trio
from pytest_trio.plugin import canary

import affidavit as af
from affidavit.storage.local.store import FolderStore
from tests.event_loops import in_virtual_time, on_trio

pytestmark = pytest.mark.anyio


def runner():
    """The event loop, and whether pytest-trio started the current task."""
    return sniffio.current_async_library(), canary.get(None) is not None


@pytest.fixture
async def runner_of_fixture():
    yield runner()


async def test_pytest_trio_runs_the_trio_case_and_its_fixtures(anyio_backend, runner_of_fixture):
    assert runner() == runner_of_fixture == (anyio_backend, anyio_backend == "trio")


class TestWhereAFixtureChoosesTrio:
    @pytest.fixture
    def anyio_backend(self):
        return "trio"

    async def test_pytest_trio_runs_that_too(self, runner_of_fixture):
        assert runner() == runner_of_fixture == ("trio", True)


@on_trio
@in_virtual_time
async def test_the_virtual_clock_of_trio_is_pytest_trios(virtual_time, request):
    assert trio.lowlevel.current_clock() is virtual_time
    assert request.getfixturevalue("autojump_clock") is virtual_time


@in_virtual_time
async def test_a_run_takes_exactly_the_virtual_time_that_it_sleeps(store, monkeypatch):
    def slowly(work):
        def slow(*args, **kwargs):
            time.sleep(0.02)  # The loop is idle meanwhile, with a deadline to jump to.
            return work(*args, **kwargs)

        return slow

    monkeypatch.setattr(FolderStore, "open", slowly(FolderStore.open))
    monkeypatch.setattr(FolderStore, "entries", slowly(FolderStore.entries))
    flow = af.Flow("nap")
    flow.step(lambda: slowly(int)(), id="in_a_thread")

    @flow.step(needs=["in_a_thread"])
    async def nap(ctx: af.Context) -> float:
        if sniffio.current_async_library() == "asyncio":
            await asyncio.to_thread(slowly(int))
        began = ctx.now()
        await anyio.sleep(3600)
        return (ctx.now() - began) / timedelta(hours=1)

    with anyio.fail_after(3601):
        async with af.open_runtime(store) as runtime:
            run = await runtime.run(flow)
            await runtime.trace(run.id)
    assert (run.outputs["nap"], anyio.current_time()) == (1, pytest.approx(3600, abs=0.1))

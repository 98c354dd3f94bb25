"""What no one waits for still reaches the disk, and can't pile up on the way."""

import os
import threading

import anyio
import pytest

import affidavit as af
from affidavit.storage.local.store import FolderStore
from tests.event_loops import in_virtual_time


@pytest.fixture
def anyio_backend():
    return "trio"


def reading_then(go_on):
    """A flow whose step leaves a read's events behind, which nothing waits to see synced."""
    flow = af.Flow("reading")

    @af.tool(effect="read")
    async def look() -> None: ...

    @flow.step(tools=[look])
    async def work() -> None:
        await anyio.sleep(60)
        await look()
        await go_on()

    return flow


@in_virtual_time
@pytest.mark.folder_only
async def test_events_that_no_one_waits_for_are_synced_within_50_ms(
    store, monkeypatch, virtual_time
):
    syncs, times = [], []
    sync, now = os.fdatasync, virtual_time.current_time
    monkeypatch.setattr(os, "fdatasync", lambda fd: syncs.append(now()) or sync(fd))

    async def linger():
        times.append(anyio.current_time())
        await anyio.sleep(60)

    async with af.open_runtime(store) as runtime:
        await runtime.run(reading_then(linger))
    [read_at] = times
    assert 0 < min(at for at in syncs if at >= read_at) - read_at <= 0.05


@in_virtual_time
@pytest.mark.folder_only
async def test_an_idle_store_flushes_its_journal_without_being_read(store, monkeypatch):
    flushed, seen = [], []
    flush = FolderStore.flush_journal
    monkeypatch.setattr(
        FolderStore,
        "flush_journal",
        lambda self: flushed.append(self.unflushed_rows) or flush(self),
    )

    async def linger():
        flushed.clear()
        await anyio.sleep(60)
        seen.extend(flushed)

    async with af.open_runtime(store) as runtime:
        await runtime.run(reading_then(linger))
    assert len(seen) == 1 and seen[0] > 0


@pytest.mark.anyio
async def test_a_slow_payload_store_holds_back_the_step_that_fills_it(store, tmp_path):
    stalled, released, made = threading.Event(), threading.Event(), []

    class Slow(af.FolderPayloadStore):
        def put(self, tenant, blobs):
            if sum(map(len, blobs.values())) > 100_000:
                stalled.set()
                released.wait(30)
            super().put(tenant, blobs)

    flow, begun = af.Flow("filling"), anyio.Event()

    @flow.step
    async def fill(ctx: af.Context) -> None:
        await begun.wait()
        for _ in range(8):
            made.append(await ctx.artifact(os.urandom(150_000).hex()))

    async with af.open_runtime(store, payload_store=Slow(tmp_path / "blobs")) as runtime:
        run = await runtime.start(flow)
        begun.set()
        try:
            assert await anyio.to_thread.run_sync(stalled.wait, 30)
            await anyio.wait_all_tasks_blocked()
            assert made == []
        finally:
            released.set()
        assert ((await runtime.wait(run.id)).status, len(made)) == ("accepted", 8)

"""Neither a checkpoint nor a slow disk holds up more than it has to."""

import threading

import anyio
import pytest

import affidavit as af
from affidavit.actors.store import thread as store_thread
from affidavit.storage.local.store import FolderStore


@pytest.mark.anyio
@pytest.mark.folder_only
async def test_a_listing_waits_for_a_checkpoint_and_runs_go_on_meanwhile(runtime, monkeypatch):
    flow, listed = af.Flow("one"), []
    flow.step(lambda: 1, id="only")

    async def list_runs():
        listed.extend(run.id for run in await runtime.runs())

    async with anyio.create_task_group() as tasks:
        with monkeypatch.context() as patch:
            patch.setattr(FolderStore, "is_busy", True)
            tasks.start_soon(list_runs)
            await anyio.wait_all_tasks_blocked()
            assert (await runtime.run(flow, run_id="meanwhile")).status == "accepted"
            assert (await runtime.get("meanwhile")).outputs == {"only": 1}
            assert listed == []
    assert listed == ["meanwhile"]


@pytest.mark.anyio
async def test_syncs_stay_on_the_loop_while_they_are_fast_on_average(monkeypatch):
    thread, loop_thread = store_thread.StoreThread(blocking=True), threading.current_thread()
    monkeypatch.setattr(store_thread, "_seconds_taken", lambda work: work())

    async def on_the_loop(*milliseconds):
        places = []

        def sync():
            places.append(threading.current_thread() is loop_thread)
            return milliseconds[len(places) - 1] / 1000

        for _ in milliseconds:
            await thread.call_inline_if_fast(sync)
        return places

    try:
        assert not any(await on_the_loop(3, 3, 3))
        assert all((await on_the_loop(*[0.2] * 30))[15:])
        assert all(await on_the_loop(3, 0.2, 0.2))
        assert await on_the_loop(50, 0.2, 0.2) == [True, False, False]
    finally:
        thread.close()

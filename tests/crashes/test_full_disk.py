"""A full disk gives a clear error, and the run resumes once there is room."""

import errno
import os
import subprocess
from contextlib import suppress

import pytest

import affidavit as af
from affidavit.storage.disk import Disk

pytestmark = pytest.mark.anyio

WRITES = 12


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    try:
        command = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder]
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("mounting a tmpfs is not permitted here")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with (disk / "ballast").open("ab", buffering=0) as ballast, suppress(OSError):
        while True:
            ballast.write(bytes(65536))


def paying_flow(world, run_out_of_room, receipt_bytes):
    """The disk fills during the fourth write."""

    def look_up(n: int):
        return af.Happened("found") if n in world else af.NotHappened()

    @af.tool(effect="write", reconcile=look_up, once_per=lambda n: f"payment {n}")
    async def pay(n: int) -> str:
        world.append(n)
        if n == 3:
            run_out_of_room()
        return os.urandom(receipt_bytes // 2).hex()

    flow = af.Flow("payments")

    @flow.step(tools=[pay])
    async def payments() -> int:
        return len([await pay(n) for n in range(WRITES)])

    return flow


async def run_into_the_full_disk(store, flow):
    with pytest.raises(af.Refusal) as refused:
        async with af.open_runtime(store) as runtime:
            await runtime.run(flow, run_id="pay")
    assert refused.value.code == "store.full"
    assert str(store) in refused.value.message and "resume" in refused.value.message


async def resume_with_room(store, flow, world):
    async with af.open_runtime(store) as runtime:
        run = await runtime.resume("pay", flow)
        assert (run.status, world) == ("accepted", list(range(WRITES)))
        assert (await runtime.audit()).problems == ()


@pytest.mark.parametrize("receipt_bytes", [10, 100_000], ids=["at close", "mid-run"])
async def test_a_run_resumes_once_a_really_full_disk_has_room(small_disk, tmp_path, receipt_bytes):
    store, world = small_disk / "store", []
    flow = paying_flow(world, lambda: fill(small_disk), receipt_bytes)
    await run_into_the_full_disk(store, flow)
    sent = list(world)
    await run_into_the_full_disk(store, flow)
    assert world == sent
    async with af.open_runtime(store) as runtime:
        [run] = await runtime.runs()
        receipts = [call for call in (await runtime.trace(run.id)).steps[0].calls if call.result]
        assert len(receipts) >= 3 and runtime.damage is None
        assert (await runtime.sql("SELECT count(*) FROM calls")).rows == ((len(sent),),)
        assert (await runtime.audit()).problems == ()
        backup = await runtime.backup(tmp_path / "copy")
    async with af.open_runtime(backup.path) as runtime:
        assert (await runtime.audit(backup.head)).problems == ()
        assert (await runtime.spending()).total.calls == len(sent)
        await runtime.confirm_restore(by="ops")
        again = await runtime.run(flow)
        assert world == sent and (await runtime.trace(again.id)).steps[0].calls[0].reused
    (small_disk / "ballast").unlink()
    await resume_with_room(store, flow, world)


@pytest.mark.parametrize("room_bytes", [0, 8192, 100_000, 250_000])
async def test_a_store_that_had_no_room_to_be_created_opens_later(small_disk, room_bytes):
    store, world = small_disk / "store", []
    flow = paying_flow(world, lambda: None, 10)
    fill(small_disk)
    os.truncate(small_disk / "ballast", (small_disk / "ballast").stat().st_size - room_bytes)
    await run_into_the_full_disk(store, flow)
    (small_disk / "ballast").unlink()
    async with af.open_runtime(store) as runtime:
        assert (await runtime.run(flow, run_id="pay")).status == "accepted"
    await resume_with_room(store, flow, world)


@pytest.mark.folder_only
async def test_no_write_is_sent_once_the_journal_has_no_room(store, monkeypatch):
    world, real_pwrite = [], Disk.pwrite

    def torn_pwrite(disk, file, data, offset):
        real_pwrite(disk, file, data[: len(data) // 2], offset)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    flow = paying_flow(world, lambda: monkeypatch.setattr(Disk, "pwrite", torn_pwrite), 10)
    await run_into_the_full_disk(store, flow)
    assert world == [0, 1, 2, 3]
    monkeypatch.undo()
    await resume_with_room(store, flow, world)

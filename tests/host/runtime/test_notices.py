"""`notify` hears of each request and seal at least once, and holds nothing up."""

import shutil
from contextlib import suppress
from datetime import timedelta

import anyio
import pytest

import affidavit as af
from affidavit.actors.store.notifiers import Notifiers
from affidavit.storage.local.store import FolderStore
from tests.event_loops import in_virtual_time
from tests.host.runtime.parked import approved, payment
from tests.storage.records import FaultyDisk, Run, abandon, opened, refused
from tests.waiting import eventually, until

pytestmark = pytest.mark.anyio
ALL_THREE = ["request.opened", "request.closed", "run.sealed"]


def kinds(notices):
    return [notice.kind for notice in notices]


@in_virtual_time
async def test_a_host_hears_of_all_since_the_first_notifying_host_and_of_nothing_twice(store):
    flow, heard = payment([]), []
    async with af.open_runtime(store) as runtime:
        await runtime.run(flow, {"cents": 1})
    async with af.open_runtime(store, notify=heard.append):
        pass
    async with af.open_runtime(store) as runtime:
        run = await runtime.resume((await approved(runtime, flow, 2)).id, flow)
        await runtime.replay(run.id, flow)
        await runtime.run(flow, {"cents": 3}, mode="dry-run", simulators={"pay": 3})
        await runtime.run(flow, {"cents": 4}, tenant="other")
    for _ in range(2):
        async with af.open_runtime(store, notify=heard.append):
            await anyio.sleep(60)
    assert kinds(heard) == ALL_THREE
    assert {(notice.run.id, notice.run.status) for notice in heard} == {(run.id, "accepted")}
    assert [n.request and n.request.arguments for n in heard] == [{"cents": 2}, {"cents": 2}, None]
    assert len({notice.id for notice in heard}) == 3


@in_virtual_time
async def test_a_notice_that_keeps_failing_backs_off_silences_no_other_and_outlives_its_host(store):
    flow, tries, heard = payment([]), [], []

    async def notify(notice):
        if notice.request.arguments == {"cents": 1}:
            tries.append((notice.id, anyio.current_time()))
            raise OSError("down")
        heard.append(notice)

    async with af.open_runtime(store, notify=notify) as host:
        for cents in (1, 2):
            await host.run(flow, {"cents": cents})
        await anyio.sleep(20)
        assert len(heard) == 1
    assert [round(at - tries[0][1]) for _, at in tries] == [0, 1, 3, 7, 15]
    async with af.open_runtime(store, notify=heard.append):
        await anyio.sleep(60)
    assert {notice.id for notice in heard[1:]} == {each for each, _ in tries}


@pytest.mark.slow
@in_virtual_time
async def test_a_notify_that_hangs_holds_up_neither_runs_nor_closing(store):
    flow, begun = payment([]), []

    async def hang(notice):
        begun.append(notice)
        await anyio.sleep_forever()

    async with af.open_runtime(store, flows=[flow], notify=hang) as host:
        began = anyio.current_time()
        assert (await host.wait((await approved(host, flow, 1)).id)).status == "accepted"
        await anyio.sleep(90)
    assert anyio.current_time() - began < 91
    assert kinds(begun) == ALL_THREE[:2]


@pytest.mark.slow
@in_virtual_time
@pytest.mark.folder_only
async def test_what_a_crash_or_a_backup_left_unsent_is_sent_with_the_same_id(store, tmp_path):
    flow, first, heard = payment([]), [], []

    async def crash(notice):
        shutil.copytree(store, tmp_path / "crashed", ignore=shutil.ignore_patterns("*.socket"))
        await host.backup(tmp_path / "backup")
        first.append(notice.id)

    async with af.open_runtime(store, notify=crash) as host:
        await host.run(flow, {"cents": 1})
        await until(lambda: first)
    for copy in ("crashed", "backup"):
        async with af.open_runtime(tmp_path / copy, notify=heard.append):
            await anyio.sleep(1)
    assert [notice.id for notice in heard] == first * 2


@in_virtual_time
async def test_a_request_that_expires_in_a_child_flow_is_announced_and_a_timer_is_not(store):
    child, flow, heard = af.Flow("child"), af.Flow("parent"), []

    @child.step
    async def ask(ctx: af.Context) -> None:
        await ctx.sleep_until(ctx.now() + timedelta(seconds=10))
        with suppress(TimeoutError):
            await ctx.ask("There?", timeout=10)

    @flow.step
    async def parent(ctx: af.Context) -> None:
        await ctx.run(child)

    async with af.open_runtime(store, flows=[flow], notify=heard.append) as host:
        run = await host.run(flow)
        await anyio.sleep(30)
    assert kinds(heard) == ALL_THREE
    assert heard[0].request == heard[1].request
    assert (heard[0].request.run_id, heard[2].run.status) == (run.id, "accepted")


async def test_hosts_that_share_tenants_send_each_notice_once_between_them(store):
    flow, heard = payment([]), []
    async with (
        af.open_runtime(store, tenant="acme", notify=heard.append) as one,
        af.open_runtime(store, tenant=None, notify=heard.append),
    ):
        for tenant in ("acme", "other") * 3:
            await one.run(flow, {"cents": 1}, tenant=tenant)
        await until(lambda: len({notice.id for notice in heard}) == 6)
    assert len(heard) == 6


def test_a_busy_notifier_gives_way_and_one_that_dies_hands_over():
    notifiers = Notifiers((told := []).append)
    assert notifiers.may_take(1, ("acme",))
    notifiers.took(1, ("acme",), any_owed=True)
    assert not notifiers.may_take(2, None)
    assert (notifiers.may_take(1, ("acme",)), told) == (False, [2])
    assert notifiers.may_take(2, None)
    notifiers.took(2, None, any_owed=True)
    notifiers.detach(2)
    assert (told, notifiers.may_take(1, ("acme",))) == ([2, 1], True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_a_plain_notify_can_use_the_sync_runtime(store, backend):
    flow, heard = payment([]), []

    def notify(notice):
        if notice.kind == "request.opened":
            host.approve(notice.run.id, by="robot", request=notice.request.id)
        heard.append(notice)

    with af.open_sync_runtime(store, flows=[flow], notify=notify, backend=backend) as host:
        host.run(flow, {"cents": 1})
        eventually(lambda: kinds(heard) == ALL_THREE)
        assert host.requests() == []


@pytest.mark.folder_only
async def test_a_bad_notify_or_an_unreadable_file_of_progress_is_refused(store):
    with refused("option.invalid", "notify="):
        async with af.open_runtime(store, notify="https://example.com"):
            pass
    async with af.open_runtime(store):
        (store / "notices").write_text('[{"": "x"}, []]')
        with refused("store.damaged", "remove it"):
            async with af.open_runtime(store, notify=print):
                pass


@pytest.mark.folder_only
def test_a_failed_notice_is_still_owed_when_its_sender_outlives_the_holder(store):
    holder = FolderStore.open(store, disk=(disk := FaultyDisk()))
    holder.begin_notices(None)
    holder.write([Run(name).event("run.sealed") for name in "ab"], [])
    failed, sent = holder.owed_notices(None, 0).owed
    holder.settle_notice(None, failed, 0)
    abandon(holder, disk)
    with opened(store) as successor:
        successor.settle_notice(None, sent, None)
        assert [owed.run_id for owed in successor.owed_notices(None, 10**7).owed] == ["a"]


@pytest.mark.slow
@in_virtual_time
async def test_a_run_is_not_dropped_until_its_notices_are_delivered(store, tmp_path):
    flow, heard = payment([]), []

    async def notify(notice):
        if notice.kind == "request.opened" and notice.run.id == "failed":
            raise OSError("down")

    async def seal(runtime, run_id):
        await runtime.cancel((await runtime.run(flow, {"cents": 1}, run_id=run_id)).id)

    async with af.open_runtime(store, notify=notify) as host:
        await seal(host, "sent")
        await seal(host, "failed")
        await anyio.sleep(5)
    async with af.open_runtime(store) as runtime:
        await seal(runtime, "untried")
        report = await runtime.archive(tmp_path / "archive", drop=True, by="ann")
        assert (report.dropped, report.spared) == (1, 2)
    async with af.open_runtime(store, notify=heard.append) as host:
        await anyio.sleep(3600)
        assert sorted(notice.run.id for notice in heard) == ["failed", *["untried"] * 3]
        assert (await host.archive(tmp_path / "archive", drop=True, by="ann")).dropped == 2


@pytest.mark.slow
@in_virtual_time
async def test_a_notice_shows_its_run_as_it_is_after_the_notices_before_it(store):
    flow, statuses = payment([]), []

    async def notify(notice):
        statuses.append(notice.run.status)
        await host.cancel("second")

    async with af.open_runtime(store, notify=statuses.append):
        pass
    async with af.open_runtime(store) as runtime:
        for run_id in ("first", "second"):
            await runtime.run(flow, {"cents": 1}, run_id=run_id)
    async with af.open_runtime(store, notify=notify) as host:
        await anyio.sleep(1)
    assert statuses[:2] == ["waiting", "cancelled"]

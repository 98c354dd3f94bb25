"""A store that is opened from a backup doesn't know what its open runs did afterwards."""

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time
from tests.storage.records import refused

pytestmark = pytest.mark.anyio


def paying(paid, **options):
    @af.tool(effect="write", **options)
    async def pay(cents: int) -> str:
        paid.append(cents)
        return "receipt"

    flow = af.Flow("paying")

    @flow.step(tools=[pay])
    async def payments(ctx: af.Context) -> list[str]:
        first = await pay(1)
        await ctx.ask("go on?")
        return [first, await pay(2), await pay(3)]

    return flow


async def backed_up(store, tmp_path, flow, *, goes_on):
    """A copy from when the run was answered, and had made its first write."""
    async with af.open_runtime(store) as runtime:
        await runtime.run(flow, run_id="one")
        await runtime.answer("one", "yes", by="ops")
        report = await runtime.backup(tmp_path / "copy")
        if goes_on:
            assert (await runtime.resume("one", flow)).status == "accepted"
        assert not await runtime.confirm_restore(by="ops")
    return report.path


async def test_each_write_that_the_backup_lacks_is_put_to_a_person(store, tmp_path):
    flow = paying(paid := [])
    copy = await backed_up(store, tmp_path, flow, goes_on=True)
    paid.remove(3)
    for happened in (True, False):
        async with af.open_runtime(copy) as runtime:
            run = await runtime.resume("one", flow)
            [request] = run.waiting_on
            assert request.kind == "unknown_outcome" and "backup" in run.reason
            result = {"result": "found"} if happened else {}
            await runtime.resolve("one", happened=happened, by="ops", request=request.id, **result)
            assert paid == [1, 2]
    async with af.open_runtime(copy) as runtime:
        run = await runtime.resume("one", flow)
        assert (await runtime.replay("one", flow)).verdict == "acceptable"
        assert (await runtime.audit()).ok
    assert (run.outputs["payments"], paid) == (["receipt", "found", "receipt"], [1, 2, 3])
    assert "backup" in str(run.warnings)


@pytest.mark.parametrize("goes_on", [False, True])
async def test_reconcile_settles_them_with_no_person(store, tmp_path, goes_on):
    paid = []
    flow = paying(
        paid, reconcile=lambda cents: af.Happened("found") if cents in paid else af.NotHappened()
    )
    async with af.open_runtime(await backed_up(store, tmp_path, flow, goes_on=goes_on)) as runtime:
        assert (await runtime.resume("one", flow)).status == "accepted"
    assert paid == [1, 2, 3]


@in_virtual_time
@pytest.mark.parametrize("kind", ["undo", "approval"])
async def test_a_copy_that_lacks_a_payment_cancels_nothing_unasked(store, tmp_path, kind):
    done = []

    @af.tool(effect="write", reconcile=lambda: af.NotHappened())
    async def cancel() -> None:
        done.append("cancel")

    @af.tool(effect="write", undo=cancel if kind == "undo" else None)
    async def book() -> None:
        done.append("book")

    flow = af.Flow("trip")

    @flow.step(tools=[book, cancel])
    async def trip(ctx: af.Context) -> None:
        await book()
        try:
            await ctx.receive("paid", timeout=60)
        except TimeoutError:
            if kind == "undo":
                raise
            await cancel()

    async with af.open_runtime(store) as runtime:
        await runtime.run(flow, run_id="one")
        copy = (await runtime.backup(tmp_path / "copy")).path
        await runtime.signal("one", "paid")
        assert (await runtime.resume("one", flow)).status == "accepted"
    await anyio.sleep(61)
    async with af.open_runtime(copy) as runtime:
        [request] = (await runtime.resume("one", flow)).waiting_on
        assert (request.kind, done) == (kind, ["book"]) and "backup" in request.objection
        await runtime.approve("one", by="ops", request=request.id)
        assert (await runtime.resume("one", flow)).status in ("failed", "accepted")
        assert (await runtime.replay("one", flow)).verdict == "acceptable"
    assert done == ["book", "cancel"]


async def test_an_idempotent_write_still_waits_for_its_approval(store, tmp_path):
    flow = paying(paid := [], idempotent=True, approval=lambda cents: cents == 3)
    async with af.open_runtime(await backed_up(store, tmp_path, flow, goes_on=False)) as runtime:
        run = await runtime.resume("one", flow)
    assert ([request.kind for request in run.waiting_on], paid) == (["approval"], [1, 2])


async def test_once_confirmed_its_runs_go_on_as_any_others(store, tmp_path):
    flow = paying(paid := [])
    copy = await backed_up(store, tmp_path, flow, goes_on=False)
    async with af.open_runtime(copy) as holder, af.open_runtime(copy) as runtime:
        assert (await holder.run(flow)).waiting_on[0].kind == "question"
        assert await runtime.confirm_restore(by="ops", tenant="other")
        with refused("store.restored", "confirm"):
            await runtime.fork("one", flow)
        assert await runtime.confirm_restore(by="ops")
    async with af.open_runtime(copy) as runtime:
        assert not await runtime.confirm_restore(by="ops")
        run = await runtime.resume("one", flow)
        again = await runtime.backup(tmp_path / "again")
    assert (run.status, run.warnings, paid) == ("accepted", (), [1, 1, 2, 3])
    async with af.open_runtime(again.path, tenant=None) as runtime:
        assert await runtime.confirm_restore(by="ops")
        assert not await runtime.confirm_restore(by="ops", tenant="any")

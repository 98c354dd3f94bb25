"""`once_per` where it meets backups, undos, child flows and tools that call tools."""

import shutil
from collections.abc import AsyncIterator
from pathlib import Path

import anyio
import pytest

import affidavit as af
from affidavit.actors.executors.calls.tool_runner import ToolRunner
from tests.event_loops import in_virtual_time
from tests.host.runtime.test_once import Shop, undoable
from tests.host.runtime.undo.travel import Travel
from tests.waiting import until_run

pytestmark = pytest.mark.anyio


def kinds(run):
    return [request.kind for request in run.waiting_on]


async def refund_after_a_backup(runtime, shop, copy):
    await runtime.backup(copy)
    await shop.run(runtime, "lost")


def by_idempotency_key(ctx: af.Context):
    seen = ["the key of a run that the backup lacks"]
    return af.Happened("found") if ctx.idempotency_key in seen else af.NotHappened()


@pytest.mark.parametrize(
    "options",
    [{}, {"idempotent": True}, {"reconcile": by_idempotency_key}],
    ids=["plain", "idempotent", "looked up by key"],
)
@pytest.mark.parametrize("happened", [True, False])
async def test_a_backup_asks_about_a_key_that_it_has_no_record_of(
    runtime, tmp_path, options, happened
):
    shop = Shop(**options)
    await refund_after_a_backup(runtime, shop, tmp_path / "copy")
    async with af.open_runtime(tmp_path / "copy") as restored:
        await shop.run(restored, "one")
        assert kinds(await restored.resume("one", shop.flow)) == ["unknown_outcome"]
        assert (kinds(await shop.run(restored, "two")), len(shop.sent)) == (["once"], 1)
        result = {"result": "by hand"} if happened else {}
        await restored.resolve("one", happened=happened, by="ann", **result)
        for run_id in "one", "two":
            reply = (await restored.resume(run_id, shop.flow)).outputs["reply"]
            assert reply == ("by hand" if happened else "receipt 2 for A")
        await restored.confirm_restore(by="ann")
        assert (await shop.run(restored, "three", "B")).status == "accepted"


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_backup_reconciles_a_key_that_it_has_no_record_of(runtime, tmp_path, idempotent):
    def look_up(order):
        return af.Happened("found") if (order, 100) in shop.sent else af.NotHappened()

    shop = Shop(reconcile=look_up, idempotent=idempotent)
    await refund_after_a_backup(runtime, shop, tmp_path / "copy")
    async with af.open_runtime(tmp_path / "copy") as restored:
        assert await shop.reply(restored, "one") == "found"
        assert await shop.reply(restored, "two", "B") == "receipt 2 for B"


async def test_a_fork_that_undoes_an_adopted_call_frees_the_keys_inside_it(runtime):
    shop = Shop()

    @af.tool(effect="write")
    async def unbundle() -> None: ...

    @af.tool(effect="write", undo=unbundle)
    async def bundle(name: str) -> None:
        await shop.refund("A")

    def booking(name, fails):
        flow = af.Flow("bundle")

        @flow.step(tools=[bundle, shop.refund])
        async def book(ctx: af.Context) -> None:
            await bundle(name)
            assert not fails
            await ctx.ask("Go on?")

        return flow

    await runtime.run(booking("old", False), run_id="one")
    await runtime.fork("one", booking("new", False), adopt=["bundle"])
    fork = await runtime.fork("one", booking("new", True))
    assert (fork.status, await shop.reply(runtime, "two")) == ("failed", "receipt 2 for A")
    assert (await runtime.replay(fork.id, booking("new", True))).verdict == "acceptable"


@pytest.mark.parametrize("parent_fails", [False, True])
async def test_a_child_asks_before_it_undoes_what_its_parent_has_reused(runtime, parent_fails):
    (shop, undone), flow, child = undoable(), af.Flow("parent"), af.Flow("child")
    written, reused = anyio.Event(), anyio.Event()

    @child.step(tools=[shop.refund])
    async def write() -> None:
        await shop.refund("A")
        written.set()
        await reused.wait()
        assert parent_fails

    @flow.step(tools=[shop.refund])
    async def delegate(ctx: af.Context) -> None:
        await ctx.run(child)

    @flow.step(tools=[shop.refund])
    async def reuse() -> None:
        await written.wait()
        await shop.refund("A")
        reused.set()

    flow.check(lambda delegate, reuse: not parent_fails, name="fine")
    run = await runtime.run(flow)
    if parent_fails:  # Then nothing is left that relies on the write.
        assert (run.status, undone) == ("rejected", ["A"])
        return
    assert (kinds(run), undone) == (["undo"], [])
    assert run.waiting_on[0].objection.startswith("another flow of this run")
    await runtime.deny(run.id, by="ann")
    assert ((await runtime.resume(run.id, flow)).status, undone) == ("accepted", [])
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


@in_virtual_time
async def test_a_run_that_asks_about_a_reused_write_is_left_at_rest(tmp_path):
    shop, _ = undoable()
    async with af.open_runtime(tmp_path / "store", flows=[shop.flow]) as runtime:
        await shop.run(runtime, "one", then="ask")
        await shop.run(runtime, "two")
        await runtime.answer("one", False, by="ann")
        await until_run(runtime, "one", lambda run: kinds(run) == ["undo"])
        await anyio.sleep(1)
        before = (await runtime.sql("SELECT count(*) FROM events")).rows
        await anyio.sleep(120)
        assert (await runtime.sql("SELECT count(*) FROM events")).rows == before


async def stopped_halfway(runtime):
    """Run `one` has paid a half, and is to pay the other. Run `two` waits for its key."""
    flow, paid = af.Flow("halves"), []

    @af.tool(effect="write", approval=lambda half: half == 2)
    async def pay(half: int) -> None:
        paid.append(half)

    @af.tool(effect="write", once_per=lambda: "A")
    async def refund() -> None:
        await pay(1)
        await pay(2)

    @flow.step(tools=[refund, pay])
    async def reply() -> None:
        await refund()

    asked = {each.kind: each.id for each in (await runtime.run(flow, run_id="one")).waiting_on}
    await runtime.approve("one", by="ann", request=asked["approval"])
    await runtime.resolve("one", happened=False, by="ann", request=asked["unknown_outcome"])
    assert (kinds(await runtime.run(flow, run_id="two")), paid) == (["once"], [1])
    return flow, paid


async def test_a_tool_that_is_to_go_on_from_halfway_keeps_its_key(runtime):
    flow, paid = await stopped_halfway(runtime)
    for run_id in "one", "two":
        assert (await runtime.resume(run_id, flow)).status == "accepted"
    assert paid == [1, 2]


async def test_a_tool_that_is_cancelled_halfway_is_not_made_again_by_another_run(runtime):
    flow, paid = await stopped_halfway(runtime)
    await runtime.cancel("one", by="ann")
    run = await runtime.resume("two", flow)
    assert (run.status, paid) == ("rejected", [1])
    assert "a part of it was undone or never made" in run.reason


@in_virtual_time
async def test_two_runs_that_each_wait_for_the_others_key_come_to_a_person(tmp_path):
    flow, inside, sent = af.Flow("crossed"), {"A": anyio.Event(), "B": anyio.Event()}, []

    @af.tool(effect="write", once_per=lambda order: order)
    async def refund(order: str, other: str) -> None:
        sent.append(order)
        if other:
            inside[order].set()
            await inside[other].wait()
            await refund(other, "")

    @flow.step(tools=[refund])
    async def reply(order: str, other: str) -> None:
        await refund(order, other)

    async with af.open_runtime(tmp_path / "store", flows=[flow]) as runtime:
        for order, other in "AB", "BA":
            await runtime.start(flow, {"order": order, "other": other}, run_id=order)
        await anyio.sleep(200)
        runs = [await runtime.get(order) for order in "AB"]
    assert [sorted(kinds(run)) for run in runs] == [["once", "unknown_outcome"]] * 2
    assert sorted(sent) == ["A", "B"]


async def test_a_steps_retry_keeps_its_write_and_takes_a_failed_ones_key_again(runtime):
    shop, flow, attempts = Shop(), af.Flow("retried"), []
    shop.errors.append(af.ToolError("down"))

    @flow.step(tools=[shop.refund], retry=af.Retry(attempts=3, backoff_seconds=0))
    async def reply() -> str:
        attempts.append(receipt := await shop.refund("A"))
        assert len(attempts) == 2
        return receipt

    run = await runtime.run(flow)
    assert run.outputs["reply"] == await shop.reply(runtime, "two") == "receipt 1 for A"


@pytest.mark.parametrize(
    "options", [{"idempotent": True}, {"reconcile": lambda: af.Happened("receipt 1 for A")}]
)
@in_virtual_time
async def test_a_write_that_is_resent_or_reconciled_has_its_key(tmp_path, options):
    shop = Shop(**options)
    shop.errors.append(OSError("the line went dead"))
    async with af.open_runtime(tmp_path / "store") as runtime:
        assert [await shop.reply(runtime, name) for name in "ab"] == ["receipt 1 for A"] * 2
    assert len(shop.sent) == ("idempotent" in options)


def paying(sent, **options):
    flow = af.Flow("paying")

    @af.tool(effect="write", approval=True, **options)
    async def pay(order: str) -> None:
        sent.append(order)

    @flow.step(tools=[pay])
    async def reply() -> None:
        await pay("a")

    return flow


@pytest.mark.parametrize("before", [None, lambda order: order], ids=["added", "changed"])
@pytest.mark.parametrize("approved", [False, True])
async def test_an_upgraded_call_takes_its_new_key_and_frees_its_old(runtime, before, approved):
    sent = []
    old, new = paying(sent, once_per=before), paying(sent, once_per=lambda order: order.upper())
    await runtime.run(old, run_id="one")
    if approved:
        await runtime.approve("one", by="ann")
    assert await runtime.upgrade(new, by="ci") == {"one": None}
    await runtime.run(new, run_id="two")
    for run_id in ["two"] if approved else ["two", "one"]:
        await runtime.approve(run_id, by="ann")
        assert (await runtime.resume(run_id, new)).status == "accepted"
    assert ((await runtime.resume("one", new)).status, sent) == ("accepted", ["a"])
    assert kinds(await runtime.run(old)) == ["approval"]


@pytest.mark.parametrize("state", ["asked", "approved", "unknown"])
async def test_an_open_holder_is_not_erased_or_dropped_from_under_its_key(runtime, tmp_path, state):
    shop = Shop(approval=state != "unknown")
    shop.errors.append(OSError("the line went dead"))
    await shop.run(runtime, "one")
    if state == "approved":
        await runtime.approve("one", by="ann")
    await runtime.archive(tmp_path / "archive", drop=True, by="ann")
    with pytest.raises(af.Refusal):
        await runtime.erase(run_id="one", by="ann")
    await runtime.cancel("one")
    expected = "once" if state == "unknown" else "approval"
    assert kinds(await shop.run(runtime, "two")) == [expected]


async def test_dry_runs_and_replays_record_nothing_of_keys(runtime):
    undo = af.tool(effect="write", name="back", simulate=lambda: None)(lambda: None)
    shop, query = Shop(undo=undo, simulate=lambda: ""), "FROM events WHERE kind LIKE 'key.%'"
    await shop.run(runtime, "one", then="fail")
    before = len((await runtime.sql(query)).rows)
    await shop.run(runtime, "dry", then="fail", mode="dry-run")
    assert (await runtime.replay("one", shop.flow)).verdict == "acceptable"
    with pytest.raises(af.Refusal):
        await runtime.replay("one", shop.flow, fresh=["refund"])
    assert len((await runtime.sql(query)).rows) == before > 0


@pytest.mark.parametrize("reused", [False, True])
async def test_the_result_of_a_call_that_was_partly_undone_is_given_to_no_one(runtime, reused):
    travel, flow = Travel(), af.Flow("packages")

    @af.tool(effect="write", once_per=lambda: "A")
    async def package() -> str:
        return await travel.book("seat") + await travel.book("room")

    @flow.step(tools=[package, travel.book])
    async def reply(ctx: af.Context, asks: bool) -> str:
        booked = await package()
        assert not asks or await ctx.ask("Keep it?", type=bool)
        return booked

    await runtime.run(flow, {"asks": True}, run_id="one")
    if reused:
        assert (await runtime.run(flow, {"asks": False})).status == "accepted"
    await runtime.answer("one", False, by="ann")
    run = await runtime.resume("one", flow)
    if reused:
        assert (kinds(run), travel.held) == (["undo"], ["seat", "room"])
        return
    later = await runtime.run(flow, {"asks": False})
    assert (run.status, later.status, travel.held) == ("failed", "rejected", [])
    assert "a part of it was undone" in later.reason


async def test_a_streamed_write_is_reused_chunk_by_chunk(runtime):
    flow, sent = af.Flow("streaming"), []

    @af.tool(effect="write", once_per=lambda: "A")
    async def ship() -> AsyncIterator[int]:
        for box in range(2):
            sent.append(box)
            yield box

    @flow.step(tools=[ship])
    async def reply() -> list[int]:
        return [box async for box in ship()]

    assert [(await runtime.run(flow)).outputs["reply"] for _ in range(2)] == [sent] * 2


async def test_a_run_that_undoes_a_write_it_asked_for_twice_can_make_it_again(runtime):
    (shop, undone), flow = undoable(), af.Flow("again")

    @flow.step(tools=[shop.refund])
    async def reply(ctx: af.Context) -> str:
        async with anyio.create_task_group() as tasks:
            for _ in range(2):
                tasks.start_soon(shop.refund, "A")
        await ctx.undo()
        return await shop.refund("A")

    run = await runtime.run(flow)
    assert (run.outputs["reply"], undone) == ("receipt 2 for A", ["A"])
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


async def test_a_fork_makes_a_keyed_write_anew_that_its_parent_undid(runtime):
    shop, undone = undoable()
    await shop.run(runtime, "one", then="fail")
    await shop.run(runtime, "two")
    fork = await runtime.fork("one", shop.flow)
    assert (fork.status, undone, len(shop.sent)) == ("failed", ["A"], 2)


async def test_a_crash_does_not_make_a_backup_resend_a_doubted_write(
    runtime, tmp_path, monkeypatch
):
    shop = Shop(idempotent=True)
    await refund_after_a_backup(runtime, shop, tmp_path / "copy")

    async def copy_first(runner, granted, execute=ToolRunner.execute):
        monkeypatch.undo()
        shutil.copytree(tmp_path / "copy", tmp_path / "crashed", ignore=sockets)
        return await execute(runner, granted)

    def sockets(folder, names):
        return [name for name in names if Path(folder, name).is_socket()]

    monkeypatch.setattr(ToolRunner, "execute", copy_first)
    async with af.open_runtime(tmp_path / "copy") as restored:
        await shop.run(restored, "one")
    async with af.open_runtime(tmp_path / "crashed") as crashed:
        await crashed.confirm_restore(by="ann")
        assert kinds(await crashed.resume("one", shop.flow)) == ["unknown_outcome"]
    assert len(shop.sent) == 1

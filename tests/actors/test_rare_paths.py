"""Unusual keys, endings and upgrades, none of which may repeat a write or spoil the record."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import PurePosixPath
from uuid import UUID

import anyio
import pytest

import affidavit as af
from affidavit.contracts.once.keys import key_hash
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


def flow_of(step, *tools, **options):
    flow = af.Flow("shop")
    flow.step(tools=tools, id="work", **options)(step)
    return flow


async def assert_replays(runtime, run, flow):
    assert run.status == "accepted", run.failure
    assert (await runtime.audit()).ok
    assert (await runtime.replay(run.id, flow)).differences == ()


def test_once_keys_are_one_only_where_they_read_the_same():
    noon, uuid = datetime(2026, 1, 1, 12, tzinfo=UTC), UUID(int=7)
    alike = [
        [Enum("Kind", {"A": 100}).A, 100, "100", 100.0, Decimal("1E+2")],
        [10],
        [0, "0", 0.0, -0.0, Decimal("-0.00")],
        [noon, noon.astimezone(timezone(timedelta(hours=9)))],
        [noon.replace(tzinfo=None)],
        [date(2026, 1, 1), "2026-01-01"],
        [uuid, str(uuid)],
        [PurePosixPath("a/b"), "a/b"],
        [b"\xff", "ff"],
        [{"a", "b"}, frozenset("ba")],
        [{"a": 1, "b": 2}, {"b": "2", "a": "1"}],
        [{"a": 2, "b": 1}],
    ]
    hashes = [{key_hash("t", "pay", value) for value in values} for values in alike]
    assert [len(each) for each in hashes] == [1] * len(set().union(*hashes))
    endless = []
    endless.append(endless)
    for unfit in endless, b"", set(), {}:
        with pytest.raises(af.Refusal, match="was not sent"):
            key_hash("t", "pay", unfit)


@in_virtual_time
async def test_a_model_call_that_is_given_up_between_two_tries_is_not_sent_again(runtime):
    sent = []

    @af.tool(effect="model", reserve=af.Cost(usd="0.01"), retry=af.Retry(3, backoff_seconds=30))
    async def flaky() -> None:
        sent.append(1)
        await anyio.sleep(2)
        raise KeyError

    async def work(ctx: af.Context) -> bool:
        with anyio.move_on_after(3) as scope:
            await flaky()
        await ctx.sleep(3600)
        return scope.cancelled_caught

    flow = flow_of(work, flaky)
    run = await runtime.run(flow)
    await anyio.sleep(4000)
    run = await runtime.resume(run.id, flow)
    await assert_replays(runtime, run, flow)
    assert (run.outputs["work"], sent) == (True, [1])


@in_virtual_time
async def test_a_rule_that_breaks_over_an_unknown_write_is_not_its_failure(runtime):
    sent, heard, broken, found = [], [], [], []

    def given():
        if broken:
            raise KeyError("broken")
        return "key"

    def look_up():
        return af.Happened("paid") if found else None

    @af.tool(effect="write", reconcile=look_up, once_per=given)
    async def pay() -> str:
        sent.append(1)
        raise ConnectionError

    async def work() -> str:
        try:
            return await pay()
        except Exception as error:
            heard.append(error)
            return await pay()

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    broken.append(1)
    run = await runtime.resume(run.id, flow)
    assert (run.status, heard, sent) == ("interrupted", [], [1])
    broken.clear()
    found.append(1)
    run = await runtime.resume(run.id, flow)
    await assert_replays(runtime, run, flow)
    assert (run.outputs["work"], sent) == ("paid", [1])


@in_virtual_time
@pytest.mark.parametrize("answers", [[af.Happened(object())], [af.NotHappened(), None]])
async def test_a_write_that_reconcile_cannot_settle_goes_to_a_person(runtime, answers):
    sent, left = [], list(answers)

    @af.tool(effect="write", reconcile=lambda: left.pop(0) if left else answers[-1], retry=3)
    async def pay():
        sent.append(1)
        raise TimeoutError

    async def work() -> str:
        return await pay()

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    assert [request.kind for request in run.waiting_on] == ["unknown_outcome"]
    await runtime.resolve(run.id, happened=True, result="paid", by="ann")
    await assert_replays(runtime, await runtime.resume(run.id, flow), flow)
    assert (sent, left) == ([1], [])


@in_virtual_time
@pytest.mark.parametrize("where", ["step", "child"])
async def test_a_failed_child_is_not_retried_once_a_write_has_replaced_it(runtime, where):
    sent, declines, failures = [], [KeyError()], [OSError()]

    @af.tool(effect="read", retry=1)
    async def check_card() -> None:
        if declines:
            raise declines.pop()

    @af.tool(effect="write")
    async def pay(how: str) -> None:
        sent.append(how)

    async def by_card() -> None:
        await check_card()
        await pay("card")

    async def by_cash() -> None:
        await pay("cash")

    async def work(ctx: af.Context) -> None:
        if (await ctx.run(flow_of(by_card, pay, check_card))).status != "accepted":
            other = af.Flow("cash")
            other.step(tools=[pay])(by_cash)
            await (pay("cash") if where == "step" else ctx.run(other))
        if failures:
            raise failures.pop()

    flow = flow_of(work, pay, check_card, retry=2)
    await assert_replays(runtime, await runtime.run(flow), flow)
    assert sent == ["cash"]


@in_virtual_time
@pytest.mark.parametrize(
    ("change", "said"),
    [("read", "now declared as a read"), ("moved", "so could write again"), ("raises", "pay")],
)
async def test_an_upgrade_that_could_repeat_a_write_is_refused(runtime, change, said):
    def shop(change=None):
        @af.tool(effect="read" if change == "read" else "write")
        async def pay() -> None: ...

        @af.tool(effect="write", approval=True)
        async def ship() -> None: ...

        async def work() -> None:
            if change == "raises":
                raise KeyError
            await pay()
            if not is_split:
                await ship()

        async def later(work: None) -> None:
            await ship()

        is_moved, is_split = change == "moved", said != "pay"
        flow = flow_of(work, ship, *[pay] * (not is_moved))
        flow.step(tools=[ship, *[pay] * is_moved])(later)
        return flow

    run = await runtime.run(shop())
    refusal = (await runtime.upgrade(shop(change), by="ci"))[run.id]
    assert refusal.code == "upgrade.refused" and said in refusal.message


@in_virtual_time
async def test_a_read_that_now_needs_a_person_is_not_asked_about_by_an_upgrade(runtime):
    def shop(is_new):
        @af.tool(effect="read", approval=True)
        async def look() -> None: ...

        @af.tool(effect="write", approval=True)
        async def ship() -> None: ...

        async def work() -> None:
            if is_new:
                await look()
            await ship()

        return flow_of(work, ship, *[look] * is_new)

    run = await runtime.run(shop(False))
    assert (await runtime.upgrade(shop(True), by="ci"))[run.id].code == "upgrade.refused"
    assert (await runtime.get(run.id)).waiting_on == run.waiting_on

"""A person approves a call with other arguments than the step asked for."""

from dataclasses import dataclass
from decimal import Decimal
from functools import partial

import anyio
import pydantic
import pytest

import affidavit as af
from affidavit.testing import check_recovery, check_replay
from tests.event_loops import in_virtual_time
from tests.waiting import until_run

pytestmark = pytest.mark.anyio


@dataclass
class Parcel:
    grams: int

    def __post_init__(self):
        if self.grams > 100:
            raise ValueError("too heavy")


@pytest.fixture
def edited(runtime):
    async def go(run, flow, **arguments):
        await runtime.approve(run.id, by="ops", request=run.waiting_on[0].id, arguments=arguments)
        return await runtime.resume(run.id, flow)

    return go


async def test_rules_guards_checks_and_readers_see_the_edit(runtime, bank, paying, edited, replays):
    pay = bank.tool(approval=lambda cents: cents > 100, reserve=lambda cents: af.Cost(tokens=cents))
    flow, seen = paying(pay, 500, 7), []

    @flow.guard(tools=[pay])
    def watch(call: af.Call, earlier: af.Calls) -> bool:
        seen.append(
            [(c.requested_arguments["cents"], c.arguments["cents"]) for c in (*earlier, call)]
        )
        return True

    @flow.check
    def within_limit(work: af.Calls) -> bool:
        return [call.arguments["cents"] for call in work] == [50, 7]

    run = await edited(await runtime.run(flow), flow, cents=50)
    assert (run.status, bank.sent, run.spent.tokens) == ("accepted", [50, 7], 57)
    assert seen == [[(500, 500)], [(500, 50)], [(500, 50), (7, 7)]]
    await replays(runtime, run, flow)
    assert seen[3:] == seen[1:3]

    first, second = (await runtime.trace(run.id)).steps[0].calls
    assert (first.arguments, first.requested_arguments) == ({"cents": 50}, {"cents": 500})
    assert second.requested_arguments is None
    fork = await runtime.fork(run.id, flow)
    assert (fork.status, bank.sent) == ("accepted", [50, 7])
    found = await runtime.sql(
        "SELECT arguments = requested_arguments FROM calls ORDER BY run_id, seq"
    )
    assert [row[0] for row in found.rows] == [False, True] * 2


@in_virtual_time
@pytest.mark.parametrize("how", ["tool retry", "step retry", "idempotent", "reconcile"])
@pytest.mark.slow
async def test_every_send_has_the_edit(runtime, bank, paying, edited, replays, how):
    options = {
        "tool retry": {"retry": af.Retry(attempts=2)},
        "idempotent": {"idempotent": True},
        "reconcile": {"reconcile": bank.look_up},
    }.get(how, {})
    pay = bank.tool("decline" if "retry" in how else "lose", approval=True, **options)
    flow = paying(pay, 500, retry=af.Retry(attempts=2) if how == "step retry" else None)
    run = await edited(await runtime.run(flow), flow, cents=50)
    assert (run.status, bank.sent) == ("accepted", [50] if how == "reconcile" else [50, 50])
    await replays(runtime, run, flow)


async def test_an_unknown_outcome_shows_and_resends_the_edit(runtime, bank, paying, edited):
    flow = paying(bank.tool("drop", approval=True), 500)
    run = await edited(await runtime.run(flow), flow, cents=50)
    [asked] = run.waiting_on
    assert (asked.kind, asked.arguments) == ("unknown_outcome", {"cents": 50})
    assert (await runtime.runs())[0].waiting_on == (asked,)
    await runtime.resolve(run.id, happened=False, by="ops", request=asked.id)
    assert ((await runtime.resume(run.id, flow)).status, bank.sent) == ("accepted", [50, 50])


@pytest.mark.slow
async def test_a_fork_asks_again_about_an_edit_that_was_not_sent(runtime, bank, paying):
    flow = paying(bank.tool(approval=True), 500)
    run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops", arguments={"cents": 50})
    fork = await runtime.fork(run.id, flow)
    assert ([asked.kind for asked in fork.waiting_on], bank.sent) == (["approval"], [])


async def test_a_fork_that_needs_no_approval_still_asks_about_what_was_edited(
    runtime, bank, paying, edited, replays
):
    run = await runtime.run(paying(bank.tool(approval=True), 500))
    await runtime.approve(run.id, by="ops", arguments={"cents": 50})
    flow = paying(bank.tool(), 500, 7)
    for _ in range(2):
        run = await runtime.fork(run.id, flow)
        assert ([asked.kind for asked in run.waiting_on], bank.sent) == (["approval"], [])
    run = await edited(run, flow, cents=60)
    assert (run.status, bank.sent) == ("accepted", [60, 7])
    await replays(runtime, run, flow)


@pytest.mark.slow
async def test_an_edit_from_another_runtime_reaches_a_pass_that_began_before_it(
    runtime, reopen, bank, flow_of
):
    pay, passes, go_on = bank.tool(approval=True), [], anyio.Event()

    async def work():
        passes.append(None)
        if len(passes) == 2:
            await go_on.wait()
        return await pay(500)

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    async with reopen() as other, anyio.create_task_group() as tasks:
        tasks.start_soon(runtime.resume, run.id, flow)
        await until_run(runtime, run.id, lambda _: len(passes) == 2)
        await other.approve(run.id, by="ops", arguments={"cents": 50})
        go_on.set()
    assert ((await runtime.get(run.id)).status, bank.sent) == ("accepted", [50])


@in_virtual_time
async def test_edits_reach_a_step_that_is_still_running(runtime, bank, flow_of, replays):
    pay, passes, go_on = bank.tool(approval=True), [], anyio.Event()

    @af.tool(effect="read")
    async def browse() -> None:
        await go_on.wait()

    async def work():
        passes.append(None)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(browse)
            await pay(500)

    flow = flow_of(work, pay, browse)
    run = await runtime.start(flow)
    await until_run(runtime, run.id, lambda run: run.waiting_on)
    await runtime.approve(run.id, by="ops", arguments={"cents": 50})
    go_on.set()
    with anyio.fail_after(60):
        run = await runtime.wait(run.id)
    assert (run.status, bank.sent, len(passes)) == ("accepted", [50], 1)
    await replays(runtime, run, flow)


@in_virtual_time
@pytest.mark.slow
async def test_a_refused_edit_does_not_put_off_the_deadline(runtime, bank, paying, edited):
    flow = paying(bank.tool(approval=True, approval_timeout=3600), 500)

    @flow.guard(tools=["pay"])
    def no_more(call: af.Call, earlier: af.Calls) -> bool:
        return call.arguments["cents"] <= call.requested_arguments["cents"]

    first = await runtime.run(flow)
    await anyio.sleep(3000)
    run = await edited(first, flow, cents=900)
    assert run.waiting_on[0].expires_at == first.waiting_on[0].expires_at
    await anyio.sleep(601)
    assert ((await runtime.resume(run.id, flow)).status, bank.sent) == ("rejected", [])


async def test_what_the_record_rules_out_is_refused_at_once(
    runtime, flow_of, edited, refused, monkeypatch
):
    class Card(pydantic.BaseModel):
        pin: pydantic.SecretStr

    sent = []

    async def send(shop: str, amount: Decimal, note: str, card: Card, key: str, log: list) -> None:
        sent.append((shop, amount, note, card.pin.get_secret_value(), key))

    pay = af.tool(effect="write", approval=True, name="pay", unrecorded=["log"])(
        partial(send, shop="ours")
    )
    monkeypatch.setenv("SHOP_KEY", "a-long-secret-value")

    async def work():
        await pay(
            amount=Decimal(9), note="", card=Card(pin="1234"), key=af.Secret("SHOP_KEY"), log=[]
        )

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    for arguments in (
        {"amount": "lots"},
        {"amuont": 5},
        {"shop": "theirs"},
        {"log": []},
        {"key": "mine"},
        {"card": {"pin": "1"}},
        {"note": af.Secret("SHOP_KEY")},
        {"note": "a-long-secret-value"},
        ["amount"],
    ):
        with refused("answer.invalid"):
            await runtime.approve(run.id, by="ops", arguments=arguments)
    assert (await runtime.get(run.id)).waiting_on == run.waiting_on
    await edited(run, flow, amount="4.50")
    assert sent == [("ours", Decimal("4.50"), "", "1234", "a-long-secret-value")]
    with refused("request.answered") as late:
        await runtime.approve(run.id, by="ops")
    assert "not recorded" in late.value.message


async def test_the_person_is_asked_again_if_the_flow_objects(runtime, flow_of, edited, replays):
    sent = []

    @af.tool(effect="write", approval=True, reserve=lambda parcel: af.Cost(tokens=parcel.grams))
    async def post(parcel: Parcel) -> None:
        sent.append(parcel)

    async def work():
        await post(Parcel(10))

    flow = flow_of(work, post)

    @flow.guard(tools=[post])
    def light(call: af.Call, earlier: af.Calls) -> af.Finding:
        return af.Finding(call.arguments["parcel"].grams <= 50, "above 50 g")

    run = await runtime.run(flow)
    for grams, reason in (
        (200, "too heavy"),
        (-1, "tokens"),
        (60, "'light' refused the edit: above"),
    ):
        run = await edited(run, flow, parcel={"grams": grams})
        [asked] = run.waiting_on
        assert (asked.kind, asked.arguments, sent) == ("approval", {"parcel": {"grams": 10}}, [])
        assert reason in asked.objection and reason in run.reason
    assert (await runtime.resume(run.id, flow)).waiting_on == (asked,)
    assert (await runtime.sql("SELECT arguments = requested_arguments FROM calls")).rows[0][0]
    run = await edited(run, flow, parcel={"grams": 20})
    assert (run.status, sent) == ("accepted", [Parcel(20)])
    await replays(runtime, run, flow)


@pytest.mark.slow
async def test_a_packet_holds_the_edit_and_two_runs_differ_by_it(
    runtime, bank, paying, edited, tmp_path
):
    flow = paying(bank.tool(approval=True), 500)
    one, other = [await edited(await runtime.run(flow), flow, cents=cents) for cents in (50, 60)]
    diff = await runtime.diff(one.id, other.id)
    assert (diff.first.kind, diff.first.recorded, diff.first.replayed) == ("write", 50, 60)
    await runtime.export(one.id, tmp_path / "run.zip")
    await check_replay(tmp_path / "run.zip", flow)


@pytest.mark.slow
async def test_an_edit_in_a_hidden_child_is_for_its_own_map_item(runtime, bank, flow_of, replays):
    pay = bank.tool(approval=True)

    async def each(ctx: af.Context):
        await ctx.map(pay, [500, 600])

    async def work(ctx: af.Context):
        await ctx.run(flow_of(each, pay, name="child"), {})

    flow, asked = flow_of(work, pay, visibility="flow"), []

    @flow.guard(tools=[pay])
    def noted(call: af.Call, earlier: af.Calls) -> bool:
        """Either item may ask first, and the requests don't say which."""
        asked.append(call.arguments["cents"])
        return True

    run = await runtime.run(flow)
    first, second = run.waiting_on if asked[0] == 500 else reversed(run.waiting_on)
    await runtime.approve(run.id, by="ops", request=first.id, arguments={"cents": 50})
    await runtime.approve(run.id, by="ops", request=second.id)
    run = await runtime.resume(run.id, flow)
    assert (run.status, sorted(bank.sent)) == ("accepted", [50, 600])
    calls = [call for step in (await runtime.trace(run.id)).steps for call in step.calls]
    assert ["cents" in call.arguments for call in calls] == [False, False]
    await replays(runtime, run, flow)


async def test_a_denial_has_its_reason(runtime, bank, flow_of, replays):
    pay = bank.tool(approval=True)

    async def work():
        reasons = []
        for cents in 900, 5:
            try:
                await pay(cents)
            except af.Denied as denial:
                reasons.append(denial.reason)
        return reasons

    flow = flow_of(work, pay)

    @flow.guard(tools=[pay])
    def small(call: af.Call, earlier: af.Calls) -> af.Finding:
        return af.Finding(call.arguments["cents"] < 100, "too much")

    run = await runtime.run(flow)
    await runtime.deny(run.id, by="ops", reason="not ours")
    run = await runtime.resume(run.id, flow)
    assert run.outputs["work"] == ["too much", "not ours"]
    await replays(runtime, run, flow)


@pytest.mark.slow
async def test_no_crash_brings_back_the_arguments_that_were_asked_for(bank, paying):
    flow = paying(bank.tool(approval=True, reconcile=bank.look_up), 500)
    await check_recovery(
        flow,
        reset=bank.paid.clear,
        world=lambda: bank.paid,
        outcome=lambda run: run.outputs["work"][0].split()[1],
        answer=lambda request: {"cents": 50},
    )
    assert set(bank.sent) == {50}

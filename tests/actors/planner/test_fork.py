from contextlib import suppress

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


@pytest.fixture
def pay(bank):
    return bank.tool()


@pytest.fixture
async def failed(runtime, pay, flow_of):
    """A run that paid 5 and then failed."""

    async def work():
        await pay(5)
        raise ValueError

    return await runtime.run(flow_of(work, pay))


async def test_a_fork_inherits_receipts(runtime, bank, pay, paying, failed, replays):
    flow = paying(pay, 5, 6)
    fork = await runtime.fork(failed.id, flow)
    assert (fork.parent, fork.outputs["work"]) == (failed.id, ["paid 5", "paid 6"])
    assert ((await runtime.get(failed.id)).status, bank.sent) == ("failed", [5, 6])
    await replays(runtime, fork, flow)


async def test_a_fork_inherits_keys_and_draws(runtime, bank, flow_of):
    pay = bank.tool("succeed", "decline")

    async def work(ctx: af.Context):
        await pay(ctx.now().microsecond + ctx.uuid().int % 1000 + ctx.random.randrange(1000))
        await pay(5)

    flow = flow_of(work, pay)
    fork = await runtime.fork((await runtime.run(flow)).id, flow)
    assert (fork.status, bank.sent[1:], bank.keys[1]) == ("accepted", [5, 5], bank.keys[2])


async def test_a_fork_seals_its_parent_and_takes_no_unused_approval(runtime, bank, paying):
    flow = paying(bank.tool(approval=True), 5)
    run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops")
    fork = await runtime.fork(run.id, flow)
    assert [request.kind for request in fork.waiting_on] == ["approval"]
    assert ((await runtime.resume(run.id, flow)).status, bank.sent) == ("cancelled", [])


@in_virtual_time
async def test_a_changed_write_is_held_until_it_is_adopted(
    runtime, bank, pay, paying, failed, replays
):
    flow = paying(pay, 6, 7)
    fork = await runtime.fork(failed.id, flow)
    assert (fork.failure.code, bank.sent) == ("resume.diverged", [5])
    fork = await runtime.fork(fork.id, flow, adopt=["pay"])
    assert (fork.outputs["work"], bank.sent) == (["paid 5", "paid 7"], [5, 7])
    await replays(runtime, fork, flow)


async def test_an_adoption_holds_across_a_resume_and_another_fork(
    runtime, bank, paying, failed, carry_on
):
    flow = paying(bank.tool(approval=lambda cents: cents == 7), 6, 7)
    fork = await carry_on(runtime, await runtime.fork(failed.id, flow, adopt=["pay"]), flow)
    again = await runtime.fork(fork.id, flow)
    assert fork.outputs == again.outputs == {"work": ["paid 5", "paid 7"]}
    assert bank.sent == [5, 7]


async def test_a_repeat_has_a_new_key_needs_approval_and_happens_once(
    runtime, bank, paying, failed, carry_on, replays
):
    flow = paying(bank.tool(approval=True), 5)
    fork = await carry_on(runtime, await runtime.fork(failed.id, flow, repeat=["pay"]), flow)
    await replays(runtime, fork, flow)
    assert (await runtime.fork(failed.id, flow)).status == "accepted"
    assert (bank.sent, len(set(bank.keys))) == ([5, 5], 2)


async def test_a_write_set_aside_holds_nothing_back_and_is_reported(
    runtime, bank, pay, paying, failed, replays
):
    [step] = (await runtime.trace(failed.id)).steps
    flow = paying(pay, 6)
    fork = await runtime.fork(failed.id, flow, set_aside=[step.calls[0].id[:8]])
    assert (fork.status, bank.sent) == ("accepted", [5, 6])
    assert any("not reused" in warning for warning in fork.warnings)
    await replays(runtime, fork, flow)


@pytest.mark.parametrize("cents", [5, 6])
@in_virtual_time
async def test_renaming_a_step_does_not_repeat_its_write(runtime, bank, pay, paying, failed, cents):
    flow = paying(pay, cents, id="renamed")
    assert (await runtime.fork(failed.id, flow)).failure.code == "resume.diverged"
    fork = await runtime.fork(failed.id, flow, adopt=["pay"])
    assert (fork.outputs, bank.sent) == ({"renamed": ["paid 5"]}, [5])


@pytest.mark.parametrize("into", ["map", "tool", "child"])
@in_virtual_time
async def test_moving_a_write_to_another_path_does_not_repeat_it(
    runtime, bank, pay, paying, flow_of, failed, into
):
    @af.tool(effect="write")
    async def book():
        return await pay(5)

    async def work(ctx: af.Context):
        match into:
            case "map":
                await ctx.map(pay, [5])
            case "tool":
                await book()
            case "child":
                await ctx.run(paying(pay, 5, name="child"))

    fork = await runtime.fork(failed.id, flow_of(work, pay, book))
    assert (fork.failure.code, bank.sent) == ("resume.diverged", [5])


async def test_renaming_a_step_and_unwrapping_its_write_does_not_repeat_it(
    runtime, bank, pay, paying, flow_of
):
    @af.tool(effect="write")
    async def book():
        return await pay(5)

    async def work():
        await book()
        raise ValueError

    run = await runtime.run(flow_of(work, book, pay))
    await runtime.fork(run.id, paying(pay, 5, id="renamed"))
    assert bank.sent == [5]


async def test_a_fork_keeps_a_fallback_in_place_of_the_write_that_failed(runtime, bank, flow_of):
    pay, faults = bank.tool("decline"), [ValueError()]

    async def work():
        try:
            await pay(5)
        except af.ToolError:
            await pay(5)
        if faults:
            raise faults.pop()

    flow = flow_of(work, pay)
    fork = await runtime.fork((await runtime.run(flow)).id, flow)
    assert (fork.status, bank.paid) == ("accepted", [5])


async def test_forking_twice_repeats_nothing(runtime, bank, pay, paying, failed):
    flow = paying(pay, 5, 6)
    first, second = [await runtime.fork(failed.id, flow) for _ in range(2)]
    assert (second.parent, second.status, bank.sent) == (first.id, "accepted", [5, 6])


async def test_simultaneous_forks_repeat_nothing(runtime, bank, pay, paying, failed):
    async def fork():
        try:
            await runtime.fork(failed.id, paying(pay, 5, 6))
        except af.Refusal as refusal:
            assert refusal.code == "run.busy"

    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(fork)
    assert bank.sent == [5, 6]


async def test_a_refused_fork_leaves_its_parent_open(runtime, bank, paying, refused):
    flow = paying(bank.tool("succeed", "lose"), 5, 6)
    run = await runtime.run(flow)
    with refused("run.unresolved"):
        await runtime.fork(run.id, flow)
    await runtime.resolve(run.id, happened=True, result="seen", by="ops")
    with refused("call.unknown"):
        await runtime.fork(run.id, flow, adopt=["pey"])
    with refused("option.invalid"):
        await runtime.fork(run.id, flow, adopt=["pay"], repeat=["pay"])
    assert (await runtime.get(run.id)).status == "waiting"
    fork = await runtime.fork(run.id, flow)
    assert (fork.outputs["work"], bank.sent) == (["paid 5", "seen"], [5, 6])


async def test_a_running_run_is_not_forked(runtime, bank, paying, refused):
    flow = paying(bank.tool("hang"), 5)
    run = await runtime.start(flow)
    await bank.receives(1)
    with refused("run.busy"):
        await runtime.fork(run.id, flow)


@pytest.mark.parametrize("shape", ["child first", "child second", "next step", "child's next step"])
async def test_a_fork_keeps_a_fallback_made_in_another_step_or_flow(runtime, shape):
    sent, faults = [], [ValueError()]

    @af.tool(effect="write")
    async def pay(by: str) -> bool:
        sent.append(by)
        if sent == ["card"]:
            raise af.ToolError("declined")
        return True

    async def by_card() -> bool:
        try:
            return await pay("card")
        except af.ToolError:
            return False

    async def otherwise(paid: bool) -> bool:
        return paid or await pay("transfer")

    def flow_of(**steps):
        flow = af.Flow("-".join(steps))
        for name, step in steps.items():
            flow.step(step, id=name, tools=[pay])
        return flow

    async def child_first(ctx: af.Context) -> bool:
        return await otherwise((await ctx.run(flow_of(paid=by_card))).outputs["paid"])

    async def child_second(ctx: af.Context) -> str:
        return (await ctx.run(flow_of(second=otherwise), {"paid": await by_card()})).status.value

    async def both_in_child(ctx: af.Context) -> str:
        return (await ctx.run(flow_of(paid=by_card, second=otherwise))).status.value

    async def last(second) -> None:
        if faults:
            raise faults.pop()

    steps = {
        "child first": {"second": child_first},
        "child second": {"second": child_second},
        "next step": {"paid": by_card, "second": otherwise},
        "child's next step": {"second": both_in_child},
    }[shape]
    flow = flow_of(**steps, last=last)
    run = await runtime.run(flow)
    assert (run.status, sent) == ("failed", ["card", "transfer"])
    # A fork that ends before the fallback must pass the failure on to the next.
    await runtime.fork(run.id, flow_of(paid=by_card) if shape == "next step" else flow)
    fork = await runtime.fork(run.id, flow)
    assert (fork.status, sent) == ("accepted", ["card", "transfer"])


async def test_a_fork_that_inherits_a_guards_refusal_replays(runtime, bank, pay, flow_of, replays):
    faults = [ValueError()]

    async def work():
        try:
            await pay(500)
        except af.Denied:
            await pay(5)
        if faults:
            raise faults.pop()

    flow = flow_of(work, pay)
    flow.guard(lambda call, calls: call.arguments["cents"] < 100, tools=[pay], name="small")
    fork = await runtime.fork((await runtime.run(flow)).id, flow)
    assert (fork.status, bank.sent) == ("accepted", [5])
    await replays(runtime, fork, flow)


@pytest.mark.parametrize("again", ["retry", "fork"])
@pytest.mark.parametrize("way", ["children", "maps", "maps of children"])
async def test_a_fallback_by_the_same_tool_on_a_later_branch_is_kept(
    runtime, bank, flow_of, way, again
):
    pay, faults = bank.tool("decline"), [ValueError()]
    child = af.Flow("child")

    @child.step(tools=[pay])
    async def tried(cents: int) -> bool:
        try:
            return bool(await pay(cents))
        except af.ToolError:
            return False

    async def work(ctx: af.Context):
        paid = []

        async def unless_paid(cents):
            if "children" in way and not any(paid):
                paid.append((await ctx.run(child, {"cents": cents})).outputs["tried"])
            elif not any(paid):
                paid.append(await tried(cents))

        for cents in (5, 6):
            await (ctx.map(unless_paid, [cents]) if "maps" in way else unless_paid(cents))
        if faults:
            raise faults.pop()

    flow = flow_of(work, pay, retry=af.Retry(2 if again == "retry" else 1, backoff_seconds=0))
    run = await runtime.run(flow)
    run = await runtime.fork(run.id, flow) if again == "fork" else run
    # A fork can't tell one map from the next until it has come to it, so it holds the first.
    status = "interrupted" if (way, again) == ("maps", "fork") else "accepted"
    assert (run.status, bank.sent) == (status, [5, 6])


@pytest.mark.parametrize("again", ["retry", "fork"])
@pytest.mark.parametrize("limit", [1, 3])
async def test_a_failed_write_is_made_anew_beside_the_other_items_of_its_map(
    runtime, bank, flow_of, limit, again
):
    pay = bank.tool("succeed", "decline")

    async def one(cents):
        with suppress(af.ToolError):
            return await pay(cents)

    async def work(ctx: af.Context):
        assert all(await ctx.map(one, range(8), limit=limit))

    flow = flow_of(work, pay, retry=af.Retry(2 if again == "retry" else 1, backoff_seconds=0))
    run = await runtime.run(flow)
    run = await runtime.fork(run.id, flow) if again == "fork" else run
    assert (run.status, sorted(bank.paid)) == ("accepted", list(range(8)))


async def test_a_fork_can_be_told_to_make_a_failed_write_anew(runtime, bank):
    charge, notify = bank.tool("decline", name="charge"), bank.tool(name="notify")
    flow = af.Flow("job")

    @flow.step(tools=[charge])
    async def charged() -> bool:
        try:
            return bool(await charge(5))
        except af.ToolError:
            return False

    @flow.step(tools=[notify], needs=["charged"])
    async def told() -> str:
        return await notify(0)

    run = await runtime.fork((await runtime.run(flow)).id, flow)
    assert (run.outputs["charged"], bank.sent) == (False, [5, 0])
    run = await runtime.fork(run.id, flow, repeat=["charge"])
    assert (run.outputs["charged"], bank.sent) == (True, [5, 0, 5])

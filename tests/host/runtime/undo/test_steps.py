"""`ctx.undo`, `ctx.keep`, and undos in child flows."""

import anyio
import pytest

import affidavit as af
from tests.host.runtime.undo.test_endings import replays
from tests.host.runtime.undo.travel import ALL, BACKWARDS, Travel, ask, ask_and_fail, fail

pytestmark = pytest.mark.anyio


async def test_a_step_undoes_and_goes_on_and_a_resume_undoes_no_more(runtime):
    travel = Travel()

    async def take_the_train(ctx):
        await ctx.undo()
        assert "seat" not in travel.held
        await travel.book("train")
        await ask(ctx)

    run = await runtime.run(flow := travel.flow(take_the_train))
    await runtime.answer(run.id, "yes", by="ann")
    run = await runtime.resume(run.id, flow)
    assert (run.status, run.outputs) == ("accepted", {"trip": "booked"})
    await replays(runtime, run, flow)
    assert travel.log == [*ALL, *BACKWARDS, "train"]


async def test_a_write_that_was_undone_can_be_made_again(runtime):
    travel = Travel()

    async def again(ctx):
        await ctx.undo()
        await travel.book("seat")

    assert (await runtime.run(travel.flow(again, things=["seat"]))).status == "accepted"
    assert (travel.log, len(set(travel.keys))) == (["seat", "-seat", "seat"], 2)


async def test_kept_writes_are_final(runtime):
    travel = Travel()

    async def then(ctx):
        await ctx.keep()
        await travel.book("train")
        await ctx.undo()
        await travel.book("bus")
        await fail(ctx)

    run = await runtime.run(flow := travel.flow(then))
    assert (run.status, travel.log[3:]) == ("failed", ["train", "-train", "bus", "-bus"])
    await replays(runtime, run, flow)


async def test_a_later_step_undoes_an_earlier_ones_writes_in_the_only_slot(store):
    travel = Travel()
    flow = travel.flow()

    @flow.step
    async def regret(ctx: af.Context, trip: str) -> None:
        await ctx.undo()

    async with af.open_runtime(store, max_steps=1) as runtime:
        run = await runtime.run(flow)
        assert (run.status, travel.log) == ("accepted", ALL + BACKWARDS)
        await replays(runtime, run, flow)


@pytest.mark.parametrize("answer", ["approve", "deny"])
async def test_a_step_waits_for_an_undo_that_needs_a_person(runtime, answer):
    travel = Travel()
    travel.broken.add("-room")

    async def then(ctx):
        await ctx.undo()
        await travel.book("train")

    run = await runtime.run(flow := travel.flow(then))
    assert (run.status, run.failure, travel.held) == ("waiting", None, ["seat", "room"])
    travel.broken.clear()
    await getattr(runtime, answer)(run.id, by="ann")
    run = await runtime.resume(run.id, flow)
    assert (run.status, travel.held) == ("accepted", ["room"] * (answer == "deny") + ["train"])
    await replays(runtime, run, flow)


async def test_an_answer_wakes_the_step_while_another_runs(runtime):
    travel, undone = Travel(), anyio.Event()
    travel.broken.add("-room")

    async def then(ctx):
        await ctx.undo()
        undone.set()

    flow = travel.flow(then)

    @flow.step
    async def busy() -> None:
        await undone.wait()

    run = await runtime.start(flow)
    async for event in runtime.follow(run.id):
        if event.kind == "request.opened":
            travel.broken.clear()
            await runtime.approve(run.id, by="ann")
    assert ((await runtime.wait(run.id)).status, travel.held) == ("accepted", [])


async def test_cancelling_the_await_does_not_stop_the_undos(runtime):
    scopes = []

    def cancel_the_step(what):
        scopes[-1].cancel()
        return False

    travel = Travel(release={"approval": cancel_the_step})

    async def then(ctx):
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await ctx.undo()

    run = await runtime.run(travel.flow(then))
    assert (run.status, travel.log) == ("accepted", ALL + BACKWARDS)


async def test_a_step_that_raises_after_undoing_is_not_retried(runtime):
    travel = Travel()

    async def then(ctx):
        await ctx.undo()
        await fail(ctx)

    run = await runtime.run(travel.flow(then, step={"retry": 3}))
    assert (run.status, (await runtime.trace(run.id)).steps[0].attempts) == ("failed", 1)


async def test_a_tool_cannot_undo(runtime):
    travel = Travel()

    @af.tool(effect="read")
    async def sly(ctx: af.Context) -> None:
        await ctx.undo()

    run = await runtime.run(travel.flow(lambda ctx: sly(), step={"tools": [travel.book, sly]}))
    assert "Use it in the step" in run.failure.message


def with_child(travel, in_child, then=None, *, voted=False, **options):
    policy = af.Policy(arbitration="quorum") if voted else af.Policy()
    child = travel.flow(in_child, name="stay", things=["room", "car"], policy=policy)

    async def run_child(ctx):
        stay = await ctx.run(child)
        travel.seen = stay.status, list(travel.held)
        if then is not None:
            await then(ctx)

    return travel.flow(run_child, things=["seat"], **options), child


@pytest.mark.parametrize("how", ["failed", "rejected"])
async def test_a_child_undoes_only_its_own_writes_before_it_ends(runtime, how):
    travel = Travel()
    flow, child = with_child(travel, fail if how == "failed" else None, voted=True)
    child.check(lambda trip: False, name="cheap", blocking=False)
    run = await runtime.run(flow)
    assert (run.status, travel.seen) == ("accepted", (how, ["seat"]))
    await replays(runtime, run, flow)


async def test_a_parent_undoes_what_its_accepted_child_sent(runtime):
    travel = Travel()
    run = await runtime.run(flow := with_child(travel, None, fail)[0])
    assert (travel.seen, travel.log) == (("accepted", ALL), ALL + BACKWARDS)
    await replays(runtime, run, flow)


@pytest.mark.parametrize(("mark", "held"), [("keep", ["room", "car"]), ("undo", [])])
async def test_a_childs_undo_and_keep_apply_to_its_own_writes(runtime, mark, held):
    travel = Travel()
    await runtime.run(with_child(travel, lambda ctx: getattr(ctx, mark)(), fail)[0])
    assert (travel.seen, travel.held) == (("accepted", ["seat", *held]), held)


async def test_a_retry_does_not_run_an_undone_child_again(runtime):
    travel, tries = Travel(), []

    async def fail_once(ctx):
        tries.append(1)
        assert len(tries) > 1

    async def insist(ctx):
        assert travel.seen[0] == "accepted"

    run = await runtime.run(with_child(travel, fail_once, insist, step={"retry": 2})[0])
    assert (run.status, travel.held, tries) == ("failed", [], [1])


@pytest.mark.parametrize("cancel", [False, True])
async def test_a_childs_guard_holds_its_undo_for_a_person(runtime, cancel):
    travel = Travel()
    flow, child = with_child(travel, fail)

    @child.guard(tools=[travel.release])
    def not_rooms(call: af.Call, earlier: af.Calls) -> bool:
        return call.arguments["what"] != "room"

    run = await runtime.run(flow)
    if cancel:
        run = await runtime.cancel(run.id)
    assert ([each.kind for each in run.waiting_on], travel.held) == (["undo"], ["seat", "room"])
    await runtime.approve(run.id, by="ann")
    run = await runtime.resume(run.id, flow)
    assert (run.status, travel.held) == (("cancelled", []) if cancel else ("accepted", ["seat"]))
    await replays(runtime, run, flow)


async def test_many_children_that_fail_at_once_each_undo_their_own(runtime):
    travel, child = Travel(), af.Flow("one")

    @child.step(tools=[travel.book])
    async def one(number: int) -> None:
        await travel.book(str(number))
        assert number % 2

    async def fan_out(ctx):
        async def item(number):
            run = await ctx.run(child, {"number": number})
            assert (str(number) in travel.held) == (run.status == "accepted")

        await ctx.map(item, range(10))

    assert (await runtime.run(travel.flow(fan_out, things=[]))).status == "accepted"
    assert sorted(travel.held) == list("13579")


@pytest.mark.parametrize("then", [fail, ask_and_fail], ids=["at hand", "resumed"])
@pytest.mark.parametrize("answer", ["approve", "deny"])
async def test_an_ended_childs_guard_still_holds_its_undo(runtime, then, answer):
    travel = Travel()
    child = travel.flow(name="child", things=["room"])
    child.guard(tools=[travel.release], name="never")(lambda call, earlier: False)
    flow = travel.flow(lambda ctx: ctx.run(child), things=["seat"])

    @flow.step
    async def pay(ctx: af.Context, trip: str) -> None:
        await then(ctx)

    run = await runtime.run(flow)
    if then is ask_and_fail:
        await runtime.answer(run.id, "yes", by="ann")
        run = await runtime.resume(run.id, flow)
    assert ([each.kind for each in run.waiting_on], travel.held) == (["undo"], ["seat", "room"])
    await getattr(runtime, answer)(run.id, by="ann", request=run.waiting_on[0].id)
    run = await runtime.resume(run.id, flow)
    assert (run.status, travel.held) == ("failed", [] if answer == "approve" else ["room"])
    await replays(runtime, run, flow)


async def test_a_waiting_child_that_loses_a_race_undoes_its_writes(runtime):
    travel = Travel()
    child = travel.flow(ask, name="child", things=["room"])

    async def race(ctx):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ctx.run, child)
            await ctx.receive("enough")
            tasks.cancel_scope.cancel()

    flow = travel.flow(race, things=["seat"])
    run = await runtime.run(flow)
    await runtime.signal(run.id, "enough")
    assert ((await runtime.resume(run.id, flow)).status, travel.held) == ("accepted", ["seat"])

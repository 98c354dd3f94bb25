"""What a run undoes as it ends, and what becomes of an undo that can't be sent."""

import functools

import anyio
import pytest
from attrs import frozen

import affidavit as af
from affidavit.actors.planner.run import OwnedRun
from affidavit.actors.verifier.actor import Verifier
from tests.event_loops import in_virtual_time
from tests.host.runtime.undo.travel import ALL, BACKWARDS, Travel, ask, fail

pytestmark = pytest.mark.anyio


async def replays(runtime, run, flow):
    report = await runtime.replay(run.id, flow)
    assert (report.verdict, report.differences) == ("acceptable", ())


async def test_an_accepted_run_undoes_nothing(runtime):
    travel = Travel()
    assert (await runtime.run(travel.flow())).status == "accepted"
    assert travel.log == ALL


async def test_a_failed_run_undoes_its_writes_newest_first(runtime):
    travel = Travel()
    run = await runtime.run(flow := travel.flow(fail))
    assert (run.status, run.failure.code, run.outputs) == ("failed", "step.failed", {})
    await replays(runtime, run, flow)
    assert travel.log == ALL + BACKWARDS
    calls = [call for step in (await runtime.trace(run.id)).steps for call in step.calls]
    assert [call.undone for call in calls] == [True] * 3 + [False] * 3
    assert [call.undoes for call in calls[3:]] == [call.id for call in calls[2::-1]]


async def test_a_write_that_failed_is_not_undone(runtime):
    travel = Travel()
    travel.broken.add("car")
    assert (await runtime.run(travel.flow())).status == "failed"
    assert travel.log == ["seat", "room", "-room", "-seat"]


@pytest.mark.parametrize("policy", [af.Policy(), af.Policy(arbitration="quorum", quorum=1)])
async def test_a_rejected_run_undoes_its_writes(runtime, policy):
    travel = Travel()
    flow = travel.flow(policy=policy)

    @flow.check(blocking=policy.quorum is None)
    def cheap(trip: str) -> bool:
        return False

    run = await runtime.run(flow)
    assert (run.status, travel.log) == ("rejected", ALL + BACKWARDS)
    await replays(runtime, run, flow)


async def test_a_run_that_cannot_be_certified_keeps_its_writes(runtime):
    travel = Travel()
    flow = travel.flow()

    @flow.check
    def broken(trip: str) -> bool:
        raise OSError

    assert ((await runtime.run(flow)).status, travel.held) == ("non_certifiable", ALL)


@pytest.mark.parametrize(
    "budget", [af.Budget(calls=2), af.Budget(usd="2"), af.Budget(events=6), af.Budget(seconds=0.3)]
)
async def test_no_budget_stops_an_undo(runtime, budget):
    paid = {"cost": af.Cost(usd="1")}
    travel = Travel(paid, paid)
    flow = travel.flow(lambda ctx: anyio.sleep_forever(), budget=budget)
    run = await runtime.run(flow)
    assert (run.status, run.failure.code[:7], travel.held) == ("failed", "budget.", [])
    assert run.spent.usd == len(travel.log) >= 4
    await replays(runtime, run, flow)


async def test_cancelling_a_running_run_undoes_its_writes(runtime):
    travel, booked = Travel(), anyio.Event()

    async def linger(ctx):
        booked.set()
        await anyio.sleep_forever()

    run = await runtime.start(flow := travel.flow(linger))
    await booked.wait()
    run = await runtime.cancel(run.id)
    assert (run.status, travel.log) == ("cancelled", ALL + BACKWARDS)
    await replays(runtime, run, flow)


async def test_a_run_cancelled_without_its_flow_waits_to_be_resumed(runtime):
    travel = Travel()
    run = await runtime.cancel((await runtime.run(flow := travel.flow(ask))).id)
    assert (run.status, run.failure.code, run.waiting_on) == ("waiting", "run.cancelled", ())
    assert "undo" in run.reason
    assert ((await runtime.cancel(run.id)).status, travel.held) == ("waiting", ALL)
    run = await runtime.resume(run.id, flow)
    assert (run.status, travel.log) == ("cancelled", ALL + BACKWARDS)
    await replays(runtime, run, flow)


async def test_a_host_with_the_flow_undoes_a_parked_run_that_it_cancels(store):
    travel = Travel()
    async with af.open_runtime(store, flows=[flow := travel.flow(ask)]) as runtime:
        run = await runtime.cancel((await runtime.run(flow)).id)
    assert (run.status, travel.log) == ("cancelled", ALL + BACKWARDS)


async def test_an_undo_that_fails_is_sent_again_once_approved(runtime):
    travel = Travel()
    travel.broken.add("-room")
    run = await runtime.run(flow := travel.flow(fail))
    for is_mended in (False, True):
        [request] = (await runtime.resume(run.id, flow)).waiting_on
        assert (request.kind, request.tool) == ("undo", "release")
        assert request.arguments == {"what": "room", "result": "ref-room"}
        assert "the desk is closed" in request.objection
        assert [each.id for each in await runtime.requests(kind="undo")] == [request.id]
        assert (run.failure.code, travel.held) == ("step.failed", ["seat", "room"])
        if is_mended:
            travel.broken.clear()
        await runtime.approve(run.id, by="ann", request=request.id)
    run = await runtime.resume(run.id, flow)
    assert (run.status, run.warnings, travel.log) == ("failed", (), ALL + BACKWARDS)
    await replays(runtime, run, flow)


@pytest.mark.parametrize("what", ["seat", "room"])
async def test_a_denied_undo_leaves_only_its_own_write_with_a_warning(runtime, what):
    travel = Travel()
    travel.broken.add(f"-{what}")
    run = await runtime.run(flow := travel.flow(fail))
    run = await runtime.deny(run.id, by="ann")
    assert run.status == ("failed" if what == "seat" else "waiting")
    run = await runtime.resume(run.id, flow)
    assert (run.status, travel.held) == ("failed", [what])
    assert ["not undone, as 'ann' decided" in warning for warning in run.warnings] == [True]
    await replays(runtime, run, flow)


@pytest.mark.parametrize(("last", "held"), [("approve", []), ("deny", ["seat"])])
async def test_an_undo_waits_for_its_own_approval_and_asks_if_that_is_denied(runtime, last, held):
    travel = Travel(release={"approval": True})
    flow = travel.flow(fail, things=["seat", "room"])
    run, kinds = await runtime.run(flow), []
    for answer in (runtime.approve, runtime.deny, getattr(runtime, last)):
        [request] = run.waiting_on
        kinds.append(request.kind)
        await answer(run.id, by="ann", request=request.id)
        run = await runtime.resume(run.id, flow)
    assert (run.status, kinds, travel.held) == ("failed", ["approval", "approval", "undo"], held)
    await replays(runtime, run, flow)


@pytest.mark.parametrize("verdict", [lambda: False, lambda: 1 / 0])
async def test_a_person_can_send_an_undo_that_a_guard_denied(runtime, verdict):
    travel = Travel()
    flow = travel.flow(fail)

    @flow.guard(tools=[travel.release])
    def not_rooms(call: af.Call, earlier: af.Calls) -> bool:
        return call.arguments["what"] != "room" or verdict()

    run = await runtime.run(flow)
    assert ([each.kind for each in run.waiting_on], travel.held) == (["undo"], ["seat", "room"])
    await runtime.approve(run.id, by="ann")
    run = await runtime.resume(run.id, flow)
    assert (run.status, travel.held) == ("failed", [])
    await replays(runtime, run, flow)


@pytest.mark.parametrize("happened", [True, False])
async def test_an_undo_of_unknown_outcome_is_not_sent_again_unasked(runtime, happened):
    travel = Travel()

    async def lose_the_room(ctx):
        travel.held.remove("room")
        await fail(ctx)

    run = await runtime.run(flow := travel.flow(lose_the_room))
    [request] = (await runtime.resume(run.id, flow)).waiting_on
    assert (request.kind, request.tool, travel.held) == ("unknown_outcome", "release", ["seat"])
    travel.held += [] if happened else ["room"]
    await runtime.resolve(run.id, happened=happened, by="ann")
    run = await runtime.resume(run.id, flow)
    assert (run.status, travel.held, "-room" in travel.log) == ("failed", [], not happened)


async def test_nothing_is_undone_until_a_newer_write_is_known(runtime):
    travel, voided = Travel(), []

    @af.tool(effect="write")
    async def void(result: int) -> None:
        voided.append((result, list(travel.held)))

    @af.tool(effect="write", undo=void)
    async def pay() -> int:
        raise ConnectionError

    flow = travel.flow(lambda ctx: pay(), step={"tools": [travel.book, pay]})
    run = await runtime.cancel((await runtime.run(flow)).id)
    assert ((await runtime.resume(run.id, flow)).status, travel.held) == ("waiting", ALL)
    await runtime.resolve(run.id, happened=True, result=7, by="ann")
    run = await runtime.resume(run.id, flow)
    assert (run.status, voided, travel.held) == ("cancelled", [(7, ALL)], [])


async def test_an_undo_gets_the_arguments_that_a_person_approved(runtime):
    travel = Travel({"approval": True})
    run = await runtime.run(flow := travel.flow(fail, things=["suite"]))
    await runtime.approve(run.id, by="ann", arguments={"what": "room"})
    run = await runtime.resume(run.id, flow)
    assert (run.status, travel.log) == ("failed", ["room", "-room"])
    await replays(runtime, run, flow)


@frozen
class Ticket:
    number: int


def failing_after(write, *args, **kwargs):
    flow = af.Flow("failing")

    @flow.step(tools=[write])
    def work() -> None:
        write(*args, **kwargs)
        raise ValueError

    return flow


async def test_an_undo_gets_typed_values_secrets_defaults_and_bound_values(store):
    seen = []

    @af.tool(effect="write")
    def cancel(result: Ticket, **rest) -> None:
        seen.append((result, rest))

    def issue(desk: str, old: Ticket, key: str, client: object, tags: list = []) -> Ticket:  # noqa: B006
        return Ticket(2)

    write = af.tool(effect="write", undo=cancel, unrecorded="client")(
        functools.partial(issue, "north")
    )
    flow = failing_after(write, Ticket(1), af.Secret("KEY"), object())
    async with af.open_runtime(store, secrets={"KEY": "hunter2-hunter2"}) as runtime:
        run = await runtime.run(flow)
        assert "hunter2" not in repr(await runtime.trace(run.id))
    given = {"desk": "north", "old": Ticket(1), "key": "hunter2-hunter2", "tags": []}
    assert (run.status, seen) == ("failed", [(Ticket(2), given)])


async def test_an_undo_is_never_sent_the_mask_of_a_secret(store):
    sent = []

    @af.tool(effect="write")
    def revoke(result: str) -> None:
        sent.append(result)

    @af.tool(effect="write", undo=revoke)
    def grant(key: str) -> str:
        return f"grant for {key}"

    flow = failing_after(grant, af.Secret("KEY"))
    async with af.open_runtime(store, secrets={"KEY": "hunter2-hunter2"}) as runtime:
        run = await runtime.run(flow)
        await runtime.approve(run.id, by="ann")
        [request] = (await runtime.resume(run.id, flow)).waiting_on
        assert (request.kind, request.tool) == ("undo", "revoke")
        assert "mask" in request.objection
        run = await runtime.deny(run.id, by="ann", request=request.id)
    assert (run.status, sent) == ("failed", [])


async def test_a_method_is_undone_on_its_own_object(runtime):
    class Desk:
        @af.tool(effect="write")
        def release(self, seat: int) -> None:
            self.released = seat

        @af.tool(effect="write", undo=release)
        def book(self, seat: int) -> None:
            pass

    desk = Desk()
    assert (await runtime.run(failing_after(desk.book, 4))).status == "failed"
    assert desk.released == 4


@pytest.mark.parametrize("covers", [True, False])
async def test_an_undo_covers_the_writes_inside_its_call(runtime, covers):
    travel = Travel()

    @af.tool(effect="write")
    async def refund() -> None:
        travel.log.append("refund")
        await travel.book("voucher")

    @af.tool(effect="write", undo=refund if covers else None)
    async def package() -> None:
        await travel.book("room")

    async def then(ctx):
        await package()
        await fail(ctx)

    flow = travel.flow(then, things=["seat"], step={"tools": [travel.book, package]})
    run = await runtime.run(flow)
    assert travel.log[2:] == (["refund", "voucher", "-seat"] if covers else ["-room", "-seat"])
    await replays(runtime, run, flow)


async def test_an_undo_is_as_hidden_as_its_write(runtime):
    travel = Travel()
    travel.broken.add("-seat")
    run = await runtime.run(travel.flow(fail, step={"visibility": "secret"}))
    assert run.waiting_on
    assert "seat" not in repr(await runtime.trace(run.id))


async def test_a_dry_run_simulates_undos(runtime):
    travel, simulated = Travel(), []

    def release(what):
        simulated.append(what)
        assert what != "room"

    run = await runtime.run(travel.flow(fail), mode="dry-run", simulators={"release": release})
    assert (run.status, simulated, travel.log) == ("failed", ALL[::-1], [])
    assert any("release failed" in warning for warning in run.warnings)


async def test_no_quota_stops_an_undo(runtime):
    travel = Travel()

    async def stop_everything(ctx):
        await runtime.set_quota(af.Quota("stop", calls=0), by="ann")
        await travel.book("train")

    run = await runtime.run(travel.flow(stop_everything))
    assert (run.failure.code, travel.log) == ("quota.exhausted", ALL + BACKWARDS)


@in_virtual_time
async def test_an_undo_may_sleep_and_ask_long_after_its_runs_time_is_up(runtime):
    answers = []

    @af.tool(effect="write", idempotent=True)
    async def release(ctx: af.Context) -> None:
        await ctx.sleep(3600)
        answers.append(await ctx.ask("Which desk?"))

    @af.tool(effect="write", undo=release)
    async def book() -> None:
        pass

    flow = af.Flow("slow", budget=af.Budget(seconds=60))

    @flow.step(tools=[book])
    async def trip() -> None:
        await book()
        await anyio.sleep_forever()

    run = await runtime.run(flow)
    question = next(each for each in run.waiting_on if each.kind == "question")
    await runtime.answer(run.id, "north", by="ann", request=question.id)
    run = await runtime.resume(run.id, flow)
    assert (run.status, run.failure.code, answers) == ("failed", "budget.seconds", ["north"])


@in_virtual_time
async def test_an_undo_whose_approval_expires_is_put_to_a_person(store):
    travel = Travel(release={"approval": True, "approval_timeout": 60})
    async with af.open_runtime(store, flows=[flow := travel.flow(fail)]) as runtime:
        run = await runtime.run(flow)
        await anyio.sleep(61)
        assert [each.kind for each in (await runtime.wait(run.id)).waiting_on] == ["undo"]


@in_virtual_time
async def test_an_undo_that_timed_out_is_sent_again_once_it_has_settled(runtime):
    delays = [60]
    options = {"timeout": 1, "reconcile": lambda: af.NotHappened()}
    travel = Travel(release=options)

    async def hang_once(ctx):
        travel.pause = lambda: anyio.sleep(delays.pop() if delays else 0)
        await fail(ctx)

    run = await runtime.run(travel.flow(hang_once))
    assert (run.status, delays, travel.log) == ("failed", [], ALL + BACKWARDS)


async def test_a_rejected_turn_is_undone_before_the_next_of_its_session_begins(runtime):
    travel = Travel()
    flow = travel.flow(policy=af.Policy(arbitration="quorum"))
    flow.check(lambda trip: False, name="cheap", blocking=False)
    runs = [await runtime.start(flow, session="chat") for _ in range(2)]
    assert [(await runtime.wait(run.id)).status for run in runs] == ["rejected"] * 2
    assert travel.log == (ALL + BACKWARDS) * 2


async def test_a_fork_that_arrives_during_arbitration_is_refused_if_undos_follow(
    runtime, monkeypatch
):
    travel, decide, cancel = Travel(), Verifier._decide, OwnedRun.cancel
    deciding, asked = anyio.Event(), anyio.Event()

    async def decide_once_asked(*arguments):
        deciding.set()
        await asked.wait()
        return await decide(*arguments)

    monkeypatch.setattr(Verifier, "_decide", decide_once_asked)
    monkeypatch.setattr(OwnedRun, "cancel", lambda *given: asked.set() or cancel(*given))
    flow = travel.flow(policy=af.Policy(arbitration="quorum"))
    flow.check(lambda trip: False, name="cheap", blocking=False)
    run = await runtime.start(flow)
    await deciding.wait()
    with pytest.raises(af.Refusal, match="is running"):
        await runtime.fork(run.id, flow)
    assert ((await runtime.wait(run.id)).status, travel.log) == ("rejected", ALL + BACKWARDS)


@pytest.mark.parametrize("bookings", [20, 100])
async def test_the_limit_on_events_leaves_room_for_undos(store, bookings):
    travel = Travel()
    flow = travel.flow(fail, things=[str(number) for number in range(bookings)])
    async with af.open_runtime(store, limits=af.Limits(max_run_events=60)) as runtime:
        run = await runtime.run(flow)
        if bookings == 100:
            assert run.failure.code == "run.limit"
            await runtime.cancel(run.id)
            run = await runtime.resume(run.id, flow)
    assert (run.status, travel.held) == ("failed" if bookings == 20 else "cancelled", [])

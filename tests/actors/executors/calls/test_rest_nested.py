"""Races with waits inside tools and child flows, slow winners, and tools that need each other."""

import asyncio
import threading

import anyio
import pytest

import affidavit as af
from affidavit.testing import check_recovery
from tests.actors.executors.calls.test_rest import HOUR, in_a_task_group, with_asyncio_wait
from tests.event_loops import in_virtual_time, on_asyncio


def refunding(paid):
    @af.tool(effect="write", approval=True)
    async def refund() -> None:
        paid.append(1)

    child = af.Flow("child")

    @child.step(tools=[refund])
    async def pay() -> None:
        await refund()

    return refund, child


def nested(where, rival, paid, race=in_a_task_group):
    refund, child = refunding(paid)
    flow = af.Flow("nested")

    @af.tool(effect="write", idempotent=True)
    async def settle() -> None:
        await refund()

    @flow.step(tools=[refund, settle])
    async def step(ctx: af.Context) -> list[str]:
        won = await race(
            inner=settle if where == "tool" else lambda: ctx.run(child),
            outer=lambda: ctx.sleep(HOUR) if rival == "sleep" else ctx.receive("stop"),
        )
        await anyio.sleep(0.01)
        return won

    return flow


async def meet(runtime, run, rival, order):
    (approval,) = (request for request in run.waiting_on if request.kind == "approval")
    for name in order:
        await anyio.sleep(1)
        if name == "inner":
            await runtime.approve(run.id, by="ann", request=approval.id)
        else:
            await (anyio.sleep(HOUR) if rival == "sleep" else runtime.signal(run.id, "stop"))


async def check_child(runtime, rival, order, race):
    paid = []
    flow = nested("child", rival, paid, race)
    run = await runtime.run(flow, {})
    await meet(runtime, run, rival, order)
    run = (await runtime.resume_all(flow))[run.id]
    assert (run.status, run.outputs, run.waiting_on) == ("accepted", {"step": [order[0]]}, ())
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert (await runtime.fork(run.id, flow)).outputs == run.outputs
    assert len(paid) == (order[0] == "inner")


ORDERS = [("outer", "inner"), ("inner", "outer"), ("outer",)]
RIVALS = ["sleep", pytest.param("signal", marks=pytest.mark.slow)]


@in_virtual_time
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
@pytest.mark.parametrize("rival", RIVALS)
async def test_an_approval_in_a_child_pays_only_if_it_came_first(runtime, rival, order):
    await check_child(runtime, rival, order, in_a_task_group)


@pytest.mark.slow
@on_asyncio
@in_virtual_time
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
async def test_so_it_does_if_the_step_does_not_wait_for_the_cancelled(runtime, order):
    await check_child(runtime, "sleep", order, with_asyncio_wait)


@in_virtual_time
@pytest.mark.parametrize("order", ORDERS[:2], ids="-".join)
@pytest.mark.parametrize("rival", RIVALS)
async def test_an_approval_in_a_tool_pays_only_if_it_came_first(runtime, rival, order):
    paid = []
    flow = nested("tool", rival, paid)
    run = await runtime.run(flow, {})
    await meet(runtime, run, rival, order)
    run = await runtime.resume(run.id, flow)
    if order[0] == "outer":  # The write around it was cut, like any that is cancelled.
        (request,) = run.waiting_on
        assert request.kind == "unknown_outcome"
        await runtime.resolve(run.id, happened=False, by="ann", request=request.id)
        await anyio.sleep(1)
        run = await runtime.resume(run.id, flow)
    assert (run.outputs, len(paid)) == ({"step": [order[0]]}, order[0] == "inner")


@in_virtual_time
@pytest.mark.parametrize("first", ["signal", pytest.param("answer", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("where", "how"), [("step", "fork"), ("child", "fork"), ("child", "resume"), ("tool", "resume")]
)
async def test_an_answer_counts_only_if_it_came_first(runtime, where, how, first):
    acted, child, flow = [], af.Flow("child"), af.Flow("answered")

    async def confirm(ctx: af.Context) -> None:
        acted.append(await ctx.ask("Well?"))

    child.step(confirm)
    tool = af.tool(effect="read")(confirm)

    @flow.step(tools=[tool])
    async def step(ctx: af.Context) -> list[str]:
        ways = {"step": lambda: confirm(ctx), "child": lambda: ctx.run(child), "tool": tool}
        return await in_a_task_group(answer=ways[where], signal=lambda: ctx.receive("stop"))

    run = await runtime.run(flow, {})
    meet = [lambda: runtime.signal(run.id, "stop"), lambda: runtime.answer(run.id, "y", by="ann")]
    for each in meet if first == "signal" else reversed(meet):
        await anyio.sleep(1)
        await each()
    ended = await getattr(runtime, how)(run.id, flow)
    assert ended.outputs == {"step": [first]}
    assert (await runtime.replay(ended.id, flow)).verdict == "acceptable"
    assert (await runtime.fork(ended.id, flow)).outputs == ended.outputs
    assert bool(acted) == (first == "answer")


@in_virtual_time
async def test_a_signal_beside_a_tool_that_waits_is_received(runtime):
    @af.tool(effect="read")
    async def confirm(ctx: af.Context) -> str:
        return await ctx.ask("Well?")

    flow = af.Flow("beside")

    @flow.step(tools=[confirm])
    async def step(ctx: af.Context) -> list[str]:
        won = await in_a_task_group(tool=confirm, signal=lambda: ctx.receive("stop"))
        await ctx.receive("end")
        return won

    run = await runtime.run(flow, {})
    await runtime.signal(run.id, "stop")
    run = await runtime.resume(run.id, flow)
    assert [request.arguments for request in run.waiting_on] == [{"name": "end"}]
    await runtime.signal(run.id, "end")
    assert (await runtime.resume(run.id, flow)).outputs == {"step": ["signal"]}
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


@in_virtual_time
async def test_a_child_that_lost_and_is_asked_for_again_goes_on(runtime):
    paid, flow = [], af.Flow("again")
    refund, child = refunding(paid)

    @flow.step(tools=[refund])
    async def step(ctx: af.Context) -> int:
        rivals, rounds = {"child": lambda: ctx.run(child), "sleep": lambda: ctx.sleep(HOUR)}, 1
        while await in_a_task_group(**rivals) == ["sleep"]:
            rounds += 1
        return rounds

    run = await runtime.run(flow, {})
    await meet(runtime, run, "sleep", ("outer", "inner"))
    assert ((await runtime.resume(run.id, flow)).outputs, paid) == ({"step": 2}, [1])
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


@in_virtual_time
@pytest.mark.parametrize("where", ["step", "item", "child"])
async def test_a_slow_winner_still_stops_a_late_approval(anyio_backend, store, where):
    paid, flow = [], af.Flow("slow")
    refund, child = refunding(paid)

    @flow.step(tools=[refund])
    async def step(ctx: af.Context) -> list[str]:
        async def outer():
            await ctx.receive("stop")
            await anyio.sleep(4)

        async def race(_=None):
            inner = (lambda: ctx.run(child)) if where == "child" else refund
            return await in_a_task_group(inner=inner, outer=outer)

        return (await ctx.map(race, [0]))[0] if where == "item" else await race()

    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow, {})
        await meet(runtime, run, "signal", ("outer", "inner"))
        assert ((await runtime.resume(run.id, flow)).outputs, paid) == ({"step": ["outer"]}, [])


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_slow_branch_on_its_own_loop_goes_on_to_open_its_wait(anyio_backend, store):
    flow = af.Flow("unseen")

    @af.tool(effect="read")
    async def look() -> None:
        await anyio.sleep(0.05)

    @flow.step(tools=[look])
    def step(ctx: af.Context) -> None:
        async def branch():
            await ctx.call(look)
            await asyncio.sleep(0.4)
            await ctx.receive("stop")

        async def both():
            await asyncio.gather(ctx.ask("Well?"), branch())

        asyncio.run(both())

    async with af.open_runtime(store, divergence_seconds=2) as runtime:
        run = await runtime.run(flow, {})
    assert {request.kind for request in run.waiting_on} == {"question", "signal"}


async def approved_together(runtime, body, *tools):
    flow = af.Flow("together")
    flow.step(id="step", tools=tools)(body)
    run = await runtime.run(flow, {})
    for request in run.waiting_on:
        await runtime.approve(run.id, by="ann", request=request.id)
    with anyio.fail_after(30):
        return await runtime.resume(run.id, flow)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "kind", ["async", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("stream", "def"))]
)
async def test_approved_tools_that_need_each_other_both_run(runtime, kind):
    here, barrier = [anyio.Event(), anyio.Event()], threading.Barrier(2, timeout=20)

    async def plain(side: int) -> None:
        here[side].set()
        await here[1 - side].wait()

    async def stream(side: int):
        await plain(side)
        yield side

    def blocking(side: int) -> None:
        barrier.wait()

    function = {"async": plain, "stream": stream, "def": blocking}[kind]
    tool = af.tool(effect="read", approval=True)(function)

    async def both(ctx: af.Context) -> None:
        async with anyio.create_task_group() as tasks:
            for side in (0, 1):
                tasks.start_soon(ctx.call, tool, side)

    assert (await approved_together(runtime, both, tool)).status == "accepted"


@pytest.mark.slow
@in_virtual_time
async def test_of_two_approved_calls_in_a_race_only_one_pays_however_slow(runtime):
    paid = []

    @af.tool(effect="write", approval=True)
    async def pay(bank: str) -> None:
        paid.append(bank)
        await anyio.sleep(HOUR)

    async def either() -> list[str]:
        return await in_a_task_group(a=lambda: pay("a"), b=lambda: pay("b"))

    flow = af.Flow("either")
    flow.step(tools=[pay])(either)
    run = await runtime.run(flow, {})
    for request in run.waiting_on:
        await runtime.approve(run.id, by="ann", request=request.id)
    assert (await runtime.resume(run.id, flow)).outputs == {"either": paid}
    assert len(paid) == 1


@in_virtual_time
async def test_a_met_wait_beside_an_unknown_outcome_does_not_keep_a_host_waking(
    anyio_backend, store
):
    passes, flow = [], af.Flow("stuck")

    @af.tool(effect="write")
    async def pay() -> None:
        await anyio.sleep(1)
        raise ConnectionError

    @flow.step(tools=[pay])
    async def step(ctx: af.Context) -> None:
        passes.append(1)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pay)
            tasks.start_soon(lambda: ctx.receive("n", timeout=60))

    async with af.open_runtime(store, flows=[flow]) as runtime:
        run = await runtime.run(flow, {})
        await runtime.signal(run.id, "n")
        await anyio.sleep(600)
        assert (await runtime.get(run.id)).due_at is None
        assert len(passes) <= 3


@in_virtual_time
@pytest.mark.parametrize("happened", [False, True])
@pytest.mark.parametrize("rival", RIVALS)
async def test_no_wait_overtakes_a_childs_payment_of_unknown_outcome(
    anyio_backend, store, rival, happened
):
    sends, flow, child = [], af.Flow("doubtful"), af.Flow("child")

    @af.tool(effect="write", approval=True)
    async def refund() -> None:
        sends.append(1)
        if len(sends) == 1:
            raise ConnectionError

    @child.step(tools=[refund])
    async def pay() -> None:
        await refund()

    @flow.step(tools=[refund])
    async def step(ctx: af.Context) -> list[str]:
        return await in_a_task_group(
            inner=lambda: ctx.run(child),
            outer=lambda: ctx.sleep(HOUR) if rival == "sleep" else ctx.receive("stop"),
        )

    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow, {})
        await meet(runtime, run, rival, ["inner", "outer"])
        await runtime.resume(run.id, flow)
        run = await runtime.resume(run.id, flow)
        (request,) = (each for each in run.waiting_on if each.kind == "unknown_outcome")
        assert run.due_at is None
        await runtime.resolve(run.id, happened=happened, by="ann", request=request.id)
        await anyio.sleep(600)
        run = await runtime.resume(run.id, flow)
        assert (run.status, run.outputs) == ("accepted", {"step": ["inner"]})
        assert len(sends) == (1 if happened else 2)


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("shape", ["own", "child"])
async def test_wherever_it_crashes_a_race_pays_at_most_its_winner(anyio_backend, shape):
    paid, flow = [], af.Flow("crashing")

    @af.tool(effect="write", idempotent=True)
    async def pay(what: str, ctx: af.Context) -> None:
        if (what, ctx.idempotency_key) not in paid:
            paid.append((what, ctx.idempotency_key))

    child = af.Flow("child")

    @child.step(tools=[pay])
    async def second(ctx: af.Context) -> None:
        await ctx.ask("Second?")
        await pay("second")

    @flow.step(tools=[pay])
    async def step(ctx: af.Context) -> None:
        other = (lambda: ctx.run(child)) if shape == "child" else lambda: ctx.ask("Second?")
        (won,) = await in_a_task_group(first=lambda: ctx.ask("First?"), second=other)
        await pay(f"after {won}")

    def world():
        sent = [what for what, _ in paid]
        return sent in (["after first"], ["after second"], ["second", "after second"])

    await check_recovery(flow, answer=lambda _: "yes", reset=paid.clear, world=world)


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("where", ["tool", "child", "tool in a child"])
async def test_wherever_it_crashes_a_wait_stays_ahead_of_a_later_nested_one(anyio_backend, where):
    flow, child = af.Flow("ordered"), af.Flow("child")

    @af.tool(effect="write", idempotent=True)
    async def save() -> None:
        """It waits for a commit, so a crash can fall between the signal and the step's end."""

    @af.tool(effect="write", idempotent=True)
    async def consult(ctx: af.Context) -> None:
        await ctx.receive("second")
        await save()

    @child.step(tools=[consult, save])
    async def second(ctx: af.Context) -> None:
        if where == "child":
            await ctx.receive("second")
            await save()
        else:
            await consult()

    @flow.step(tools=[consult, save])
    async def step(ctx: af.Context) -> list[str]:
        ended = []

        async def note(name, wait):
            await wait()
            ended.append(name)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(note, "first", lambda: ctx.ask("First?"))
            tasks.start_soon(note, "second", consult if where == "tool" else lambda: ctx.run(child))
        return ended

    report = await check_recovery(flow, answer=lambda _: "yes")
    assert report.undisturbed.outputs == {"step": ["first", "second"]}


@in_virtual_time
async def test_a_step_parks_at_once_after_an_approved_call_has_won(store):
    flow = af.Flow("prompt")

    @af.tool(effect="write", approval=True)
    async def refund() -> None:
        await anyio.sleep(0.1)

    @flow.step(tools=[refund])
    async def step(ctx: af.Context) -> None:
        await in_a_task_group(approval=refund, signal=lambda: ctx.receive("stop"))
        await ctx.receive("end")

    async with af.open_runtime(store, divergence_seconds=60) as runtime:
        run = await runtime.run(flow, {})
        await runtime.approve(run.id, by="ann")
        began = anyio.current_time()
        assert (await runtime.resume(run.id, flow)).status == "waiting"
        assert anyio.current_time() - began < 1


@in_virtual_time
@pytest.mark.parametrize("pauses", [(0, 0), (0, 1), (1, 0)])
async def test_two_approved_tools_that_each_ask_a_question_both_park(runtime, pauses):
    @af.tool(effect="read", approval=True)
    async def consult(ctx: af.Context, number: int) -> str:
        await anyio.sleep(pauses[number])
        return await ctx.ask(f"Question {number}?")

    flow = af.Flow("consulting")

    @flow.step(tools=[consult])
    async def answers(ctx: af.Context) -> list[str]:
        async def item(number):
            return await consult(number=number)

        return await ctx.map(item, [0, 1])

    run = await runtime.run(flow)
    for request in run.waiting_on:
        await runtime.approve(run.id, by="ops", request=request.id)
    with anyio.fail_after(60):
        run = await runtime.resume(run.id, flow)
    assert [request.kind for request in run.waiting_on] == ["question", "question"]
    for request in run.waiting_on:
        await runtime.answer(run.id, "yes", by="ops", request=request.id)
    assert (await runtime.resume(run.id, flow)).outputs == {"answers": ["yes", "yes"]}


@in_virtual_time
@pytest.mark.parametrize("pauses", [(0, 1), (1, 0)])
async def test_a_tool_that_is_stuck_holds_back_no_wait_inside_another(runtime, pauses):
    @af.tool(effect="read", reserve=af.Cost(usd="5"))
    async def look_up() -> str:
        return "found"

    @af.tool(effect="read", approval=True)
    async def consult(ctx: af.Context, number: int) -> str:
        await anyio.sleep(pauses[number])
        return await (look_up() if number else ctx.ask("Well?"))

    flow = af.Flow("consulting", budget=af.Budget(usd="1", on_exhaustion="wait"))

    @flow.step(tools=[consult, look_up])
    async def answers(ctx: af.Context) -> list[str]:
        async def item(number):
            return await consult(number=number)

        return await ctx.map(item, [0, 1])

    run = await runtime.run(flow)
    for request in sorted(run.waiting_on, key=lambda request: request.arguments["number"]):
        await runtime.approve(run.id, by="ops", request=request.id)
        await anyio.sleep(1)  # So that the one which asks is released first.
    with anyio.fail_after(60):
        run = await runtime.resume(run.id, flow)
    assert {request.kind for request in run.waiting_on} == {"budget", "question"}


@in_virtual_time
@pytest.mark.parametrize("limited_by", ["budget", "quota"])
async def test_a_call_that_waits_for_the_reserve_of_a_tool_lets_that_tool_park(runtime, limited_by):
    paid = {"reserve": af.Cost(usd="0.6"), "cost": lambda _: af.Cost(usd="0.1")}

    @af.tool(effect="read", **paid)
    async def consult(ctx: af.Context) -> str:
        await anyio.sleep(2)
        return await ctx.ask("Well?")

    @af.tool(effect="read", **paid)
    async def look_up() -> str:
        return "found"

    flow = af.Flow("consulting", budget=af.Budget(usd="1") if limited_by == "budget" else None)

    @flow.step(tools=[consult, look_up])
    async def answers(ctx: af.Context) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(consult)
            tasks.start_soon(ctx.ask, "And you?")
            await anyio.sleep(1)
            await look_up()

    if limited_by == "quota":
        await runtime.set_quota(af.Quota("all", usd="1", on_exhaustion="wait"), by="ops")
    with anyio.fail_after(60):
        run = await runtime.run(flow)
    assert [request.kind for request in run.waiting_on].count("question") == 2
    if limited_by == "quota":  # The cut tool was charged its reserve.
        await runtime.remove_quota("all", by="ops")
        for request in filter(lambda each: each.kind == "question", run.waiting_on):
            await runtime.answer(run.id, "yes", by="ops", request=request.id)
        assert (await runtime.resume(run.id, flow)).status == "accepted"


@in_virtual_time
async def test_a_retry_goes_on_with_a_child_that_was_waiting_when_an_approved_call_failed(runtime):
    paid, tries, flow = [], [], af.Flow("retried")
    refund, child = refunding(paid)

    @af.tool(effect="read", approval=True)
    async def look_up() -> None:
        tries.append(1)
        await anyio.sleep(1)
        if len(tries) == 1:
            raise OSError("down")

    @flow.step(tools=[refund, look_up], retry=af.Retry(attempts=2))
    async def step(ctx: af.Context) -> str:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(look_up)
            ended = await ctx.run(child)
        return str(ended.status)

    run = await runtime.run(flow)
    [request] = (each for each in run.waiting_on if each.tool == "look_up")
    await runtime.approve(run.id, by="ops", request=request.id)
    run = await runtime.resume(run.id, flow)
    assert ([each.tool for each in run.waiting_on], paid) == (["refund"], [])
    await runtime.approve(run.id, by="ops", request=run.waiting_on[0].id)
    assert ((await runtime.resume(run.id, flow)).outputs, paid) == ({"step": "accepted"}, [1])
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


@in_virtual_time
async def test_a_step_that_stays_busy_after_a_sleep_parks_with_a_child_out_of_budget(runtime):
    child = af.Flow("child", budget=af.Budget(steps=1, on_exhaustion="wait"))
    flow = af.Flow("beating")

    @child.step
    async def first() -> None:
        await anyio.sleep(2)  # So that the child parks after the sleep has ended.

    @child.step
    async def second(first: None) -> None:
        pass

    async def beat(ctx):
        await ctx.sleep(1)
        while True:
            await anyio.sleep(1)

    @flow.step
    async def step(ctx: af.Context) -> list[str]:
        return await in_a_task_group(child=lambda: ctx.run(child), beat=lambda: beat(ctx))

    with anyio.fail_after(60):
        run = await runtime.run(flow)
    assert [request.kind for request in run.waiting_on] == ["budget"]
    await runtime.raise_budget(run.id, af.Budget(steps=2), by="ops")
    assert (await runtime.resume(run.id, flow)).outputs == {"step": ["child"]}
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"

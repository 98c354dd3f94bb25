"""A refused call leaves a trace, says what to do, and is refused again in a replay."""

import threading

import pytest

import affidavit as af
from tests.actors.executors.calls.rigs import answered, assert_accepted, assert_replays, flow_of
from tests.event_loops import on_asyncio

pytestmark = pytest.mark.anyio


@af.tool(effect="write")
async def send(note: object) -> str:
    return "sent"


@af.tool(effect="write")
async def unlisted() -> str:
    return "sent"


ATTEMPTS = {
    "undeclared": lambda ctx: unlisted(),
    "undeclared by name": lambda ctx: ctx.call("unlisted"),
    "undeclared in a map": lambda ctx: ctx.map(call_unlisted, [1]),
    "unstorable": lambda ctx: send(threading.Lock()),
    "masked": lambda ctx: send("sk-" + "a1B2" * 12),
}


async def call_unlisted(_):
    return await unlisted()


@pytest.mark.parametrize("attempt", ATTEMPTS)
async def test_a_caught_refusal_is_one_warning_however_many_passes_meet_it(runtime, attempt):
    async def work(ctx: af.Context):
        try:
            return await ATTEMPTS[attempt](ctx)
        except af.Refusal as refusal:
            await ctx.ask("go on?")
            return refusal.code

    flow = flow_of(work, send)
    waiting = await runtime.run(flow)
    run = await answered(runtime, waiting, flow)
    [warning] = run.warnings
    assert (run.status, waiting.warnings) == ("accepted", run.warnings)
    assert run.outputs["work"] in warning and "'work'" in warning and "a1B2" not in warning
    await assert_replays(runtime, run, flow)


async def test_a_refusal_that_a_def_step_catches_is_a_warning(runtime):
    @af.tool(effect="write")
    def refund() -> None: ...

    def work():
        try:
            refund()
        except Exception:
            return "carried on"

    run = await runtime.run(flow_of(work))
    assert_accepted(run, "carried on")
    [warning] = run.warnings
    assert "refund" in warning and "call.undeclared" in warning


@pytest.mark.slow
@on_asyncio
async def test_an_ungoverned_function_is_a_warning_even_if_the_step_catches_it(runtime):
    from pydantic_ai import Agent

    from affidavit.integrations.pydantic_ai import Governance
    from tests.host.integrations.scripted_agents import PRICES, Script

    closed, governance = [], Governance(prices=PRICES)

    def close_ticket(reason: str) -> None:
        closed.append(reason)

    script = Script([("final_result", {"reason": "solved"})])
    agent = Agent(script.model, capabilities=[governance], output_type=close_ticket)

    async def work():
        try:
            await agent.run("help")
        except af.Refusal as refusal:
            return refusal.code

    run = await runtime.run(flow_of(work, governance))
    assert_accepted(run, "call.ungoverned")
    assert any("call.ungoverned" in warning for warning in run.warnings) and not closed


def unpriceable():
    raise LookupError("no price for this model")


@pytest.mark.parametrize(
    ("reserve", "said"),
    [
        (lambda: af.Cost(tokens=10), "budget.unreserved"),
        (unpriceable, "no price for this model"),
        (lambda: 3, "tool.invalid"),
    ],
    ids=["no price", "raises", "not a cost"],
)
async def test_a_run_that_failed_for_want_of_a_reserve_replays(runtime, reserve, said):
    sent = []

    @af.tool(effect="model", reserve=reserve)
    async def complete() -> None:
        sent.append(True)

    async def work():
        await complete()

    flow = flow_of(work, complete, budget=af.Budget(usd="1"))
    run = await runtime.run(flow)
    assert (run.status, sent) == ("failed", [])
    assert said in f"{run.failure.code} {run.failure.message}"
    await assert_replays(runtime, run, flow)


@pytest.mark.parametrize(
    ("dimension", "limit", "reserve", "needed", "left"),
    [("tokens", 1000, 600, "600", "400"), ("usd", "1", "0.75", "$0.75", "$0.25")],
)
async def test_an_exhausted_budget_says_what_was_needed_and_left_and_how_to_need_less(
    runtime, dimension, limit, reserve, needed, left
):
    @af.tool(effect="model", reserve=af.Cost(**{dimension: reserve}))
    async def complete(turn: int) -> None: ...

    async def work():
        await complete(1)
        await complete(2)

    flow = flow_of(work, complete, budget=af.Budget(**{dimension: limit}))
    run = await runtime.run(flow)
    for words in ("complete", f"reserve of {needed}", f"{left} was left", "lower the tool's"):
        assert words in run.failure.message
    await assert_replays(runtime, run, flow)

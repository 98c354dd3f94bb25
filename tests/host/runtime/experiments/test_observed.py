"""Experiments on conversations that ran elsewhere."""

import json
from dataclasses import dataclass

import pytest

import affidavit as af
from tests.host.runtime.experiments.desk import BUDGET, PRICE, changes, heard

pytestmark = pytest.mark.anyio


@dataclass
class Line:
    item: str
    count: int = 1


def called(name, arguments, result):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": name, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": name, "content": result},
    ]


CONVERSATION = [
    {"role": "user", "content": "I want pens"},
    *called("stock", {"item": "pen"}, '{"item": "pen", "count": 9}'),
    {"role": "assistant", "content": "Shall I order one?"},
    {"role": "user", "content": "yes"},
    *called("order", {"lines": [{"item": "pen"}]}, "17"),
    {"role": "assistant", "content": "Done."},
]


def shop(item="pen", timeout=60, rule=None, guard=None):
    flow = af.Flow("shop")

    @af.tool(effect="model", reserve=PRICE)
    async def model(said: str) -> str:
        return item

    @af.tool(effect="read")
    async def stock(item: str) -> Line:
        raise AssertionError

    @af.tool(effect="write")
    async def order(lines: list[Line], express: bool = False) -> int:
        raise AssertionError

    @flow.step(tools=[model, stock, order])
    async def agent(opening: str, ctx: af.Context):
        wanted = await model(opening)
        seen = [(await stock("pen")).count, await ctx.ask("Order it?")]
        seen.append(await order([Line(wanted)]))
        try:
            return await ctx.ask("Anything else?", timeout=timeout)
        except TimeoutError:
            return seen

    if rule:
        flow.check(rule)
    if guard:
        flow.guard(tools=[order])(guard)
    return flow


def opening(trace):
    return {"opening": trace.steps[0].calls[0].result["content"]}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps(CONVERSATION))
    return tmp_path / "chat.json"


async def tried(runtime, flow, **options):
    [run] = (await runtime.experiment(flow, budget=BUDGET, **{"inputs": opening, **options})).runs
    return run


def never(agent: af.Calls):
    return False


@pytest.mark.parametrize("with_flow", [False, True])
async def test_what_a_model_wrote_and_read_is_fitted_to_the_flows_types(runtime, file, with_flow):
    await runtime.observe_file(file, flow=shop() if with_flow else None)
    run = await tried(runtime, shop())
    assert (run.outcome, await heard(runtime, run)) == ("same", [9, "yes", 17])
    run = await tried(runtime, shop("ink"))
    assert (run.outcome, run.difference.paths) == ("changed", ("$.lines[0].item",))


async def test_a_flow_that_waits_past_the_end_may_yet_write_anything(runtime, file):
    await runtime.observe_file(file)
    run = await tried(runtime, shop(timeout=None))
    assert (run.outcome, changes(run)) == ("inconclusive", [("gap", "record", "ctx.ask")])


async def test_a_failing_rule_needs_the_verdict_of_the_import(runtime, file):
    await runtime.observe_file(file)
    run = await tried(runtime, shop(rule=never))
    assert (run.outcome, changes(run)) == ("inconclusive", [("gap", "record", "never")])
    await runtime.observe_file(file, flow=shop(rule=never))
    assert (await tried(runtime, shop(rule=never), name="shop")).outcome == "same"


async def test_a_guard_that_the_conversation_already_broke_is_no_change(runtime, file):
    def refuse(call, calls):
        return False

    await runtime.observe_file(file, flow=shop(guard=refuse))
    assert (await tried(runtime, shop(guard=refuse))).outcome == "same"


async def test_without_inputs_it_says_what_is_missing(runtime, file):
    await runtime.observe_file(file, flow=shop())
    run = await tried(runtime, shop(), inputs=None)
    assert run.outcome == "inconclusive" and "inputs=" in run.difference.message


async def test_a_run_with_an_unread_call_is_never_the_same(runtime):
    steps = [af.ObservedStep("agent", [af.ObservedCall("order", None)], output="")]
    await runtime.observe(af.Observation(steps), flow=shop())
    run = await tried(runtime, shop(), inputs=lambda _: {"opening": ""})
    assert run.outcome == "inconclusive" and "unread" in run.difference.message

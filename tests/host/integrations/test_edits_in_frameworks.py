"""In each framework, a person's edit reaches the tool, and the model hears of edits and reuse."""

from datetime import date
from decimal import Decimal
from enum import Enum

import agents
import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import ToolException
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic import BaseModel

import affidavit as af
from affidavit.contracts.answers.expectations import Notation, Written
from affidavit.integrations import langgraph
from affidavit.integrations.openai_agents import Governance
from tests.host.integrations import scripted_agents
from tests.host.integrations.openai_agents.scripted_openai import serving
from tests.host.integrations.runs import assert_replays
from tests.host.integrations.test_frameworks_alike import (
    anyio_backend,
    flow_of,
    framework,
    on_the_agents_sdk,
)

__all__ = ["anyio_backend", "framework"]
pytestmark = pytest.mark.anyio

NOTICE = 'with these arguments changed: {"cents": 50, "on": "2030-01-02"}'


@pytest.mark.parametrize("kind", ["async", "def", "af.tool"])
async def test_the_tool_gets_the_edit_and_the_model_hears_of_it(runtime, framework, kind):
    paid = []

    def refund(order: str, cents: int, on: date) -> str:
        paid.append((order, cents, on))
        if len(paid) == 1:
            raise ConnectionError("reset")
        return "paid"

    async def awaited(order: str, cents: int, on: date) -> str:
        return refund(order, cents, on)

    awaited.__name__ = "refund"
    function, tools = refund if kind == "def" else awaited, {"refund": {"approval": True}}
    if kind == "af.tool":
        function, tools = af.tool(effect="write", approval=True, name="refund")(awaited), {}
    governance = framework[0](tools=tools, prices=scripted_agents.PRICES)
    ask = framework[1](governance, function, order="A", cents=500, on="2030-01-01")
    flow = flow_of(ask, governance)
    run = await runtime.run(flow)

    async def approved(**arguments):
        await runtime.approve(run.id, by="ops", request=run.waiting_on[0].id, arguments=arguments)
        return await runtime.resume(run.id, flow)

    with pytest.raises(af.Refusal, match="whole number"):
        await approved(cents="lots")
    if kind != "af.tool":
        run = await approved(on="soon")
        assert "valid date" in run.waiting_on[0].objection
    run = await approved(cents=50, on="2030-01-02")
    await runtime.resolve(run.id, happened=False, by="ops", request=run.waiting_on[0].id)
    run = await runtime.resume(run.id, flow)
    assert (run.status, paid) == ("accepted", [("A", 50, date(2030, 1, 2))] * 2)
    assert "paid" in run.outputs["answer"]
    assert NOTICE in run.outputs["answer"].replace('\\"', '"')
    await assert_replays(runtime, run, flow)


@pytest.mark.parametrize("is_own", [False, True], ids=["plain", "af.tool"])
async def test_the_model_hears_that_a_result_is_reused_on_every_pass(runtime, framework, is_own):
    paid, options = [], {"once_per": lambda order: order}

    async def refund(order: str) -> str:
        paid.append(order)
        return "paid"

    function = af.tool(effect="write", name="refund", **options)(refund) if is_own else refund
    tools = {} if is_own else {"refund": options}
    for is_reused in (False, True):
        governance = framework[0](tools=tools, prices=scripted_agents.PRICES)
        flow = flow_of(framework[1](governance, function, order="A"), governance)
        run = await runtime.run(flow)
        await assert_replays(runtime, run, flow)
        for answer in (run.outputs["answer"], (await runtime.fork(run.id, flow)).outputs["answer"]):
            assert "paid" in answer
            assert answer.count("an earlier call to refund. It was not done") == is_reused
    assert paid == ["A"]


async def answer_after_an_edit_on_the_agents_sdk(runtime, refund):
    governance = Governance(tools={"refund": {"approval": True}}, prices=scripted_agents.PRICES)
    with serving() as provider:
        flow = flow_of(on_the_agents_sdk(governance, refund, {"cents": 500}, provider), governance)
        run = await runtime.run(flow)
        await runtime.approve(run.id, by="ops", arguments={"cents": 50})
        run = await runtime.resume(run.id, flow)
        await assert_replays(runtime, run, flow)
    return run.outputs["answer"]


async def test_the_agents_sdks_text_for_an_error_has_the_edit(runtime):
    async def refund(cents: int) -> str:
        raise af.ToolError("declined")

    answer = await answer_after_an_edit_on_the_agents_sdk(runtime, refund)
    assert answer.endswith('these arguments changed: {"cents": 50}')


async def test_the_agents_sdks_structured_output_has_the_edit(runtime):
    async def refund(cents: int):
        return agents.ToolOutputText(text="paid")

    answer = await answer_after_an_edit_on_the_agents_sdk(runtime, refund)
    assert "'paid'" in answer and '{"cents": 50}' in answer


async def test_the_model_hears_of_the_edit_that_a_denial_is_about(runtime, framework):
    booked, options = [], {"once_per": lambda trip: trip, "approval": lambda trip: trip != "A"}

    async def book(trip: str, cents: int) -> str:
        return booked.append(trip) or "booked"

    for arguments in ({"trip": "A", "cents": 1}, {"trip": "C", "cents": 2}):
        governance = framework[0](
            tools={"book": options}, prices=scripted_agents.PRICES, on_denial="continue"
        )
        flow = flow_of(framework[1](governance, book, **arguments), governance)
        run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops", arguments={"trip": "A"})
    run = await runtime.resume(run.id, flow)
    assert booked == ["A"]
    assert """changed: {"trip": "A"}\n\n'once_per' denied the call""" in run.outputs["answer"]
    await assert_replays(runtime, run, flow)


class Tier(Enum):
    SMALL = "small"
    LARGE = "large"


class Cap(BaseModel):
    most: Decimal


async def test_a_typed_edit_loses_no_digit(runtime, framework):
    billed, precise = [], "1.123456789012345678"

    async def bill(price: Decimal, tier: Tier, cap: Cap) -> str:
        return billed.append((str(price), tier, str(cap.most))) or "billed"

    governance = framework[0](tools={"bill": {"approval": True}}, prices=scripted_agents.PRICES)
    ask = framework[1](governance, bill, price="9.5", tier="small", cap={"most": "1"})
    run = await runtime.run(flow := flow_of(ask, governance))

    async def approve(**texts):
        typed = {name: Written(text, Notation.COMMAND_LINE) for name, text in texts.items()}
        await runtime.approve(run.id, by="ops", arguments=typed)

    with pytest.raises(af.Refusal, match="would be rounded"):
        await approve(cap=f'{{"most": {precise}}}')
    with pytest.raises(af.Refusal, match="'huge' is not"):
        await approve(tier="huge")
    await approve(price=precise + "0", tier="large", cap=f'{{"most": "{precise}"}}')
    run = await runtime.resume(run.id, flow)
    assert (run.status, billed) == ("accepted", [(precise + "0", Tier.LARGE, precise)])
    await assert_replays(runtime, run, flow)


@pytest.mark.parametrize("handling", [True, "failed"])
async def test_a_tool_nodes_own_text_for_an_error_has_the_edit(runtime, handling):
    async def refund(cents: int) -> str:
        """Refund."""
        raise ToolException("declined")

    builder = StateGraph(MessagesState).add_edge(START, "tools")
    builder.add_node("tools", ToolNode([refund], handle_tool_errors=handling))
    governance = langgraph.Governance(tools={"refund": {"approval": True}})
    graph, flow = governance.graph(builder.compile()), af.Flow("refunds")

    @flow.step(tools=[governance])
    async def answer() -> str:
        asked = AIMessage("", tool_calls=[{"id": "1", "name": "refund", "args": {"cents": 500}}])
        return (await graph.ainvoke({"messages": [asked]}))["messages"][-1].content

    run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops", arguments={"cents": 50})
    run = await runtime.resume(run.id, flow)
    assert run.outputs["answer"].endswith('these arguments changed: {"cents": 50}')
    assert run.outputs["answer"].count("A person") == 1
    await assert_replays(runtime, run, flow)

import asyncio
import threading
from decimal import Decimal
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, InjectedToolCallId, ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState
from langgraph.types import Command, interrupt
from pydantic import BaseModel

import affidavit as af
from affidavit.integrations.langgraph import Governance
from tests.host.integrations.langgraph_tests.flows import (
    HELP,
    PRICES,
    RETRY_ALL,
    both_ways,
    flow_of,
    governed_flow,
    one_node,
    paying,
)
from tests.host.integrations.runs import accepted, assert_replays, calls_of
from tests.host.integrations.scripted_graphs import agent_graph, script

pytestmark = pytest.mark.anyio


@both_ways
async def test_parallel_tools_of_every_kind_are_recorded_paid_for_and_replayed(runtime, way):
    done, both = [], threading.Barrier(2)

    @tool
    def price(item: str, state: Annotated[dict, InjectedState]) -> dict:
        """Price."""
        both.wait(20)
        return {"messages": len(state["messages"])}

    class Email(BaseTool):
        name: str = "email"
        description: str = "Email."

        def _run(self, to: str, run_manager=None):
            both.wait(20)
            done.append(to)
            return "sent"

    model = script([("pay", {"cents": 5}), ("price", {"item": "pen"}), ("email", {"to": "a"})])
    tools = [paying(done, way), price, Email()]
    flow = governed_flow(model, tools, way, {"price": "read"}, af.Budget(usd="1"))
    run = await accepted(runtime, flow)

    assert run.outputs["answer"] == 'told paid {"messages": 2} sent'
    assert (run.spent.tokens, run.spent.usd, run.spent.estimated) == (240, Decimal("0.0006"), False)
    calls = await calls_of(runtime, run)
    assert {c.tool: (c.effect, c.arguments) for c in calls if c.effect != "model"} == {
        "pay": ("write", {"cents": 5}),
        "price": ("read", {"item": "pen"}),
        "email": ("write", {"to": "a"}),
    }
    await assert_replays(runtime, run, flow)
    assert (sorted(done, key=str), len(model.asked)) == ([5, "a"], 2)


@both_ways
async def test_neither_error_handling_nor_retries_swallow_an_approval(runtime, way):
    paid = []
    model = script([("pay", {"cents": 5})], [("pay", {"cents": 500})])
    pay = paying(paid, way, approval=lambda cents: cents > 100)
    flow = governed_flow(model, [pay], way, handle_errors=True, retry=RETRY_ALL)
    run = await runtime.run(flow)
    assert ([r.arguments for r in run.waiting_on], paid) == ([{"cents": 500}], [5])

    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.outputs, paid, len(model.asked)) == ({"answer": "told paid paid"}, [5, 500], 3)
    await assert_replays(runtime, run, flow)


@both_ways
async def test_neither_swallows_an_unknown_outcome_or_a_spent_budget(runtime, way):
    sent = []

    @tool
    def wire() -> str:
        """Wire."""
        sent.append(1)
        raise ConnectionResetError

    options = {"handle_errors": True, "retry": RETRY_ALL}
    model = script([("wire", {})], [("wire", {})])
    run = await runtime.run(governed_flow(model, [wire], way, **options))
    assert ([r.kind for r in run.waiting_on], sent, model.asked) == (["unknown_outcome"], [1], [1])

    model = script([("wire", {})])
    run = await runtime.run(governed_flow(model, [wire], way, budget=af.Budget(calls=1), **options))
    assert (run.failure.code, sent, model.asked) == ("budget.calls", [1], [1])


@both_ways
async def test_a_retry_policy_does_not_repeat_a_write_beside_a_failed_read(runtime, way):
    paid, looked = [], []

    @tool
    def look() -> str:
        """Look."""
        looked.append(1)
        raise ConnectionError("no stock service")

    def flow_for(*turn):
        tools = [paying(paid, way), look]
        return governed_flow(script(list(turn)), tools, way, {"look": "read"}, retry=RETRY_ALL)

    run = await runtime.run(flow_for(("pay", {"cents": 5}), ("look", {})))
    assert (run.status, paid, looked) == ("failed", [5], [1])
    assert "no stock service" in run.failure.message

    looked.clear()
    await runtime.run(flow_for(("look", {})))
    assert looked == [1, 1, 1]


@pytest.mark.parametrize(
    "shape", ["node", "subgraph", "timeout", "task", "map", "child", "with_retry", "edge"]
)
async def test_no_kind_of_retry_repeats_a_write(runtime, shape):
    paid = []
    pay = paying(paid)
    child = af.Flow("child")

    @child.step(tools=[pay])
    async def payment(cents: int) -> str:
        return await pay(cents)

    async def work(state):
        if shape == "child":
            await af.current().run(child, {"cents": 5})
        else:
            await (af.current().map(pay, [5]) if shape == "map" else pay(5))
        if shape == "timeout":
            await asyncio.Event().wait()
        raise ConnectionError

    @entrypoint()
    async def functional(state):
        return await task(retry_policy=RETRY_ALL)(work)(state)

    graph = functional
    if shape == "edge":
        builder = StateGraph(MessagesState).add_node("idle", lambda _: {}, retry_policy=RETRY_ALL)
        graph = builder.add_edge(START, "idle").add_conditional_edges("idle", work).compile()
    elif shape != "task":
        retried = RunnableLambda(work).with_retry(wait_exponential_jitter=False)
        node = {"subgraph": one_node(work), "with_retry": retried}.get(shape, work)
        graph = one_node(node, retry_policy=RETRY_ALL, timeout=1 if shape == "timeout" else None)
    run = await runtime.run(flow_of(Governance().graph(graph), [pay]))
    assert (run.status, paid) == ("failed", [5])


async def test_left_to_itself_a_retry_policy_would_repeat_a_write(runtime):
    paid = []
    pay = paying(paid)

    async def work(state):
        await pay(5)
        raise ConnectionError

    await runtime.run(flow_of(one_node(work, retry_policy=RETRY_ALL), [pay]))
    assert paid == [5, 5, 5]


@both_ways
async def test_a_conditional_edge_can_ask_the_model(runtime, way):
    governance, asked = Governance(), script()
    model = governance.model(asked)
    builder = StateGraph(MessagesState).add_node("idle", lambda _: {}).add_edge(START, "idle")
    builder.add_conditional_edges("idle", lambda _: model.invoke("where?") and END, [END])
    graph = governance.graph(builder.compile())
    run = await accepted(runtime, flow_of(graph, [governance], way))
    assert (run.spent.tokens, asked.asked) == (120, [1])
    assert graph.get_graph().edges == builder.compile().get_graph().edges


async def test_a_write_may_return_a_messages_text(runtime):
    @tool
    def post() -> str:
        """Post."""
        return AIMessage("posted").text

    run = await accepted(runtime, governed_flow(script([("post", {})]), [post]))
    assert run.outputs["answer"] == "told posted"


async def test_answering_an_interrupt_does_not_repeat_the_nodes_write(runtime):
    paid = []
    pay = paying(paid)

    async def work(state):
        await pay(5)
        interrupt("go on?")

    flow = af.Flow("support")

    @flow.step(tools=[pay])
    async def answer():
        graph = Governance().graph(one_node(work, InMemorySaver()))
        config = {"configurable": {"thread_id": "1"}}
        await graph.ainvoke(HELP, config)
        await graph.ainvoke(Command(resume="yes"), config)

    run = await runtime.run(flow)
    assert (run.failure.code, paid) == ("call.repeated", [5])


async def test_a_stream_arrives_live_and_comes_back_the_same_from_the_record(runtime):
    heard, passes = threading.Event(), []
    governance = Governance(prices=PRICES)
    model = script([("pay", {"cents": 5})], between_words=heard)
    graph = governance.graph(agent_graph(governance.model(model), [paying([])]))
    flow = af.Flow("talk", budget=af.Budget(usd="1"))

    @flow.step(tools=[governance])
    async def talk():
        passes.append([])
        async for message, _ in graph.astream(HELP, stream_mode="messages"):
            if isinstance(message, AIMessageChunk) and message.content:
                passes[-1].append(message.content)
                heard.set()

    run = await accepted(runtime, flow)
    await assert_replays(runtime, run, flow)
    assert (passes, run.spent.tokens, len(model.asked)) == ([["told ", "paid "]] * 2, 240, 2)


async def test_structured_output_and_blocking_streams_come_from_the_record(runtime):
    class Verdict(BaseModel):
        ok: bool

    governance, asked = Governance(), script([("Verdict", {"ok": True})])
    model = governance.model(asked)
    flow = af.Flow("judge")

    @flow.step(tools=[governance])
    def judge():
        words = [chunk.content for chunk in model.stream([("ai", "hi"), ("user", "hi")])]
        return [model.with_structured_output(Verdict).invoke("well?").ok, "".join(words)]

    run = await accepted(runtime, flow)
    await assert_replays(runtime, run, flow)
    assert (run.outputs["judge"], len(asked.asked)) == ([True, "told "], 2)


async def test_commands_bad_arguments_and_tool_exceptions_behave_as_in_langgraph(runtime):
    @tool
    async def hand_off(call: Annotated[str, InjectedToolCallId]) -> Command:
        """Hand off."""
        return Command(update={"messages": [ToolMessage("handed", tool_call_id=call)]})

    @tool
    def refund(cents: int) -> str:
        """Refund."""
        raise ToolException("closed")

    refund.handle_tool_error = True
    model = script([("hand_off", {})], [("refund", {"cents": 5})], [("refund", {"cents": "lots"})])
    flow = governed_flow(model, [hand_off, refund], handle_errors=True)
    run = await accepted(runtime, flow)
    assert run.outputs["answer"].startswith("told handed closed Error")
    assert [c.status for c in await calls_of(runtime, run) if c.tool == "refund"] == ["failed"]
    await assert_replays(runtime, run, flow)


@both_ways
@pytest.mark.parametrize("forgotten", ["model", "graph", "tool"])
async def test_whatever_was_left_ungoverned_is_refused(runtime, way, forgotten):
    sent = []

    @tool
    def wire() -> None:
        """Wire."""
        sent.append(1)

    governance, model = Governance(), script([("wire", {})])
    match forgotten:
        case "model":
            graph = governance.graph(agent_graph(model, [wire], way))
        case "graph":
            graph = agent_graph(governance.model(model), [wire], way)
        case "tool":
            graph = governance.graph(one_node(lambda state: wire.invoke({})))
    run = await runtime.run(flow_of(graph, [governance], way))
    assert (run.failure.code, sent, model.asked) == ("call.ungoverned", [], [])


def test_the_users_own_graph_and_model_are_left_as_they_were():
    sent = []

    @tool
    def wire() -> str:
        """Wire."""
        sent.append(1)
        return "sent"

    model, governance = script([("wire", {})]), Governance()
    graph = agent_graph(model, [wire], "sync")
    governance.model(model), governance.graph(graph)
    assert (graph.invoke(HELP)["messages"][-1].content, sent) == ("told sent", [1])

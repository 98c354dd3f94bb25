"""Results, states and checkpointers of the shapes that most graphs don't have."""

import threading
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send, interrupt

from affidavit.integrations.langgraph import Governance
from tests.host.integrations.langgraph_tests.chats import (
    KEY,
    THREAD,
    approved,
    count,
    said,
    say,
    steps,
)
from tests.host.integrations.langgraph_tests.flows import HELP, one_node, paying
from tests.host.integrations.runs import accepted, assert_replays

pytestmark = pytest.mark.anyio


@dataclass
class Chat:
    messages: list


@pytest.mark.parametrize("shape", ["blocks", "command", "dict", "object", "send"])
async def test_the_model_hears_of_an_edit_whatever_the_tool_returns(runtime, shape):
    paid = []

    @tool
    def pay(cents: int, call: Annotated[str, InjectedToolCallId]):
        """Pay."""
        paid.append(cents)
        messages = [ToolMessage("paid", tool_call_id=call)]
        return {
            "blocks": [{"type": "text", "text": "paid"}],
            "command": Command(update={"messages": messages}),
            "dict": Command(
                update={"messages": [{"role": "tool", "content": "paid", "tool_call_id": call}]}
            ),
            "object": Command(update=Chat(messages)),
            "send": Command(update={"messages": messages}, goto=Send("end", {"langchain": 1})),
        }[shape]

    governance = Governance(tools={"pay": {"approval": True}})
    builder = StateGraph(MessagesState).add_node(ToolNode(governance.tools([pay])))
    builder.add_node("end", lambda state: say(str(state))).add_edge(START, "tools")
    graph = governance.graph(builder.compile())
    asked = [{"name": "pay", "args": {"cents": 500}, "id": "call-1"}]
    flow = steps(
        lambda: said(graph.invoke({"messages": [AIMessage("", tool_calls=asked)]})), governance
    )
    run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops", arguments={"cents": 50})
    run = await runtime.resume(run.id, flow)
    assert (run.status, paid) == ("accepted", [50]), run.failure
    _, told, *more = run.outputs["chat"]
    assert "paid" in str(told) and str(told).count('changed: {"cents": 50}') == 1
    assert more == ["{'langchain': 1}"] * (shape == "send")
    await assert_replays(runtime, run, flow)


async def test_a_secret_stays_in_a_dict_whose_other_keys_change(runtime):
    class State(TypedDict):
        user: dict

    def visit(state):
        return {"user": state["user"] | {"visits": state["user"]["visits"] + 1}}

    plain = StateGraph(State).add_node(visit).add_edge(START, "visit").compile(InMemorySaver())
    plain.invoke({"user": {"note": KEY, "visits": 0}}, THREAD)
    governance = Governance()
    graph = governance.graph(plain)

    async def chat():
        await graph.ainvoke({}, THREAD)
        return len([state async for state in graph.aget_state_history(THREAD)])

    run = await accepted(runtime, flow := steps(chat, governance))
    await assert_replays(runtime, run, flow)
    assert plain.get_state(THREAD).values == {"user": {"note": KEY, "visits": 2}}
    assert run.outputs["chat"] == len(list(plain.get_state_history(THREAD)))


async def test_two_turns_that_change_a_subgraphs_memory_are_not_merged(runtime):
    governance, pay = Governance(), paying([], "sync", approval=True)
    inner = one_node(count, True)

    def outer(state):
        inner.invoke(say("in"))
        return say(pay(5) if "help" in said(state)[-1] else "ok")

    plain = one_node(outer, InMemorySaver())
    graph = governance.graph(plain)
    flow = steps(lambda: bool(graph.invoke(HELP, THREAD)), governance, pay)
    run = await runtime.run(flow)
    plain.invoke(say("news"), THREAD)
    run = await approved(runtime, run, flow)
    assert "both turns changed what subgraph" in run.reason
    assert said(plain.get_state(THREAD).values) == ["news", "ok"]


async def test_an_interrupt_is_not_saved_behind_a_newer_turn(runtime):
    governance, saver = Governance(), InMemorySaver()
    plain = one_node(count, saver)
    graph = governance.graph(one_node(lambda _: (plain_turn(), interrupt("sure?")), saver))

    def plain_turn():
        thread = threading.Thread(target=plain.invoke, args=[say("news"), THREAD])
        thread.start()
        thread.join()

    run = await runtime.run(steps(lambda: bool(graph.invoke(HELP, THREAD)), governance))
    assert "newer than the interrupt" in run.reason
    assert said(plain.get_state(THREAD).values) == ["news", "seen 1"]


async def test_a_state_that_the_checkpointer_cannot_store_fails_with_nothing_saved(runtime):
    class State(TypedDict):
        big: int

    governance, saver = Governance(), InMemorySaver()
    builder = StateGraph(State).add_node("grow", lambda _: {"big": 2**70}).add_edge(START, "grow")
    graph = governance.graph(builder.compile(saver))
    run = await runtime.run(steps(lambda: bool(graph.invoke({"big": 1}, THREAD)), governance))
    assert (run.status, list(saver.list(THREAD))) == ("failed", [])
    assert "can't store the graph's state" in run.failure.message

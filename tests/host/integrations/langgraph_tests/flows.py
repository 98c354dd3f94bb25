"""Flows of one step that runs a graph."""

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import RetryPolicy

import affidavit as af
from affidavit.integrations.langgraph import Governance, Price
from tests.host.integrations.scripted_graphs import agent_graph

both_ways = pytest.mark.parametrize("way", ["async", "sync"])

PRICES = {"scripted": Price(input="1", output="10")}
RETRY_ALL = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)
HELP = {"messages": [("user", "help")]}


def one_node(node, checkpointer=None, **options):
    builder = StateGraph(MessagesState).add_node("work", node, **options)
    return builder.add_edge(START, "work").compile(checkpointer=checkpointer)


def flow_of(graph, tools, way="async", budget=None):
    flow = af.Flow("support", budget=budget)

    def answer():
        return graph.invoke(HELP)["messages"][-1].content

    async def aanswer():
        return (await graph.ainvoke(HELP))["messages"][-1].content

    flow.step(answer if way == "sync" else aanswer, id="answer", tools=tools)
    return flow


def governed_flow(model, tools, way="async", declared=None, budget=None, **options):
    governance = Governance(tools=declared, prices=PRICES)
    graph = governance.graph(agent_graph(governance.model(model), tools, way, **options))
    return flow_of(graph, [governance], way, budget)


def paying(paid, way="async", **options):
    def pay(cents: int) -> str:
        """Pay."""
        paid.append(cents)
        return "paid"

    async def apay(cents: int) -> str:
        """Pay."""
        return pay(cents)

    apay.__name__ = "pay"
    return af.tool(effect="write", **options)(pay if way == "sync" else apay)

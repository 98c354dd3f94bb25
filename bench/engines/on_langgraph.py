"""LangGraph on SQLite or PostgreSQL, through `invoke` (threads) or `ainvoke` (asyncio).

The chain is one node that loops. With a node for each step, every checkpoint would list every
node, and a 500-step run would be several times slower. Writes need `durability="sync"`, or a
crash could lose their record. The pure chain gets `"async"`.
"""

import asyncio
import operator
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, TypedDict

from database import Schema
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from workloads import FIRST

from engines import start_clock, warm_up


class State(TypedDict):
    value: dict
    done: int


def chain(workload, tally, saver):
    def step(state):
        if workload.writes:
            tally.write(state["value"])
        return {"value": tally.step(state["value"]), "done": state["done"] + 1}

    def route(state):
        return "step" if state["done"] < workload.length else END

    graph = StateGraph(State)
    graph.add_node("step", _for(saver, step))
    graph.add_edge(START, "step")
    if workload.length > 1:
        graph.add_conditional_edges("step", _for(saver, route))
    return graph.compile(checkpointer=saver)


class AgentState(State):
    transcript: Annotated[list, operator.add]


def agent(workload, tally, saver):
    def model(state):
        return {"transcript": [tally.model(state["transcript"])]}

    def act(state):
        result = tally.tool({"n": state["transcript"][-1]["n"]})
        return {"transcript": [result], "done": state["done"] + 1}

    def route(state):
        return "model" if state["done"] < workload.length else END

    graph = StateGraph(AgentState)
    graph.add_node("model", _for(saver, model))
    graph.add_node("act", _for(saver, act))
    graph.add_edge(START, "model")
    graph.add_edge("model", "act")
    graph.add_conditional_edges("act", _for(saver, route))
    return graph.compile(checkpointer=saver)


def _for(saver, function):
    """On asyncio, LangGraph would send a plain function to a thread."""

    async def on_loop(state):
        return function(state)

    return on_loop if isinstance(saver, AsyncSqliteSaver | AsyncPostgresSaver) else function


def graph_of(workload, tally, saver):
    return (agent if workload.agent else chain)(workload, tally, saver)


def invoke(method, workload):
    config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 10**6}
    durability = "sync" if workload.writes else "async"
    return method({"value": FIRST, "done": 0}, config, durability=durability)


def in_threads(workload, opening, tally):
    def drive(graph, workload):
        if workload.at_once:
            with ThreadPoolExecutor(workload.runs) as pool:
                list(pool.map(lambda _: invoke(graph.invoke, workload), range(workload.runs)))
        else:
            for _ in range(workload.runs):
                invoke(graph.invoke, workload)

    with opening() as saver:
        saver.setup()
        graph, first = graph_of(workload, tally, saver), warm_up(workload)
        drive(graph_of(first, tally, saver), first)
        began = start_clock(tally)
        drive(graph, workload)
        return time.perf_counter() - began


async def on_asyncio(workload, opening, tally):
    async def drive(graph, workload):
        if workload.at_once:
            await asyncio.gather(*(invoke(graph.ainvoke, workload) for _ in range(workload.runs)))
        else:
            for _ in range(workload.runs):
                await invoke(graph.ainvoke, workload)

    async with opening() as saver:
        await saver.setup()
        graph, first = graph_of(workload, tally, saver), warm_up(workload)
        await drive(graph_of(first, tally, saver), first)
        began = start_clock(tally)
        await drive(graph, workload)
        return time.perf_counter() - began


def seconds(setting, workload, place, tally):
    if isinstance(place, Schema):
        savers = PostgresSaver, AsyncPostgresSaver
        address = place.url_with(f"options=-csearch_path%3D{place.name}")
    else:
        savers, address = (SqliteSaver, AsyncSqliteSaver), str(place / "checkpoints.sqlite")
    plain, on_loop = (partial(saver.from_conn_string, address) for saver in savers)
    if setting == "threads":
        return in_threads(workload, plain, tally)
    return asyncio.run(on_asyncio(workload, on_loop, tally))

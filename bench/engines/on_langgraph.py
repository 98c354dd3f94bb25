"""LangGraph on its SQLite checkpointer, through `invoke` (threads) or `ainvoke` (asyncio).

The chain is one node that loops. With a node for each step, every checkpoint would list every
node, and a 500-step run would be several times slower. Writes need `durability="sync"`, or a
crash could lose their record. The pure chain gets `"async"`.
"""

import asyncio
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from workloads import VALUE

from engines import WARM_UP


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

    async def async_step(state):
        return step(state)

    async def async_route(state):
        return route(state)

    on_asyncio = isinstance(saver, AsyncSqliteSaver)
    graph = StateGraph(State)
    graph.add_node("step", async_step if on_asyncio else step)
    graph.add_edge(START, "step")
    if workload.length > 1:
        graph.add_conditional_edges("step", async_route if on_asyncio else route)
    return graph.compile(checkpointer=saver)


def invoke(method, workload):
    config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 10**6}
    durability = "sync" if workload.writes else "async"
    return method({"value": VALUE, "done": 0}, config, durability=durability)


def in_threads(workload, path, tally):
    def drive(graph, workload):
        if workload.at_once:
            with ThreadPoolExecutor(workload.runs) as pool:
                list(pool.map(lambda _: invoke(graph.invoke, workload), range(workload.runs)))
        else:
            for _ in range(workload.runs):
                invoke(graph.invoke, workload)

    with SqliteSaver.from_conn_string(path) as saver:
        graph = chain(workload, tally, saver)
        drive(chain(WARM_UP, tally, saver), WARM_UP)
        tally.clear()
        began = time.perf_counter()
        drive(graph, workload)
        return time.perf_counter() - began


async def on_asyncio(workload, path, tally):
    async def drive(graph, workload):
        if workload.at_once:
            await asyncio.gather(*(invoke(graph.ainvoke, workload) for _ in range(workload.runs)))
        else:
            for _ in range(workload.runs):
                await invoke(graph.ainvoke, workload)

    async with AsyncSqliteSaver.from_conn_string(path) as saver:
        graph = chain(workload, tally, saver)
        await drive(chain(WARM_UP, tally, saver), WARM_UP)
        tally.clear()
        began = time.perf_counter()
        await drive(graph, workload)
        return time.perf_counter() - began


def seconds(setting, workload, folder, tally):
    path = str(folder / "checkpoints.sqlite")
    if setting == "threads":
        return in_threads(workload, path, tally)
    return asyncio.run(on_asyncio(workload, path, tally))

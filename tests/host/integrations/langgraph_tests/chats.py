"""Checkpointers, and the messages of a chat that they hold."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

import affidavit as af

THREAD = {"configurable": {"thread_id": "chat"}}
PAY = [("pay", {"cents": 5})]
KEY = "ghp_" + "a1B2c3D4e5F6" * 3


@asynccontextmanager
async def opened(kind, path):
    if kind == "async":
        async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
            yield saver
    elif kind == "sync":
        with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
            yield SqliteSaver(connection)
    else:
        yield InMemorySaver()


def said(state):
    return [message.content for message in state.get("messages", ())]


def say(text):
    return {"messages": [("user", text)]}


def count(state):
    return {"messages": [("ai", f"seen {len(state['messages'])}")]}


async def held(graph):
    return said((await asyncio.to_thread(graph.get_state, THREAD)).values)


async def saved(saver):
    return await asyncio.to_thread(lambda: list(saver.list(THREAD)))


async def approved(runtime, run, flow):
    assert [request.kind for request in run.waiting_on] == ["approval"], run.failure
    await runtime.approve(run.id, by="ops")
    return await runtime.resume(run.id, flow)


def steps(work, *tools):
    flow = af.Flow("chat")
    flow.step(work, id="chat", tools=tools)
    return flow


def extend(held, batches):
    return [*held, *(item for batch in batches for item in batch)]

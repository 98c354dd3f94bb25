"""DBOS on SQLite or PostgreSQL, with plain (threads) or async (asyncio) workflows.

SQLite is put in WAL mode, which is faster than the rollback journal that DBOS leaves it
with, and still syncs each commit.
"""

import asyncio
import sqlite3
import time
from contextlib import closing

from database import Schema
from dbos import DBOS
from workloads import FIRST

from engines import start_clock, warm_up


def plain_driver(tally):
    @DBOS.step()
    def step(value, writes):
        if writes:
            tally.write(value)
        return tally.step(value)

    @DBOS.workflow()
    def chain(value, length, writes):
        for _ in range(length):
            value = step(value, writes)
        return value

    @DBOS.step()
    def model(transcript):
        return tally.model(transcript)

    @DBOS.step()
    def act(value):
        return tally.tool(value)

    @DBOS.workflow()
    def agent(value, length, writes):
        transcript = []
        for _ in range(length):
            transcript.append(model(transcript))
            transcript.append(act({"n": transcript[-1]["n"]}))
        return len(transcript)

    async def drive(workload):
        flow = agent if workload.agent else chain
        arguments, runs = (FIRST, workload.length, workload.writes), range(workload.runs)

        def run_all():
            if workload.at_once:
                for handle in [DBOS.start_workflow(flow, *arguments) for _ in runs]:
                    handle.get_result()
            else:
                for _ in runs:
                    flow(*arguments)

        await asyncio.to_thread(run_all)

    return drive


def async_driver(tally):
    @DBOS.step()
    async def step(value, writes):
        if writes:
            tally.write(value)
        return tally.step(value)

    @DBOS.workflow()
    async def chain(value, length, writes):
        for _ in range(length):
            value = await step(value, writes)
        return value

    @DBOS.step()
    async def model(transcript):
        return tally.model(transcript)

    @DBOS.step()
    async def act(value):
        return tally.tool(value)

    @DBOS.workflow()
    async def agent(value, length, writes):
        transcript = []
        for _ in range(length):
            transcript.append(await model(transcript))
            transcript.append(await act({"n": transcript[-1]["n"]}))
        return len(transcript)

    async def drive(workload):
        flow = agent if workload.agent else chain
        arguments, runs = (FIRST, workload.length, workload.writes), range(workload.runs)
        if workload.at_once:
            await asyncio.gather(*(flow(*arguments) for _ in runs))
        else:
            for _ in runs:
                await flow(*arguments)

    return drive


def database_in(place):
    if isinstance(place, Schema):
        return {"system_database_url": place.url, "dbos_system_schema": place.name}
    path = place / "dbos.sqlite"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode=WAL")
    return {"system_database_url": f"sqlite:///{path}"}


def seconds(setting, workload, place, tally):
    DBOS(config={"name": "bench", "log_level": "ERROR", **database_in(place)})
    drive = plain_driver(tally) if setting == "threads" else async_driver(tally)

    async def timed():
        await drive(warm_up(workload))
        began = start_clock(tally)
        await drive(workload)
        return time.perf_counter() - began

    DBOS.launch()
    try:
        return asyncio.run(timed())
    finally:
        DBOS.destroy()

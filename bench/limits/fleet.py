"""One PostgreSQL store: with more hosts, as it grows, and at its limit."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import count

import anyio
from apart import apart
from database import Schema, server, store_in
from workloads import Workload

import affidavit as af
from limits import Figure, accepted, history, sharing, steps

PARKED = 40


def _opened(url):
    from tests.postgres.stores import opened_host  # It needs the extra.

    return opened_host(url)


def _write(store, entries, payloads):
    for key in {entry[:2] for entry in entries}:
        store.locks.release(key)
    store.write(entries, payloads)


def _original(url):
    """The entries of a real run of ten writes."""
    run_id = history.record_one(url, 10)
    with _opened(url) as store:
        return store.entries("default", run_id)


def _fill(url, first, events):
    made = history.copies(original := _original(url), map(history.id_of, count(first)))
    with _opened(url) as store:
        for _ in range(0, events // len(original), history.RUNS_IN_A_COMMIT):
            _write(store, *history.together(made))


def _listing_and_waking(url):
    """Medians, in milliseconds. A run is woken when its code goes on after an answer."""
    flow, woken = af.Flow("parked"), []

    @flow.step
    async def reply(ctx: af.Context) -> str:
        answer = await ctx.ask("Go on?")
        woken.append(time.perf_counter())
        return answer

    async def main():
        lists, wakes = [], []
        async with af.open_runtime(url, flows=[flow]) as runtime:
            for _ in range(PARKED):
                began = time.perf_counter()
                accepted((await runtime.runs(flow="stress", limit=51))[50])
                lists.append(time.perf_counter() - began)
            for run in [await runtime.run(flow) for _ in range(PARKED)]:
                began = time.perf_counter()
                await runtime.answer(run.id, "yes", by="bench")
                accepted(await runtime.wait(run.id))
                wakes.append(woken[-1] - began)
        return statistics.median(lists) * 1000, statistics.median(wakes) * 1000

    return anyio.run(main, backend="trio")


def large_store(share, _, options):
    sizes = round(500_000 * share), round(5_000_000 * share)
    with server(options.postgres) as url, Schema(url) as small, Schema(url) as large:
        for schema, events in zip((small, large), sizes, strict=True):
            apart(_fill, store_in(schema), 0, events)
        rounds = [
            [apart(_listing_and_waking, store_in(schema)) for schema in (small, large)]
            for _ in range(steps.ROUNDS)
        ]
        costs = {
            what: [statistics.median(each[size][part] for each in rounds) for size in (0, 1)]
            for part, what in enumerate(("listing 51 runs", "waking a run"))
        }
        workload = Workload(runs=100, length=10, writes=True, at_once=False)
        found = steps.medians((workload, small), (workload, large))
        costs["a write step"] = [microseconds / 1000 for microseconds in found]
        for what, (before, after) in costs.items():
            yield Figure(f"{sizes[0]:,} events: {what}", before, "ms")
            yield Figure(f"{sizes[1]:,} events: {what}, to that", after / before, "times", 1.5)
        [(size, writes)] = large.execute(f"""
            SELECT sum(pg_total_relation_size(oid)),
                (SELECT count(*) FROM {large.name}.events WHERE kind = 'call.receipt')
            FROM pg_class WHERE relnamespace = '{large.name}'::regnamespace AND relkind = 'r'
        """)
        yield Figure(
            "a write step in the database, with one new value", int(size / writes), "bytes"
        )


def two_hosts(share, _, options):
    workload = Workload(round(100 * share), 10, writes=True, at_once=True)

    def speed(url, hosts):
        with Schema(url) as schema:
            return sharing.steps_a_second(hosts, store_in(schema), workload, sharing.SECONDS)

    with server(options.postgres) as url:
        rounds = [[speed(url, hosts) for hosts in (1, 2)] for _ in range(sharing.ROUNDS)]
    one, two = map(statistics.median, zip(*rounds, strict=True))
    what = f"{workload.runs} runs at once"
    yield Figure(f"{what}: one host", one, "steps/s")
    yield Figure(f"{what}: two hosts", two, "steps/s")
    yield Figure(f"{what}: one, to two", one / two, "times", 1)


def _commit_for_a_while(url, original, first, runs, together):
    """Only the time that the store takes counts, and not that of making up the runs."""
    made = history.copies(original, map(history.id_of, count(first)))
    commits = [history.together(made, runs) for _ in range(3000 // runs)]
    with _opened(url) as store:
        together.wait()
        began = time.perf_counter()
        for commit in commits:
            _write(store, *commit)
        return len(commits) / (time.perf_counter() - began)


def one_database(share, _, options):
    """Two writers that do nothing but commit keep the head of the chain locked."""
    spawning, runs = multiprocessing.get_context("spawn"), round(10 * share)
    with (
        server(options.postgres) as url,
        Schema(url) as schema,
        spawning.Manager() as manager,
        ProcessPoolExecutor(2, spawning) as pool,
    ):
        url, together = store_in(schema), manager.Barrier(2, timeout=120)
        original = apart(_original, url)
        jobs = [
            pool.submit(_commit_for_a_while, url, original, first, runs, together)
            for first in (0, 10**6)
        ]
        commits = sum(job.result() for job in jobs)
    what = f"commits of {len(original) * runs} events"
    yield Figure(what, commits, "a second")
    yield Figure(f"{what}: write steps", commits * runs * 10, "a second")

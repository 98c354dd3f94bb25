"""What 100,000 parked runs over 2,000 tenants cost the host that is to wake them."""

import gc
import sys
import time
from itertools import chain

import anyio
from apart import apart

import affidavit as af
from affidavit.contracts.payloads import Payload, refs_in
from affidavit.contracts.record.chain import Entry, entry_hash
from affidavit.storage.local.store import FolderStore
from limits import Figure, history, megabytes

RUNS = 100_000
RUNS_OF_A_TENANT = 50
DUE = 20
IDLE_SECONDS = 10
QUIET_SECONDS = 3
"""The store has flushed by then."""


def _flow(woken):
    flow = af.Flow("parked")

    @flow.step
    async def reply(ctx: af.Context) -> str:
        answer = await ctx.ask("Go on?", timeout=30 * 86400)
        woken.append(time.perf_counter())
        return answer

    return flow


def _copy(original, tenant, run_id):
    link = ""
    for _, _, *columns, _ in original:
        link = entry_hash(link, tenant, run_id, *columns)
        yield Entry(tenant, run_id, *columns, link)


def _fill(path, runs):
    """One real run is copied straight into the store, and a few of the copies are answered."""
    tenants = [f"tenant-{number}" for number in range(max(1, runs // RUNS_OF_A_TENANT))]
    ids = [history.id_of(number) for number in range(runs // len(tenants))]
    with af.open_sync_runtime(path) as runtime:
        run_id = runtime.run(_flow([])).id
    store = FolderStore.open(path)
    original = store.entries("default", run_id)
    refs = {ref for entry in original for ref in refs_in(entry.body)}
    payloads = [*map(Payload.of, store.payloads("default", refs, missing_ok=True).values())]
    for tenant in tenants:
        entries = chain(*(_copy(original, tenant, f"{tenant}-{each}") for each in ids))
        store.write([*entries], [(tenant, payload) for payload in payloads])
    store.close()
    with af.open_sync_runtime(path) as runtime:
        for number in range(DUE):
            tenant = tenants[number * len(tenants) // DUE]
            runtime.answer(f"{tenant}-{ids[number]}", "yes", by="bench", tenant=tenant)


def _host(path):
    async def main():
        flow, began = _flow(woken := []), time.perf_counter()
        async with af.open_runtime(path, tenant=None, flows=[flow]):
            with anyio.fail_after(120):
                while len(woken) < DUE:
                    await anyio.sleep(0.05)
            await anyio.sleep(QUIET_SECONDS)
            cpu_seconds = time.process_time()
            await anyio.sleep(IDLE_SECONDS)
            idle = (time.process_time() - cpu_seconds) / IDLE_SECONDS
            gc.collect()
            return woken[0] - began, idle, sys.getallocatedblocks(), megabytes("VmRSS")

    return anyio.run(main, backend="trio")


def parked(share, folder, _):
    runs, figures = round(RUNS * share), []
    for size in (DUE, runs):
        apart(_fill, folder / str(size), size)
        figures.append(apart(_host, folder / str(size)))
    (_, _, few_blocks, few_megabytes), (seconds, idle, blocks, resident) = figures
    what = f"{runs:,} parked runs"
    yield Figure(f"{what}: from opening to the first wake", seconds, "s", 1)
    yield Figure(f"{what}: idle, of a core", idle * 100, "%", 1)
    yield Figure(f"{what}: Python objects for each", (blocks - few_blocks) / runs, "objects", 0.1)
    yield Figure(f"{what}: added memory, with DuckDB's cache", resident - few_megabytes, "MB")

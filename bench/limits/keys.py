"""The cost of a `once_per` write as the store's keys grow in number."""

import itertools
import statistics
import time

import duckdb

import affidavit as af
from limits import Figure, accepted

ROUNDS = 20
WRITES = 25
flow = af.Flow("refunds")


@af.tool(effect="write", once_per=lambda order: order)
async def refund(order: int) -> int:
    return order


@flow.step(tools=[refund])
async def refunds(first: int) -> int:
    return sum([await refund(order) for order in range(first, first + WRITES)])


def fill(store, keys):
    """Copies of a real key's row under other hashes: what a store has once its runs are dropped."""
    with af.open_sync_runtime(store) as runtime:
        accepted(runtime.run(flow, {"first": -WRITES}))
    with duckdb.connect(store / "store.duckdb") as database:
        database.execute(f"""
            INSERT INTO once_keys
            SELECT ('0x' || left(hash, 15))::BIGINT, tenant, hash,
                real.* EXCLUDE (prefix, tenant, key)
            FROM (SELECT sha256(i::VARCHAR) AS hash FROM range({keys}) numbers(i)),
                (FROM once_keys WHERE state = 'happened' LIMIT 1) real
        """)


def milliseconds_a_call(runtime, first):
    began = time.perf_counter()
    accepted(runtime.run(flow, {"first": first}))
    return (time.perf_counter() - began) * 1000 / WRITES


def many_keys(share, folder, _):
    sizes = {"few": round(10_000 * share), "many": round(1_000_000 * share)}
    for name, keys in sizes.items():
        fill(folder / name, keys)
    with af.open_sync_runtime(folder / "few") as few, af.open_sync_runtime(folder / "many") as many:
        for what in ("a write that takes a key", "a reused result"):
            firsts = itertools.islice(itertools.count(0, WRITES), ROUNDS)
            rounds = [[milliseconds_a_call(each, n) for each in (few, many)] for n in firsts]
            before, after = (statistics.median(costs) for costs in zip(*rounds, strict=True))
            yield Figure(f"{what}, among {sizes['few']:,} keys", before, "ms")
            yield Figure(f"one among {sizes['many']:,}, to that", after / before, "times", 1.25)

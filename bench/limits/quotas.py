"""What quotas add to a paid step, and whether that grows with the number of label values."""

import statistics
import time
from contextlib import ExitStack, closing

import duckdb

import affidavit as af
from affidavit.storage.local.tables import quotas as tables
from affidavit.storage.sql import DUCKDB_SETTINGS
from limits import Figure, accepted

STEPS = 20
QUOTAS = (
    af.Quota("each", usd="1000", period="day", per="customer"),
    af.Quota("all", usd="1000000", calls=10**9, period="month"),
)
FLUSH_VALUES = 2_000
"""About as many as one flush can bring."""


@af.tool(effect="model", reserve=af.Cost(usd="0.01"), cost=lambda _: af.Cost(usd="0.004"))
async def complete(turn: int) -> int:
    return turn + 1


def chain(steps):
    async def ask(turn: int = 0) -> int:
        return await complete(turn)

    flow = af.Flow("paid")
    for number in range(steps):
        flow.step(ask, id=f"s{number}", tools=[complete], needs=[f"s{number - 1}"] * bool(number))
    return flow


def medians(runtimes, flow, rounds, prefix="new"):
    """Milliseconds a run, each for another customer. Runtimes take turns, to share any noise."""

    def timed(runtime, number):
        began = time.perf_counter()
        accepted(runtime.run(flow, labels={"customer": f"{prefix}-{number}"}))
        return (time.perf_counter() - began) * 1000

    costs = [[timed(runtime, number) for runtime in runtimes] for number in range(rounds)]
    return [statistics.median(each) for each in zip(*costs, strict=True)]


def with_quotas(runtime, tenant=None):
    for quota in QUOTAS:
        runtime.set_quota(quota, by="bench", tenant=tenant)
    return runtime


def overhead(share, folder, _):
    with ExitStack() as stack:
        plain, bound, beside = (
            stack.enter_context(af.open_sync_runtime(folder / name))
            for name in ("plain", "bound", "beside")
        )
        runtimes = plain, with_quotas(bound), with_quotas(beside, "another")
        none, two, others = medians(runtimes, chain(STEPS), round(500 * share))
        assert bound.quotas()[0].use[0].calls == STEPS * round(500 * share)
    yield Figure(f"a paid step, in a run of {STEPS}", none / STEPS, "ms")
    yield Figure("under two quotas, to that", two / none, "times", 1.15)
    yield Figure("while only another tenant has quotas, to that", others / none, "times", 1.03)


def fill(store, values):
    """Adds use as flushes do, since a run for each value would take an hour. Gives the seconds."""
    with af.open_sync_runtime(store) as runtime:
        with_quotas(runtime)
    with closing(duckdb.connect(store / "store.duckdb", config=DUCKDB_SETTINGS)) as connection:
        [each] = [quota for _, quota in tables.standing(connection) if quota.terms.per]
        sums, began = (1, 0, 10**15, time.time_ns() // 1000), time.perf_counter()
        for first in range(0, values, FLUSH_VALUES):
            numbers = range(first, min(first + FLUSH_VALUES, values))
            connection.execute("BEGIN")
            tables.add_use(connection, {(each.id, f"old-{n}", 0): sums for n in numbers})
            connection.execute("COMMIT")
        return time.perf_counter() - began


def many_values(share, folder, _):
    few, many = 10_000, round(1_000_000 * share)
    fill(folder / "few", few)
    seconds = fill(folder / "many", many)
    with (
        af.open_sync_runtime(folder / "none") as plain,
        af.open_sync_runtime(folder / "few") as one,
        af.open_sync_runtime(folder / "many") as other,
    ):
        costs = {age: medians((plain, one, other), chain(1), 500, age) for age in ("new", "old")}
        assert other.quotas()[1].allowances >= many
    for age, (none, before, after) in costs.items():
        yield Figure(f"a run of one paid step, {age} value among {few:,}", before, "ms")
        yield Figure("that, to such a run with no quota", before / none, "times")
        yield Figure(f"among {many:,}, to among {few:,}", after / before, "times", 1.15)
    yield Figure(f"keeping the table, for each of {many:,} values", seconds / many * 10**6, "µs")

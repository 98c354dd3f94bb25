"""Two hosts on one database, and a shop whose writes a test can hold up."""

import threading
from contextlib import asynccontextmanager

import anyio

import affidavit as af
from tests.postgres.proxy import Proxy
from tests.waiting import until, until_run


@asynccontextmanager
async def two_hosts(url, far=None, **near):
    """The first has a short lease and can be cut off. `far` and `near` are their options."""
    far = {"lease_seconds": 1, "settle_seconds": 0, **(far or {})}
    with Proxy(url) as proxy:
        async with (
            af.open_runtime(proxy.url, **far) as first,
            af.open_runtime(url, settle_seconds=0, **near) as second,
        ):
            try:
                yield first, second, proxy
            finally:
                proxy.mend()


async def until_status(runtime, run_id, status):
    """A run whose owner's lease has lapsed is `interrupted` to other hosts."""
    return await until_run(runtime, run_id, lambda run: run.status == status)


async def events_of(runtime, run_id, *kinds):
    return [event async for event in runtime.follow(run_id) if event.kind in kinds]


async def keep(results, call, *arguments, **options):
    results.append(await call(*arguments, **options))


class Shop:
    """Its step waits at `before`, and then pays. The first payment waits at `inside`."""

    def __init__(self, *, lands_first=False, result="paid", **options):
        self.before, self.inside = threading.Event(), threading.Event()
        self.entered, self.begun, self.paid, self.asked = [], [], [], []
        self.flow = af.Flow("shop")

        async def reconcile(n: int):
            self.asked.append(n)
            return af.Happened("found") if n in self.paid else af.NotHappened()

        @af.tool(effect="write", **{"reconcile": reconcile, **options})
        async def pay(n: int) -> str:
            self.begun.append(n)
            self.paid += [n] * lands_first
            if len(self.begun) == 1:
                await until(self.inside.is_set)
            self.paid += [n] * (not lands_first)
            return result

        @self.flow.step(tools=[pay])
        async def payment(n: int) -> str:
            self.entered.append(n)
            await until(self.before.is_set)
            return await pay(n)

    def open(self):
        self.before.set()
        self.inside.set()
        return self


async def stay_away(seconds):
    """For an outage whose length is what the test is about."""
    await anyio.sleep(seconds)

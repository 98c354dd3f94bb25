"""A priced tool that notes what it was sent, and a runtime on trio's virtual clock."""

from functools import partial, wraps

import anyio
import trio
import trio.testing

import affidavit as af
from affidavit.storage.disk import Disk

CENT = af.Cost(usd="0.01")
HANG_SECONDS = 10
"""Only a run that hangs gets anywhere near this."""


def noting(name="model", effect="model", **options):
    """A tool that echoes its argument, and the list of those that reached it."""
    sent = []

    @af.tool(effect=effect, name=name, **options)
    async def echo(item):
        sent.append(item)
        await anyio.lowlevel.checkpoint()
        return item

    return echo, sent


def ending(run):
    return run.status, run.failure and run.failure.code


async def assert_replays(runtime, run, flow):
    report = await runtime.replay(run.id, flow)
    assert (report.verdict, report.differences) == ("acceptable", ())


class _ThreadlessDisk(Disk):
    # The virtual clock jumps whenever every task is idle, and can't see a busy thread.
    blocking = False


def virtual_runtime(store):
    return af.open_runtime(
        store,
        _now_us=lambda: 1_800_000_000 * 10**6 + round(trio.current_time() * 10**6),
        _disk=_ThreadlessDisk(),
    )


def in_virtual_time(test):
    @wraps(test)
    def run(**fixtures):
        trio.run(partial(test, **fixtures), clock=trio.testing.MockClock(autojump_threshold=0))

    return run

"""A priced tool that notes what it was sent, and checks of how a run ended."""

import anyio

import affidavit as af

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

"""Bounded polls, for a condition that sets no event: one in a thread, a process or the store."""

import inspect
import time

import anyio

PATIENCE_SECONDS = 60
PAUSE_SECONDS = 0.01


async def until(look, seconds=PATIENCE_SECONDS):
    """The first true value that `look` gives. It may be a plain or an async function."""
    with anyio.fail_after(seconds):
        while True:
            found = look()
            if found := await found if inspect.isawaitable(found) else found:
                return found
            await anyio.sleep(PAUSE_SECONDS)


def eventually(look, seconds=PATIENCE_SECONDS, pause_seconds=3 * PAUSE_SECONDS):
    """As `until`, for code that has no event loop."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause_seconds)
    return found


async def until_run(runtime, run_id, wanted, **options):
    """The run, once `wanted(run)` is true."""

    async def look():
        run = await runtime.get(run_id, **options)
        return run if wanted(run) else None

    return await until(look)

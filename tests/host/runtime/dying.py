"""A host that recovers runs, as a process. Give it a store, and runs to start as `id:kind`.

Each pass adds its run's id to the file `passes` in `folder()`. It exits at the end of its input.
"""

import os
import signal
import sys
import time
from pathlib import Path

import anyio

import affidavit as af
from affidavit.runtime import recovery


def work(folder):
    """Until there is a file `mended`, a run waits or dies as its `kind` says."""

    def note(name, text):
        with (folder / name).open("a") as file:
            file.write(f"{text}\n")

    @af.tool(effect="write")
    async def pay(name: str) -> None:
        note("paid", name)

    @af.tool(effect="read")
    async def look(at: int) -> None: ...

    @af.tool(effect="write", idempotent=True)
    async def explode() -> None:
        if not (folder / "mended").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    flow = af.Flow("work")

    @flow.step(tools=[pay, look, explode])
    async def act(ctx: af.Context, name: str, kind: str) -> str:
        if kind == "asks":
            await ctx.ask("Go on?")
        note("passes", name)
        if kind in ("exits", "asks") and not (folder / "mended").exists():
            os._exit(9)
        await pay(name)
        if kind == "explodes":
            await explode()
        if kind == "reads" and not (folder / "mended").exists():
            await look(time.time_ns())
            await anyio.sleep(0.2)  # For its receipt to be written.
            os._exit(9)
        while not (folder / "mended").exists():
            note("waiting", name)
            await anyio.sleep(0.05)
        return name

    return flow


async def main(store, *runs):
    recovery._ALONE_SECONDS = 1.0
    flow = work(folder())
    async with af.open_runtime(store, flows=[flow], recover=True, lease_seconds=1) as runtime:
        print("open", flush=True)
        for name, kind in (run.split(":") for run in runs):
            await runtime.start(flow, {"name": name, "kind": kind}, run_id=name)
            while kind == "waits" and name not in lines(folder() / "waiting"):
                await anyio.sleep(0.01)
        await anyio.to_thread.run_sync(sys.stdin.read)


FOLDER = "NOTES_FOLDER"


def folder():
    return Path(os.environ[FOLDER])


def lines(path):
    return path.read_text().split() if path.exists() else []


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])

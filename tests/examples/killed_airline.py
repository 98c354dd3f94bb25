"""Run the airline example, killing the process just after each booking change, until it is done.

Usage: killed_airline.py FILE STORE. Prints how many processes were killed. Each is forked from
this one, which has paid for the imports and never opens the store.
"""

import gc
import os
import signal
import sys
import traceback
from pathlib import Path

import anyio
import trio

import affidavit as af

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))
import airline


class FatalWorld(airline.World):
    def change(self, key, tool, place):
        reply = super().change(key, tool, place)
        if tool in airline.BOOKING_CHANGES:
            os.kill(os.getpid(), signal.SIGKILL)
        return reply


async def carry_on(store, flow, world):
    async with af.open_runtime(store) as runtime:
        run_ids = list(world.conversations)
        changes = world.changes()
        first = run_ids.index(changes[-1][1].conversation) if changes else 0
        for run_id in run_ids[first:]:
            await airline.run_one(runtime, flow, world, run_id)


async def load_backend():
    """anyio imports its backend on first use, which would otherwise be in every child."""
    await anyio.sleep(0)


def live_once(store, flow, world):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        trio.run(carry_on, store, flow, world)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main(file, store):
    conversations = airline.read_conversations(file, guard=False)
    world = FatalWorld(conversations, store / "airline-ledger.sqlite")
    flow = airline.build_flow(world, guard=False)
    flow.program()
    trio.run(load_backend)
    gc.freeze()  # Else each child's collector copies every page that it inherits.
    # A runtime that repeated a write would be killed for ever.
    for kills in range(sum(map(len, conversations.values()))):
        status = live_once(store, flow, world)
        if status != -signal.SIGKILL:
            print(kills)
            return status
    return "The runs never finished."


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))

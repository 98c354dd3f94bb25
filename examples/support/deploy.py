"""Puts this folder's code into service, and moves the open runs to it.

python deploy.py COMMAND...    # the command that restarts the service
"""

import asyncio
import subprocess
import sys

from flows import FLOWS

import affidavit as af


async def refusals(runtime: af.Runtime, flow: af.Flow, check: bool) -> list[af.Refusal]:
    outcomes = await runtime.upgrade(flow, by="deploy", check=check)
    # A run that is executing is refused, but will soon wait or end.
    while busy := [run for run, why in outcomes.items() if why and why.code == "run.busy"]:
        await asyncio.sleep(1)
        outcomes |= await runtime.upgrade(flow, by="deploy", check=check, run_ids=busy)
    return [why for why in outcomes.values() if why and why.code != "run.sealed"]


async def upgrade(*, check: bool) -> bool:
    """Whether every open run fits the new code."""
    async with af.open_runtime(create=False) as runtime:
        refused = [why for flow in FLOWS for why in await refusals(runtime, flow, check)]
    for refusal in refused:
        print(refusal.message, file=sys.stderr)
    return not refused


def main(restart: list[str]) -> None:
    if not restart:
        sys.exit(__doc__)
    if not asyncio.run(upgrade(check=True)):
        sys.exit("Nothing was deployed: those runs need the old code.")
    subprocess.run(restart, check=True)
    if not asyncio.run(upgrade(check=False)):
        sys.exit("Deployed, but those runs need the old code.")
    print("Deployed.")


if __name__ == "__main__":
    main(sys.argv[1:])

"""Steps a second on the four workloads, under trio and asyncio, with every guarantee on."""

import argparse
import statistics
import tempfile
import time

import anyio
from workloads import WORKLOADS, chain, run_checked

import affidavit as af


async def steps_per_second(name, folder):
    runs, length, writes, drive = WORKLOADS[name]
    flow = chain(length, writes=writes)
    flow.program()
    with tempfile.TemporaryDirectory(dir=folder) as store:
        async with af.open_runtime(store) as runtime:
            await run_checked(runtime, chain(2, writes=True))
            started = time.perf_counter()
            await drive(runtime, flow, runs)
            return runs * length / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to put the stores, which sets the disk measured")
    options = parser.parse_args()
    print(f"{'workload':<14}{'trio':>10}{'asyncio':>10}   median steps/s of {options.repeats}")
    for name in WORKLOADS:
        medians = [
            statistics.median(
                anyio.run(steps_per_second, name, options.folder, backend=backend)
                for _ in range(options.repeats)
            )
            for backend in ("trio", "asyncio")
        ]
        print(f"{name:<14}" + "".join(f"{median:>10,.0f}" for median in medians))


if __name__ == "__main__":
    main()

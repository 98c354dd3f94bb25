"""The viewer's list of runs in a store of 100,000, over loopback."""

import json
import statistics
import subprocess
import sys
import time
from urllib.request import ProxyHandler, build_opener

from apart import apart

from limits import Figure
from limits.history import fill, id_of

PAGES = {
    "the list": "",
    "the list, where no run has the status": "?status=rejected",
    "the list, halfway down": "?before={middle}",
    "spend and outcomes, after the first time": "activity",
    "the inbox": "inbox",
    "one run": "run?id={middle}",
}


def _milliseconds(address):
    began = time.perf_counter()
    with build_opener(ProxyHandler({})).open(address) as page:
        page.read()
    return (time.perf_counter() - began) * 1000


def many_runs(share, folder, _):
    runs, store = round(100_000 * share), folder / "store"
    apart(fill, store, 1, runs)
    command = [sys.executable, "-m", "affidavit", "ui", "--json", "--port", "0", "--store", store]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            url = json.loads("".join(iter(viewer.stdout.readline, "}\n")) + "}")["url"]
            first = _milliseconds(url + "activity")
            yield Figure(f"{runs:,} runs: spend and outcomes, the first time", first, "ms")
            for what, page in PAGES.items():
                address = url + page.format(middle=id_of(runs // 2))
                times = [_milliseconds(address) for _ in range(5)]
                yield Figure(f"{runs:,} runs: {what}", statistics.median(times), "ms")
        finally:
            viewer.terminate()

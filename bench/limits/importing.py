"""The time to import Affidavit, against LangGraph's `StateGraph`."""

import statistics
import subprocess
import sys

from limits import Figure

STATEMENTS = (
    "from langgraph.graph import StateGraph",
    "import affidavit",
    "from affidavit import open_runtime",
)
ROUNDS = 7


def _seconds(statement):
    script = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def import_time(share, *_):
    if share < 1:
        return
    rounds = [list(map(_seconds, STATEMENTS)) for _ in range(1 + ROUNDS)]
    del rounds[0]  # It may have compiled the modules.
    peer, bare, whole = map(statistics.median, zip(*rounds, strict=True))
    yield Figure(STATEMENTS[0], peer, "s")
    yield Figure(f"{STATEMENTS[1]}, to that", bare / peer, "times", 1 / 3)
    yield Figure(f"{STATEMENTS[2]}, to that", whole / peer, "times")

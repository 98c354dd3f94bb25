"""The time to import Affidavit, against LangGraph's `StateGraph`, and to print its help."""

import statistics
import subprocess
import sys
import time

from limits import Figure

STATEMENTS = (
    "from langgraph.graph import StateGraph",
    "from affidavit import Flow, tool",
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


def _command_seconds(folder, *arguments):
    command = [sys.executable, "-m", "affidavit", *arguments]
    began = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


def help_time(share, folder, _):
    """`list` has no store to open here, which is its quickest."""
    if share < 1:
        return
    lines = (["list", "--store", "none"], ["--help"], ["run", "--help"], ["--version"])
    rounds = [[_command_seconds(folder, *line) for line in lines] for _ in range(1 + ROUNDS)]
    listing, *others = map(statistics.median, zip(*rounds[1:], strict=True))
    yield Figure("affidavit list", listing, "s")
    for line, seconds in zip(lines[1:], others, strict=True):
        yield Figure(f"affidavit {' '.join(line)}, to that", seconds / listing, "times", 1 / 3)

import runpy
import signal
import subprocess
import sys

import pytest

import affidavit as af
from tests.paths import ROOT

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("library", ["pydantic_ai", "langgraph"])]

HOSTS = ROOT / "examples" / "hosts"
ASKED, PAID = "the model is asked", "cents are paid back"

KILLED_AFTER_THE_REFUND = f"""
import asyncio, os, runpy, signal, sys

said = []

def say(text):
    print(text, flush=True)
    if {ASKED!r} in text and any({PAID!r} in earlier for earlier in said):
        os.kill(os.getpid(), signal.SIGKILL)
    said.append(text)

example = runpy.run_path(sys.argv[1], {{"print": say}})
asyncio.run(example["tour"](sys.argv[2]))
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


def test_at_most_eight_lines_govern_the_example(library):
    agent = (HOSTS / f"{library}_agent.py").read_text().partition("async def tour")[0]
    lines = [line for line in agent.splitlines() if "governance" in line.lower() or "af." in line]
    assert all(line.endswith("# added") for line in lines) and 0 < agent.count("# added") <= 8


async def test_the_example_pays_once_and_replays(library, store, capsys):
    await runpy.run_path(str(HOSTS / f"{library}_agent.py"))["tour"](store)
    said = capsys.readouterr().out
    assert (said.count(ASKED), said.count(PAID)) == (3, 1)
    assert "accepted: Your $35.00 is on its way." in said
    assert said.endswith("  acceptable\n")


async def test_a_killed_agent_resumes_with_only_the_request_that_was_cut(library, store, capsys):
    example = str(HOSTS / f"{library}_agent.py")
    command = [sys.executable, "-c", KILLED_AFTER_THE_REFUND, example, str(store)]
    killed = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (killed.stdout.count(ASKED), killed.stdout.count(PAID)) == (3, 1)

    flow = af.load_flow(example)
    async with af.open_runtime(store) as runtime:
        run = await runtime.resume(await runtime.find("last"), flow)
        assert (run.status, run.outputs) == ("accepted", {"answer": "Your $35.00 is on its way."})
        assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    said = capsys.readouterr().out
    assert (said.count(ASKED), said.count(PAID)) == (1, 0)

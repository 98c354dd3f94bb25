import subprocess
import sys

from tests.paths import ROOT

EXAMPLE = ROOT / "examples" / "hosts" / "openai_agents_agent.py"


def test_the_example_runs_its_tool_once_and_replays():
    ran = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=120)
    assert ran.stdout.splitlines() == [
        "Run",
        "  the kettles are counted",
        "  accepted: We have 12 kettles. (144 tokens)",
        "Replay",
        "  acceptable",
    ], ran.stderr


def test_at_most_eight_lines_govern_it():
    assert 0 < EXAMPLE.read_text().count("# added") <= 8

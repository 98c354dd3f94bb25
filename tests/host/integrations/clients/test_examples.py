import os
import subprocess
import sys

import pytest

from tests.paths import ROOT

HOSTS = ROOT / "examples" / "hosts"


@pytest.mark.parametrize(
    ("name", "ending"),
    [("openai", "$0.0000324\nreplay: acceptable\n"), ("anthropic", "$0.00024\n")],
    ids=["openai", "anthropic"],
)
def test_an_agent_example_runs_with_no_key(name, ending, store):
    command = [sys.executable, HOSTS / f"{name}_agent.py"]
    said = subprocess.check_output(command, env=os.environ | {"AFFIDAVIT_STORE": store}, text=True)
    assert said == f"accepted: We have 12 kettles.\n3 calls, 144 tokens, {ending}"

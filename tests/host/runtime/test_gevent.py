import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("gevent"), reason="gevent is not installed")

FLOW = """
import affidavit as af
flow = af.Flow("hello")
flow.step(lambda: "hi", id="hello")
"""
PATCH = "from gevent import monkey; monkey.patch_all()\n"
TRY_EACH = """
import asyncio

async def awaiting():
    async with af.open_runtime("store") as runtime:
        return await runtime.run(flow)

def blocking(backend):
    with af.open_sync_runtime("store", backend=backend) as runtime:
        return runtime.run(flow)

ways = [lambda: af.run(flow, store="store"), lambda: asyncio.run(awaiting())]
for way in [*ways, lambda: blocking("trio"), lambda: blocking("asyncio")]:
    try:
        print(way().status)
    except af.Refusal as refusal:
        print(refusal.code, refusal)
"""


def python(folder, *words):
    command = [sys.executable, *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "host", [PATCH + FLOW, FLOW + "af.open_sync_runtime\n" + PATCH], ids=["before", "after"]
)
def test_a_patched_process_is_refused_before_it_touches_the_store(tmp_path, host):
    done = python(tmp_path, "-c", host + TRY_EACH)
    said = [line.partition(" this process")[0] for line in done.stdout.splitlines()]
    assert said == ["backend.mismatch gevent has patched"] * 4, done.stderr
    assert not (tmp_path / "store").exists()


def test_a_flow_that_patches_is_refused_by_the_command_line(tmp_path):
    (tmp_path / "flow.py").write_text(PATCH + FLOW)
    done = python(tmp_path, "-m", "affidavit", "run", "flow.py")
    assert done.returncode == 2 and "gevent has patched" in done.stderr, done.stderr


def test_gevent_that_is_only_imported_changes_nothing(tmp_path):
    done = python(tmp_path, "-c", "import gevent.monkey\n" + FLOW + TRY_EACH)
    assert done.stdout.split() == ["accepted"] * 4, done.stderr

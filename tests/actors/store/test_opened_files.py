"""The host's own code may open any of the store's files."""

import subprocess
import sys

import anyio
import pytest

import affidavit as af

pytestmark = pytest.mark.anyio

OTHERS = """
import sys, duckdb
from pathlib import Path
from affidavit.storage.local.run_locks import FileRunLocks

print(FileRunLocks(Path(sys.argv[1])).acquire(("default", "one")))
try:
    duckdb.connect(sys.argv[1] + "/store.duckdb", read_only=True)
except duckdb.IOException as error:
    print("lock" in str(error))
"""


@pytest.mark.folder_only
async def test_reading_the_stores_files_loses_no_lock(runtime, store):
    flow, release = af.Flow("held"), anyio.Event()
    flow.step(release.wait, id="hold")
    await runtime.start(flow, run_id="one")
    assert len([file.read_bytes() for file in store.rglob("*") if file.is_file()]) >= 3
    said = subprocess.run([sys.executable, "-c", OTHERS, store], capture_output=True, text=True)
    release.set()
    assert said.stdout.split() == ["False", "True"], said.stderr
    assert (await runtime.wait("one")).status == "accepted"


@pytest.mark.folder_only
async def test_a_run_that_cannot_be_locked_makes_no_write(store):
    sent = []

    @af.tool(effect="write")
    async def pay() -> None:
        sent.append(1)

    flow = af.Flow("unlockable")

    @flow.step(tools=[pay])
    async def paying():
        await pay()

    async with af.open_runtime(store) as runtime:
        (store / "owners.lock").mkdir()
        for run_id in ("chosen", None):
            with pytest.raises(af.Refusal) as refused:
                await runtime.run(flow, run_id=run_id)
            assert refused.value.code == "store.io"
    assert sent == []

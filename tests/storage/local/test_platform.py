"""What macOS and Jupyter do differently."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

import affidavit as af
from affidavit.storage import platform
from affidavit.storage.local import sharing

FULL_SYNC = 51


@pytest.fixture
def full_syncs(monkeypatch):
    """As on macOS. An entry that is put into it is raised by the next full sync."""
    made, real = [], fcntl.fcntl

    def control(file, command, *rest):
        if command != FULL_SYNC:
            return real(file, command, *rest)
        if made and isinstance(made[-1], OSError):
            raise made.pop()
        return made.append(os.fstat(file).st_ino)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", FULL_SYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.delattr(os, "fdatasync", raising=False)
    return made


def test_an_intent_is_flushed_from_the_drives_cache_before_its_write(path, full_syncs):
    @af.tool(effect="write")
    async def pay() -> bool:
        return full_syncs[-1] == (path / "journal").stat().st_ino

    flow = af.Flow("pay")
    flow.step(lambda: pay(), id="synced", tools=[pay])
    assert af.run(flow, store=path).outputs["synced"] is True


def test_only_a_file_system_without_full_syncs_gets_a_plain_one(tmp_path, full_syncs):
    full_syncs.append(OSError(errno.ENOTSUP, "not here"))
    platform.sync_folder(tmp_path)
    full_syncs.append(OSError(errno.EIO, "broken"))
    with pytest.raises(OSError, match="broken"):
        platform.sync_folder(tmp_path)


def test_a_deep_folder_is_served_without_proc(tmp_path):
    (folder := tmp_path / ("deep" * 40)).mkdir()
    with sharing.listen(folder) as listener, sharing.connect(folder):
        assert not listener.getsockname().startswith("/proc")
        assert not os.path.lexists(os.path.dirname(listener.getsockname()))
    assert os.listdir(folder) == ["store.socket"]


NOTEBOOK = """
import sys
from ipykernel.inprocess import InProcessKernelManager

sys.modules["ipywidgets"] = None
manager = InProcessKernelManager()
manager.start_kernel()
cell = f'''
import affidavit as af
with af.open_sync_runtime({sys.argv[1]!r}) as runtime:
    assert runtime.sql("SELECT count(*) FROM runs").rows == ((0,),)
'''
manager.kernel.shell.run_cell(cell).raise_error()
"""


def test_a_store_works_in_a_notebook_without_ipywidgets(path, tmp_path):
    pytest.importorskip("ipykernel")
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    command = [sys.executable, "-c", NOTEBOOK, path]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr

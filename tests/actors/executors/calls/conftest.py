import shutil
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest

from affidavit.cli.main import invoke
from tests.modules import forget_flow_modules


@pytest.fixture
def store(tmp_path, empty_store):
    return Path(shutil.copytree(empty_store, tmp_path / "store"))


@pytest.fixture
def cli(tmp_path, store, monkeypatch, capfd):
    """Runs a command in an empty folder, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("AFFIDAVIT_STORE", str(store))
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(variable, raising=False)

    def run(*arguments):
        forget_flow_modules()
        capfd.readouterr()
        with ExitStack() as streams:
            status = invoke(list(arguments), streams)
        return status, "".join(capfd.readouterr())

    return run


@pytest.fixture
def write_flow(tmp_path):
    return lambda source: (tmp_path / "flow.py").write_text(textwrap.dedent(source))

"""What format 1 stored, with the module whose flows made it."""

import importlib
import shutil
import sys
import tarfile
from contextlib import contextmanager


@contextmanager
def unpacked(source, tmp_path, monkeypatch):
    """Puts `source` and the archive beside it in the working folder, and gives the module."""
    with tarfile.open(source.with_name("stored.tar.xz")) as packed:
        packed.extractall(tmp_path, filter="data")
    shutil.copy(source, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(source.stem)
    del sys.modules[source.stem]

"""What a release stored, with the module whose flows made it."""

import importlib
import shutil
import sys
import tarfile
from contextlib import contextmanager


def unpack(file, folder):
    with tarfile.open(file) as packed:
        packed.extractall(folder, filter="data")


@contextmanager
def unpacked(source, tmp_path, monkeypatch, packed="stored.tar.xz"):
    """Puts `source` and the archive beside it in the working folder, and gives the module."""
    unpack(source.with_name(packed), tmp_path)
    shutil.copy(source, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(source.stem)
    del sys.modules[source.stem]

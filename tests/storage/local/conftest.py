import shutil

import pytest

from affidavit.storage.local.store import FolderStore


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("empty") / "store"
    FolderStore.open(path).close()
    return path


@pytest.fixture
def path(empty_store, tmp_path):
    """A closed store with nothing in it."""
    return shutil.copytree(empty_store, tmp_path / "store")


@pytest.fixture
def store(path):
    store = FolderStore.open(path)
    yield store
    store.close()

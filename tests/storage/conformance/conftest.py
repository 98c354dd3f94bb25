"""What `storage/protocols.py` promises, for each store: `dev.py postgres` runs it on the other."""

from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from affidavit.storage.local.store import FolderStore
from tests.postgres.stores import opened_host


@pytest.fixture
def opened(either_store):
    @contextmanager
    def open_store(**options):
        if isinstance(either_store, Path):
            opening = closing(FolderStore.open(either_store, **options))
        else:
            opening = opened_host(either_store, **options)
        with opening as store:
            yield store

    return open_store


@pytest.fixture
def store(opened):
    with opened() as store:
        yield store

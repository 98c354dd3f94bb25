"""Property tests of our own parsers. They draw the same few examples every time, unless
FUZZ_EXAMPLES asks for that many fresh ones."""

import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

import affidavit as af
from tests.fuzz.desk import fill

fresh = int(os.environ.get("FUZZ_EXAMPLES", "0"))
settings.register_profile(
    "parsers",
    max_examples=fresh or 100,
    derandomize=not fresh,
    database=None,
    deadline=None,
    print_blob=True,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("parsers")


@pytest.fixture(scope="session")
def filled(tmp_path_factory):
    """A closed store, as `desk.fill` leaves it. Change only a copy."""
    folder = tmp_path_factory.mktemp("desk") / "store"
    with af.open_sync_runtime(folder) as runtime:
        fill(runtime)
    return folder


@pytest.fixture(scope="module")
def own_store(filled, tmp_path_factory):
    return shutil.copytree(filled, tmp_path_factory.mktemp("own") / "store")


@pytest.fixture(scope="module")
def host(own_store):
    with af.open_sync_runtime(own_store) as runtime:
        yield runtime

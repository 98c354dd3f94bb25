import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

import affidavit as af
from fleet import servers


def require_isolation(found, what):
    """`scripts/dev.py fleet` asks for these tests, so there a missing part is a failure."""
    if "AFFIDAVIT_LOOPBACK_ONLY" not in os.environ:
        pytest.skip(f"it needs {what} and a loopback-only network: run `scripts/dev.py fleet`")
    assert len(Path("/proc/self/net/route").read_text().splitlines()) <= 1, "there is a route out"
    assert found, f"{what} is not installed"


@pytest.fixture(scope="session")
def ray_address():
    require_isolation(find_spec("ray"), "Ray")
    with servers.ray_cluster(cpus_each=1) as address:
        yield address


@pytest.fixture(scope="session")
def ray_executor(ray_address):
    return af.RayExecutor(ray_address, lease_seconds=3, log_to_driver=False)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    require_isolation(shutil.which("weed"), "SeaweedFS")
    server = servers.S3(tmp_path_factory.mktemp("s3"))
    try:
        server.start()
        yield server
    finally:
        server.stop()


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://fleet/{os.urandom(6).hex()}"


@pytest.fixture
def world(tmp_path):
    """A folder in which tools, in whatever process, leave a line for each thing that they do."""
    (folder := tmp_path / "world").mkdir()
    return str(folder)

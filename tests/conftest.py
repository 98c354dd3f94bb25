import gc
import json
import os
import shutil
import signal
import sys
import zlib
from collections import defaultdict
from importlib.util import find_spec
from inspect import isasyncgenfunction, iscoroutinefunction
from pathlib import Path

import pytest
import pytest_trio
import trio

import affidavit as af
from affidavit.storage.local.store import FolderStore
from tests import servers
from tests.event_loops import AsyncioClock, drive_wall_clock, hold_while_threads_work
from tests.modules import forget_flow_modules
from tests.paths import PUBLIC_DATA, ROOT
from tests.postgres.servers import SHARED, Database

BACKENDS = ("trio", "asyncio")
ON_POSTGRES = os.environ.get("AFFIDAVIT_TEST_STORE") == "postgres"
SLOW_PLACES = (
    "actors/store/test_cli_beside_host.py",
    "actors/store/test_takeover.py",
    "docs/test_code.py",
    "docs/test_fleet.py",
    "examples/support/",
    "examples/test_airline.py",
    "examples/test_airline_experiments.py",
    "fuzz/",
    "host/integrations/",
    "host/packets/test_edits.py",
    "host/testing/test_plugin.py",
    "host/testing/test_plugin_crashes.py",
    "host/ui/",
    "host/workers/",
    "storage/archive/",
    "storage/buckets/",
)
"""Most of their tests start processes or servers, or sweep many cases."""
NEED_THE_AGENTS_SDK = [
    "host/integrations/openai_agents",
    "host/integrations/test_edits_in_frameworks.py",
    "host/integrations/test_frameworks_alike.py",
]
collect_ignore = [] if find_spec("agents") else NEED_THE_AGENTS_SDK
"""`dev.py oldest` doesn't install the Agents SDK. The conformance suite's skips say so."""

assert all((ROOT / "tests" / place).exists() for place in (*SLOW_PLACES, *NEED_THE_AGENTS_SDK))

# A shell starts a background job with Ctrl-C ignored, which the tests' processes would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_ignore_collect(collection_path, config):
    """The everyday run need not import every framework, only to leave its tests out."""
    if config.option.markexpr == "not slow" and collection_path.suffix == ".py":
        return str(collection_path).removeprefix(f"{ROOT}/tests/").startswith(SLOW_PLACES) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The everyday run takes each test on one event loop, half on each, and leaves the other.

    So does the run on PostgreSQL.
    """
    by_test = defaultdict(dict)
    for item in items:
        if "postgres_server" in item.fixturenames:
            item.add_marker("postgres")
        if item.nodeid.removeprefix("tests/").startswith(SLOW_PLACES):
            item.add_marker("slow")
        if loop := getattr(getattr(item, "callspec", None), "params", {}).get("anyio_backend"):
            by_test[item.path, item.originalname].setdefault(loop, []).append(item)
    twins = set()
    for (_, name), by_loop in by_test.items():
        if len(by_loop) == len(BACKENDS):
            for item in by_loop[BACKENDS[zlib.crc32(name.encode()) % len(BACKENDS)]]:
                item.add_marker("slow")
                twins.add(item)
    if ON_POSTGRES:
        wanted = {item for item in items if runs_on_postgres(item)} - twins
        config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
        items[:] = [item for item in items if item in wanted]


def runs_on_postgres(item):
    takes_either = "either_store" in item.fixturenames and not item.get_closest_marker(
        "folder_only"
    )
    return takes_either or item.get_closest_marker("postgres")


def pytest_runtest_setup(item):
    if SHARED not in os.environ and (ON_POSTGRES or item.get_closest_marker("postgres")):
        pytest.skip("it needs PostgreSQL: run `scripts/dev.py postgres`")


def pytest_collection_finish():
    """Collecting imports every framework, which each full collection would then have to walk."""
    gc.freeze()


@pytest.fixture(autouse=True)
def own_flow_modules():
    """One test's `shop.py` would clash with the next one's."""
    path, before = list(sys.path), set(sys.modules)
    yield
    sys.path[:] = path
    forget_flow_modules(keep=before)


@pytest.fixture(scope="session")
def public_data():
    if not PUBLIC_DATA.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return PUBLIC_DATA


@pytest.fixture(params=BACKENDS)
def anyio_backend(request):
    """A test marked `anyio` runs on both loops, unless it or its file overrides this."""
    if request.param == "asyncio" and "virtual_time" in request.fixturenames:
        return "asyncio", {"loop_factory": request.getfixturevalue("asyncio_clock").new_loop}
    return request.param


@pytest.fixture(autouse=True)
def trio_case_goes_to_pytest_trio(request):
    """anyio's plugin is left with the asyncio case."""
    if "anyio_backend" not in request.fixturenames or not iscoroutinefunction(request.function):
        return
    backend = request.getfixturevalue("anyio_backend_name")
    asked_for = getattr(getattr(request.node, "callspec", None), "params", {}).get("anyio_backend")
    assert asked_for in (backend, None), "a fixture overrides the loop that this test asks for"
    if backend != "trio":
        return
    virtual = "virtual_time" in request.fixturenames
    clock = request.getfixturevalue("virtual_time") if virtual else None

    # By itself pytest-trio finds a clock only among the test's own arguments.
    def run(main, **options):
        return trio.run(main, **options | {"clock": clock or options["clock"]})

    request.applymarker(pytest.mark.trio(run=run))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    """Gives the async fixtures of a trio case to pytest-trio, which runs those that the test names.

    anyio's plugin would run them on a loop of its own, but passes over a plain function.
    """
    function = fixturedef.func
    is_async = iscoroutinefunction(function) or isasyncgenfunction(function)
    if not (is_async and request.node.get_closest_marker("trio")):
        return (yield)
    fixturedef.func = lambda **fixtures: function(**fixtures)
    pytest_trio.trio_fixture(fixturedef.func)
    try:
        return (yield)
    finally:
        fixturedef.func = function


@pytest.fixture
def asyncio_clock():
    return AsyncioClock()


@pytest.fixture
def virtual_time(request, anyio_backend, monkeypatch):
    """The clock of a test that is marked `in_virtual_time`."""
    assert anyio_backend != "asyncio", "choose asyncio with `on_asyncio`, or its clock is real"
    on_trio = anyio_backend == "trio"
    clock = request.getfixturevalue("autojump_clock" if on_trio else "asyncio_clock")
    hold_while_threads_work(clock, monkeypatch)
    drive_wall_clock(clock, monkeypatch)
    return clock


@pytest.fixture(scope="session")
def postgres_server():
    """A `Database` that every worker shares. A test that stops or breaks one makes its own."""
    return Database(**json.loads(os.environ[SHARED]))


@pytest.fixture
def postgres_url(postgres_server):
    with postgres_server.fresh_schema() as name:
        yield postgres_server.url(name)


@pytest.fixture
def either_store(request, tmp_path):
    """Apart from `store`, so that a test whose file overrides that isn't taken for one of these."""
    if ON_POSTGRES and not request.node.get_closest_marker("folder_only"):
        return request.getfixturevalue("postgres_url")
    return tmp_path / "store"


@pytest.fixture
def store(either_store):
    return either_store


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """Making a store costs more than most tests do, and copying one costs little."""
    folder = tmp_path_factory.mktemp("empty") / "store"
    FolderStore.open(folder).close()
    return folder


@pytest.fixture
async def runtime(anyio_backend, store, empty_store):
    if isinstance(store, Path) and not store.exists():
        shutil.copytree(empty_store, store)
    async with af.open_runtime(
        store, divergence_seconds=0.3, grace_seconds=0.2, settle_seconds=0.05
    ) as opened:
        yield opened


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

"""What can't be used as a store gets a clear refusal, and keeps every byte."""

import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing

import duckdb
import pytest
import trio

import affidavit as af
from affidavit.cli.main import invoke
from affidavit.storage.local.store import FolderStore
from affidavit.storage.migrations.runner import shipped
from tests.storage.records import FaultyDisk, Run, abandon, files, opened, refused, sql

FLOW = """
import affidavit as af

flow = af.Flow("one")

@flow.step
async def only() -> int:
    return 1
"""


@pytest.fixture(scope="module")
def flow_file(tmp_path_factory):
    (file := tmp_path_factory.mktemp("flow") / "one.py").write_text(FLOW)
    return str(file)


@pytest.fixture(scope="module")
def killed(empty_store, tmp_path_factory):
    """A store with commits in its database, in DuckDB's write-ahead log, and in its journal."""
    path = shutil.copytree(empty_store, tmp_path_factory.mktemp("killed") / "store")
    run, disk = Run("r"), FaultyDisk()
    with opened(path) as store:
        run.step(store, 0)
    store = FolderStore.open(path, disk=disk)
    run.step(store, 1)
    store.flush_journal()
    run.step(store, 2)
    abandon(store, disk)
    return path


@pytest.fixture
def path(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "store")


@pytest.fixture
def cli(capfd):
    def run(*arguments):
        with ExitStack() as streams:
            status = invoke([*map(str, arguments), "--json"], streams)
        return status, json.loads(capfd.readouterr().out)

    return run


def edit(name, change):
    return lambda path: (path / name).write_bytes(change((path / name).read_bytes()))


def remove(*names):
    return lambda path: [(path / name).unlink() for name in names]


def both(*spoils):
    return lambda path: [spoil(path) for spoil in spoils]


def a_file(content):
    def spoil(path):
        shutil.rmtree(path)
        path.write_bytes(content)

    return spoil


def only(make):
    def spoil(path):
        shutil.rmtree(path)
        path.mkdir()
        make(path / "store.duckdb")

    return spoil


def sqlite_database(file):
    with closing(sqlite3.connect(file)) as connection:
        connection.execute("CREATE TABLE events (n)")


def duckdb_database(file):
    sql(file.parent, "CREATE TABLE migrations (name VARCHAR); CREATE TABLE events AS SELECT 1")


def duckdb_database_with_a_log(file):
    with duckdb.connect(file) as connection:
        connection.execute("PRAGMA disable_checkpoint_on_shutdown; CREATE TABLE mine AS SELECT 1")
    assert file.with_suffix(".duckdb.wal").exists()


def upgrade(path):
    FolderStore.open(path, migrations=(*shipped(), "CREATE TABLE later (n INTEGER);")).close()


def spoil_bodies(path):
    """Flips a bit in a block that nothing but the events' bodies are read from."""
    with opened(path) as store:
        store.write(
            [Run("long").started(noise=random.Random(0).randbytes(99_000).hex())], [], sync=True
        )
    query = "SELECT max(block_id) FROM pragma_storage_info('events') WHERE column_name = 'body'"
    [(block,)] = sql(path, query)
    store = FolderStore.open(path, disk=(disk := FaultyDisk()))
    Run("next").step(store, 1)
    abandon(store, disk)
    data = bytearray((path / "store.duckdb").read_bytes())
    data[3 * 4096 + block * 65536 + 100] ^= 1
    (path / "store.duckdb").write_bytes(data)


torn_log = edit("store.duckdb.wal", lambda data: data + data[-40:-20])
newer_head = edit("head", lambda _: b'{"format": 2, "shards": []}')
newer_journal = edit("journal", lambda data: data.replace(b"journal 1", b"journal 2"))
closed_head = edit("head", lambda data: data.replace(b"true", b"false"))

UNOPENABLE = {
    "a file": (a_file(b"notes"), "store.invalid", "it is a file"),
    "an empty file": (a_file(b""), "store.invalid", "it is a file"),
    "an empty database": (only(lambda file: file.touch()), "store.invalid", "not a DuckDB"),
    "text": (only(lambda file: file.write_text("a,b\n" * 9000)), "store.invalid", "not a DuckDB"),
    "SQLite": (only(sqlite_database), "store.invalid", "not a DuckDB"),
    "another's DuckDB": (only(duckdb_database), "store.invalid", "some other database"),
    "another's log": (only(duckdb_database_with_a_log), "store.invalid", "some other database"),
    "another's torn log": (
        both(only(duckdb_database_with_a_log), torn_log),
        "store.invalid",
        "some other database",
    ),
    "newer schema": (upgrade, "store.newer", "its schema is"),
    "newer head": (newer_head, "store.newer", "head has format 2"),
    "newer head alone": (both(newer_head, remove("store.duckdb")), "store.newer", "head has"),
    "newer journal": (newer_journal, "store.newer", "journal has format 2"),
    "newer journal, torn log": (both(newer_journal, torn_log), "store.newer", "journal has"),
    "only a head": (
        remove("store.duckdb", "store.duckdb.wal", "journal"),
        "store.damaged",
        "missing",
    ),
    "no database": (remove("store.duckdb"), "store.damaged", "store.duckdb is missing"),
    "only a journal": (
        remove("store.duckdb", "store.duckdb.wal", "head"),
        "store.damaged",
        "store.duckdb is missing",
    ),
    "only a log": (remove("store.duckdb", "journal", "head"), "store.damaged", "is missing"),
    "emptied": (edit("store.duckdb", lambda _: b""), "store.damaged", "not a DuckDB"),
    "a bad block": (spoil_bodies, "store.damaged", "can't read"),
    "cut short": (edit("store.duckdb", lambda data: data[:14_000]), "store.damaged", "can't read"),
    "overwritten": (
        edit("store.duckdb", lambda data: data[:12_288].ljust(len(data), b"x")),
        "store.damaged",
        "can't read",
    ),
}

UNFIT = {
    "no head": remove("head"),
    "no head, torn log": both(remove("head"), torn_log),
    "half a head": edit("head", lambda data: data[:40]),
    "a head from before the journal": both(closed_head, remove("store.duckdb.wal")),
    "no journal": remove("journal"),
    "only the journal's label": edit("journal", lambda data: data[:100]),
    "zeros after the label": edit("journal", lambda data: data[:100].ljust(len(data), b"\0")),
}


async def open_runtime(path):
    async with af.open_runtime(path):
        pass


@pytest.mark.parametrize("case", UNOPENABLE)
def test_python_and_each_command_refuse_what_cannot_be_opened(case, path, cli, flow_file):
    spoil, code, words = UNOPENABLE[case]
    spoil(path)
    before = files(path.parent)
    with refused(code, words, str(path)):
        trio.run(open_runtime, path)
    for command in (["list"], ["run", flow_file], ["audit"]):
        status, printed = cli(*command, "--store", path)
        assert (status, printed["code"]) == (2, code), command
    assert files(path.parent) == before


@pytest.mark.parametrize("case", UNFIT)
def test_a_store_that_may_have_lost_commits_fails_its_audit_and_runs_nothing(
    case, path, cli, flow_file
):
    UNFIT[case](path)
    before = files(path)
    status, printed = cli("run", flow_file, "--store", path)
    assert (status, printed["code"]) == (2, "store.damaged")
    status, printed = cli("audit", "--store", path)
    assert status == 1 and "runs nothing" in printed["problems"][-1]
    assert files(path) == before


def test_a_bad_block_in_a_closed_store_is_found_before_anything_is_written(path, cli, flow_file):
    spoil_bodies(path)
    both(closed_head, remove("journal"))(path)
    before = files(path)
    for command in (["list", "--tenant", "acme"], ["run", flow_file]):
        status, printed = cli(*command, "--store", path)
        assert (status, printed["code"]) == (2, "store.damaged"), command
    status, printed = cli("audit", "--store", path)
    assert status == 1 and "can't read all of it" in printed["problems"][0]
    assert files(path) == before


COMMANDS = """
import sys
from contextlib import ExitStack
from affidavit.cli.main import invoke

statuses = []
for command in (["list"], ["run", sys.argv[1]], ["audit"]):
    with ExitStack() as streams:
        statuses.append(invoke([*command, "--store", sys.argv[2]], streams))
print(*statuses, file=sys.stderr)
"""


def bound_by_permissions():
    """What to put before a command, since root may write anywhere until it gives that up."""
    if os.geteuid() != 0:
        return []
    prefix = ["setpriv", "--bounding-set=-dac_override"]
    if not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("root can't give up its privileges here")
    return prefix


@pytest.mark.parametrize("name", [".", "store.duckdb"])
@pytest.mark.parametrize("crashed", [False, True])
def test_a_read_only_store_can_only_be_read(path, flow_file, name, crashed):
    store = FolderStore.open(path, disk=(disk := FaultyDisk()))
    Run("latest").step(store, "value")
    abandon(store, disk) if crashed else store.close()
    before, mode = files(path), (path / name).stat().st_mode
    command = [*bound_by_permissions(), sys.executable, "-c", COMMANDS, flow_file, path]
    (path / name).chmod(mode & ~0o222)
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    finally:
        (path / name).chmod(mode)
    assert done.stderr.split()[-3:] == ["0", "2", "0"], done.stderr
    assert done.stderr.count("store.io") == done.stderr.count("read-only") == 1, done.stderr
    assert files(path) == before

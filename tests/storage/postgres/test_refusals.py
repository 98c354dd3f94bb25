"""Servers, roles and URLs that are not as a store wants them, on a server of this file's own."""

import logging
import secrets
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier
from urllib.parse import quote

import pytest

import affidavit as af
from affidavit.storage.postgres import link
from tests.postgres.servers import PgBouncer, Postgres, free_port

pytestmark = pytest.mark.postgres

PAID = []
flow = af.Flow("shop")


@af.tool(effect="write")
async def pay(cents: int) -> int:
    PAID.append(cents)
    return cents


@flow.step(tools=[pay])
async def payment(cents: int = 5) -> int:
    return await pay(cents)


@pytest.fixture(scope="module")
def server():
    with Postgres(fast=True, unix_socket_directories=".") as started:
        yield started


@pytest.fixture(scope="module")
def pooler(server):
    with PgBouncer(server.database) as started:
        yield started


@pytest.fixture(params=["server", "pooler"])
def database(request):
    return request.getfixturevalue(request.param).database


@pytest.fixture
def schema():
    return f"test_{secrets.token_hex(6)}"


@pytest.fixture
def url(database, schema):
    return database.url(schema)


@pytest.fixture
def direct_url(server, schema):
    return server.database.url(schema)


@pytest.fixture
def admin(server):
    return server.database.admin


@pytest.fixture
def role(server, schema, direct_url):
    """The URL for a role that has the schema's name, and no rights."""
    server.database.admin(f"CREATE ROLE {schema} LOGIN PASSWORD '{server.database.password}'")
    return direct_url.replace("//app:", f"//{schema}:")


@pytest.fixture
def refused(server, caplog):
    """Expects a refusal, and that neither it, its causes nor the log has the password."""
    caplog.set_level(logging.DEBUG)

    @contextmanager
    def expecting(code, words=""):
        with pytest.raises(af.Refusal) as raised:
            yield
        error, said = raised.value, caplog.text
        assert (error.code, words in error.message) == (code, True), error.message
        while error:
            said += "".join(traceback.format_exception(error)) + repr(error)
            error = error.__cause__ or error.__context__
        assert server.database.password not in said

    return expecting


@pytest.fixture(autouse=True)
def nothing_paid(monkeypatch):
    PAID.clear()
    monkeypatch.setattr(link, "PATIENCE_SECONDS", 0.5)


def run(url):
    return af.run(flow, store=url, run_id="first")


def test_a_server_that_is_not_there_is_unreachable(server, direct_url, refused):
    url = direct_url.replace(f":{server.database.port}/", f":{free_port()}/")
    for use in (run, af.store_exists):
        with refused("store.unreachable", "Connection refused"):
            use(url)


@pytest.mark.parametrize(
    ("old", "new", "code", "words"),
    [
        ("@", "x@", "store.denied", "authentication failed"),
        ("//app", "//nobody", "store.denied", "nobody"),
        ("/shop", "/shoop", "store.invalid", "shoop"),
        ("?", "?sslmode=require&", "store.unreachable", "does not support SSL"),
        ("?", "?sslmode=yes&", "store.invalid", "invalid sslmode value"),
        ("?", "?connect_timeout=soon&", "store.invalid", "connect_timeout"),
        ("?", "?pgbouncer=true&", "store.invalid", "no parameter pgbouncer"),
    ],
)
def test_a_wrong_part_of_the_url_is_named(url, refused, old, new, code, words):
    with refused(code, words):
        run(url.replace(old, new))


def test_with_no_password_the_refusal_says_where_to_give_one(database, url, refused, monkeypatch):
    bare = url.replace(f":{database.password}", "")
    monkeypatch.delenv("PGPASSWORD", raising=False)
    with refused("store.denied", "PGPASSWORD"):
        run(bare)
    monkeypatch.setenv("PGPASSWORD", database.password)
    assert run(bare).status == "accepted"


def test_every_spelling_of_a_url_opens_the_same_store(server, direct_url, schema):
    run(direct_url)
    password, port, folder = server.database.password, server.database.port, server.folder / "data"
    encoded = "".join(f"%{byte:02X}" for byte in password.encode())
    for spelling in (
        f' "postgres+psycopg://app:{encoded}@127.0.0.1:{port}/shop?schema={schema}"\n',
        f"jdbc:postgresql://127.0.0.1:{port}/shop?user=app&schema={schema}&password={password}",
        f"{direct_url}&sslmode=prefer&application_name=desk",
        direct_url.replace("@", f"@127.0.0.1:{free_port()},") + "&target_session_attrs=read-write",
        direct_url.replace("127.0.0.1", quote(str(folder), safe="")),
        f"postgresql://app:{password}@/shop?host={folder}&port={port}&schema={schema}",
    ):
        with af.open_sync_runtime(spelling, create=False) as runtime:
            assert runtime.get("first").status == "accepted"


def test_of_several_hosts_the_one_that_refused_the_role_is_not_hidden(direct_url, refused):
    url = direct_url.replace("/shop", f",127.0.0.1:{free_port()}/shop").replace("@", "x@")
    with refused("store.denied", "authentication failed"):
        run(url)


def test_only_opening_it_makes_a_store(url, admin, schema, refused):
    assert not af.store_exists(url)
    with refused("store.invalid", "There is no store"), af.open_sync_runtime(url, create=False):
        pass
    assert admin("SELECT 1 FROM pg_namespace WHERE nspname = %s", [schema]) == []
    run(url)
    assert af.store_exists(url)


def test_a_role_needs_the_right_to_make_its_schema_or_else_to_own_it(role, admin, schema, refused):
    with refused("store.denied", f"must own the schema {schema}"):
        run(role)
    admin(f"CREATE SCHEMA {schema} AUTHORIZATION {schema}")
    assert run(role).status == "accepted"


def can_only_read(url, refused, code):
    with af.open_sync_runtime(url, flows=[flow], recover=True, notify=print) as runtime:
        assert runtime.damage is None
        assert [each.id for each in runtime.runs()] == ["first"]
        assert runtime.get("first").outputs == {"payment": 5}
        with refused(code):
            runtime.run(flow, {"cents": 6})
        assert runtime.trace("first").run.status == "accepted"
        assert runtime.audit().ok
    assert PAID == [5]


def test_a_role_that_may_only_select_can_read(direct_url, role, admin, schema, refused):
    run(direct_url)
    with refused("store.denied", "USAGE"):
        run(role)
    admin(f"GRANT USAGE ON SCHEMA {schema} TO {schema}")
    admin(f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {schema}")
    can_only_read(role, refused, "store.denied")


@contextmanager
def as_standby(server):
    signal = server.folder / "data" / "standby.signal"
    signal.touch()
    server.restart()
    try:
        yield
    finally:
        server.stop()
        signal.unlink()
        server.start()


def test_a_standby_can_be_read_and_runs_nothing(server, direct_url, refused):
    run(direct_url)
    with as_standby(server):
        can_only_read(direct_url, refused, "store.readonly")
        with refused("store.readonly"):
            run(server.database.url("absent"))


def test_a_host_whose_server_turns_read_only_sends_no_write(server, direct_url, refused):
    with af.open_sync_runtime(direct_url) as runtime:
        runtime.run(flow, run_id="first")
        with as_standby(server), refused("store.readonly"):
            runtime.run(flow, {"cents": 6})
    assert PAID == [5]


def test_a_full_server_sends_no_write_and_goes_on_once_it_has_room(url, admin, schema, refused):
    run(url)
    admin(f"""
        CREATE FUNCTION {schema}.fill() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device';
        END $$;
        CREATE TRIGGER is_full BEFORE INSERT ON {schema}.events EXECUTE FUNCTION {schema}.fill();
    """)
    with refused("store.full"):
        af.run(flow, {"cents": 6}, store=url)
    admin(
        f"CREATE TRIGGER is_full BEFORE INSERT ON {schema}.hosts EXECUTE FUNCTION {schema}.fill()"
    )
    can_only_read(url, refused, "store.full")
    admin(f"DROP FUNCTION {schema}.fill CASCADE")
    assert af.run(flow, {"cents": 7}, store=url).status == "accepted"
    assert PAID == [5, 7]


def test_a_newer_schema_is_refused_even_by_a_host_that_has_it_open(url, admin, schema, refused):
    with af.open_sync_runtime(url) as runtime:
        runtime.run(flow)
        admin(f"UPDATE {schema}.head SET version = version + 1; SELECT {schema}.fence_all()")
        with refused("store.newer", "Upgrade"):
            runtime.run(flow, {"cents": 6})
    with refused("store.newer", "Upgrade"):
        run(url)
    assert PAID == [5]


@pytest.mark.parametrize(
    "theirs", ["TABLE head (); CREATE TABLE commits ()", "VIEW runs AS SELECT 1"]
)
def test_a_schema_that_is_in_other_use_is_left_alone(direct_url, admin, schema, refused, theirs):
    admin(f"SET ROLE app; CREATE SCHEMA {schema}; SET search_path = {schema}; CREATE {theirs}")
    with refused("store.invalid", "?schema=NAME"):
        run(direct_url)
    assert admin("SELECT to_regclass(%s)", [f"{schema}.events"]) == [(None,)]


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_a_database_must_be_in_utf8(direct_url, admin, schema, refused, encoding):
    admin(f"CREATE DATABASE {schema} OWNER app TEMPLATE template0 ENCODING {encoding}")
    with refused("store.invalid", f"encoding {encoding}. Use one with UTF8"):
        run(direct_url.replace("/shop", f"/{schema}"))


def start_together(url, hosts=6):
    ready = Barrier(hosts)

    def host(number):
        ready.wait()
        with af.open_sync_runtime(url) as runtime:
            return [runtime.run(flow, {"cents": 10 * number + n}).status for n in range(3)]

    with ThreadPoolExecutor(hosts) as threads:
        assert list(threads.map(host, range(hosts))) == [["accepted"] * 3] * hosts
    assert len(PAID) == len(set(PAID)) == 3 * hosts
    with af.open_sync_runtime(url) as runtime:
        report = runtime.audit()
    assert (report.ok, report.runs) == (True, 3 * hosts)


def test_hosts_that_start_at_once_on_an_empty_database_make_one_store(url):
    start_together(url)


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_the_default_isolation_makes_no_difference(role, admin, schema, level):
    admin(f"GRANT CREATE ON DATABASE shop TO {schema}")
    admin(f"ALTER ROLE {schema} SET default_transaction_isolation = '{level}'")
    start_together(role)


def test_with_synchronous_commit_off_a_crash_loses_nothing_that_was_acknowledged():
    # Without a flush of its own, a commit then stays in the server's memory for ten seconds.
    with Postgres(fast=True, synchronous_commit="off", wal_writer_delay="10s") as server:
        with af.open_sync_runtime(server.database.url()) as runtime:
            runtime.run(flow, run_id="first")
            server.crash()
            server.start()
        assert run(server.database.url()).status == "accepted"
    assert PAID == [5]

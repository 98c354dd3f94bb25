"""The tests of the PostgreSQL store prove nothing unless these servers fail as they claim to."""

import sys
from subprocess import PIPE

import psycopg
import pytest

from tests.postgres.network import Network
from tests.postgres.servers import PgBouncer, Postgres
from tests.waiting import eventually

pytestmark = pytest.mark.postgres

CLIENT = """
import socket, sys, psycopg
connection = psycopg.connect(sys.argv[1], autocommit=True)
print(connection.execute("SELECT host(inet_client_addr())").fetchone()[0], flush=True)
for line in sys.stdin:
    if line == "connect\\n":
        try:
            socket.create_connection((connection.info.host, connection.info.port), 4).close()
        except OSError as error:
            print(type(error).__name__, flush=True)
    else:
        connection.pgconn.send_query(line.encode())
        print("sent", flush=True)
"""


def query(database, statement):
    with psycopg.connect(database.url()) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def test_the_role_needs_its_password_and_has_no_powers(postgres_server):
    powers = "SELECT rolsuper, rolcreatedb, rolcreaterole FROM pg_roles WHERE rolname = user"
    assert query(postgres_server, powers) == [(False, False, False)]
    with pytest.raises(psycopg.OperationalError, match="authentication failed"):
        psycopg.connect(postgres_server.url(), password="wrong")


def test_text_is_utf8_and_not_sorted_by_bytes(postgres_server):
    assert query(postgres_server, "SELECT length('é'), 'a' < 'B'") == [(1, True)]


def test_a_fresh_schema_is_dropped(postgres_server):
    with postgres_server.fresh_schema() as name:
        query(postgres_server, f"CREATE SCHEMA {name} CREATE TABLE t (n int)")
    assert postgres_server.admin("SELECT to_regnamespace(%s)", [name]) == [(None,)]


def test_commits_outlast_a_restart_and_a_crash_but_not_an_earlier_copy():
    with Postgres() as server:
        database = server.database
        assert query(database, "SHOW fsync") == [("on",)]
        query(database, "CREATE TABLE t AS SELECT 1 AS n")
        copy = server.copy()
        query(database, "INSERT INTO t VALUES (2)")
        server.restart()
        assert "automatic recovery" not in server.log()
        query(database, "INSERT INTO t VALUES (3)")
        server.crash()
        with pytest.raises(psycopg.OperationalError, match="refused"):
            query(database, "SELECT 1")
        server.start()
        assert "automatic recovery" in server.log()
        assert query(database, "SELECT n FROM t ORDER BY n") == [(1,), (2,), (3,)]
        server.put_back(copy)
        assert query(database, "SELECT n FROM t") == [(1,)]
    assert not server.folder.exists()


def test_clients_of_pgbouncer_share_a_session(postgres_server):
    with PgBouncer(postgres_server, default_pool_size=1) as pooler:
        url, session = pooler.database.url(), "SELECT pg_backend_pid()"
        with (
            psycopg.connect(url, autocommit=True) as one,
            psycopg.connect(url, autocommit=True) as other,
        ):
            assert one.execute(session).fetchone() == other.execute(session).fetchone()


def test_a_cut_silently_holds_back_one_host_until_it_is_mended():
    def tell(client, line):
        print(line, file=client.stdin, flush=True)
        return client.stdout.readline().strip()

    with Network() as network, Postgres(fast=True, addresses=[network.address]) as server:
        database, hosts = server.database, [network.host(), network.host()]
        query(database, "CREATE TABLE t (n int)")
        command = [sys.executable, "-c", CLIENT, database.url(host=network.address)]
        with (
            hosts[0].popen(command, stdin=PIPE, stdout=PIPE) as cut_off,
            hosts[1].popen(command, stdin=PIPE, stdout=PIPE) as other,
        ):
            seen_as = [client.stdout.readline().strip() for client in (cut_off, other)]
            assert seen_as == [host.address for host in hosts]
            hosts[0].cut()
            assert tell(cut_off, "INSERT INTO t VALUES (1)") == "sent"
            assert tell(other, "INSERT INTO t VALUES (2)") == "sent"
            # Longer than the 3 s after which Linux reports a neighbour that doesn't answer.
            assert tell(cut_off, "connect") == "TimeoutError"
            assert eventually(lambda: query(database, "SELECT n FROM t")) == [(2,)]
            hosts[0].mend()
            eventually(lambda: query(database, "SELECT n FROM t WHERE n = 1"))

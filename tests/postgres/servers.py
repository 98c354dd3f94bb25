"""Throwaway PostgreSQL and PgBouncer servers. POSTGRES_BIN names the folder that has `initdb`."""

import os
import pwd
import random
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import attrs
import psycopg

from tests.waiting import PAUSE_SECONDS, eventually

SHARED = "AFFIDAVIT_TEST_POSTGRES"
"""Holds, as JSON, the `Database` that `scripts/dev.py postgres` started."""
LOOPBACK = "127.0.0.1"
ROLE, NAME, SUPERUSER = "app", "shop", "postgres"


@attrs.frozen
class Database:
    """How to reach a database. `port` is PgBouncer's, where there is one."""

    password: str
    port: int
    server_port: int

    def url(self, schema=None, host=LOOPBACK):
        """For a role that only owns the database. psycopg takes it if it has no schema."""
        query = f"?schema={schema}" if schema else ""
        return f"postgresql://{ROLE}:{self.password}@{host}:{self.port}/{NAME}{query}"

    def admin(self, statement, parameters=None, database=NAME):
        """Runs SQL as the superuser, never through PgBouncer. Gives the rows, if it has any."""
        url = f"postgresql://{SUPERUSER}:{self.password}@{LOOPBACK}:{self.server_port}/{database}"
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else None

    @contextmanager
    def fresh_schema(self):
        """Gives a name that no schema has yet, and on leaving drops the schema of that name."""
        name = f"test_{secrets.token_hex(6)}"
        try:
            yield name
        finally:
            self.admin(f"SET lock_timeout = '30s'; DROP SCHEMA IF EXISTS {name} CASCADE")


class Server:
    """A process with a folder and a port of its own. `with` starts it, and then removes it."""

    database: Database

    def __init__(self):
        self._process = None
        self._as_user, self._owner = unprivileged()

    def __enter__(self):
        # Another user can't enter pytest's temporary folders.
        self.folder = Path(tempfile.mkdtemp(prefix="affidavit-postgres-"))
        try:
            os.chown(self.folder, self._owner, -1)
            self._set_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)

    def start(self):
        assert self._process is None, "it is running"
        with (self.folder / "log").open("a") as log:
            command = [*self._as_user, *self._command()]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder)
        eventually(self._is_ready, pause_seconds=PAUSE_SECONDS)

    def crash(self):
        """Ends it at once. PostgreSQL makes no checkpoint, and recovers when it next starts."""
        self._end(signal.SIGQUIT)

    def log(self):
        return (self.folder / "log").read_text()

    def _end(self, how):
        if self._process is not None:
            self._process.send_signal(how)
            self._process.wait()
            self._process = None

    def _is_ready(self):
        assert self._process.poll() is None, self.log()[-3000:]
        address = f"host={LOOPBACK} port={self.database.port} user={ROLE} dbname={NAME}"
        return psycopg.pq.PGconn.ping(address.encode()) == psycopg.pq.Ping.OK


class Postgres(Server):
    """`fast` turns fsync off. `addresses` are listened on beside loopback, and `settings` go to
    postgresql.conf. It keeps its port when it starts again."""

    def __init__(self, *, fast=False, addresses=(), **settings):
        super().__init__()
        port = free_port()
        self.database = Database(secrets.token_hex(12), port, port)
        self._programs = programs_folder()
        self._settings = {
            "port": port,
            "listen_addresses": ",".join([LOOPBACK, *addresses]),
            "unix_socket_directories": "",
            "max_connections": 300,
            **({"fsync": "off", "full_page_writes": "off"} if fast else {}),
            **settings,
        }

    def stop(self):
        """Disconnects its clients and shuts down cleanly."""
        self._end(signal.SIGINT)

    def restart(self):
        self.stop()
        self.start()

    def copy(self):
        """Takes a physical copy while it runs, for `put_back`."""
        copy = self.folder / f"copy-{secrets.token_hex(4)}"
        source = (f"--host={LOOPBACK}", f"--port={self.database.port}", f"--username={SUPERUSER}")
        options = ("--checkpoint=fast", "--no-sync", "--no-manifest", f"--pgdata={copy}")
        self._run(self._programs / "pg_basebackup", *source, *options)
        return copy

    def put_back(self, copy):
        """Crashes, and starts again from the copy. What was committed since is lost."""
        self.crash()
        shutil.rmtree(self.folder / "data")
        self._run("cp", "-Rp", copy, "data")
        self.start()

    def _set_up(self):
        password, data = self.database.password, self.folder / "data"
        self._run("tee", "password", input=password)
        options = ("--no-sync", "--no-locale", "--encoding=UTF8", "--auth=scram-sha-256")
        superuser = (f"--username={SUPERUSER}", "--pwfile=password")
        self._run(self._programs / "initdb", *options, *superuser, data)
        with (data / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in self._settings.items())
        with (data / "pg_hba.conf").open("a") as file:
            file.write("host all all 10.0.0.0/8 scram-sha-256\n")
        self.start()
        # As on most real servers, text isn't sorted by its bytes.
        collation = "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-US'"
        self.database.admin(f"CREATE ROLE {ROLE} LOGIN PASSWORD '{password}'", database="postgres")
        self.database.admin(f"CREATE DATABASE {NAME} OWNER {ROLE} {collation}", database="postgres")

    def _command(self):
        return [self._programs / "postgres", "-D", "data"]

    def _run(self, *command, **options):
        done = subprocess.run(
            [*self._as_user, *command],
            cwd=self.folder,
            env={**os.environ, "PGPASSWORD": self.database.password},
            capture_output=True,
            text=True,
            **options,
        )
        assert done.returncode == 0, done.stderr


class PgBouncer(Server):
    """In transaction mode, in front of a `Database`. `settings` go to its [pgbouncer] section."""

    def __init__(self, behind, *, addresses=(), **settings):
        super().__init__()
        self.database = attrs.evolve(behind, port=free_port())
        self._settings = {
            "listen_addr": ",".join([LOOPBACK, *addresses]),
            "listen_port": self.database.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": "users.txt",
            "pool_mode": "transaction",
            "max_client_conn": 500,
            # Otherwise a client mostly gets the same session, and code that relies on one passes.
            "server_round_robin": 1,
            "server_login_retry": 1,
            **settings,
        }

    def crash(self):
        self._end(signal.SIGKILL)

    def _set_up(self):
        lines = ["[databases]", f"{NAME} = host={LOOPBACK} port={self.database.server_port}"]
        lines += ["[pgbouncer]", *(f"{name} = {value}" for name, value in self._settings.items())]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        (self.folder / "users.txt").write_text(f'"{ROLE}" "{self.database.password}"\n')
        self.start()

    def _command(self):
        return [system_program("pgbouncer"), "pgbouncer.ini"]


def programs_folder():
    if folder := os.environ.get("POSTGRES_BIN"):
        return Path(folder).resolve()
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    assert shutil.which("pg_config"), "install PostgreSQL, or set POSTGRES_BIN"
    return Path(subprocess.check_output(["pg_config", "--bindir"], text=True).strip())


def system_program(name):
    """Debian leaves /usr/sbin off the PATH of anyone but root."""
    found = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    assert found, f"{name} is not installed"
    return found


def unprivileged():
    """Neither server runs as root. Gives what goes before its command, and who owns its files."""
    if os.geteuid() != 0:
        return [], os.geteuid()
    _, outside, count = Path("/proc/self/uid_map").read_text().split()[:3]
    if count == "1":
        # scripts/loopback.py made a developer the root and only user of a namespace.
        return ["unshare", f"--map-user={outside}"], 0
    user = pwd.getpwnam("nobody")
    ids = (f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}")
    return ["setpriv", *ids, "--clear-groups"], user.pw_uid


def free_port():
    """Below those that Linux gives to clients, one of which could take it during a restart."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port
    raise AssertionError("no port is free")

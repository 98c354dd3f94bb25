"""`python -m tests.postgres [--pgbouncer] [ARGS]` runs pytest beside a throwaway server."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import attrs

from tests.paths import ROOT
from tests.postgres.servers import SHARED, PgBouncer, Postgres

ISOLATED = [sys.executable, str(ROOT / "scripts/loopback.py")]


def can_isolate():
    probe = [*ISOLATED, "true"]
    return shutil.which("unshare") and subprocess.run(probe, capture_output=True).returncode == 0


def main(arguments):
    if "AFFIDAVIT_LOOPBACK_ONLY" not in os.environ and can_isolate():
        os.execv(sys.executable, [*ISOLATED, sys.executable, "-m", "tests.postgres", *arguments])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        database = stack.enter_context(Postgres(fast=True)).database
        if "--pgbouncer" in arguments:
            arguments.remove("--pgbouncer")
            database = stack.enter_context(PgBouncer(database)).database
        [(version,)] = database.admin("SHOW server_version")
        pooled = database.port != database.server_port
        print(f"PostgreSQL {version}{' through PgBouncer' if pooled else ''}", flush=True)
        shared = {SHARED: json.dumps(attrs.asdict(database)), "AFFIDAVIT_TEST_STORE": "postgres"}
        command = [sys.executable, "-m", "pytest", "-m", "not fleet", *arguments]
        return subprocess.run(command, env={**os.environ, **shared}).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

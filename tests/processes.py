"""Hosts as real processes, on loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx2

from tests.paths import ROOT

HEALTHCHECK_SECONDS = 60
"""Long, or uvicorn would kill a worker that is slow to start. It also waits this long before it
replaces a worker that died between a ping and the answer."""


@contextmanager
def python(*arguments, **options):
    """On leaving, ends it and any process that it started."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def listening():
    """Gives a socket's descriptor and a client, whose requests wait until a server takes them."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        # A connection for each request, so that they spread over the workers.
        limits = httpx2.Limits(max_keepalive_connections=0)
        with httpx2.Client(base_url=url, timeout=50, trust_env=False, limits=limits) as client:
            yield listener.fileno(), client


@contextmanager
def uvicorn(module, store, *, workers=1):
    """Gives the server and a client."""
    with listening() as (descriptor, client):
        arguments = (
            *("-m", "uvicorn", f"{module.stem}:app", "--app-dir", module.parent),
            *("--fd", descriptor, "--workers", workers, "--log-level", "warning"),
            *("--timeout-worker-healthcheck", HEALTHCHECK_SECONDS),
        )
        environment = {**os.environ, "AFFIDAVIT_STORE": str(store), "PYTHONPATH": str(ROOT)}
        with python(*arguments, env=environment, pass_fds=[descriptor]) as server:
            yield server, client

"""Three hosts share PostgreSQL while they are killed, suspended and cut off, and while it fails."""

import json
import os
import random
import signal
import socketserver
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from itertools import cycle, groupby, islice
from pathlib import Path
from subprocess import PIPE

import pytest

import affidavit as af
from tests.crashes import trader
from tests.postgres.network import Network
from tests.postgres.servers import PgBouncer, Postgres
from tests.waiting import eventually

pytestmark = pytest.mark.postgres

KILLS = int(os.environ.get("KILLS", 12))
"""Set it to 200 for a longer trial."""
EVENTS = """
    SELECT run_id, host, kind, at_us / 1e6::float8, body FROM shop.events
    JOIN shop.commits ON number = commit_number WHERE run_id LIKE 'order-%' ORDER BY run_id, seq
"""


def lines(name):
    return [line.split() for line in Path(name).read_text().splitlines()]


@contextmanager
def ledger():
    """Gives its entries. A host that is cut off from the database still reaches it."""
    entries = Counter()

    class Clerk(socketserver.StreamRequestHandler):
        timeout = 0.2  # A host may be suspended before it has asked.

        def handle(self):
            verb, entry, deadline = self.rfile.readline().decode().split()
            if is_added := verb == "add" and time.time() < float(deadline):
                entries[entry] += 1
            self.wfile.write(b"y" if is_added or (verb == "has" and entry in entries) else b"n")

    class Server(socketserver.UnixStreamServer):
        request_queue_size = 128

        def handle_error(self, *_):
            """Its host was killed or suspended."""

    with Server("ledger", Clerk) as server:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            yield entries
        finally:
            server.shutdown()
            thread.join()


class Trader:
    def __init__(self, stack, machine, url):
        self.machine = machine
        command = [sys.executable, trader.__file__, url]
        self._parent = stack.enter_context(machine.popen(command, stdin=PIPE, stdout=PIPE))
        self._start()

    def wait_until_open(self):
        if self.pid is None:
            self.pid = int(self._parent.stdout.readline())
            assert self._parent.stdout.readline() == "open\n", Path("errors").read_text()

    def kill(self):
        self.wait_until_open()
        assert not Path("errors").read_text()
        os.kill(self.pid, signal.SIGKILL)
        assert self._parent.stdout.readline() == "ended\n"
        self._start()

    def _start(self):
        self.pid = None
        print(file=self._parent.stdin, flush=True)


def cause_trouble(server, hosts):
    """In each round something fails for longer than a lease, and three hosts are killed."""
    counts = Counter()
    for name in islice(cycle(["suspension", "partition", "restart", "crash"]), -(-KILLS // 3)):
        for host in hosts:
            host.wait_until_open()
        time.sleep(random.uniform(0.3, 1))
        host, other = random.sample(hosts, 2)
        begin, end = {
            "suspension": [
                lambda how=how, pid=host.pid: os.kill(pid, how)
                for how in (signal.SIGSTOP, signal.SIGCONT)
            ],
            "partition": (host.machine.cut, host.machine.mend),
            "restart": (server.stop, server.start),
            "crash": (server.crash, server.start),
        }[name]
        begin()
        time.sleep(random.uniform(0, 0.5))
        other.kill()
        time.sleep(trader.LEASE_SECONDS * random.uniform(1, 2.5))
        end()
        for victim in random.sample([each for each in hosts if each is not host], 2):
            victim.wait_until_open()
            time.sleep(random.uniform(0.2, 0.7))
            victim.kill()
        counts.update({name: 1, "kill": 3})
    return counts


def finish(runtime, database, counts):
    """The hosts end every run by themselves, but for one that crashes kept from any progress."""

    def is_over():
        assert not Path("errors").read_text()
        for run in runtime.runs(status="interrupted"):
            if run.failure is not None:
                counts[run.failure.code] += 1
                with trader.unless("run.busy"):
                    runtime.start_resume(run.id, trader.flow)
        return database.admin("SELECT run_id FROM shop.open_runs") == []

    try:
        eventually(is_over, seconds=90, pause_seconds=0.5)
    except AssertionError as error:
        left = database.admin("SELECT run_id FROM shop.open_runs")
        error.add_note("\n".join(f"{id}: {runtime.get(id).reason}" for (id,) in left))
        raise


def check_one_owner(run_id, events, calls):
    owner = None
    for host, kind, _, body in events:
        assert owner in (None, host) or body.get("crashed"), f"{run_id} had two owners at {kind}"
        if kind in ("run.started", "run.resumed", "run.paused"):
            owner = None if kind == "run.paused" else host
    # Each call began after an intent of its own, and before the run was next taken.
    taken = [at for _, kind, at, _ in events if kind == "run.taken"]
    intents = [
        (body["call"]["tool"], at, min([each for each in taken if each > at], default=float("inf")))
        for _, kind, at, body in events
        if kind == "call.intent"
    ]
    for began, tool in sorted(calls):
        fitting = [each for each in intents if each[0] == tool and each[1] - 0.01 < began < each[2]]
        assert fitting, f"{tool} of {run_id} began on a host that didn't own the run"
        intents.remove(fitting[0])


def check(runtime, rows, entries, counts):
    runs = {int(run.id.removeprefix("order-")): run for run in runtime.runs()}
    chats = {run.session for run in runs.values()} - {None}
    said = [order for chat in chats for order in runtime.session_items(chat)]
    served = [order for order in runs if trader.kind_of(order) != "help"]
    assert len(served) > 3 and {runs[order].status for order in served} == {"accepted"}
    assert entries == dict.fromkeys(
        [f"pay-{order * trader.PARTS + part}" for order in served for part in range(trader.PARTS)]
        + [f"welcome-{trader.customer_of(order)}" for order in served]
        + [f"refund-{order}" for order in served if trader.kind_of(order) == "refund"],
        1,
    )
    assert sorted(said) == sorted(order for order in runs if trader.kind_of(order) == "chat")
    refused = [run for run in runs.values() if run.status != "accepted"]
    assert {run.failure.code for run in refused} <= {"quota.exhausted"}
    assert max(Counter(map(tuple, lines("answers"))).values()) <= trader.ANSWERS_EACH

    events = {
        run_id: [(host, kind, at, json.loads(body)) for _, host, kind, at, body in group]
        for run_id, group in groupby(rows, key=lambda row: row[0])
    }
    calls = defaultdict(list)
    for run_id, tool, began in lines("calls"):
        calls[run_id].append((float(began), tool))
    for run_id in events.keys() | calls.keys():
        check_one_owner(run_id, events[run_id], calls[run_id])

    statuses = {run.id: run.status for run in runs.values()}
    assert {run_id for (run_id,) in lines("started")} <= statuses.keys()
    assert all(statuses[run_id] == status for run_id, status in lines("ended"))
    for run_id, mark in lines("marks"):
        assert mark in [body.get("by") for *_, body in events[run_id]]
    sent = Counter(run_id for run_id, _, kind, *_ in rows if kind == "signal.sent")
    assert Counter(run_id for (run_id,) in lines("signals")) <= sent

    counts.update(kind for _, _, kind, *_ in rows if kind in ("run.taken", "call.unknown"))
    assert counts["run.taken"]
    print(f"{len(runs)} runs, {len(entries)} writes, {len(refused)} stopped by the quota", counts)


def test_no_write_is_repeated_no_limit_is_passed_and_nothing_is_lost(
    tmp_path, monkeypatch, postgres_server
):
    monkeypatch.chdir(tmp_path)
    for name in ("orders", "errors", "calls", "answers", "started", "ended", "marks", "signals"):
        Path(name).touch()
    with ExitStack() as stack:
        entries, network = stack.enter_context(ledger()), stack.enter_context(Network())
        server = stack.enter_context(Postgres(addresses=[network.address]))
        database = server.database
        if postgres_server.port != postgres_server.server_port:
            database = stack.enter_context(
                PgBouncer(database, addresses=[network.address])
            ).database
        with af.open_sync_runtime(database.url("shop")) as runtime:
            runtime.set_quota(trader.QUOTA, by="owner")
        url = database.url("shop", network.address)
        hosts = [Trader(stack, network.host(), url) for _ in range(3)]
        counts = cause_trouble(server, hosts)
        Path("closed").touch()
        with af.open_sync_runtime(database.url("shop"), **trader.OPTIONS) as runtime:
            finish(runtime, database, counts)
            for host in hosts:  # One may have begun a last order meanwhile.
                host.kill()
            finish(runtime, database, counts)
            check(runtime, database.admin(EVENTS), entries, counts)
            assert runtime.audit().problems == ()

"""Makes what is packed beside this file, from runs of the flows in `shop.py`.

    POSTGRES_BIN=/usr/lib/postgresql/15/bin python -m tests.compatibility.format2.making

Once format 2 is released, it is never run again. A folder and PostgreSQL go through the same
stages, each a process of its own whose clock starts a minute after the last one's.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import time
import zipfile
from contextlib import chdir, contextmanager
from datetime import timedelta
from getpass import getuser
from pathlib import Path

import duckdb
import psycopg

import affidavit as af
from tests.compatibility.format2.noting import BEGUN, MADE, PACKETS, SCHEMA, clock_from, held_by
from tests.compatibility.making import export_signed
from tests.host.workers.threads import ThreadExecutor
from tests.paths import ROOT
from tests.postgres.servers import Postgres, programs_folder
from tests.waiting import eventually

HERE = Path(__file__).parent
WORK = Path("/tmp/format2")
"""A record has the paths of its flows and archives, so this one is the same on any machine."""
OPTIONS = {"secrets": {"SHOP_KEY": "sk-0123456789-not-real"}, "lease_seconds": 1}
BY = {"by": "ops"}


class Stage:
    def __init__(self, runtime, store):
        import shop

        self.runtime, self.store, self.shop = runtime, store, shop

    def run(self, flow, run_id=None, inputs=None, **options):
        return self.runtime.run(self.shop.FLOWS[flow], inputs, run_id=run_id or flow, **options)

    def start(self, flow, run_id=None, **options):
        self.runtime.start(self.shop.FLOWS[flow], run_id=run_id or flow, **options)

    def resume(self, run_id):
        return self.runtime.resume(run_id, self.shop.FLOWS[self.runtime.get(run_id).flow])

    def answer(self, how, run_id, *value, **options):
        (request,) = self.runtime.get(run_id).waiting_on
        getattr(self.runtime, how)(run_id, *value, request=request.id, **BY, **options)

    def until_written(self, line):
        eventually(lambda: line in self.shop.LEDGER.read_text().splitlines())

    def until_recorded(self, run_id, kind, times=1):
        query = f"FROM events WHERE run_id = '{run_id}' AND kind = '{kind}'"
        eventually(lambda: len(self.runtime.sql(query).rows) >= times)

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def drop_and_erase(self):
        runtime = self.runtime
        self.run("ships_dropped", "dropped", labels={"customer": "7"})
        self.run("turn", "dropped-turn", session="chat")
        runtime.signal_session("chat", "paid", {"cents": 1}, idempotency_key="dropped")
        self.run("signalled", "dropped-receiver", session="chat")
        runtime.archive("archive", drop=True, **BY)
        runtime.erase(run_id="dropped-turn", archive="archive", **BY)
        self.run("turn", "replaced", session="chat")
        self.run("compaction", session="chat")
        self.run("turn", "erased", session="chat")
        runtime.erase(run_id="erased", **BY)
        self.run("turn", session="chat", labels={"customer": "42", "plan": "free"})
        self.run("turn", "dry", session="chat", mode="dry-run", simulators={"post": "posted"})
        runtime.signal_session("forgotten", "paid", {"cents": 2})
        runtime.erase(session="forgotten", **BY)
        runtime.signal_session("till", "paid", {"cents": 3}, idempotency_key="received")
        self.run("signalled", "session-received", session="till")
        runtime.signal_session("till", "paid", {"cents": 4}, idempotency_key="kept")
        self.run("impatient")

    def lose_a_host(self):
        self.run("approval", "restored")
        with outage():
            self.start("cut_after_writing", "taken")
            self.until_written("taken: cut")
        self.die()

    def take_over_and_back_up(self):
        runtime = self.runtime
        eventually(lambda: runtime.get("taken").status == "interrupted")
        self.answer("approve", "restored")
        self.resume("taken")
        runtime.fork("taken", self.shop.cut_after_writing)
        if self.store != "store":
            with psycopg.connect(self.store.partition("?")[0]) as other:
                self.start("dawdler", "stalled")
                other.execute(f"SELECT FROM {SCHEMA}.head FOR UPDATE; SELECT pg_sleep(0.5)")
            runtime.wait("stalled")
        runtime.backup("moved")
        af.move_store("moved", to="backup")
        with af.open_sync_runtime("backup") as backup:
            backup.resume("restored", self.shop.approval)
        self.resume("restored")

    def wait(self):
        runtime, run, answer = self.runtime, self.run, self.answer
        self.resume("impatient")
        for run_id in ("signal", "signal-came", "signal-lapses"):
            run("signalled", run_id)
        run("signalled", "session-signal", session="queue")
        run("asks_then_receives", "signal-early")
        for run_id in ("signal-came", "signal-early"):
            runtime.signal(run_id, "paid", {"cents": 5}, idempotency_key="first")
        for flow in ("typed", "timer", "parent", "frugal", "escalated", "repeated", "unknown"):
            run(flow)
        for run_id in ("approval", "approval-lapses", "edited", "objected", "withdrawn"):
            run("approval", run_id, labels={"customer": "42"})
        answer("approve", "edited", arguments={"cents": 100})
        answer("approve", "objected", arguments={"cents": -1})
        self.resume("objected")
        runtime.cancel("withdrawn", **BY)
        run("approval", "unsafe", mode="unsafe", reason="a drill", drops=["approvals"])
        run("approval", "approval", tenant="other")
        for run_id in ("race", "race-won"):
            (request,) = [r for r in run("race", run_id).waiting_on if r.kind == "approval"]
            runtime.signal(run_id, "called off", "called off")
            runtime.approve(run_id, request=request.id, **BY)
        run("race", "race-left")
        runtime.signal("race-left", "called off", "called off")
        self.resume("race-won"), self.resume("race-left")
        run("assorted"), run("oddities")
        (long,) = [made for made in runtime.artifacts("assorted") if made.name == "long"]
        run("cites", inputs={"text": runtime.artifact(long.id)})
        run("moody", "diverged")
        answer("answer", "diverged", "fine")
        with outage():
            self.resume("diverged")

    def write(self):
        runtime, run, answer = self.runtime, self.run, self.answer
        self.resume("impatient")
        run("ships"), run("ships", "reused"), run("scraps", "key-asked")
        answer("approve", "key-asked", arguments={"cents": -1})
        self.resume("key-asked")
        run("scraps_more", "key-approved"), answer("approve", "key-approved")
        run("ships_found"), answer("resolve", "ships_found", happened=True, result="found")
        self.resume("ships_found")
        run("discreet", session="till")
        run("ships_lost", "key-unknown"), run("ships_lost", "once")
        run("unships"), run("ships_shared")
        answer("answer", "unships", "no")
        self.resume("unships")
        answer("approve", "unships")
        self.resume("unships")
        with outage():
            run("trip", "undo")
            run("given_up"), run("overtaken")
        runtime.fork("given_up", self.shop.given_up)
        self.resume("overtaken")
        run("evening", "cancelled-owing-undo"), run("unknown", "cancelled-unknown")
        runtime.cancel("cancelled-owing-undo", **BY), runtime.cancel("cancelled-unknown", **BY)
        run("long_turn", "forked", session="chat", labels={"customer": "42"})
        answer("approve", "forked")
        runtime.signal("forked", "paid", {"cents": 600})
        self.resume("forked")
        answer("approve", "forked", arguments={"cents": 300})
        self.resume("forked")
        runtime.fork("forked", self.shop.long_turn)

    def upgrade_and_experiment(self):
        runtime, shop = self.runtime, self.shop
        for run_id in ("supported", "upgraded-and-ended", "moved-write", "upgraded"):
            runtime.run(shop.old_support, {"cents": 10}, run_id=run_id)
        self.answer("approve", "supported")
        runtime.resume("supported", shop.old_support)
        assert not any(runtime.upgrade(shop.FLOWS["support"], by="deploy").values())
        for run_id in ("upgraded-and-ended", "upgraded-and-ended", "moved-write"):
            self.answer("approve", run_id)
            self.resume(run_id)
        runtime.replay("supported", shop.old_support, fresh=["complete"])
        runtime.rejudge("supported", af.Policy(coverage=1), **BY)
        calls = [
            af.ObservedCall("post", {"what": "hello"}, result="hello", effect="write"),
            af.ObservedCall("look", {"item": "pots", "seconds": 1}, result=4, effect="read"),
        ]
        for run_id, more in [("observed", []), ("unread", [af.ObservedCall("refund")])]:
            step = af.ObservedStep("outcome", calls + more, output=1)
            work = af.Observation([step], unread=["line 9"] * len(more))
            runtime.observe(work, shop.old_support, run_id=run_id)
        for name, calls, run_ids in [
            ("finished", 99, ["supported", "observed"]),
            ("unfinished", 1, ["supported", "upgraded-and-ended"]),
        ]:
            runtime.experiment(
                shop.careful_support,
                budget=af.Budget(calls=calls),
                run_ids=run_ids,
                samples=1,
                concurrency=1,
                inputs=lambda trace: {"cents": 10},
                experiment_id=name,
            )
        import chat

        runtime.run(chat.flow, run_id="governed")

    def meet_quotas(self):
        runtime, run = self.runtime, self.run

        def limit(name, **terms):
            runtime.set_quota(af.Quota(name, where={"quota": name}, **terms), **BY)
            return {"labels": {"quota": name, "customer": "42"}}

        daily = limit("daily", usd="0.07", period="day", per="customer", on_exhaustion="wait")
        run("spends", "within-quota", **daily), run("spends", "quota", **daily)
        run("ships_late", "quota-with-key", **limit("stop", calls=1, on_exhaustion="wait"))
        ever = limit("ever", usd="0.08")
        run("prompts", **ever), run("spends", "spent", **ever), run("guesses", **ever)
        run("spends", "too-large", **limit("hourly", tokens=10, period="hour"))
        run("spends", "let-in", **limit("removed", calls=0, period="minute", on_exhaustion="wait"))
        runtime.remove_quota("removed", **BY)
        self.resume("let-in")
        runtime.set_quota(af.Quota("all", calls=0), **BY)
        runtime.replay("supported", self.shop.old_support, fresh=["complete"])
        runtime.remove_quota("all", **BY)
        limit("monthly", usd=1, period="month")
        Path("archive-head.txt").write_text(runtime.archive("archive").head)

    def fail_to_notify(self):
        heard = []

        def notify(notice):
            heard.append(notice.run.id)
            if notice.run.id == "notice-failed":
                raise ConnectionError("the pager is down")

        with af.open_sync_runtime(self.store, notify=notify, **OPTIONS):
            self.run("typed", "notice-failed"), self.run("oddities", "notice-sent")
            eventually(lambda: {"notice-failed", "notice-sent"} <= set(heard))

    def close_in_flight(self):
        self.start("sleeper", "closed")
        self.until_recorded("closed", "call.intent", 2)

    def crash(self):
        """The last of these are only in a folder's journal, since nothing lists them."""
        self.shop.OUTAGE.touch()
        self.start("settling")
        self.until_recorded("settling", "run.idle")
        self.run("typed", "notice-untried")
        self.run("ships_undone", "in-the-journal")
        self.start("hired", "cut-in-undo")
        self.start("cut_before_writing")
        self.start("cut_after_writing", session="busy", labels={"quota": "monthly"})
        self.start("turn", "queued", session="busy")
        for line in ("cut-in-undo: van", "cut_after_writing: cut"):
            self.until_written(line)
        eventually(lambda: len(self.runtime.trace("cut_before_writing").steps[0].calls) == 2)
        self.die()

    def note(self):
        runtime = self.runtime
        eventually(lambda: not runtime.runs(status="running"))
        Path("expected.json").write_text(json.dumps(held_by(runtime), indent=1))
        export_signed(runtime, PACKETS)
        runtime.export("supported", "unsigned.zip")


STAGES = [name for name in vars(Stage) if not name.startswith("_")]
STAGES = STAGES[STAGES.index("drop_and_erase") :]
KILLED = ("lose_a_host", "crash")


@contextmanager
def outage():
    Path("outage").touch()
    yield
    Path("outage").unlink()


def play(stage, store):
    time.time_ns = clock_from(BEGUN + timedelta(minutes=STAGES.index(stage)))
    sys.path.insert(0, os.getcwd())
    backend = "asyncio" if stage == "write" else "trio"
    options = {"executor": ThreadExecutor(), "settle_seconds": 600 * (stage == "crash"), **OPTIONS}
    with af.open_sync_runtime(store, backend=backend, **options) as runtime:
        getattr(Stage(runtime, store), stage)()


def in_a_process(stage, store):
    command = [sys.executable, "-B", "-m", __spec__.name, stage, store]
    status = subprocess.call(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, timeout=300)
    assert status == (-signal.SIGKILL if stage in KILLED else 0), stage


def fill(store):
    assert BEGUN + timedelta(minutes=len(STAGES)) < MADE
    for flows in ("shop.py", "chat.py"):
        shutil.copy(HERE / flows, ".")
    for stage in STAGES[:-1]:
        in_a_process(stage, store)
    Path("outage").unlink()


def make_in_postgres():
    with Postgres(fast=True) as server:
        fill(url := server.database.url(SCHEMA))
        options = ["--no-owner", "--no-privileges", "--rows-per-insert=1000", f"--schema={SCHEMA}"]
        dump = subprocess.check_output(
            [programs_folder() / "pg_dump", *options, server.database.url()], text=True
        )
        assert "Dumped from database version 15." in dump
        # Without psql's own commands and the comments, which name the build, any client takes it.
        dump = re.sub(r"^(\\(un)?restrict |-- Dumped ).*\n", "", dump, flags=re.MULTILINE)
        Path("dump.sql").write_text(dump)
        in_a_process("note", url)


def make_in_a_folder():
    fill("store")
    Path("store/store.socket").unlink()
    # Opening recovers a store, so what it holds is read from a copy.
    in_a_process("note", shutil.copytree("store", "copy"))


def contents(file):
    """Its bytes, and what they hold in compressed or encoded form."""
    yield file.read_bytes()
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as packet:
            yield from map(packet.read, packet.namelist())
    elif file.suffix == ".sql":
        yield from map(bytes.fromhex, re.findall(r"'\\x(\w*)'", file.read_text()))
    elif file.suffix == ".parquet":
        yield repr(duckdb.read_parquet(str(file)).fetchall()).encode()
    elif file.suffix == ".duckdb" and file.parent.name != "store":  # Its copy is read instead.
        with duckdb.connect(file, read_only=True) as database:
            for table in ("events", "payloads"):
                yield repr(database.execute(f"FROM {table}").fetchall()).encode()


def refuse_words_of_this_machine():
    paths = (ROOT, sys.prefix, sys.base_prefix, f"{Path.home()}/", "site-packages")
    names = (f'"{getuser()}"', f'"{socket.gethostname()}"')
    found = re.compile("|".join(re.escape(str(word)) for word in (*paths, *names)).encode())
    for file in filter(Path.is_file, Path().rglob("*")):
        for content in contents(file):
            assert not (word := found.search(content)), (file, content[word.start() :][:200])


def pack(name, members):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(HERE / name, "w:xz", preset=9) as packed:
        for member in members:
            packed.add(member, filter=anonymous)


def main():
    WORK.mkdir()
    try:
        with chdir(WORK):
            make_in_postgres()
            refuse_words_of_this_machine()
            pack("postgres.tar.xz", ["dump.sql", "expected.json", "ledger.txt"])
            # Only PostgreSQL takes a run from a host, and its backup is a folder.
            pack("backup.tar.xz", ["backup", "moved"])
            for made in Path().iterdir():
                shutil.rmtree(made) if made.is_dir() else made.unlink()
            make_in_a_folder()
            refuse_words_of_this_machine()
            packets = sorted(Path().glob("*.zip"))
            members = ["store", "archive", *packets, "public.pem", "archive-head.txt"]
            pack("stored.tar.xz", [*members, "expected.json", "ledger.txt"])
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    play(*sys.argv[1:]) if sys.argv[1:] else main()

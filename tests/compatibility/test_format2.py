"""What was stored in format 2 opens whole, audits, goes on and replays in every later release.

`format2/making.py` says how each run came about. The tests set the clock, so they hold on any day.
"""

import json
import shutil
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

import attrs
import psycopg
import pytest

import affidavit as af
from affidavit.contracts.values.codec import readable
from tests.compatibility.format2 import vocabulary
from tests.compatibility.format2.noting import MADE, PACKETS, SCHEMA, clock_from, held_by
from tests.compatibility.holding import is_faithful, ledger, lost_from
from tests.compatibility.unpacking import unpack, unpacked
from tests.storage.records import refused
from tests.waiting import eventually

SHOP = Path(__file__).parent / "format2" / "shop.py"
SECRETS = {"SHOP_KEY": "sk-another-value"}
ANSWERS = {
    "impatient": ("answer", {"value": "yes"}),
    "signal-early": ("answer", {"value": "large"}),
    "typed": ("answer", {"value": {"cents": 7}}),
    "notice-failed": ("answer", {"value": {"cents": 8}}),
    "notice-untried": ("answer", {"value": {"cents": 9}}),
    "assorted": ("answer", {"value": "done"}),
    "forked.fork1": ("answer", {"value": "no"}),
    "approval": ("approve", {"arguments": {"cents": 200}}),
    "objected": ("approve", {}),
    "parent": ("approve", {}),
    "escalated": ("approve", {}),
    "key-asked": ("approve", {}),
    "undo": ("approve", {}),
    "upgraded": ("approve", {}),
    "moved-write": ("approve", {}),
    "repeated": ("deny", {}),
    "frugal": ("raise_budget", {"budget": af.Budget(calls=2)}),
    "unknown": ("resolve", {"happened": True, "result": "found"}),
    "key-unknown": ("resolve", {"happened": True, "result": "found"}),
    "cancelled-unknown": ("resolve", {"happened": True, "result": "found"}),
}
ENDS = {
    "impatient": ("yes", "after"),
    "signal": (6, "after"),
    "signal-came": (5, "after"),
    "signal-early": (["LARGE", 5], "after"),
    "session-signal": (8, "after"),
    "typed": (7, "after"),
    "notice-failed": (8, "after"),
    "notice-untried": (9, "after"),
    "assorted": ([[3, 7, "form at north", "gone"], True, "done"], "after"),
    "forked.fork1": ([300, "no"], "after"),
    "approval": (200, "refund 200", "after"),
    "edited": (100, "refund 100", "after"),
    "objected": (900, "refund 900", "after"),
    "parent": (900, "refund 900", "after", "after"),
    "race": (["called off"], "after"),
    "escalated": (4,),
    "frugal": (None, "after"),
    "repeated": (["twin", "twin"], "after"),
    "unknown": ("found", "after"),
    "key-asked": ("scrapped order", "scrapped order", "after"),
    "key-approved": ("other order", "other order", "after"),
    "key-unknown": ("found", "after"),
    "once": ("found", "after"),
    "quota-with-key": ("late order", "late order", "after"),
    "undo": ("failed", "release room", "release seat"),
    "cancelled-owing-undo": ("waiting",),  # A guard on its undo is a child's, so a person is asked.
    "upgraded": ("waiting", "refund 40"),
    "moved-write": (40, "goodbye"),
    "diverged": ("fine", "after"),
    "closed": (None, "after"),
    "settling": ("late", "late", "after"),
    "cut-in-undo": ("failed",),
    "cut_before_writing": ("cut", "cut", "after"),
    "cut_after_writing": ("cut", "after"),
    "queued": (0, "before", "after"),
}
"""For each open run, its output, or its status if that isn't `accepted`, and its further writes."""
LATER_ENDS = {
    "timer": (None, "after"),
    "signal-lapses": ("unpaid", "after"),
    "approval-lapses": ("approval_timeout", "after"),
    "quota": (4, "after"),
    "upgraded": (40,),
    "cancelled-owing-undo": ("cancelled", "release table"),
}


@pytest.fixture
def shop(request, tmp_path, monkeypatch):
    packed = "postgres.tar.xz" if request.node.get_closest_marker("postgres") else "stored.tar.xz"
    monkeypatch.setattr("time.time_ns", clock_from(MADE))
    with unpacked(SHOP, tmp_path, monkeypatch, packed) as module:
        yield module


@pytest.fixture
def expected(shop):
    return json.loads(Path("expected.json").read_text())


@pytest.fixture(params=["folder", pytest.param("dump", marks=pytest.mark.postgres)])
def place(request, shop):
    if request.param == "folder":
        yield "store"
        return
    database = request.getfixturevalue("postgres_server")
    with database.fresh_schema() as schema:
        # A dump changes its session's settings, so it doesn't go through a pooler.
        with psycopg.connect(attrs.evolve(database, port=database.server_port).url()) as restoring:
            restoring.execute(Path("dump.sql").read_text().replace(SCHEMA, schema))
        yield database.url(schema)


@pytest.fixture
def opened(place):
    with af.open_sync_runtime(place, secrets=SECRETS, settle_seconds=0) as runtime:
        eventually(lambda: not runtime.runs(status="running"))  # The killed host's lease lapses.
        yield runtime


def answer(runtime, answers):
    for run_id, (how, arguments) in answers.items():
        (request,) = runtime.get(run_id).waiting_on
        getattr(runtime, how)(run_id, request=request.id, by="ops", **arguments)


def ends_after(runtime, shop):
    """Resumes runs until none can go on, and gives what `ENDS` has for each."""
    known, runs, writes = len(ledger()), {}, defaultdict(list)
    while resumed := runtime.resume_all(list(shop.FLOWS.values())):
        assert any(run.status.sealed for run in resumed.values()), resumed
        runs |= resumed
    for line in ledger()[known:]:
        run_id, what = line.split(": ")
        writes[run_id.partition("~")[0]].append(what)
    assert writes.keys() <= runs.keys()
    return {
        run.id: (
            run.outputs["outcome"] if run.status == "accepted" else run.status,
            *writes[run.id],
        )
        for run in runs.values()
    }


def test_it_holds_what_it_held_and_its_old_head_anchors_the_audit(opened, expected, shop):
    assert lost_from(expected, held_by(opened)) == []
    counted = {row["run_id"]: row["calls"] for row in expected["views"]["runs"]}
    assert counted == {run.id: run.spent.calls for run in opened.runs()}
    report = opened.audit(expected["head"])
    assert (report.ok, report.anchored) == (True, True)
    assert repr(opened.get("oddities", shop.oddities).outputs["values"]) == repr(shop.ODDITIES)


def test_every_open_run_goes_on_to_its_end_and_repeats_no_write(
    opened, place, expected, shop, monkeypatch
):
    with refused("answer.invalid"):
        opened.answer("typed", {"cents": "many"}, by="ops")
    answer(opened, ANSWERS)
    assert opened.get("cancelled-unknown").status == "cancelled"
    opened.signal("signal", "paid", {"cents": 6})
    opened.signal_session("queue", "paid", {"cents": 8})
    opened.remove_quota("stop", by="ops")
    # A host that lost its lease may yet send a write with no timeout, so a person decides.
    doubted = [] if place == "store" else ["cut_before_writing"]
    assert ends_after(opened, shop) == ENDS | dict.fromkeys(doubted, ("waiting",))
    answer(opened, dict.fromkeys(doubted, ("resolve", {"happened": False})))
    answer(opened, {"upgraded": ("deny", {}), "cancelled-owing-undo": ("approve", {})})
    monkeypatch.setattr("time.time_ns", clock_from(MADE + timedelta(days=3650)))
    assert ends_after(opened, shop) == LATER_ENDS | {run_id: ENDS[run_id] for run_id in doubted}
    assert opened.runs(status=["waiting", "interrupted"]) == []
    for run_id in ENDS | LATER_ENDS:
        report = opened.replay(run_id, shop.FLOWS[opened.get(run_id).flow])
        assert is_faithful(report), (run_id, report)
    assert opened.audit(expected["head"]).ok


def test_keys_quotas_sessions_and_experiments_bind_what_is_new(opened, shop):
    def outcome(flow, **options):
        run = opened.run(shop.FLOWS[flow], **options)
        return run.failure.code if run.failure else run.outputs["outcome"]

    known = len(ledger())
    assert [outcome(flow) for flow in ("ships", "ships_undone")] == ["order", "undone order"]
    assert {outcome(flow) for flow in ("ships_dropped", "scraps", "bundles")} == {"once_per"}
    assert outcome("ships_shared") == "shared order"
    shipped = [line.split(": ")[1] for line in ledger()[known:] if line.endswith("order")]
    assert shipped == ["shared order"]  # Its undo freed that key.
    assert outcome("spends", labels={"quota": "ever"}) == "quota.exhausted"
    assert outcome("turn", session="chat") == 6
    for key in ("received", "kept"):
        opened.signal_session("till", "paid", {"cents": 0}, idempotency_key=key)
    assert outcome("signalled", session="till") == 4
    assert opened.run(shop.signalled, session="till").status == "waiting"
    with refused("run.archived"):
        outcome("ships_dropped", run_id="dropped")
    report = opened.experiment(
        shop.careful_support,
        budget=af.Budget(calls=9),
        samples=1,
        inputs=lambda trace: {"cents": 10},
        experiment_id="unfinished",
    )
    assert [run.outcome for run in report.runs] == ["changed", "changed"]
    assert opened.spending(mode="experiment").total.calls == 4


def test_a_host_wakes_the_runs_that_are_due_and_recovers_those_that_were_cut(place, shop):
    flows, run_ids = [shop.signalled, shop.cut_after_writing], ["signal-came", "cut_after_writing"]
    with af.open_sync_runtime(place, flows=flows, recover=True) as host:
        eventually(lambda: {host.get(run_id).status for run_id in run_ids} == {"accepted"})
    assert ledger().count("cut_after_writing: cut") == 1


def test_a_host_sends_the_notices_that_are_owed(place):
    heard = []
    with af.open_sync_runtime(place, notify=lambda notice: heard.append(notice.run.id)):
        eventually(lambda: len(heard) >= 3)
    assert sorted(heard) == ["in-the-journal", "notice-failed", "notice-untried"]


def test_a_backup_keeps_its_doubts_and_the_store_that_was_moved_runs_nothing(shop):
    unpack(SHOP.with_name("backup.tar.xz"), ".")
    known = ledger()
    with af.open_sync_runtime("moved") as runtime, refused("store.moved"):
        runtime.run(shop.oddities)
    with af.open_sync_runtime("backup") as runtime:
        assert runtime.run(shop.FLOWS["ships"]).waiting_on[0].kind == "unknown_outcome"
        (request,) = runtime.get("restored").waiting_on
        runtime.confirm_restore(by="ops")
        runtime.resolve(
            "restored", happened=True, result={"cents": 1}, by="ops", request=request.id
        )
        assert runtime.resume("restored", shop.approval).outputs == {"outcome": 1}
        assert runtime.audit().ok
    assert [line.split(": ")[1] for line in ledger()[len(known) :]] == ["before", "after"]


def test_every_kind_of_event_and_request_is_stored_with_all_that_format_2_adds(opened):
    unpack(SHOP.with_name("backup.tar.xz"), ".")
    with af.open_sync_runtime("backup") as backup:
        stored = vocabulary.stored(opened) | vocabulary.stored(backup)
    assert vocabulary.possible() - stored - vocabulary.LEFT_OUT == set()
    assert {"store.erased", "store.archived"} <= stored


@pytest.mark.anyio
async def test_packets_and_the_archive_verify_and_replay_with_no_store(shop, expected):
    shutil.rmtree("store")
    for run_id in PACKETS:
        report = af.verify_packet(f"{run_id}.zip", key="public.pem")
        assert (report.ok, report.signature) == (True, "trusted")
    assert af.verify_packet("unsigned.zip").ok
    for run_id in ("assorted", "upgraded"):
        async with af.open_packet(f"{run_id}.zip") as (runtime, _):
            assert (
                lost_from(expected["traces"][run_id], readable(await runtime.trace(run_id))) == []
            )
    for packet, flow in [("unships.zip", shop.unships), ("unsigned.zip", shop.old_support)]:
        assert is_faithful(await af.replay_packet(packet, flow))
    report = af.audit_archive("archive", anchor=Path("archive-head.txt").read_text())
    assert (report.ok, report.anchored) == (True, True)
    async with af.open_archived("archive", "dropped") as (runtime, _):
        assert is_faithful(await runtime.replay("dropped", shop.FLOWS["ships_dropped"]))
    async with af.open_archived("archive", "dropped-turn") as (runtime, _):
        assert (await runtime.get("dropped-turn")).outputs == {"outcome": af.Withheld("erased")}

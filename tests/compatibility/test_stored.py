"""What a release has stored opens whole, audits, resumes and replays in every later one.

`format1/stored.tar.xz` is never made again. The same tests take a store that another Python makes.
"""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import affidavit as af
from affidavit.contracts.values.codec import readable
from tests.compatibility.holding import is_faithful, ledger, lost_from
from tests.compatibility.unpacking import unpack
from tests.storage.records import FaultyDisk, refused
from tests.waiting import eventually

HERE = Path(__file__).parent
STATUSES = {
    "accepted": "accepted",
    "rejected": "rejected",
    "waiting": "waiting",
    "interrupted": "interrupted",
    "erased": "accepted",
    "counted": "accepted",
    "asking": "waiting",
    "unknown": "waiting",
    "forked": "cancelled",
}


@pytest.fixture(
    scope="module", params=["format1", pytest.param("other_python", marks=pytest.mark.slow)]
)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored") / "work"
    if request.param != "other_python":
        unpack(HERE / request.param / "stored.tar.xz", folder)
        for flow in (HERE / request.param).glob("*.py"):
            shutil.copy(flow, folder)
    elif other := os.environ.get("OTHER_PYTHON"):
        asked = [other, "-c", "import sys; print(sys.version_info[:2])"]
        assert subprocess.check_output(asked, text=True).strip() != str(sys.version_info[:2])
        subprocess.run([other, HERE / "making.py", HERE / "format1", folder], check=True)
    else:
        pytest.skip("OTHER_PYTHON names no second version of Python that has this package")
    return folder


@pytest.fixture
def work(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "work"))
    monkeypatch.syspath_prepend(".")
    yield json.loads(Path("expected.json").read_text())
    for name in ("refund", "stocktake"):
        sys.modules.pop(name, None)


@pytest.fixture
def opened(work):
    with af.open_sync_runtime("store", secrets={"STOCK_KEY": "sk-another-value"}) as runtime:
        yield runtime


def flows():
    return af.load_flow("refund.py"), af.load_flow("stocktake.py")


def refunded():
    with sys.modules["refund"].shop() as db:
        return sorted(cents for (cents,) in db.execute("SELECT cents FROM refunds"))


def test_every_run_reads_as_it_did_and_the_old_head_anchors_the_audit(work, opened):
    assert {run_id: opened.get(run_id).status for run_id in STATUSES} == STATUSES
    traces = {run.id: readable(opened.trace(run.id)) for run in opened.runs()}
    assert lost_from(work["traces"], traces) == []
    report = opened.audit(work["head"])
    assert (report.ok, report.anchored) == (True, True)
    assert opened.sql("SELECT count(*), sum(usd) > 0 FROM runs").rows == ((10, True),)


def test_spending_adds_up_what_the_old_runs_spent(opened):
    total, runs = opened.spending(by="label:customer").total, opened.runs()
    assert all(run.labels == {} for run in runs)
    assert total.calls == sum(run.spent.calls for run in runs)
    assert total.usd - total.estimated_usd <= sum(run.spent.usd for run in runs) <= total.usd
    query = "SELECT count(*), sum(tokens), sum(usd) FROM charges WHERE executed"
    assert opened.sql(query).rows == ((total.calls, total.tokens, total.usd),)
    assert total.usd > 0


def test_typed_and_unusual_values_come_back_exactly(opened):
    sheet = opened.get("counted", flows()[1]).outputs["sheet"]
    assert repr(sheet.oddities["numbers"]) == f"(1.0, -0.0, {2**80}, Decimal('0.50'), inf)"
    assert sheet.oddities["text"] == ["crème \0 \udc80", b"\xff"]
    assert (sheet.grade.name, sheet.counts[0], len(sheet.oddities[1, 2])) == ("NEW", 4, 2)
    assert opened.get("erased").outputs["order"] == af.Withheld("erased")
    (long,) = [record for record in opened.artifacts("counted") if record.name == "long"]
    assert opened.artifact(long.id).payload == "".join(map(str, range(9000)))


def test_open_runs_go_on_and_repeat_no_write(work, opened):
    refund, stocktake = flows()
    lines = ledger()
    assert refunded() == [2_500, 4_900, 4_900]
    (fork,) = work["traces"].keys() - STATUSES.keys()
    opened.approve("waiting", by="ops")
    opened.answer("asking", "asked", by="ops")
    opened.answer(fork, "forked", by="ops")
    (request,) = opened.get("unknown").waiting_on
    opened.resolve("unknown", happened=True, result="posted", by="ops", request=request.id)
    runs = opened.resume_all([refund, stocktake])
    assert {run_id: run.status for run_id, run in runs.items()} == dict.fromkeys(
        ["waiting", "interrupted", "asking", "unknown", fork], "accepted"
    )
    assert refunded() == [2_500, 4_900, 4_900, 15_000]
    assert sorted(ledger()) == sorted([*lines, "asked", "forked"])
    for run_id, run in runs.items():
        report = opened.replay(run_id, refund if run.flow == "refund" else stocktake)
        assert is_faithful(report), [d.message for d in report.differences]
    assert opened.audit(work["head"]).ok


def test_open_requests_are_listed_and_a_host_wakes_the_runs_that_are_answered(work, opened):
    waiting_on = [request for run in opened.runs() for request in run.waiting_on]
    assert sorted(opened.requests(), key=repr) == sorted(waiting_on, key=repr) != []
    assert opened.request_count() == len(waiting_on)
    opened.approve("waiting", by="ops")
    with af.open_sync_runtime("store", flows=flows()):
        eventually(lambda: opened.get("waiting").status == "accepted")


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_on_a_full_disk_it_is_read_without_its_indexes_and_left_as_it_is(anyio_backend, work):
    (full := FaultyDisk()).fail(OSError(errno.ENOSPC, "full"), named="create pwrite checkpoint")
    before, heard = Path("store/store.duckdb").read_bytes(), []
    async with af.open_runtime("store", flows=flows(), notify=heard.append, _disk=full) as runtime:
        waiting_on = [request for run in await runtime.runs() for request in run.waiting_on]
        assert sorted(await runtime.requests(), key=repr) == sorted(waiting_on, key=repr) != []
        assert await runtime.session_items("s") == await runtime.requests(session="s") == []
        total = (await runtime.spending()).total
        assert total.calls == sum(run.spent.calls for run in await runtime.runs())
        assert sum(period.usd for period in (await runtime.activity()).periods) == total.usd
        assert (await runtime.audit()).ok
        with refused("store.full"):
            await runtime.signal_session("s", "paid")
    assert (Path("store/store.duckdb").read_bytes(), heard) == (before, [])


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["format1"], indirect=True)  # Format 2 records them.
def test_an_open_approval_can_be_edited_though_it_recorded_no_types(opened):
    refund, _ = flows()
    opened.approve("waiting", by="ops", arguments={"cents": "lots"})
    (again,) = opened.resume("waiting", refund).waiting_on
    assert "doesn't fit" in again.objection
    opened.approve("waiting", by="ops", request=again.id, arguments={"cents": 100})
    opened.resume("waiting", refund)
    assert refunded() == [100, 2_500, 4_900, 4_900]


def test_sealed_runs_replay_from_the_store(opened):
    refund, stocktake = flows()
    assert [report.verdict for report in opened.replays("counted")] == ["acceptable"]
    for run_id, flow in [("accepted", refund), ("rejected", refund), ("counted", stocktake)]:
        report = opened.replay(run_id, flow)
        assert is_faithful(report), [d.message for d in report.differences]


@pytest.mark.anyio
async def test_packets_and_the_archive_verify_and_replay_with_no_store(work):
    shutil.rmtree("store")
    refund, stocktake = flows()
    for run_id in ("counted", "accepted", "waiting", "interrupted"):
        report = af.verify_packet(f"{run_id}.zip", key="public.pem")
        assert (report.ok, report.signature) == (True, "trusted")
        async with af.open_packet(f"{run_id}.zip") as (runtime, _):
            assert lost_from(work["traces"][run_id], readable(await runtime.trace(run_id))) == []
    for run_id, flow in [("accepted", refund), ("counted", stocktake)]:
        report = await af.replay_packet(f"{run_id}.zip", flow)
        assert is_faithful(report), [d.message for d in report.differences]
    assert af.audit_archive("archive").ok
    async with af.open_archived("archive", "counted") as (runtime, _):
        assert lost_from(work["traces"]["counted"], readable(await runtime.trace("counted"))) == []

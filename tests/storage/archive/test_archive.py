import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import anyio
import duckdb
import pytest

import affidavit as af
from affidavit.buckets import bucket_at
from affidavit.storage.local import archive_export
from tests.storage.either import sql

pytestmark = pytest.mark.anyio

KILLED_AT = """
import itertools, os, sys
from affidavit.buckets import bucket_at
from affidavit.cli.main import main
from affidavit.storage.local import archive_export

archive_export.BATCH_EVENTS = 25
kind, last, count = type(bucket_at(sys.argv[-1])), int(sys.argv.pop(1)), itertools.count(1)
create = kind.create
kind.create = lambda *given: os.kill(os.getpid(), 9) if next(count) > last else create(*given)
main()
"""

flow = af.Flow("echo")


@af.tool(effect="write", approval=lambda text: text == "wait", reserve=af.Cost(usd="0.25"))
async def post(text: str) -> list:
    return [text, *(f"{number}: {text}" for number in range(3))]


@flow.step(tools=[post])
async def said(text: str, ctx: af.Context) -> list:
    return (await ctx.load(text)).payload if "~" in text else await post(text)


@pytest.fixture
def anyio_backend():
    return "trio"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "the archive's"


@pytest.fixture(params=["folder", pytest.param("s3_url", marks=pytest.mark.fleet)])
def place(request):
    return str(request.getfixturevalue(request.param))


def query(folder, table, select):
    files = str(folder / "*" / table / "*" / "*.parquet")
    with closing(duckdb.connect()) as db:
        return db.execute(f"SELECT {select} FROM read_parquet(?) ORDER BY ALL", [files]).fetchall()


def refused(code):
    return pytest.raises(af.Refusal, check=lambda refusal: refusal.code == code)


async def say(runtime, *texts, **options):
    return [(await runtime.run(flow, {"text": text}, **options)).id for text in texts]


async def test_hosts_add_their_sealed_runs_once_and_duckdb_reads_the_fleet(tmp_path, folder):
    async with af.open_runtime(tmp_path / "a") as one, af.open_runtime(tmp_path / "b") as other:
        first, waiting = await say(one, "hello", "wait")
        await say(other, "hi", run_id=first)
        await say(other, "hi", tenant="007/..")
        assert [(await host.archive(folder)).runs for host in (one, other, one)] == [1, 1, 0]
        assert (await other.archive(folder, tenant="007/..")).runs == 1
        await one.approve(waiting, by="ops")
        await one.resume(waiting, flow)
        await one.replay(first, flow)
        report = await one.archive(folder)
    assert (report.runs, report.batches) == (2, 1)
    assert query(folder, "runs", "tenant, status") == [
        ("007/..", "accepted"),
        *[("default", "accepted")] * 3,
    ]
    assert query(folder, "calls", "count(DISTINCT store), sum(usd)") == [(2, 1)]
    assert query(folder, "replays", "verdict, day") == [("acceptable", datetime.now(UTC).date())]
    audit = af.audit_archive(folder, anchor=report.head)
    assert (audit.ok, audit.runs, len(audit.head.split())) == (True, 4, 2)
    with refused("run.ambiguous"):
        async with af.open_archived(folder, first):
            pass
    async with af.open_archived(folder, f"{report.head[:32]}~{first}") as (copy, run_id):
        assert (await copy.get(run_id)).outputs["said"][0] == "hello"


async def test_another_tenants_run_of_the_same_id_brings_none_into_a_batch(runtime, folder):
    await say(runtime, "wait", run_id="same")
    await say(runtime, "theirs", run_id="same", tenant="acme")
    [sealed] = await say(runtime, "ours")
    assert (await runtime.archive(folder, drop=True, by="ops")).dropped == 1
    assert query(folder, "runs", "run_id") == [(sealed,)]


async def test_a_dropped_run_replays_from_the_archive_and_the_store_still_audits(store, place):
    texts = [os.urandom(size).hex() for size in (8, 2_000, 40_000)]
    async with af.open_runtime(store) as runtime:
        *run_ids, waiting = await say(runtime, *texts, "wait")
        run_ids += await say(runtime, f"{run_ids[0]}~said")
        anchor = (await runtime.audit()).head
        report = await runtime.archive(place, drop=True, by="ops")
        assert (report.runs, report.dropped, report.spared) == (4, 4, 0)
        await say(runtime, texts[1])
    async with af.open_runtime(store) as runtime:
        assert (await runtime.audit(anchor)).problems == ()
        assert len(await runtime.runs()) == 2
        assert (await runtime.sql("SELECT erased_by, archive FROM erasures")).rows == (
            ("ops", place),
        )
        with refused("run.archived"):
            await runtime.get(run_ids[0])
        with refused("run.archived"):
            await say(runtime, texts[0], run_id=run_ids[0])
        with refused("run.unknown"):
            await runtime.get(run_ids[0], tenant="acme")
        await runtime.approve(waiting, by="ops")
        assert (await runtime.resume(waiting, flow)).status == "accepted"
        assert (await runtime.archive(place, drop=True, by="ops")).dropped == 2
        assert (await runtime.audit(anchor)).problems == ()
    assert sql(store, "SELECT count(*) FROM payloads") == [(0,)]
    if isinstance(store, Path):
        assert not [file for file in (store / "payloads").rglob("*") if file.is_file()]
    assert af.audit_archive(place).runs == 6
    for run_id in run_ids:
        async with af.open_archived(place, run_id) as (copy, _):
            assert (await copy.replay(run_id, flow)).verdict == "acceptable"
            with refused("packet.readonly"):
                await copy.fork(run_id, flow)


async def test_only_old_runs_are_dropped_and_none_that_a_kept_run_links_to(runtime, folder):
    alone, cited, replayed, forked = await say(runtime, "a", "b", "c", "d")
    cutoff = datetime.now(UTC)
    await say(runtime, f"{cited}~said")
    await runtime.replay(replayed, flow)
    await runtime.fork(forked, flow)
    report = await runtime.archive(folder, drop_before=cutoff, by="ops")
    assert (report.runs, report.dropped, report.spared) == (7, 1, 3)
    assert {cited, replayed, forked, alone} - {run.id for run in await runtime.runs()} == {alone}
    assert (await runtime.archive(folder, drop=True, by="ops")).dropped == 6
    assert (await runtime.audit()).ok


async def test_an_erased_run_is_archived_without_its_values(runtime, folder):
    [run_id] = await say(runtime, "private")
    await runtime.erase(run_id=run_id, by="ops")
    assert (await runtime.archive(folder, drop=True, by="ops")).dropped == 1
    assert af.audit_archive(folder).ok and (await runtime.audit()).ok
    assert set(query(folder, "payloads", "data")) == {(None,)}
    async with af.open_archived(folder, run_id) as (copy, _):
        assert (await copy.replay(run_id, flow)).verdict == "non_certifiable"


@pytest.mark.parametrize("objects", [0, 1, 2, 6, 10, 11, 14])
async def test_an_archive_killed_halfway_and_run_again_holds_each_run_once(
    store, place, tmp_path, monkeypatch, objects
):
    monkeypatch.setattr(archive_export, "BATCH_EVENTS", 25)
    async with af.open_runtime(store) as runtime:
        run_ids = await say(runtime, *"abcde")
        command = ["archive", "--store", store, "--out", place]
        killed = await anyio.run_process(
            [sys.executable, "-c", KILLED_AT, str(objects), *command], check=False
        )
        assert killed.returncode == -9, killed.stderr
        run_ids += await say(runtime, "later")
        await runtime.archive(place)
    bucket = bucket_at(place)
    for name in bucket.names(""):
        bucket_at(tmp_path / "copy").create(name, bucket.read(name))
    assert query(tmp_path / "copy", "runs", "run_id") == [(run_id,) for run_id in sorted(run_ids)]
    assert (af.audit_archive(place).problems, af.audit_archive(place).runs) == ((), 6)


async def test_two_archivers_of_one_store_at_once_hold_each_run_once(runtime, folder, monkeypatch):
    monkeypatch.setattr(archive_export, "BATCH_PAYLOAD_BYTES", 1)
    run_ids = await say(runtime, *"abcd")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(runtime.archive, folder)
        tasks.start_soon(runtime.archive, folder)
    assert query(folder, "runs", "run_id") == [(run_id,) for run_id in sorted(run_ids)]
    assert af.audit_archive(folder).ok


async def test_any_change_to_an_archive_fails_its_audit_and_stops_a_drop(runtime, folder):
    for text in "ab":
        await say(runtime, text)
        head = (await runtime.archive(folder)).head
    files = [file for file in folder.rglob("*") if file.suffix in (".parquet", ".json")]
    assert len(files) == 20
    for file in files:
        data = file.read_bytes()
        file.unlink()
        assert not af.audit_archive(folder, anchor=head).ok, file
        file.write_bytes(data[:-20] + bytes([data[-20] ^ 1]) + data[-19:])
        assert not af.audit_archive(folder, anchor=head).ok, file
        if "events" in file.parts:
            with refused("archive.damaged"):
                await runtime.archive(folder, drop=True, by="ops")
        file.write_bytes(data)
    assert len(await runtime.runs()) == 2
    assert af.audit_archive(folder, anchor=head).ok
    file = next(folder.rglob("*.parquet"))
    shutil.copy(file, file.with_name("again.parquet"))
    assert "again.parquet belongs to no batch" in af.audit_archive(folder).problems[0]


@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE dropped SET hash = reverse(hash) WHERE seq = 2",
        "DELETE FROM dropped WHERE seq = 2",
        """
        INSERT INTO dropped SELECT position, commit_number, tenant, run_id, seq, hash
        FROM events WHERE run_id = 'kept';
        DELETE FROM events WHERE run_id = 'kept'
        """,
    ],
)
async def test_the_audit_finds_edits_to_what_was_dropped(store, folder, edit):
    async with af.open_runtime(store) as runtime:
        await say(runtime, "a")
        await runtime.archive(folder, drop=True, by="ops")
        await say(runtime, "b", run_id="kept")
    sql(store, edit)
    async with af.open_runtime(store) as runtime:
        assert not (await runtime.audit()).ok


@pytest.mark.parametrize("newer", ["0000000001.json", "0000000002.claim"])
async def test_an_archive_of_a_newer_format_is_refused_and_left_as_it_is(runtime, folder, newer):
    def contents():
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    await say(runtime, "first")
    await runtime.archive(folder)
    await say(runtime, "second")
    [batches] = folder.glob("*/batches/*")
    (batches / newer).write_text('{"format": 3, "shards": []}')
    before = contents()
    with refused("archive.newer"):
        af.audit_archive(folder)
    with refused("archive.newer"):
        await runtime.archive(folder, drop=True, by="ops")
    assert contents() == before
    assert len(await runtime.runs()) == 2


async def test_a_tampered_run_is_not_archived(store, folder):
    async with af.open_runtime(store) as runtime:
        await say(runtime, "a")
    sql(store, "UPDATE events SET at_us = at_us + 1 WHERE seq = 3")
    async with af.open_runtime(store) as runtime:
        with refused("record.tampered"):
            await runtime.archive(folder)
    assert not folder.exists()


async def test_a_restored_backup_that_went_another_way_can_not_add(runtime, folder, tmp_path):
    await runtime.backup(tmp_path / "backup")
    await say(runtime, "a")
    await runtime.archive(folder)
    async with af.open_runtime(tmp_path / "backup") as restored:
        await say(restored, "b", "c")
        with refused("archive.conflict"):
            await restored.archive(folder)


def test_the_commands(tmp_path, place):
    def cli(*words, status=0):
        command = [sys.executable, "-m", "affidavit", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout) if "--json" in words else done.stdout + done.stderr

    cli("init")
    run_id = cli("run", "flow.py", "--json")["id"]
    assert cli("audit", "--archive", place, "--json", status=2)["code"] == "archive.missing"
    assert "s3://" in cli("archive", "--out", "gs://bucket", status=2)
    assert cli("archive", "--out", "flow.py", "--json", status=2)["code"] == "archive.io"
    report = cli("archive", "--out", place, "--drop", "--older-than", "1d", "--json")
    assert (report["runs"], report["dropped"]) == (1, 0)
    assert "Dropped 1 run" in cli("archive", "--out", place, "--drop")
    assert "has dropped it" in cli("show", run_id, status=2)
    assert cli("audit", "--json")["ok"]
    assert cli("audit", "--archive", place, "--anchor", report["head"], "--json")["anchored"]
    assert cli("replay", run_id, "--archive", place, "--json")["verdict"] == "acceptable"

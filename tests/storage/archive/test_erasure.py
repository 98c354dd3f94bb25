import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import anyio
import pytest

import affidavit as af
from affidavit.buckets import bucket_at
from affidavit.storage.archive import batches
from tests.paths import ROOT
from tests.storage.archive.test_archive import (
    anyio_backend,
    flow,
    folder,
    place,
    query,
    refused,
    say,
)

__all__ = ["anyio_backend", "folder", "place"]

pytestmark = pytest.mark.anyio

KILLED_AT = """
import itertools, os, sys
from affidavit.cli.main import main

last, count = int(sys.argv.pop(1)), itertools.count(1)

def mortal(move):
    def moved(draft, path):
        if str(draft).endswith(".partial") and next(count) > last:
            os.kill(os.getpid(), 9)
        move(draft, path)
    return moved

os.link, os.replace = mortal(os.link), mortal(os.replace)
main()
"""


def left_in(place, tmp_path):
    """The payloads' bytes in every file there, be it a draft that no listing names."""
    if str(place).startswith("s3://"):
        bucket = bucket_at(place)
        files = [bucket.read(name) for name in bucket.names("") if "/payloads/" in name]
    else:
        files = [file.read_bytes() for file in Path(place).glob("*/payloads/*/*")]
    copy = tmp_path / os.urandom(4).hex()
    for number, data in enumerate(files):
        bucket_at(copy).create(f"tenant/payloads/day/{number}.parquet", data)
    return b"".join(data or b"" for (data,) in query(copy, "payloads", "data"))


async def read_back(place, run_id):
    async with af.open_archived(place, run_id) as (copy, run_id):
        return (await copy.trace(run_id)).inputs["text"]


async def killed(moves, *words):
    command = [sys.executable, "-c", KILLED_AT, str(moves), *map(str, words)]
    done = await anyio.run_process(command, check=False)
    assert done.returncode == -9, done.stderr


@pytest.mark.parametrize("drop", [False, True])
async def test_a_run_and_its_replays_are_erased_in_the_archive_which_still_audits(
    runtime, place, tmp_path, drop
):
    long = os.urandom(20_000).hex()
    gone, kept = await say(runtime, f"private {long}", "public")
    anchors = [(await runtime.archive(place)).head]
    replay = (await runtime.replay(gone, flow)).id
    anchors.append((await runtime.archive(place, drop=drop, by="ops")).head)
    store_anchor = (await runtime.audit()).head
    assert b"private" in left_in(place, tmp_path)
    report = await runtime.erase(run_id=gone, archive=place, by="dpo")
    assert (report.runs, report.archives) == ((gone, replay), ())
    assert report.payloads and report.bytes > 40_000
    left = left_in(place, tmp_path)
    assert b"private" not in left and long[-64:].encode() not in left
    assert af.audit_archive(place, anchor=" ".join(anchors)).problems == ()
    assert (await runtime.audit(store_anchor)).problems == ()
    assert await read_back(place, gone) == af.Withheld("erased")
    async with af.open_archived(place, kept) as (copy, _):
        assert (await copy.replay(kept, flow)).verdict == "acceptable"
    assert (await runtime.erase(run_id=gone, archive=place, by="dpo")).runs == ()
    await say(runtime, "later")
    assert (await runtime.archive(place, drop=True, by="ops")).runs == 1


async def test_an_erasure_by_age_reaches_only_the_old_among_dropped_runs(runtime, folder):
    [old] = await say(runtime, "old")
    cutoff = datetime.now(UTC)
    [new] = await say(runtime, "new")
    await runtime.archive(folder, drop=True, by="ops")
    assert (await runtime.erase(before=cutoff, by="dpo")).archives == (str(folder),)
    assert (await runtime.erase(before=cutoff, archive=folder, by="dpo")).runs == (old,)
    assert (await runtime.erase(before=cutoff, by="dpo")).archives == ()
    assert [await read_back(folder, run) for run in (old, new)] == [af.Withheld("erased"), "new"]


async def test_other_stores_and_tenants_keep_their_runs(runtime, folder, tmp_path):
    await say(runtime, "ours", run_id="same")
    await say(runtime, "acme's", run_id="same", tenant="acme")
    for tenant in ("default", "acme"):
        await runtime.archive(folder, tenant=tenant)
    async with af.open_runtime(tmp_path / "other") as other:
        await say(other, "theirs", run_id="same")
        await other.archive(folder)
    await runtime.erase(everything=True, archive=folder, by="dpo")
    left = left_in(folder, tmp_path)
    assert [text in left for text in (b"ours", b"theirs", b"acme's")] == [False, True, True]


@pytest.mark.parametrize("erased_first", [False, True])
async def test_shared_bytes_go_with_the_last_run_that_needs_them(
    runtime, folder, tmp_path, erased_first
):
    first, second = await say(runtime, "private", "private")
    if erased_first:
        await runtime.erase(run_id=first, by="dpo")
    await runtime.archive(folder, drop=True, by="ops")
    if not erased_first:
        assert (await runtime.erase(run_id=first, archive=folder, by="dpo")).shared
    assert await read_back(folder, second) == "private"
    await runtime.erase(run_id=second, archive=folder, by="dpo")
    assert b"private" not in left_in(folder, tmp_path)


async def test_a_run_that_was_erased_in_the_store_alone_stays_in_the_archive(runtime, folder):
    retained, gone = await say(runtime, "retained", "gone")
    await runtime.archive(folder)
    await runtime.erase(run_id=retained, by="ops")
    await runtime.archive(folder, drop=True, by="ops")
    await runtime.erase(run_id=gone, archive=folder, by="dpo")
    assert await read_back(folder, retained) == "retained"


async def test_an_erasure_names_just_the_archives_that_still_have_copies(store, tmp_path):
    one, other = str(tmp_path / "one"), str(tmp_path / "other")
    async with af.open_runtime(store) as runtime:
        early, both = await say(runtime, "early", "both")
        await runtime.erase(run_id=early, by="dpo")
        await runtime.archive(one)
        await runtime.archive(other)
        [never] = await say(runtime, "never")
    async with af.open_runtime(store) as runtime:

        async def named(run_id, **options):
            return (await runtime.erase(run_id=run_id, by="dpo", **options)).archives

        assert [await named(run_id) for run_id in (early, never)] == [(), ()]
        assert [await named(both), await named(both)] == [(one, other)] * 2
        assert await named(both, archive=one) == (other,)
        os.rename(other, tmp_path / "away")
        assert [await named(both), await named(never)] == [(other,), ()]
        os.rename(tmp_path / "away", other)
        assert [await named(both, archive=other), await named(both)] == [(), ()]
        assert (await runtime.audit()).problems == ()


async def test_an_archive_that_is_not_there_is_refused_before_anything_is_erased(runtime, folder):
    [run_id] = await say(runtime, "private")
    with refused("archive.missing"):
        await runtime.erase(run_id=run_id, archive=folder, by="dpo")
    assert (await runtime.trace(run_id)).inputs == {"text": "private"}


async def test_a_secret_in_a_folders_name_is_not_recorded(store, tmp_path):
    place = tmp_path / "hunter2hunter2"
    async with af.open_runtime(store, secrets={"KEY": place.name}) as runtime:
        await say(runtime, "private")
        await runtime.archive(place, drop=True, by="ops")
        assert place.name not in str((await runtime.sql("FROM events")).rows)
        assert len((await runtime.erase(everything=True, by="dpo")).archives) == 1
        assert (await runtime.erase(everything=True, archive=place, by="dpo")).archives == ()


@pytest.mark.parametrize("moves", [0, 1, 2, 4])
async def test_an_erasure_that_was_killed_leaves_a_sound_archive_and_a_second_try_ends_it(
    runtime, store, folder, tmp_path, moves
):
    for text in ("private", "private too"):
        await say(runtime, text)
        head = (await runtime.archive(folder, drop=True, by="ops")).head
    await killed(moves, "erase", "--all", "--store", store, "--archive", folder)
    assert af.audit_archive(folder, anchor=head).problems == ()
    assert (await runtime.erase(everything=True, by="dpo")).archives == (str(folder),)
    assert (await runtime.erase(everything=True, archive=folder, by="dpo")).archives == ()
    assert af.audit_archive(folder, anchor=head).problems == ()
    assert b"private" not in left_in(folder, tmp_path)


@pytest.mark.parametrize("moves", [2, 3])
async def test_what_a_killed_archiving_left_is_erased_too(runtime, store, folder, tmp_path, moves):
    gone, kept = await say(runtime, "private", "public")
    await killed(moves, "archive", "--store", store, "--out", folder)
    assert b"private" in left_in(folder, tmp_path)
    assert (await runtime.erase(run_id=gone, by="dpo")).archives == (str(folder),)
    assert (await runtime.erase(run_id=gone, archive=folder, by="dpo")).archives == ()
    assert b"private" not in left_in(folder, tmp_path)
    assert af.audit_archive(folder).ok and await read_back(folder, kept) == "public"


async def test_a_kill_leaves_no_payloads_in_the_temporary_folder_for_good(
    runtime, store, folder, tmp_path, monkeypatch
):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    await say(runtime, "private")
    await killed(1, "archive", "--store", store, "--out", folder)
    assert list(temporary.glob("*/payloads.parquet"))
    await runtime.erase(everything=True, by="dpo")
    assert not list(temporary.glob("*/*.parquet"))


async def test_a_tenants_folder_is_closed_to_other_users(runtime, folder):
    await say(runtime, "private")
    await runtime.archive(folder)
    assert [tenant.stat().st_mode & 0o007 for tenant in folder.iterdir()] == [0]


async def test_a_run_that_is_erased_on_its_way_to_the_archive_arrives_erased(
    runtime, folder, tmp_path, monkeypatch
):
    [run_id] = await say(runtime, "private")
    claim = batches.claim

    def erase_then_claim(*given):
        anyio.from_thread.run(lambda: runtime.erase(run_id=run_id, by="dpo"))
        return claim(*given)

    monkeypatch.setattr(batches, "claim", erase_then_claim)
    await runtime.archive(folder)
    assert b"private" not in left_in(folder, tmp_path)


async def test_erasures_at_once_do_not_bring_back_each_others_payloads(runtime, place, tmp_path):
    *run_ids, kept = await say(runtime, *(f"private {n}" for n in range(4)), "public")
    await runtime.archive(place, drop=True, by="ops")
    async with anyio.create_task_group() as tasks:
        for run_id in run_ids:
            tasks.start_soon(lambda run: runtime.erase(run_id=run, archive=place, by="dpo"), run_id)
    assert b"private" not in left_in(place, tmp_path)
    assert af.audit_archive(place).problems == () and await read_back(place, kept) == "public"


async def test_the_audit_finds_an_erasure_that_was_undone_or_edited(runtime, folder):
    await say(runtime, "private")
    await runtime.archive(folder)
    [payloads] = folder.glob("*/payloads/*/*")
    before = payloads.read_bytes()
    await runtime.erase(everything=True, archive=folder, by="dpo")
    claim, entry = sorted(folder.glob("*/erasures/*/*/*"))
    assert json.loads(entry.read_text())["by"] == "dpo"
    edits = {file: file.read_bytes().replace(b"dpo", b"eve") for file in (claim, entry)}
    for file, edited in {payloads: before, **edits}.items():
        data = file.read_bytes()
        file.write_bytes(edited)
        assert not af.audit_archive(folder).ok, file
        file.write_bytes(data)
    shutil.rmtree(claim.parent)
    assert not af.audit_archive(folder).ok


async def test_a_damaged_batch_is_refused_and_keeps_no_other_from_being_erased(runtime, folder):
    for text in ("first", "second"):
        [run_id] = await say(runtime, text)
        await runtime.archive(folder)
    min(folder.glob("*/events/*/*")).unlink()
    with refused("archive.damaged"):
        await runtime.erase(everything=True, archive=folder, by="dpo")
    assert await read_back(folder, run_id) == af.Withheld("erased")


async def test_an_archive_of_format_1_can_be_erased(tmp_path):
    with tarfile.open(ROOT / "tests/compatibility/format1/stored.tar.xz") as packed:
        packed.extractall(tmp_path / "old", filter="data")
    archive = tmp_path / "old/archive"
    head = af.audit_archive(archive).head
    assert left_in(archive, tmp_path)
    async with af.open_runtime(tmp_path / "old/store") as runtime:
        assert (await runtime.erase(run_id="counted", archive=archive, by="dpo")).archives == ()
        assert (await runtime.erase(run_id="accepted", by="dpo")).archives == (str(archive),)
        await runtime.erase(everything=True, archive=archive, by="dpo")
        assert (await runtime.audit()).problems == ()
    assert af.audit_archive(archive, anchor=head).problems == ()
    assert left_in(archive, tmp_path) == b""


def test_the_command_exits_1_until_the_archive_is_erased_too(tmp_path, folder):
    def cli(*words, status=0):
        command = [sys.executable, "-m", "affidavit", *map(str, words)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout) if "--json" in words else done.stdout + done.stderr

    with af.open_sync_runtime(tmp_path / ".affidavit") as runtime:
        run_id = runtime.run(flow, {"text": "private"}).id
        runtime.archive(folder, drop=True, by="ops")
    refusal = cli("erase", run_id, "--json", status=2)
    assert refusal["code"] == "run.archived" and str(folder) in refusal["message"]
    assert cli("erase", "--all", "--json", status=1)["archives"] == [str(folder)]
    assert "not erased in the archive" in cli("erase", "--all", status=1)
    assert cli("erase", run_id, "--archive", folder, "--json")["runs"] == [run_id]
    assert "nothing to erase" in cli("erase", "--all")

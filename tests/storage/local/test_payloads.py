import json
import random

import pytest

from affidavit.storage import blobs as sharing
from affidavit.storage.disk import Disk
from affidavit.storage.local.journal import decode_commit, intact_frames
from affidavit.storage.local.tables import payloads
from affidavit.storage.payload_stores import PayloadFiles
from tests.storage.records import FaultyDisk, Run, files, opened, payload, refused, sql


def messages(count, size=2000):
    chance = random.Random(count)
    return [{"role": "user", "content": chance.randbytes(size // 2).hex()} for _ in range(count)]


def converse(store, run, transcript):
    for turn in range(1, len(transcript)):
        arguments, result = payload({"messages": transcript[:turn]}), payload(transcript[turn])
        call = {"id": arguments.ref[7:39], "digest": arguments.ref[:6:-1], "tool": "model" * 20}
        intent = run.event("call.intent", call={**call, "arguments": arguments.ref})
        receipt = run.event("call.receipt", **call, result=result.ref)
        store.write([intent], [(run.tenant, arguments)], sync=False)
        store.write([receipt], [(run.tenant, result)], sync=False)
    return arguments


def size(path):
    return sum(map(len, files(path).values()))


def test_payloads_whose_keys_collide_stay_apart(store, monkeypatch):
    monkeypatch.setattr(payloads, "key_of", lambda tenant, ref: 7)
    refs = []
    for tenant, value in (("acme", 1), ("acme", 2), ("rival", 3), ("rival", 1)):
        refs.append(Run(f"r{value}", tenant).step(store, value).ref)
        store.flush_journal()
    assert list(store.payloads("acme", refs, missing_ok=True).values()) == [b"1", b"2"]
    assert list(store.payloads("rival", refs, missing_ok=True).values()) == [b"1", b"3"]


def test_identical_bytes_are_stored_once_for_each_tenant(path, monkeypatch):
    monkeypatch.setattr(sharing, "_REMEMBERED_BLOBS", 1)
    for _ in range(2):
        with opened(path) as store:
            store.write([], [("a", payload(1)), ("b", payload(1))] * 2, sync=True)
    assert sql(path, "SELECT tenant FROM payloads ORDER BY 1") == [("a",), ("b",)]


def test_a_changed_payload_is_refused_on_read(path):
    with opened(path) as store:
        run = Run("r")
        good, small, large, shared = (
            run.step(store, value).ref for value in (1, 2, "x" * 100_000, messages(9))
        )
    sql(path, f"UPDATE payloads SET data = '3'::BLOB WHERE ref = '{small}'")
    circle = f"unhex('{shared.removeprefix('sha256:') * 2}')"
    sql(path, f"UPDATE payloads SET parts = {circle} WHERE ref = '{shared}'")
    [file] = path.glob("payloads/*/*")
    file.write_text("y")
    with opened(path) as store:
        for ref in (small, large, shared):
            with refused("payload.corrupt", ref):
                store.payloads("acme", [good, ref])
        everything = [good, small, large, shared]
        assert store.payloads("acme", everything, missing_ok=True) == {good: b"1"}


def test_a_large_payload_is_durable_before_the_frame_that_names_it(path):
    disk, run = FaultyDisk(), Run("r")
    with opened(path, disk=disk) as store:
        run.step(store, 1)
        disk.log.clear()
        run.step(store, "x" * 100_000, sync=False)
        steps = [name for name in disk.log if name != "sync_folder"]
        assert steps == ["create", "pwrite", "fdatasync", "rename", "pwrite"]
        assert disk.log[-2] == "sync_folder"


def test_a_transcript_that_grows_by_a_message_costs_a_message(path):
    with opened(path) as store:
        last = converse(store, Run("r"), messages(300))
        frames = [f for f in intact_frames((path / "journal").read_bytes()) if f.number]
        assert len(frames) == 598
        blobs = [blob for frame in frames for blob in decode_commit(frame).blobs]
        # Each message is a result once, and a piece of the arguments once.
        assert sum(len(blob.content) for blob in blobs) < 2.5 * len(last.data)
    assert size(path) < 4 * len(last.data)


def test_long_chains_take_few_look_ups_to_read_and_linear_work_to_audit(store, monkeypatch):
    last = converse(store, Run("r"), messages(256, 400))
    real, batches = payloads.Finder.find, []
    monkeypatch.setattr(payloads.Finder, "find", lambda *a: batches.append(real(*a)) or batches[-1])
    assert store.payloads("acme", [last.ref]) == {last.ref: last.data}
    assert len(batches) < 15
    batches.clear()
    assert store.audit(None).ok
    assert sum(len(blob.content) for batch in batches for blob in batch.values()) < 4 * len(
        last.data
    )


@pytest.mark.slow
def test_the_airline_conversations_fit_in_ten_megabytes(path, public_data):
    lines = (public_data / "airline" / "conversations.jsonl").read_text("utf-8").splitlines()
    with opened(path) as store:
        for number, line in enumerate(lines):
            converse(store, Run(f"run-{number}"), json.loads(line)["traj"])
        report = store.audit(None)
    assert report.ok
    assert report.events > 7_500
    assert size(path) < 6_000_000


def test_a_given_payload_store_gets_all_payload_bytes(path, tmp_path):
    elsewhere = PayloadFiles(tmp_path / "elsewhere", Disk())
    with opened(path, payload_store=elsewhere) as store:
        run = Run("r")
        stored = [run.step(store, value) for value in ("private", ["private" * 300] * 3)]
        assert store.payloads("acme", [p.ref for p in stored]) == {p.ref: p.data for p in stored}
        assert store.audit(None).ok
        assert b"private" not in (path / "journal").read_bytes()
        assert stored[0].ref in elsewhere.list("acme")
        assert list(elsewhere.list("rival")) == []
        elsewhere.delete("acme", [stored[0].ref])
        with refused("payload.missing"):
            store.payloads("acme", [stored[0].ref])
    assert sql(path, "SELECT count(data) FROM payloads") == [(0,)]


def test_a_sweep_reads_its_folder_once_and_removes_what_a_killed_put_left(tmp_path, monkeypatch):
    *whole, cut = map(payload, "abc")
    stored = PayloadFiles(tmp_path, disk := FaultyDisk())
    stored.put("acme", {each.ref: each.data for each in whole})
    disk.fail(OSError(), named="rename")
    with pytest.raises(OSError):
        stored.put("acme", {cut.ref: cut.data})
    disk.fail(None)
    refs = set(stored.list("acme"))
    assert (refs, len(files(tmp_path))) == ({each.ref for each in whole}, 3)
    monkeypatch.setattr(disk, "names", None)
    for ref in refs:
        stored.delete("acme", [ref])
    assert files(tmp_path) == {}

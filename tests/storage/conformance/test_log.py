import json
import random

import pytest

from affidavit.contracts.payloads import Payload
from affidavit.contracts.record.chain import commit_hash
from affidavit.storage.payload_stores import FolderPayloadStore
from tests.storage.records import Run, files, payload, refused

STRICTLY = {"missing_ok": False, "mark_erased": False}
LENIENTLY = {"missing_ok": True, "mark_erased": False}


def test_commits_span_runs_and_tenants_and_form_one_chain_that_outlives_a_close(opened):
    ours, theirs = Run("r"), Run("r", "rival")
    commits = [[ours.started(), theirs.started()], [theirs.event("x"), ours.event("y")]]
    with opened() as store:
        store_id, _, link = store.audit(None, None).head.split(":")
        store.write(commits[0], [])
    with opened() as store:
        store.write(commits[1], [])
        for number, entries in enumerate(commits, 1):
            link = commit_hash(link, number, [entry.hash for entry in entries])
        assert store.audit(None, None).head == f"{store_id}:2:{link}"
        assert store.entries("acme", "r") == ours.entries
        assert store.entries("rival", "r") == theirs.entries
        assert (store.runnable_runs(None, (), 0)[0], store.tenants()) == (4, ("acme", "rival"))
        assert not store.has_gap()


def test_tenants_are_in_the_order_of_their_bytes(store):
    store.write([Run("r", tenant).started() for tenant in ("b", "é", "B", "a", "b c")], [])
    assert store.tenants() == ("B", "a", "b", "b c", "é")


def test_an_entry_with_a_line_break_is_refused_and_nothing_of_its_commit_is_kept(store):
    with pytest.raises(ValueError, match="line break"):
        store.write([Run("a").started(), Run("b").started()._replace(body="{\n}")], [])
    assert store.entries("acme", "a") == []


def test_no_body_stops_the_store(store):
    run, odd = Run("odd"), Run("nul")
    entries = [
        run.event("run.started", flow=3, mode=[]),
        run.event("request.opened", id={})._replace(body="{"),
        run.event("run.paused", due_us=2**63),
        run.event("key.claimed", key=7),
        run.event("session.appended", session=1),
        run.event("run.sealed", status=4, totals={"usd": "much"}),
        odd.started(flow="a\0\\u0000"),
    ]
    store.write(entries, [])
    assert store.entries_of("acme", ["odd", "nul"]) == {"odd": entries[:-1], "nul": odd.entries}
    assert store.unpaused_runs() == (("acme", "nul"),)


def test_any_bytes_come_back_exactly(opened):
    chance = random.Random(1)
    tokens = [b"},{", b"}]", b'"', b'\\"', b'","', b"\0\xff", b"x" * 300, b"y" * 1100]
    contents = [b"".join(chance.choices(tokens, k=chance.randrange(200))) for _ in range(150)]
    contents += [data[: chance.randrange(len(data) + 1)] for data in contents]
    contents += [b"", b"z" * 200_000, b'["' + b"z" * 200_000 + b'"]']
    stored = {one.ref: one for one in map(Payload.of, contents)}
    with opened() as store:
        store.write([], [("acme", one) for one in stored.values()])
    with opened() as store:
        assert store.payloads("acme", stored, **STRICTLY) == {r: p.data for r, p in stored.items()}
        assert store.audit(None, None).problems == ()


@pytest.mark.parametrize("value", ["small", "x" * 100_000, [{"a": "b" * 999}] * 9], ids=len)
def test_another_tenants_payload_is_simply_missing(store, value):
    tenant = "../o'brien/ü"
    ref = Run("r", tenant).step(store, value).ref
    assert json.loads(store.payloads(tenant, [ref], **STRICTLY)[ref]) == value
    with refused("payload.missing", ref):
        store.payloads("acme", [ref], **STRICTLY)
    assert store.payloads("acme", [ref, "not a ref"], **LENIENTLY) == {}
    assert store.larger_than("acme", (ref,), 0) == ()
    size = len(payload(value).data)
    assert store.larger_than(tenant, (ref,), size - 1) == ((ref, size),)
    assert store.larger_than(tenant, (ref,), size) == ()


def test_identical_bytes_are_stored_once_for_each_tenant(opened):
    for _ in range(2):
        with opened() as store:
            store.write([], [("a", payload(1)), ("b", payload(1))] * 2)
    with opened() as store:
        assert store.audit(None, None).payloads == 2


def test_in_an_outage_of_the_payload_store_blobs_wait_and_none_is_lost(opened, tmp_path):
    (away := tmp_path / "payloads").write_text("A file is in the way.")
    with opened(payload_store=FolderPayloadStore(away)) as store:
        kept = Run("r").step(store, "kept")
        assert store.payloads("acme", [kept.ref], **STRICTLY) == {kept.ref: kept.data}
        with refused("payload.unavailable"):
            store.deliver_payloads("acme")
    away.unlink()
    away.mkdir()
    with opened(payload_store=FolderPayloadStore(away)) as store:
        assert store.defers_payloads
        store.deliver_payloads("acme")
        later = Run("s").step(store, "later")
        assert sorted(files(away).values()) == [kept.data, later.data]
        assert store.payloads("acme", [kept.ref], **STRICTLY) == {kept.ref: kept.data}
    with opened() as store:
        assert store.payloads("acme", [kept.ref, later.ref], **LENIENTLY) == {}

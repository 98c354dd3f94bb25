"""The journal and the head give back what was written, or say that they can't."""

import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from affidavit.contracts.payloads import ref_of
from affidavit.contracts.record.chain import Entry, commit_hash
from affidavit.contracts.refusals import Refusal
from affidavit.storage.blobs import Blob, Form
from affidavit.storage.entry_lines import entry_lines
from affidavit.storage.failures import NewerFormat
from affidavit.storage.local import journal
from affidavit.storage.local.folder import Head
from affidavit.storage.local.journal import (
    HEADER_BYTES,
    MAGIC,
    MARK_OFFSET,
    PAGE_BYTES,
    Damage,
    JournalCommit,
    recover,
)
from affidavit.storage.local.store import FolderStore
from tests.storage.records import FaultyDisk, Run, abandon, files, opened

STORE_ID = "5" * 32

lines = st.text(st.characters(codec="utf-8", exclude_characters="\n"), max_size=8)
counts = st.integers(0, 2**63 - 1)
entries = st.builds(Entry, lines, lines, counts, counts, lines, lines, lines)
refs = st.binary(max_size=2).map(ref_of)
blobs = st.builds(Blob, lines, refs, counts, st.sampled_from(Form), st.binary(max_size=40))
contents = st.tuples(st.lists(entries, max_size=2), st.lists(blobs, max_size=2))

odd_bytes = st.sampled_from([b"\n", b"-", b"9" * 30, bytes(8), b"\xff" * 8, MAGIC, b"true", b"1e9"])
splices = st.lists(
    st.tuples(
        st.integers(0, 1 << 16),
        st.sampled_from(["overwrite", "insert", "delete", "cut", "zero"]),
        st.binary(min_size=1, max_size=8) | odd_bytes,
    ),
    min_size=1,
    max_size=3,
)


def spliced(data, edits):
    for place, how, new in edits:
        start = place % (len(data) + 1)
        before, after = data[:start], data[start:]
        data = (
            before
            + {
                "overwrite": new + after[len(new) :],
                "insert": new + after,
                "delete": after[len(new) :],
                "cut": b"",
                "zero": bytes(len(after)),
            }[how]
        )
    return data


def chained(made):
    commits, previous = [], STORE_ID
    for number, (own_entries, own_blobs) in enumerate(made, 1):
        own = commit_hash(previous, number, [entry.hash for entry in own_entries])
        commits.append(JournalCommit(number, previous, own, own_entries, own_blobs))
        previous = own
    return commits


def body_of(commit):
    return journal.encode_body(commit, entry_lines(commit.entries))


def journal_of(bodies, synced):
    written = (
        journal.encode_frame(n, min(n - 1, synced), body) for n, body in enumerate(bodies, 1)
    )
    return journal.first_page(STORE_ID, synced) + b"".join(written)


def recovered(data):
    """`None` for any of the ways to say no."""
    with suppress(NewerFormat):
        found = recover(data, STORE_ID, 0, STORE_ID)
        return None if isinstance(found, Damage) else found
    return None


TWO = [
    ([Entry("t", "r", 1, 0, "k", "{}", "h")], [Blob("t", ref_of(b""), 2, Form.INLINE, b"[]")])
] * 2


@given(st.lists(contents, max_size=3), st.integers(0, 3), splices, st.booleans())
@example(TWO, 2, [(100, "cut", b"")], True)
@example(TWO, 2, [(100, "zero", b"")], True)
@example(TWO, 2, [(MARK_OFFSET + len(MAGIC), "zero", b"")], True)
def test_damage_never_changes_a_commit_or_hides_a_synced_one(made, synced, edits, in_first_page):
    commits, synced = chained(made), min(synced, len(made))
    data = journal_of(map(body_of, commits), synced)
    assert recovered(data) == commits
    start = 0 if in_first_page else PAGE_BYTES
    if in_first_page:  # One fault only: a torn mark and a torn last frame look like a crash.
        edits = [(edits[0][0] % (MARK_OFFSET + HEADER_BYTES), *edits[0][1:])]
    found = recovered(data[:start] + spliced(data[start:], edits))
    assert found is None or (found == commits[: len(found)] and len(found) >= synced)


@given(st.lists(contents, min_size=1, max_size=2), splices)
@example(TWO, [(0, "cut", b"")])
@example(TWO, [(1000, "insert", b"\xff")])
@example(TWO, [(len(body_of(chained(TWO)[1])) - 1, "cut", b"")])
def test_a_frame_with_a_good_checksum_is_read_exactly_or_not_at_all(made, edits):
    *bodies, last = map(body_of, chained(made))
    bodies.append(spliced(last, edits))
    found = recovered(journal_of(bodies, len(bodies)))
    assert found is None or list(map(body_of, found)) == bodies


framed = st.builds(journal.encode_frame, st.integers(0, 2), st.integers(0, 2), st.binary())


@given(st.lists(st.binary() | odd_bytes | framed), st.booleans())
def test_arbitrary_bytes_hold_no_commit(pieces, labelled):
    assert not recovered(journal.first_page(STORE_ID, 0) * labelled + b"".join(pieces))


def test_a_journal_of_false_headers_is_not_checksummed_once_for_each():
    header = journal.encode_frame(1, 0, bytes(4 << 20))[:HEADER_BYTES]
    data = journal.first_page(STORE_ID, 0) + header * ((8 << 20) // HEADER_BYTES)
    assert "false frames" in recover(data, STORE_ID, 0, STORE_ID).what


HEAD = Head(STORE_ID, 7, "a" * 64, 3, journal=True)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
head_fields = st.dictionaries(
    st.sampled_from([*json.loads(HEAD.encode()), "other"]),
    scalars | st.lists(scalars, max_size=1) | st.sampled_from([-1, 0, 2, 2**63]),
    min_size=1,
    max_size=2,
)


def with_fields(data, fields):
    return json.dumps(json.loads(data) | fields).encode()


@given(
    st.binary()
    | splices.map(lambda edits: spliced(HEAD.encode(), edits))
    | head_fields.map(lambda fields: with_fields(HEAD.encode(), fields))
)
@example(b"[" * 100_000)
@example(with_fields(HEAD.encode(), {"payloads": 2**63}))
@example(with_fields(HEAD.encode(), {"commit": True}))
def test_a_head_is_what_its_file_says_or_is_not_read(data):
    with suppress(NewerFormat):
        if (head := Head.decode(data)) is not None:
            assert json.loads(data).items() <= json.loads(head.encode()).items()
            assert all(type(n) is int and 0 <= n < 2**63 for n in (head.commit, head.payloads))


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    path, disk, run = tmp_path_factory.mktemp("killed") / "store", FaultyDisk(), Run("r")
    store = FolderStore.open(path, disk=disk, journal_bytes=2 * PAGE_BYTES)
    outputs = [run.step(store, value) for value in ("one", ["two"] * 9, 3)]
    abandon(store, disk)
    return path, run.entries, {output.ref: output.data for output in outputs}


def reframed(data, number, edits):
    """With that frame's body edited, and its checksum made good."""
    return data[:PAGE_BYTES] + b"".join(
        journal.encode_frame(n, synced, spliced(body, edits) if n == number else body)
        for n, synced, body, _ in journal.intact_frames(data[PAGE_BYTES:])
    )


spoilings = st.one_of(
    st.tuples(st.just("journal"), st.just(reframed), st.integers(1, 3), splices),
    st.tuples(st.sampled_from(["journal", "head"]), st.just(spliced), splices),
    st.tuples(st.just("head"), st.just(with_fields), head_fields),
)


@settings(max_examples=max(1, settings.default.max_examples // 12))  # Each opens DuckDB.
@given(spoilings)
@example(("head", with_fields, {"journal": False}))
def test_a_store_recovers_whole_or_fails_its_audit_or_is_refused_untouched(killed, spoiling):
    (original, written, payloads), (name, spoil, *arguments) = killed, spoiling
    shutil.rmtree(path := original.with_name("copy"), ignore_errors=True)
    shutil.copytree(original, path)
    (path / name).write_bytes(spoil((path / name).read_bytes(), *arguments))
    before = files(path)
    try:
        with opened(path) as store:
            if store.audit(None).ok:
                assert store.entries("acme", "r") == written
                assert store.payloads("acme", payloads) == payloads
            if store.unwritable:
                raise store.unwritable
    except Refusal as refusal:
        assert refusal.code in ("store.damaged", "store.behind", "store.newer", "store.identity")
        assert files(path) == before

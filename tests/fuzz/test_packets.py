"""Whatever a packet's bytes are, it is intact, or tampered, or refused as a packet."""

import base64
import json
import zipfile
from contextlib import suppress
from functools import cache
from io import BytesIO

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import affidavit as af
from affidavit.contracts.payloads import ref_of
from affidavit.contracts.values.codec import readable
from affidavit.packets.bundle import RunBundle, chains_of, refs_of
from affidavit.packets.writer import assemble
from tests.host.packets.conftest import keys, made  # noqa: F401
from tests.host.packets.flows import refund_flow
from tests.host.packets.forging import entries_in, rechained, resealed, rezip, unzip

fewer = settings(max_examples=max(1, settings.default.max_examples // 4))

ODD = [2**53, 2**63, -1, 0, 1e308, "", "~", "/", "\ud800", "\x1b[2J", "NaN", "1e999999", [], {}]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.sampled_from(ODD),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)
names = st.sampled_from(["accepted", "rejected", "waiting"])
members_of = cache(unzip)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed") / "out.zip"


def verified(path, **options):
    """The report if it is intact. Whatever is said must be fit to print."""
    try:
        report = af.verify_packet(path, **options)
    except af.Refusal as refusal:
        assert refusal.code in (
            "packet.unreadable",
            "packet.newer",
            "packet.limit",
            "packet.unsafe",
        )
        assert refusal.message.isprintable()
        return None
    json.dumps(readable(report))
    assert report.ok == (not report.problems) == (report.contents is not None)
    assert report.ok or report.signature != "trusted"
    assert all(problem.isprintable() and len(problem) <= 5000 for problem in report.problems)
    return report if report.ok else None


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def mutated(text, data, *, donors=()):
    """JSON in which one part is gone, or has given way to a new value or to one of `donors`."""
    whole = [json.loads(text)]
    found = list(places(whole))
    holder, key = found[data.draw(st.integers(0, len(found) - 1))]
    parts = [*found, *places([json.loads(donor) for donor in donors])]
    alike = [h[k] for h, k in parts if type(h[k]) is type(holder[key])]
    new = json.loads(json.dumps(data.draw(values | st.sampled_from(alike))))
    match data.draw(st.integers(0, 5)):
        case 0 if holder is not whole:
            del holder[key]
        case 1 if isinstance(holder, dict):
            other, name = data.draw(st.sampled_from(parts))
            holder[str(name)] = json.loads(json.dumps(other[name]))
        case _:
            holder[key] = new
    return json.dumps(whole[0], separators=(",", ":"))


@given(st.lists(st.binary() | st.sampled_from([b"PK\3\4", b"PK\1\2", b"PK\5\6", bytes(18)])))
def test_arbitrary_bytes_are_no_packet(out, pieces):
    out.write_bytes(b"".join(pieces))
    assert not verified(out)


@given(st.data())
def test_an_edit_to_the_container_changes_no_member_unseen(made, keys, out, data):  # noqa: F811
    packet = bytearray(made.signed.read_bytes())
    with zipfile.ZipFile(BytesIO(packet)) as archive:
        headers = [info.header_offset for info in archive.infolist()]
    headers += [at for at in range(len(packet)) if packet.startswith((b"PK\1\2", b"PK\5\6"), at)]
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.sampled_from(headers[::-1])) + data.draw(st.integers(0, 60))
        new = data.draw(st.binary(min_size=1, max_size=4) | st.sampled_from([b"\xff" * 4, b"\0"]))
        packet[at : at + data.draw(st.sampled_from([len(new), len(new), 0, 9]))] = new
    out.write_bytes(packet)
    if verified(out, key=keys.public):
        assert unzip(out) == members_of(made.signed)


@fewer
@given(st.data())
def test_a_signed_packet_with_any_member_edited_says_the_same_or_fails(made, keys, out, data):  # noqa: F811
    members = dict(members_of(made.signed))
    name = data.draw(st.sampled_from(["attestation.json", "packet.json"]))
    members[name] = data.draw(st.binary()) or mutated(members[name], data).encode()
    report = verified(rezip(out, members), key=keys.public)
    assert report is None or report == af.verify_packet(made.signed, key=keys.public)


@fewer
@given(names, st.sampled_from(["statement", "packet.json", "groups.json", "line"]), st.data())
def test_an_edit_with_its_hashes_made_good_never_changes_what_happened(made, out, run, part, data):  # noqa: F811
    members = dict(members_of(getattr(made, run)))
    if part == "statement":
        envelope = json.loads(members["attestation.json"])
        statement = mutated(base64.b64decode(envelope["payload"]), data)
        envelope["payload"] = base64.b64encode(statement.encode()).decode()
        members["attestation.json"] = json.dumps(envelope).encode()
    elif part == "line":
        rows = members["entries.jsonl"].decode().splitlines()
        at = data.draw(st.integers(0, len(rows) - 1))
        rows[at] = mutated(rows[at], data)
        members = resealed(members | {"entries.jsonl": "\n".join(rows).encode()})
    else:
        members[part] = mutated(members[part], data).encode()
        with suppress(LookupError, TypeError):  # The index no longer has `files` to make good.
            members = resealed(members)
    if report := verified(rezip(out, members)):
        assert report.walk == af.verify_packet(getattr(made, run)).walk


def forged(members, entries, payloads):
    """Every hash is made good, and so are the groups if they can be derived at all."""
    entries, index = list(rechained(entries)), json.loads(members["packet.json"])
    try:
        chains = chains_of(entries)
        held = {ref: "included" if ref in payloads else "erased" for ref in refs_of(chains)}
        bundle = RunBundle(chains, {ref: payloads[ref] for ref in held.keys() & payloads.keys()})
        return assemble(bundle, held, index["head"], 0, None)[1]
    except Exception:  # The forger's own trouble. The verifier meets it next.
        rows = "".join(json.dumps(entry._asdict()) + "\n" for entry in entries)
        index["payloads"] = dict.fromkeys(payloads, "included")
        named = {name: data for name, data in members.items() if "/" not in name}
        named |= {"entries.jsonl": rows.encode(), "packet.json": json.dumps(index).encode()}
        return resealed(named | {f"payloads/{ref[7:]}": data for ref, data in payloads.items()})


def scrambled(packet, data):
    """The packet's entries with a few edits to them or their payloads, and a forgery of those."""
    members = members_of(packet)
    entries = entries_in(members)
    payloads = {ref_of(body): body for name, body in members.items() if "/" in name}
    for _ in range(data.draw(st.integers(1, 3))):
        at, other = (data.draw(st.integers(0, len(entries) - 1)) for _ in range(2))
        match data.draw(
            st.sampled_from(["body", "body", "payload", "kind", "move", "copy", "drop"])
        ):
            case "body":
                body = mutated(entries[at].body, data, donors=[entries[other].body])
                entries[at] = entries[at]._replace(body=body)
            case "payload":
                old = data.draw(st.sampled_from(list(payloads)))
                new = mutated(payloads.pop(old), data).encode()
                payloads[ref_of(new)] = new
                entries = [e._replace(body=e.body.replace(old, ref_of(new))) for e in entries]
            case "kind":
                entries[at] = entries[at]._replace(kind=entries[other].kind)
            case "move":
                entries.insert(other, entries.pop(at))
            case "copy":
                entries.insert(other, entries[at])
            case "drop":
                del entries[at]
    return entries, forged(members, entries, payloads)


@fewer
@given(names, st.data())
def test_no_rewrite_of_events_or_payloads_accepts_a_run_with_a_failed_check(made, out, run, data):  # noqa: F811
    entries, members = scrambled(getattr(made, run), data)
    report = verified(rezip(out, members))
    if report and report.contents.status == "accepted":
        assert report.contents.sealed
        own = [json.loads(e.body) for e in entries if (e.run_id, e.kind) == (run, "check.found")]
        assert all(found["result"] == "passed" for found in own if found.get("blocking", True))


async def read_and_replay(path, flow):
    """The codes of what was refused."""
    refused = set()

    async def tried(work):
        try:
            return await work
        except af.Refusal as refusal:
            refused.add(refusal.code)

    async with af.open_packet(path) as (runtime, run):
        for read in (runtime.get, runtime.trace, runtime.evidence, runtime.replays):
            await tried(read(run))
        for artifact in await tried(runtime.artifacts(run)) or ():
            await tried(runtime.why(artifact.id))
        await tried(runtime.diff(run, run))
        await tried(runtime.replay(run, flow))
    return refused


@fewer
@given(names, st.data())
def test_a_rewrite_that_verifies_is_read_and_replayed_or_refused(made, out, run, data):  # noqa: F811
    sent = []
    if verified(rezip(out, scrambled(getattr(made, run), data)[1])):
        assert "runtime.broken" not in trio.run(read_and_replay, out, refund_flow(made.notes, sent))
        assert sent == []

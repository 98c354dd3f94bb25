"""A member that has the wrong shape fails the packet, and doesn't crash its reader."""

import json

import affidavit as af
from tests.host.packets.forging import entries_in, resealed, rezip, unzip, with_json


def test_malformed_entries_and_signatures_are_reported(made, out):
    members = unzip(made.accepted)
    mistyped = json.dumps(entries_in(members)[0]._asdict() | {"seq": "1"}).encode()
    for entries, problem in (
        (b"", "is empty"),
        (b"[]", "is not an entry"),
        (b'{"seq": 1, "seq": 2}', "has a key twice"),
        (mistyped, "a field that no entry can have"),
    ):
        report = af.verify_packet(rezip(out, resealed(members | {"entries.jsonl": entries})))
        assert not report.ok and problem in report.problems[0]
    unsigned = with_json(members, "attestation.json", lambda tree: tree.update(signatures=[{}]))
    report = af.verify_packet(rezip(out, unsigned))
    assert not report.ok and "not a DSSE envelope" in report.problems[0]

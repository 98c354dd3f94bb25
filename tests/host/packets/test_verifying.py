import json
import os
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey

import affidavit as af
from affidavit.packets.signatures import load_trusted
from tests.host.packets import independent
from tests.host.packets.conftest import key_pair
from tests.host.packets.forging import first_ref, resealed, rewritten, rezip, unzip, with_json


def problems(out, members, **options):
    report = af.verify_packet(rezip(out, members), **options)
    assert (report.ok, report.contents, report.walk) == (False, None, ())
    assert report.signature != "trusted"
    return "\n".join(report.problems)


def refusal(path, **options):
    with pytest.raises(af.Refusal) as caught:
        af.verify_packet(path, **options)
    return f"{caught.value.code}: {caught.value}"


def test_an_edited_summary_is_found_even_with_its_hashes_made_good(made, out):
    def accept(groups):
        groups["closure"]["status"] = "accepted"

    members = resealed(with_json(unzip(made.rejected), "groups.json", accept))
    assert "at closure.status" in problems(out, members)
    with pytest.raises(independent.Invalid, match=r"closure\.status"):
        independent.verify(out)


def test_a_status_that_the_findings_do_not_give_is_found_in_a_perfect_rewrite(made, out):
    def fail_the_check(kind, body):
        if body.get("rule") == "within_limit":
            body["result"] = "failed"

    def drop_the_check(kind, body):
        return body.get("rule") != "within_limit"

    def pass_the_check(kind, body):
        if body.get("rule") == "within_limit":
            body["result"] = "passed"

    def accept_on_appeal(kind, body):
        if kind == "run.judged":
            body["status"] = "accepted"

    accepted, rejected = unzip(made.accepted), unzip(made.rejected)
    assert "findings make it rejected" in problems(out, rewritten(accepted, fail_the_check))
    assert "make it non_certifiable" in problems(out, rewritten(accepted, drop_the_check))
    assert "accepts the run, and its" in problems(out, rewritten(rejected, accept_on_appeal))
    assert "no finding says" in problems(out, rewritten(rejected, pass_the_check))


def test_a_plan_must_have_the_fingerprint_that_the_packet_claims(made, out):
    def borrow(kind, body):
        if kind == "run.started":
            body["flow"]["fingerprint"] = "0" * 64

    assert "fingerprint" in problems(out, rewritten(unzip(made.accepted), borrow))


def test_evidence_that_an_operator_may_see_cannot_be_passed_off_as_withheld(made, out):
    members = unzip(made.accepted)
    hidden = rewritten(members, lambda *_: None, hide=[first_ref(members, "call.receipt")])
    assert "an operator may see it" in problems(out, hidden)


def test_only_a_key_shows_a_rewrite_that_agrees_with_itself(made, keys, out):
    def rename(kind, body):
        if kind == "call.intent":
            body["call"]["tool"] = "other"

    signed = unzip(made.signed)
    forged = rewritten(signed, rename)
    report = af.verify_packet(rezip(out, forged))
    assert (report.ok, report.signature) == (True, "unsigned")
    assert "rewrite of the whole packet would go unseen" in report.notes[0]
    assert "has no signature" in problems(out, forged, key=keys.public)
    signatures = json.loads(signed["attestation.json"])["signatures"]
    moved = with_json(forged, "attestation.json", lambda e: e.update(signatures=signatures))
    assert "no signature is a valid one" in problems(out, moved, key=keys.public)


def test_a_signature_is_trusted_only_with_its_key(made, keys, out):
    report = af.verify_packet(made.signed, key=keys.public)
    assert (report.ok, report.signature, report.notes) == (True, "trusted", ())
    assert af.verify_packet(made.signed).signature == "unchecked"
    other = af.verify_packet(made.signed, key=key_pair(Ed25519PrivateKey.generate()).public)
    assert (other.ok, other.signature) == (False, "untrusted")
    stripped = with_json(unzip(made.signed), "attestation.json", lambda e: e["signatures"].clear())
    assert "stripped" in problems(out, stripped)
    assert "has no signature" in problems(out, stripped, key=keys.public)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "private", [Ed25519PrivateKey.generate(), ec.generate_private_key(ec.SECP256R1())]
)
async def test_securesystemslib_verifies_our_signature(copy, out, private):
    pair = key_pair(private)
    async with af.open_runtime(copy) as runtime:
        signer = (await runtime.export("accepted", out, key=pair.private)).contents.signer
    envelope = Envelope.from_dict(json.loads(unzip(out)["attestation.json"]))
    key = SSlibKey.from_crypto(private.public_key(), keyid=signer)
    assert list(envelope.verify([key], 1)) == [signer]
    assert independent.verify(out, load_trusted(pair.public).verifies) == "accepted"
    envelope.payload = envelope.payload.replace(b"live", b"evil")
    with pytest.raises(VerificationError):
        envelope.verify([key], 1)


def test_a_wrong_kind_of_key_is_named_and_never_quoted(made, keys, tmp_path):
    message = refusal(made.signed, key=keys.private.decode())
    assert "key.invalid" in message and "-pubout" in message and "BEGIN" not in message
    assert "No such file" in refusal(made.signed, key=tmp_path / "absent.pub")
    wide = key_pair(ec.generate_private_key(ec.SECP384R1()))
    assert "neither Ed25519" in refusal(made.signed, key=wide.public)
    (saved := tmp_path / "key.pub").write_bytes(
        b"\xef\xbb\xbf" + keys.public.replace(b"\n", b"\r\n")
    )
    assert af.verify_packet(made.signed, key=saved).signature == "trusted"


def test_verifying_needs_no_extra_and_no_store_and_imports_no_flow(made, tmp_path):
    script = """
import sys
sys.modules["cryptography"] = None
import affidavit as af
af.verify_packet
before = set(sys.modules)
print(af.verify_packet(sys.argv[1]).signature)
print([m for m in set(sys.modules) - before if m.split(".")[0] not in sys.stdlib_module_names])
try:
    af.verify_packet(sys.argv[1], key="key.pub")
except af.Refusal as refusal:
    print(refusal.code, refusal)
"""
    command = [sys.executable, "-c", script, made.signed]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert printed[:2] == ["unchecked", "[]"]
    assert printed[2].startswith("extra.missing") and "affidavit[sign]" in printed[2]
    assert not list(tmp_path.iterdir())


def test_an_unreadable_file_is_refused_with_its_cause(made, tmp_path, out):
    assert "No such file" in refusal(out)
    assert "not a regular file" in refusal(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")
    for content in (b"", b"some notes", made.accepted.read_bytes()[:-300]):
        out.write_bytes(content)
        assert "packet.unreadable" in refusal(out) and "not a zip file" in refusal(out)
    assert "has no packet.json" in refusal(rezip(out, {"a.txt": b""}))


@pytest.mark.parametrize("tail", ["\x1b[2J", "\n✓ intact", "x" * 100_000], ids=range(3))
def test_a_problem_that_quotes_the_packet_is_one_short_plain_line(made, out, tail):
    def add(index):
        index["payloads"]["sha256:" + tail] = "included"

    said = problems(out, resealed(with_json(unzip(made.accepted), "packet.json", add)))
    assert said.startswith("payloads/") and said.isprintable() and len(said) <= 500


def test_a_later_version_is_refused_whatever_else_it_does_differently(made, out):
    later = with_json(unzip(made.accepted), "packet.json", lambda index: index.update(version=3))
    index = {"packet.json": later["packet.json"]}
    for members in (resealed(later), index, index | {"attestation.json": b"\xa1cbor"}):
        before = rezip(out, members).read_bytes()
        assert "reads only up to version 2. Upgrade Affidavit" in refusal(out)
        assert "packet.newer" in refusal(out)
        assert out.read_bytes() == before
    assert "is not the one that attestation.json names" in problems(out, later)


@pytest.mark.parametrize("name", ["../x", "/x", "payloads/../../x", "..\\x", "C:x"])
def test_a_member_that_would_unpack_outside_its_folder_is_refused(made, out, name):
    assert "outside its folder" in refusal(rezip(out, {**unzip(made.accepted), name: b"x"}))


def test_links_and_repeated_members_are_refused(made, out):
    link = zipfile.ZipInfo("payloads/link")
    link.external_attr = 0o120777 << 16
    assert "is a link" in refusal(rezip(out, {**unzip(made.accepted), link: b"x"}))
    with pytest.warns(UserWarning, match="Duplicate"):
        rezip(out, {**unzip(made.accepted), zipfile.ZipInfo("groups.json"): b"{}"})
    assert "there twice" in refusal(out)


def test_a_packet_past_the_limit_is_refused_without_being_unpacked(out):
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("packet.json", bytes(32 << 20))
    data = bytearray(out.read_bytes())
    stated_size = data.rindex(b"PK\x01\x02") + 24
    tracemalloc.start()
    try:
        assert "33,554,432 bytes, past the limit of 1,000" in refusal(out, max_bytes=1000)
        for size, expected in ((2**31, "past the limit of 536,870,912"), (100, "Bad CRC")):
            struct.pack_into("<I", data, stated_size, size)
            out.write_bytes(data)
            assert expected in refusal(out)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()

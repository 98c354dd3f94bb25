"""A packet that is made to exhaust its verifier is refused, under a cap on memory and time."""

import struct
import subprocess
import sys
import zipfile

import pytest

import affidavit as af
from affidavit.packets import container
from tests.host.packets.forging import resealed, rezip, unzip

CAPPED = """
import resource, sys
import affidavit as af

af.verify_packet
with open("/proc/self/statm") as file:
    used = int(file.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (128 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
try:
    print(af.verify_packet(sys.argv[1]).problems)
except af.Refusal as refusal:
    print(refusal.code, refusal)
"""


def listed(name, *, packed=0, size=0):
    fields = (20, 20, 0, zipfile.ZIP_DEFLATED, 0, 0, 0, packed, size, len(name), 0, 0, 0, 0, 0, 0)
    return struct.pack("<4s6H3I5H2I", b"PK\1\2", *fields) + name


def raw_zip(content, listing):
    """Its last record says that it has one member, which zipfile doesn't hold it to."""
    end = struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 1, 1, len(listing), len(content), 0)
    return content + listing + end


def bomb(out, _):
    out.write_bytes(raw_zip(b"", listed(b"packet.json", size=2**32 - 2)))


def many_members(out, _):
    out.write_bytes(raw_zip(b"", listed(b"a") * 1_000_001))


def overlapping_members(out, _):
    names = [b"packet.json", *(b"%d" % n for n in range(100))]
    out.write_bytes(raw_zip(bytes(9000), b"".join(listed(name, packed=9000) for name in names)))


def huge_file(out, _):
    with out.open("wb") as file:
        file.truncate(64 << 30)


def many_lines(out, members):
    rezip(out, resealed(members | {"entries.jsonl": b"\n" * (24 << 20)}))


def many_lists(out, members):
    rezip(out, members | {"attestation.json": b"[" + b"[]," * (4 << 20) + b"0]"})


def deep_lists(out, members):
    rezip(out, resealed(members | {"groups.json": b"[" * (1 << 20)}))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems don't enforce RLIMIT_AS")
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (bomb, "would unpack to 4,294,967,294 bytes"),
        (many_members, "1,000,001 members, past the limit of 1,000,000"),
        (overlapping_members, "members overlap"),
        (huge_file, "has 68,719,476,736 bytes"),
        (many_lines, "line 1 of entries.jsonl"),
        (many_lists, "needs more memory"),
        (deep_lists, "groups.json is not valid JSON"),
    ],
)
def test_a_packet_cannot_exhaust_its_verifier(made, out, make, expected):
    make(out, unzip(made.accepted))
    done = subprocess.run([sys.executable, "-c", CAPPED, out], capture_output=True, text=True)
    out.unlink()
    assert expected in done.stdout, done.stderr


def test_raising_max_bytes_allows_more_members(made, monkeypatch):
    monkeypatch.setattr(container, "MAX_MEMBERS", 5)
    with pytest.raises(af.Refusal, match="members, past the limit of 5"):
        af.verify_packet(made.accepted)
    assert af.verify_packet(made.accepted, max_bytes=20 * container.PACKET_BYTES).ok

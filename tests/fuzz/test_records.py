"""Packets and archives of runs that have the events of format 2, and errors as they are stored."""

import json
from decimal import Decimal

import pytest
import trio
from hypothesis import given, reject
from hypothesis import strategies as st

import affidavit as af
from affidavit.actors.usercode.errors.payloads import rebuild_error, record_error
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.workers.protocol import WireCodec
from tests.fuzz.desk import FLOW, WAITS
from tests.fuzz.documents import costly, reshaped, retyped, typed, values
from tests.fuzz.test_packets import mutated, read_and_replay, scrambled, verified
from tests.host.packets.forging import rezip


@pytest.fixture(scope="module")
def packets(host, own_store):
    runs = ("all", "undone", *WAITS[:2])
    for run in runs:
        host.export(run, own_store.parent / f"{run}.zip")
    return [own_store.parent / f"{run}.zip" for run in runs]


@costly
@given(st.data())
def test_a_rewritten_packet_fails_or_is_read_and_replayed_or_refused(packets, data):
    out = packets[0].with_name("out.zip")
    if verified(rezip(out, scrambled(data.draw(st.sampled_from(packets)), data)[1])):
        assert "runtime.broken" not in trio.run(read_and_replay, out, FLOW)


@pytest.fixture(scope="module")
def archive(host, own_store, packets):
    """With a listing and the record of an erasure. Gives its folder and its head."""
    folder = own_store.parent / "archive"
    host.archive(folder)
    host.erase(run_id="undone", archive=folder, by="ops")
    return folder, af.audit_archive(folder).head


@costly
@given(st.data())
def test_an_archive_whose_index_was_edited_fails_its_audit(archive, data):
    folder, head = archive
    file = data.draw(st.sampled_from(sorted(folder.rglob("*.json"))))
    was = file.read_bytes()
    edited = data.draw(retyped(was.decode()) | st.none()) or mutated(was, data).encode()
    file.write_bytes(edited)
    try:
        assert not af.audit_archive(folder, anchor=head).ok or json.loads(edited) == json.loads(was)
    except af.Refusal as refusal:
        assert refusal.code == "archive.newer"
    finally:
        file.write_bytes(was)


class Declined(Exception):
    def __init__(self, *, why):
        super().__init__(why)
        self.why = why


plain = values({"$int": "0x1", "value": [Decimal("1.50"), b"a", (1, None)]})[1]


def with_cause(error, cause):
    error.__cause__ = cause
    return error


errors = st.recursive(
    st.one_of(
        st.builds(lambda why: Declined(why=why), plain),
        st.builds(
            lambda cls, args: cls(*args),
            st.sampled_from([KeyError, OSError]),
            st.lists(plain, max_size=3),
        ),
        st.builds(af.ToolError, typed),
    ),
    lambda inner: (
        st.builds(with_cause, inner, inner)
        | st.builds(ExceptionGroup, st.text(max_size=3), st.lists(inner, min_size=1, max_size=2))
    ),
    max_leaves=3,
)


def outline(error):
    members = [*map(outline, getattr(error, "exceptions", ()))]
    cause = error.__cause__ and outline(error.__cause__)
    name = next(cls.__name__ for cls in type(error).__mro__ if not cls.__name__.startswith("_"))
    return name, members or encode((error.args, getattr(error, "why", None))), cause


@given(errors)
def test_a_recorded_error_comes_back_with_its_class_arguments_members_and_cause(error):
    copy = rebuild_error(bytes(record_error(error)))
    assert outline(copy) == outline(error)


GROUP = ExceptionGroup("two", [with_cause(Declined(why={"a": OSError(2, "no")}), KeyError(1))])
RECORD = json.loads(bytes(record_error(GROUP)))


@given(reshaped(RECORD["members"][0]))
def test_an_error_whose_parts_cannot_be_read_is_still_an_error_that_can_be_shown(member):
    member["message"] = "Declined"
    try:
        data = dumps(RECORD | {"members": [member]})
    except (af.Refusal, TypeError):  # No record can hold it.
        reject()
    copy = rebuild_error(data)
    assert isinstance(copy, Exception) and str(copy)
    assert loads(bytes(record_error(copy)))["message"]


@given(plain)
def test_a_value_reaches_a_worker_as_it_is(value):
    packed = loads(dumps(WireCodec().pack(value, "result")))
    assert encode(WireCodec().unpack(packed)) == encode(value)

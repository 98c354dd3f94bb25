"""A payload that goes on from an earlier one is cut as it would be alone, for less work."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from affidavit.contracts.payloads import Payload, ref_of, shared_length
from affidavit.contracts.values.jsontext import dumps
from affidavit.storage import blobs
from affidavit.storage.blobs import Deduplicator, Form, assemble

TEXTS = st.builds(
    lambda unit, count: unit * count,
    st.sampled_from(["a", '"', "\\", '","', "},{"]),
    st.sampled_from([1, 100, 300, 511, 512, 1023, 1024, 3000]),
)
ITEMS = TEXTS | st.builds(lambda text: {"content": text}, TEXTS) | st.lists(TEXTS, max_size=2)


def messages(count, by="a"):
    return [{"by": by, "content": f"{n} " + "word " * 100} for n in range(count)]


@given(st.binary(max_size=40), st.binary(max_size=9), st.binary(max_size=9))
def test_the_shared_length_is_where_two_first_differ(start, one, other):
    one, other = start + one, start + other
    at = shared_length(one, other)
    assert one[:at] == other[:at]
    assert at == min(len(one), len(other)) or one[at] != other[at]


@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.lists(ITEMS, max_size=4), TEXTS), max_size=12))
def test_the_blobs_are_the_same_whatever_is_kept(turns):
    keeping, forgetting, stored, items = Deduplicator(), Deduplicator(), {}, messages(20)
    for dropped, more, after in turns:
        items = items[: len(items) - dropped] + more
        payload = Payload.of(dumps({"messages": items, "after": after}))
        forgetting._kept, forgetting._kept_bytes = [], 0
        foretold = keeping.pieces_to_store("t", payload, 4096)
        new = keeping.new_blobs("t", payload)
        if foretold is not None:
            assert Counter(b.size for b in new if b.form is Form.INLINE) <= Counter(foretold)
        assert new == forgetting.new_blobs("t", payload)
        stored |= {blob.ref: blob for blob in new}
        assert assemble(payload.ref, stored) == payload.data
        assert all(ref_of(assemble(blob.ref, stored)) == blob.ref for blob in new)


def test_only_the_end_of_each_of_many_transcripts_is_searched(monkeypatch):
    deduplicator, searched, cuts = Deduplicator(), [], blobs.cuts
    monkeypatch.setattr(
        blobs, "cuts", lambda data, start: searched.append(len(data) - start) or cuts(data, start)
    )
    for count in range(1, 80):
        for run in range(20):
            deduplicator.new_blobs("t", Payload.of(dumps(messages(count, by=run))))
    assert max(searched) < 10_000
    assert len(deduplicator._kept) == 20


def test_each_tenant_gets_every_blob_of_its_own():
    deduplicator, payload = Deduplicator(), Payload.of(dumps(messages(40)))
    deduplicator.new_blobs("one", Payload.of(dumps(messages(39))))
    new = deduplicator.new_blobs("other", payload)
    assert assemble(payload.ref, {blob.ref: blob for blob in new}) == payload.data


def test_only_a_payload_that_goes_on_from_a_recent_one_is_foretold():
    deduplicator = Deduplicator()
    deduplicator.new_blobs("t", Payload.of(dumps(messages(40))))

    def foretold(items, tenant="t"):
        return deduplicator.pieces_to_store(tenant, Payload.of(dumps(items)), 4096)

    assert foretold(messages(42, by="b")) is foretold(messages(42), "other") is None
    assert foretold(messages(60)) is None
    assert sum(foretold(messages(42))) < 4096

import os
from contextlib import ExitStack

import pytest

import affidavit as af
from affidavit.buckets import bucket_at
from tests.storage.buckets.flaky_s3 import flaky_s3

flow = af.Flow("echo")


@flow.step
async def said(text: str) -> str:
    return text


@pytest.fixture
def serve(monkeypatch):
    def start(*fault, **options):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in servers.enter_context(flaky_s3(*fault, **options)).items():
            monkeypatch.setenv(name, value)

    with ExitStack() as servers:
        yield start


@pytest.mark.parametrize(("fault", "metadata"), [("lost", True), ("lost", False), ("busy", True)])
def test_a_put_that_had_to_be_sent_again_counts_as_made(store, serve, fault, metadata):
    serve(fault, metadata=metadata)
    with af.open_sync_runtime(store) as runtime:
        run = runtime.run(flow, {"text": "private"})
        archived = runtime.archive("s3://bucket/old", drop=True, by="ops")
        erased = runtime.erase(run_id=run.id, archive="s3://bucket/old", by="ops")
    assert (archived.runs, archived.batches, archived.dropped) == (1, 1, 1)
    assert erased.runs == (run.id,)
    assert af.audit_archive("s3://bucket/old", anchor=archived.head).problems == ()


def test_the_same_bytes_from_another_put_are_not_taken_for_ours(serve):
    serve("lost")
    bucket = bucket_at("s3://bucket/p")
    assert [bucket.create("name", data) for data in (b"a", b"a", b"b")] == [True, False, False]
    assert [bucket.exchange("name", b"a", new) for new in (b"b", b"c")] == [True, False]
    assert bucket.read("name") == b"b"


def test_no_credential_in_a_location_is_recorded_or_reported(store, serve):
    serve()
    with af.open_sync_runtime(store) as runtime:
        runtime.run(flow, {"text": "private"})
        archived = runtime.archive("s3://me:hunter/2@bucket/p?token=hunter3", drop=True, by="ops")
        assert archived.location == "s3://bucket/p"
        assert runtime.erase(everything=True, by="ops").archives == ("s3://bucket/p",)
        assert "hunter" not in str(runtime.sql("FROM events").rows)
        with pytest.raises(af.Refusal, check=lambda refusal: "hunter" not in str(refusal)):
            runtime.archive("gs://me:hunter2@bucket/p")

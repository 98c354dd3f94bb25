"""Payloads on a real S3 server."""

import pytest

import affidavit as af
from affidavit.buckets import bucket_at
from affidavit.testing import check_payload_store

pytestmark = [pytest.mark.anyio, pytest.mark.fleet]


@pytest.fixture
def anyio_backend():
    return "trio"


def echo():
    flow = af.Flow("echo")
    flow.step(lambda text: text + "!", id="said")
    return flow


def test_it_passes_the_conformance_suite(s3_url):
    check_payload_store(lambda: af.S3PayloadStore(s3_url))


def test_a_put_is_conditional(s3_url):
    bucket = bucket_at(s3_url)
    assert [bucket.create("name", data) for data in (b"first", b"second")] == [True, False]
    assert bucket.read("name") == b"first"


async def test_a_swapped_object_is_refused_until_its_bytes_are_stored_again(store, s3_url):
    async with af.open_runtime(store, payload_store=af.S3PayloadStore(s3_url)) as runtime:
        run = await runtime.run(echo(), {"text": "pay 10"})
    bucket = bucket_at(s3_url)
    [name] = [name for name in bucket.names("") if bucket.read(name) == b'"pay 10!"']
    bucket.replace(name, b'"pay 99!"')
    async with af.open_runtime(store, payload_store=af.S3PayloadStore(s3_url)) as runtime:
        with pytest.raises(af.Refusal) as refused:
            await runtime.get(run.id)
        assert refused.value.code == "payload.corrupt"
        assert "no longer matches its hash" in (await runtime.audit()).problems[0]
        await runtime.run(echo(), {"text": "pay 10"})
        assert (await runtime.audit()).ok


async def test_an_erasure_leaves_other_stores_and_tenants_alone(tmp_path, s3_url):
    shared = af.S3PayloadStore(s3_url)
    async with (
        af.open_runtime(tmp_path / "a", payload_store=shared) as one,
        af.open_runtime(tmp_path / "b", payload_store=shared) as other,
    ):
        for runtime, tenant in ((one, "acme"), (one, "Acme"), (other, "acme")):
            await runtime.run(echo(), {"text": "same"}, tenant=tenant)
        await one.erase(everything=True, by="ops", tenant="acme")
        assert (await one.audit(tenant="Acme")).ok and (await other.audit(tenant="acme")).ok
    bucket = bucket_at(s3_url)
    assert [bucket.read(name) for name in bucket.names("")].count(b'"same!"') == 2


async def test_a_run_is_not_sealed_while_s3_is_down_and_resumes_with_nothing_lost(
    store, s3_url, s3_server
):
    paid = []

    @af.tool(effect="write")
    def pay(cents: int) -> str:
        paid.append(cents)
        s3_server.stop()
        return f"receipt for {cents}"

    flow = af.Flow("paying")
    flow.step(lambda: [pay(1), pay(2)], id="paid", tools=[pay])
    async with af.open_runtime(store, payload_store=af.S3PayloadStore(s3_url)) as runtime:
        try:
            run = await runtime.run(flow)
        finally:
            s3_server.stop()
            s3_server.start()
    assert (run.status, run.failure.code) == ("interrupted", "payload.unavailable")
    assert s3_url in run.failure.message
    async with af.open_runtime(store, payload_store=af.S3PayloadStore(s3_url)) as runtime:
        run = await runtime.resume(run.id, flow)
        assert (run.status, run.outputs) == (
            "accepted",
            {"paid": ["receipt for 1", "receipt for 2"]},
        )
        assert (paid, (await runtime.audit()).ok) == ([1, 2], True)
    bucket = bucket_at(s3_url)
    assert b'"receipt for 2"' in [bucket.read(name) for name in bucket.names("")]

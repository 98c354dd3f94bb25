import tempfile

import pytest

import affidavit as af
from tests.host.packets.flows import refund_flow
from tests.host.packets.forging import first_ref, rewritten, rezip, unzip

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize("anyio_backend", ["trio", "asyncio"])
async def test_a_packet_replays_as_its_store_would_and_sends_nothing(made, keys, scratch):
    sent = []
    same = await af.replay_packet(made.signed, refund_flow(made.notes, sent), key=keys.public)
    changed = await af.replay_packet(made.accepted, refund_flow(made.notes, sent, fee=1))
    assert (same.verdict, changed.verdict, sent) == ("acceptable", "unacceptable", [])
    assert not list(scratch.iterdir())


async def test_a_packet_that_fails_is_not_loaded_at_all(made, keys, out, scratch):
    members = unzip(made.accepted)
    members[f"payloads/{first_ref(members, 'call.receipt')[7:]}"] = b"[]"
    for path, key in ((rezip(out, members), None), (made.accepted, keys.public)):
        with pytest.raises(af.Refusal) as caught:
            await af.replay_packet(path, refund_flow(made.notes, []), key=key)
        assert caught.value.code == "packet.tampered"
    assert not list(scratch.iterdir())


async def test_a_contracts_finding_that_names_no_step_covers_none(made, out):
    def blanked(kind, body):
        if kind == "check.found" and body["rule"] == "evidence":
            body["targets"] = []

    assert not af.verify_packet(rezip(out, rewritten(unzip(made.accepted), blanked))).ok
    rezip(out, rewritten(unzip(made.rejected), blanked))
    assert (await af.replay_packet(out, refund_flow(made.notes, []))).verdict == "acceptable"


async def test_a_replays_report_that_is_some_other_payload_is_refused(made, out):
    members = unzip(made.accepted)
    receipt = first_ref(members, "call.receipt")

    def swapped(kind, body):
        if "report" in body:
            body["report"] = receipt

    async with af.open_packet(rezip(out, rewritten(members, swapped))) as (runtime, run_id):
        with pytest.raises(af.Refusal) as caught:
            await runtime.replays(run_id)
    assert caught.value.code == "value.malformed"
    assert made.replay in caught.value.message


async def test_an_open_run_cannot_go_on_from_its_packet(made):
    sent = []
    flow = refund_flow(made.notes, sent)
    async with af.open_packet(made.waiting) as (runtime, run_id):
        assert (await runtime.get(run_id)).status == "waiting"
        same = runtime.for_tenant("default")
        for attempt in (
            lambda: runtime.approve(run_id, by="ops"),
            lambda: runtime.resume(run_id, flow),
            lambda: runtime.fork(run_id, flow),
            lambda: runtime.run(flow, {"cents": 5}),
            lambda: same.resume(run_id, flow),
        ):
            with pytest.raises(af.Refusal) as caught:
                await attempt()
            assert caught.value.code == "packet.readonly"
        assert (await runtime.replay(run_id, flow)).verdict == "non_certifiable"
    assert sent == []


async def test_a_run_that_is_due_is_not_woken_in_its_packet(made, copy, out):
    sent = []
    flow = refund_flow(made.notes, sent)
    async with af.open_runtime(copy) as runtime:
        await runtime.approve("waiting", by="ops")
        await runtime.export("waiting", out)
    with pytest.raises(af.Refusal) as caught:
        async with af.open_packet(out, flows=[flow]) as (runtime, run_id):
            await runtime.wait(run_id)
    assert (caught.value.code, sent) == ("packet.readonly", [])


@pytest.mark.parametrize(("cites", "verdict"), [(False, "acceptable"), (True, "non_certifiable")])
async def test_a_replay_that_needs_another_run_blames_the_evidence(copy, out, cites, verdict):
    flow = af.Flow("later")

    @flow.step
    async def doubled(given: int, ctx: af.Context) -> int:
        await ctx.artifact(given, sources=["accepted~amount"] if cites else [])
        return 2 * given

    async with af.open_runtime(copy) as runtime:
        run = await runtime.run(flow, {"given": await runtime.artifact("accepted~amount")})
        assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
        await runtime.export(run.id, out)
    async with af.open_packet(out) as (runtime, run_id):
        assert (await runtime.replay(run_id, flow)).verdict == verdict
        assert (await runtime.replay_all(flow)).verdict == verdict
    lacks = af.verify_packet(out).contents.lacks
    assert lacks == ("the artifacts of other runs that it cited: accepted~amount",) * cites
    outside = [link.id for link in af.verify_packet(out).walk if link.kind == "outside"]
    assert outside == ["accepted~amount"]

"""Each gate refuses, and what the gates before it established is still there afterwards."""

import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


async def refusal_of(attempt):
    with pytest.raises(af.Refusal) as refused:
        await attempt
    return refused.value.gate, refused.value.code


async def kinds_of(runtime, run):
    return [event.kind async for event in runtime.follow(run.id)]


async def test_resolution_refuses_and_leaves_earlier_runs_as_they_were(runtime, shop):
    earlier = await runtime.run(shop.flow())
    refused = await refusal_of(runtime.run(shop.flow(), {"unheard_of": 1}))
    assert refused == ("resolution", "input.unknown")
    assert (await runtime.runs(), shop.paid) == ([earlier], [5])
    assert (await runtime.audit()).ok


async def test_authority_refuses_a_plan_that_still_resolves(store, shop):
    flow = shop.flow()
    async with af.open_runtime(store, grant=af.Grant(modes="plan")) as runtime:
        plan = await runtime.plan(flow)
        assert await refusal_of(runtime.run(flow)) == ("authority", "grant.mode")
        assert (await runtime.plan(flow), await runtime.runs(), shop.paid) == (plan, [], [])


async def test_finalization_refuses_missing_evidence_and_keeps_the_execution(runtime, shop):
    flow = shop.flow()
    flow.step(lambda payment: "trust me", id="source", kind="retrieval")
    run = await runtime.run(flow)
    assert (run.status, run.failure.owner) == ("non_certifiable", "index")
    trace = await runtime.trace(run.id)
    assert trace.run.fingerprint == (await runtime.plan(flow)).fingerprint
    assert trace.run.outputs == {"price": 5, "payment": "receipt", "source": "trust me"}
    assert [call.result for step in trace.steps for call in step.calls] == ["receipt"]
    assert (await runtime.audit()).ok


async def test_arbitration_rejects_and_keeps_the_finalized_trace(runtime, shop):
    flow = shop.check(shop.flow(required_checks="limit"), "limit", False, blocking=False)
    run = await runtime.run(flow)
    assert (run.status, run.failure.code) == ("rejected", "check.failed")
    assert run.fingerprint == (await runtime.plan(flow)).fingerprint
    assert run.outputs == {"price": 5, "payment": "receipt"}
    assert (await kinds_of(runtime, run))[-2:] == ["run.finalized", "run.sealed"]
    assert all(finding.passed for finding in run.findings if finding.engine == "builtin")
    assert (await runtime.audit()).ok


async def test_persistence_refuses_a_lost_payload_and_keeps_the_verdict(store, tmp_path, shop):
    flow, blobs = shop.flow(), af.FolderPayloadStore(tmp_path / "blobs")
    flow.step(lambda: "a report", id="report")
    async with af.open_runtime(store, payload_store=blobs) as runtime:
        run = await runtime.run(flow)
        events = [event async for event in runtime.follow(run.id)]
        report = await runtime.artifact(f"{run.id}~report")
    [part] = (tmp_path / "blobs").iterdir()
    blobs.for_store(part.name).delete("default", [report.content_hash])
    async with af.open_runtime(store, payload_store=blobs) as runtime:
        assert await refusal_of(runtime.artifact(report.id)) == ("persistence", "payload.corrupt")
        assert [event async for event in runtime.follow(run.id)] == events
        assert events[-1].body["status"] == "accepted"
        assert (await runtime.artifact(f"{run.id}~payment")).payload == "receipt"
        assert not (await runtime.audit()).ok


async def test_replay_refuses_a_changed_write_and_keeps_the_accepted_run(runtime, shop):
    run = await runtime.run(shop.flow())
    changed = af.Flow("shop", version="1")
    changed.step(lambda: 5, id="price")

    @changed.step(tools=[shop.pay])
    async def payment(price: int) -> str:
        return await shop.pay(price + 1)

    assert (await runtime.replay(run.id, changed)).verdict == "unacceptable"
    assert await refusal_of(runtime.replay(run.id, changed, fresh=["pay"])) == (
        "replay",
        "replay.write",
    )
    assert (await runtime.get(run.id), run.status, shop.paid) == (run, "accepted", [5])
    assert (await runtime.audit()).ok

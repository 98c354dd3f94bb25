import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


def unsafe(*drops):
    return {"mode": "unsafe", "reason": "the outage", "drops": drops}


async def test_only_the_named_guarantee_is_dropped(runtime, paying, pay, paid):
    flows = {
        "approvals": paying(),
        "budgets": paying(budget=af.Budget(calls=0)),
        "checks": paying(policy=af.Policy(arbitration="quorum", required_checks="never")),
        "guards": paying(),
    }
    flows["checks"].check(lambda cents=5: False, name="never")
    flows["guards"].guard(lambda call, calls: False, tools=[pay], name="never")
    for guarantee, flow in flows.items():
        inputs = {"cents": 500 if guarantee == "approvals" else 5}
        await runtime.run(flow, inputs, **unsafe(*(set(flows) - {guarantee})))
        assert paid == [], guarantee
        run = await runtime.run(flow, inputs, **unsafe(guarantee))
        assert (run.status, run.failure) == ("non_certifiable", None), guarantee
        assert paid.pop() == inputs["cents"]
        assert run.reason.startswith("UNSAFE")
        assert guarantee in run.warnings[0] and "the outage" in run.warnings[0]


async def test_an_escalation_holds_the_write_unless_checks_are_dropped(runtime, paying, paid):
    flow = paying()
    flow.check(lambda: af.Finding(False, "unusual", escalate=True), name="usual")
    run = await runtime.run(flow, **unsafe("budgets"))
    assert (run.status, paid) == ("waiting", [])
    await runtime.approve(run.id, by="ops")
    assert ((await runtime.resume(run.id, flow)).status, paid) == ("non_certifiable", [5])


async def test_an_unsafe_run_never_passes_for_a_live_one(store, paying, paid):
    flow, inputs = paying(), {"cents": 500}

    async def code_of(attempt):
        with pytest.raises(af.Refusal) as refused:
            await attempt
        return refused.value.code

    async with af.open_runtime(store) as runtime:
        await runtime.run(flow, inputs, run_id="u", **unsafe("budgets"))
        await runtime.approve("u", by="ops")
        assert await code_of(runtime.run(flow, inputs, run_id="u")) == "run.conflict"
        wider = unsafe("budgets", "guards")
        assert await code_of(runtime.run(flow, inputs, run_id="u", **wider)) == "run.conflict"
        assert await code_of(runtime.fork("u", flow)) == "run.conflict"
    async with af.open_runtime(store, grant=af.Grant(modes="live")) as runtime:
        assert await code_of(runtime.resume("u", flow)) == "grant.mode"
        assert await code_of(runtime.run(flow, **unsafe("guards"))) == "grant.mode"
        assert paid == []
    async with af.open_runtime(store) as runtime:
        run = await runtime.resume("u", flow)
        assert (run.mode, run.status, paid) == ("unsafe", "non_certifiable", [500])
        assert (await runtime.replay("u", flow)).verdict == "non_certifiable"
        await runtime.erase(run_id="u", by="ops")
        assert (await runtime.get("u")).warnings[0].startswith("UNSAFE")


async def test_a_write_of_unknown_outcome_is_not_repeated_whatever_is_dropped(runtime):
    sent = []

    @af.tool(effect="write")
    async def post() -> None:
        sent.append(1)
        raise ConnectionError

    flow = af.Flow("posting")

    @flow.step(tools=[post], retry=3)
    async def posting() -> None:
        await post()

    run = await runtime.run(flow, **unsafe(*af.Guarantee))
    run = await runtime.resume(run.id, flow)
    assert ([request.kind for request in run.waiting_on], sent) == (["unknown_outcome"], [1])

import anyio
import pytest

import affidavit as af

pytestmark = pytest.mark.anyio

LENIENT = af.Policy(advisory_checks="limit")


async def test_a_judgment_is_a_new_record_that_changes_nothing(runtime, shop):
    flow = shop.judge(shop.flow(), "no", blocking=False)
    run = await runtime.run(flow)
    judgment = await runtime.rejudge(run.id, af.Policy(required_checks="judge"), by="ops")
    assert (judgment.recorded_status, judgment.status) == ("accepted", "rejected")
    assert judgment.policy != (await runtime.rejudge(run.id, af.Policy())).policy
    assert await runtime.runs() == [run]
    assert await runtime.find("last") == run.id
    record = await runtime.get(judgment.id)
    assert (record.mode, record.parent, record.status) == ("judgment", run.id, "non_certifiable")
    assert (await runtime.replay(judgment.id, flow)).verdict == "non_certifiable"
    assert (await runtime.audit()).ok
    assert (shop.asked, shop.paid) == (["no"], [5])


async def test_a_lenient_policy_accepts_only_work_that_was_done(runtime, shop):
    stopped_early = await runtime.run(shop.check(shop.flow(), "limit", False))
    judgment = await runtime.rejudge(stopped_early.id, LENIENT)
    assert (judgment.status, judgment.failure.code) == ("non_certifiable", "trace.incomplete")
    flow = shop.flow()
    flow.check(lambda payment: False, name="limit")
    finished = await runtime.run(flow)
    assert finished.status == "rejected"
    assert (await runtime.rejudge(finished.id, LENIENT)).status == "accepted"


async def test_a_new_policy_holds_the_run_to_its_effects_and_coverage(runtime, shop):
    flow = shop.check(shop.flow(), "limit", True)
    run = await runtime.run(flow)
    for source in (run, await runtime.fork(run.id, flow)):
        for policy, status, code in (
            (af.Policy(effects="read"), "rejected", "policy.effect"),
            (af.Policy(coverage=0.6), "non_certifiable", "policy.coverage"),
            (af.Policy(checked_steps="payment"), "non_certifiable", "policy.coverage"),
            (af.Policy(required_checks="other"), "non_certifiable", "trace.incomplete"),
        ):
            judgment = await runtime.rejudge(source.id, policy)
            assert (judgment.status, judgment.failure.code) == (status, code)


async def test_only_a_sealed_run_of_this_tenant_is_judged(runtime, shop):
    waiting = await runtime.run(shop.check(shop.flow(), "odd", af.Finding(False, escalate=True)))
    run = await runtime.run(shop.flow())
    judgment = await runtime.rejudge(run.id, LENIENT)
    for run_id, tenant, code in (
        (waiting.id, None, "run.conflict"),
        (judgment.id, None, "run.conflict"),
        (run.id, "other", "run.unknown"),
    ):
        with pytest.raises(af.Refusal) as refused:
            await runtime.rejudge(run_id, LENIENT, tenant=tenant)
        assert refused.value.code == code


async def test_no_policy_accepts_a_run_that_was_not_live_or_was_erased(runtime, shop):
    runs = [
        await runtime.run(shop.flow(), mode="dry-run"),
        await runtime.run(shop.flow(), mode="unsafe", reason="drill", drops="guards"),
        await runtime.run(shop.flow()),
    ]
    for run in runs[:2]:
        assert (await runtime.rejudge(run.id, LENIENT)).status == "non_certifiable"
    await runtime.erase(everything=True, by="ops")
    assert (await runtime.rejudge(runs[2].id, LENIENT)).status == "non_certifiable"


async def test_waiving_the_first_stop_uncovers_a_later_entropy_violation(runtime):
    policy = af.Policy(required_checks="limit", arbitration="first_failure")
    flow = af.Flow("late", policy=policy, determinism="strict")
    began, stopped = anyio.Event(), anyio.Event()

    @flow.check(blocking=False)
    async def limit() -> bool:
        await began.wait()
        return False

    @flow.step
    async def stamp(ctx: af.Context) -> str:
        began.set()
        with anyio.CancelScope(shield=True):
            await stopped.wait()
        return ctx.now().isoformat()

    run = await runtime.start(flow)
    async for event in runtime.follow(run.id):
        if "stopped" in event.kind:
            stopped.set()
    assert (await runtime.get(run.id)).failure.code == "check.failed"
    assert (await runtime.rejudge(run.id, LENIENT)).status != "accepted"

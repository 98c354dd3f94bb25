import pytest

import affidavit as af

pytestmark = pytest.mark.anyio

CRASH = ValueError("no verdict")
DOUBT = af.Finding(False, "unusual", escalate=True)
QUORUM = {"arbitration": "quorum"}

# A policy, the verdicts of non-blocking checks (text is what a judge says), and the status.
CASES = [
    ({}, [True, False], "accepted"),
    ({}, [True, CRASH], "non_certifiable"),
    ({}, [DOUBT], "waiting"),
    ({}, [DOUBT, CRASH], "non_certifiable"),
    ({}, [af.Finding(True, escalate=True)], "non_certifiable"),
    ({"required_checks": "c1"}, [True, False], "rejected"),
    ({"required_checks": "c0"}, [False, DOUBT, CRASH], "rejected"),
    ({"required_checks": "c0", "advisory_checks": "c0"}, [False], "rejected"),
    ({"advisory_checks": "c0"}, [CRASH], "non_certifiable"),
    ({"arbitration": "first_failure"}, [True, False], "rejected"),
    ({"arbitration": "first_failure", "advisory_checks": "c1"}, [True, False], "accepted"),
    ({"arbitration": "first_failure", "on_failure": "escalate"}, [False], "rejected"),
    ({"arbitration": "first_failure", "on_failure": "escalate"}, ["no"], "waiting"),
    (QUORUM, [True, True, False], "accepted"),
    (QUORUM, [True, False], "rejected"),
    (QUORUM, ["yes", "yes", "no"], "accepted"),
    (QUORUM, ["yes", "yes", False], "rejected"),
    (QUORUM, [True, CRASH], "non_certifiable"),
    (QUORUM, [False, False, CRASH], "rejected"),
    (QUORUM | {"quorum": 3}, [True, True, False], "rejected"),
    (QUORUM | {"on_failure": "escalate"}, [True, False], "waiting"),
]


def voting(shop, policy, verdicts):
    flow = shop.flow(**policy)
    for number, verdict in enumerate(verdicts):
        if isinstance(verdict, str):
            shop.judge(flow, verdict, f"c{number}", blocking=False)
        else:
            shop.check(flow, f"c{number}", verdict, blocking=False)
    return flow


async def test_each_policy_gives_its_status_live_and_when_judging_again(runtime, shop):
    for policy, verdicts, status in CASES:
        flow = voting(shop, policy, verdicts)
        run = await runtime.run(flow)
        assert run.status == status, (policy, verdicts, run.reason)
        if run.status in ("accepted", "rejected") and CRASH not in verdicts:
            report = await runtime.replay(run.id, flow)
            assert report.verdict == "acceptable", (policy, verdicts, report)
        if DOUBT not in verdicts:
            lenient = await runtime.run(voting(shop, {}, verdicts))
            judgment = await runtime.rejudge(lenient.id, af.Policy(**policy))
            assert judgment.status == status, (policy, verdicts)


async def test_no_quorum_outvotes_a_blocking_failure(runtime, shop):
    flow = shop.check(voting(shop, QUORUM | {"quorum": 1}, [True, True]), "limit", False)
    assert ((await runtime.run(flow)).status, shop.paid) == ("rejected", [])


async def test_a_policy_that_the_flow_cannot_meet_is_refused_before_it_runs(runtime, shop):
    for policy in ({"coverage": 1}, QUORUM | {"quorum": 2}):
        with pytest.raises(af.Refusal) as refused:
            await runtime.run(shop.check(shop.flow(**policy), "limit", True))
        assert refused.value.code == "policy.coverage"
    assert await runtime.runs() == []


async def test_an_escalation_holds_the_write_until_a_person_lets_it_pass(store, shop):
    flow = shop.judge(shop.flow(on_failure="escalate"), "no")
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        [request] = run.waiting_on
        assert request.kind == "escalation"
        assert request.arguments == {"rule": "judge", "reason": "it said no"}
    async with af.open_runtime(store) as runtime:
        assert (await runtime.resume(run.id, flow)).waiting_on == (request,)
        assert shop.paid == []
        await runtime.approve(run.id, by="ops")
        run = await runtime.resume(run.id, flow)
        assert (run.status, run.findings[0].result) == ("accepted", "failed")
        assert any("'ops' let 'judge' pass" in warning for warning in run.warnings)
        assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert (shop.asked, shop.paid) == (["no"], [5])


async def test_a_denied_escalation_rejects_under_any_later_policy(runtime, shop):
    run = await runtime.run(shop.check(shop.flow(), "usual", DOUBT))
    run = await runtime.deny(run.id, by="ops", reason="fraud")
    assert (run.status, run.failure.code, shop.paid) == ("rejected", "escalation.denied", [])
    assert (await runtime.rejudge(run.id, af.Policy(advisory_checks="usual"))).status == "rejected"


async def test_each_escalation_needs_its_own_answer(runtime, shop):
    flow = shop.check(shop.check(shop.flow(), "one", DOUBT), "two", DOUBT)
    run = await runtime.run(flow)
    first, second = run.waiting_on
    await runtime.approve(run.id, by="ops", request=first.id)
    assert ((await runtime.resume(run.id, flow)).waiting_on, shop.paid) == ((second,), [])


async def test_a_fork_inherits_no_decision_on_an_escalation(runtime, shop):
    flow = shop.check(shop.flow(), "usual", DOUBT)
    run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops")
    assert ((await runtime.fork(run.id, flow)).status, shop.paid) == ("waiting", [])


async def test_a_missed_quorum_is_put_to_a_person_once_the_steps_have_run(runtime, shop):
    flow = voting(shop, QUORUM | {"on_failure": "escalate"}, [True, False])
    run = await runtime.run(flow)
    assert run.waiting_on[0].arguments["rule"] == "policy/quorum"
    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, shop.paid) == ("accepted", [5])
    assert len({(finding.rule, finding.targets) for finding in run.findings}) == len(run.findings)
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


@pytest.mark.parametrize("blocking", [True, False])
async def test_a_childs_escalation_is_answered_in_its_parent(runtime, shop, blocking):
    child, parent = shop.check(shop.flow(), "usual", DOUBT, blocking=blocking), af.Flow("parent")

    @parent.step(tools=[shop.pay])
    async def delegate(ctx: af.Context) -> str:
        return str((await ctx.run(child)).status)

    run = await runtime.run(parent)
    assert [request.arguments["reason"] for request in run.waiting_on] == ["unusual"]
    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, parent)
    assert (run.status, run.outputs, shop.paid) == ("accepted", {"delegate": "accepted"}, [5])
    assert any("'ops' let 'usual' pass" in warning for warning in run.warnings)
    assert (await runtime.replay(run.id, parent)).verdict == "acceptable"

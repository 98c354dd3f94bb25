"""A finding names the calls that it is about."""

import copy
import json

import pytest

import affidavit as af
from tests.host.runtime.experiments import desk

pytestmark = pytest.mark.anyio


def paying(amounts=(5, 900, 5, 700)):
    @af.tool(effect="write")
    async def pay(cents: int) -> str:
        return "paid"

    flow = af.Flow("paying")

    @flow.step(tools=[pay])
    async def payment() -> None:
        for cents in amounts:
            try:
                await pay(cents)
            except af.Denied:
                continue

    return flow, pay


def small(payment: af.Calls) -> af.Finding:
    large = [call for call in payment if call.arguments["cents"] > 100]
    return af.Finding(not large, calls=large)


def own(run):
    return [finding for finding in run.findings if finding.engine != "builtin"]


async def named(runtime, run_id, finding=None):
    """The amounts of the calls that the finding names, which must all be in the run's trace."""
    trace = await runtime.trace(run_id)
    cents = {call.id: call.arguments.get("cents") for step in trace.steps for call in step.calls}
    return [cents[call] for call in (own(trace.run)[0] if finding is None else finding).calls]


async def test_a_checks_calls_are_kept_by_its_run_a_replay_a_fork_and_a_packet(runtime, tmp_path):
    flow, _ = paying()
    flow.check(small)
    run = await runtime.run(flow)
    assert run.status == "rejected" and run.verdict is None
    assert await named(runtime, run.id, own(run)[0]) == [900, 700]

    replay = await runtime.get((await runtime.replay(run.id, flow)).id)
    assert replay.verdict == "acceptable"
    for other in (replay, await runtime.fork(run.id, flow)):
        assert await named(runtime, other.id) == [900, 700]

    await runtime.export(run.id, tmp_path / "packet.zip")
    walk = {link.id: link for link in af.verify_packet(tmp_path / "packet.zip").walk}
    calls = [each for each in walk["finding:1"].rests_on if walk[each].kind == "call"]
    assert calls == [f"call:{call}" for call in own(run)[0].calls]


async def test_a_finding_with_no_calls_is_stored_without_the_field(runtime):
    flow, _ = paying([5])
    flow.check(small)
    run = await runtime.run(flow)
    found = [event.body async for event in runtime.follow(run.id) if event.kind == "check.found"]
    assert len(found) == 4 and "calls" not in json.dumps(found)


async def test_a_judge_names_calls_by_their_ids_each_once(runtime):
    @af.tool(effect="model")
    async def worst(amounts: list) -> int:
        return amounts.index(max(amounts))

    flow, _ = paying()

    @flow.check(tools=[worst])
    async def fair(payment: af.Calls) -> af.Finding:
        call = payment[await worst([call.arguments["cents"] for call in payment])]
        return af.Finding(False, calls=[call.id, call])

    assert await named(runtime, (await runtime.run(flow)).id) == [900]


async def test_a_child_and_its_parent_both_name_the_childs_calls(runtime):
    (child, pay), flow = paying(), af.Flow("outer")
    child.check(small)

    @flow.step(tools=[pay])
    async def payment(ctx: af.Context) -> list:
        return list(own(await ctx.run(child))[0].calls)

    flow.check(small)
    run = await runtime.run(flow)
    (inner,) = (await runtime.trace(run.id)).children
    assert tuple(run.outputs["payment"]) == own(inner)[0].calls == own(run)[0].calls
    assert await named(runtime, inner.id) == [900, 700]
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


async def test_a_guard_names_the_call_that_it_refuses_and_then_any_others(runtime):
    flow, pay = paying()

    @flow.guard(tools=[pay])
    def capped(call: af.Call, earlier: af.Calls):
        cents = call.arguments["cents"]
        return af.Finding(False, calls=[*earlier, call]) if cents == 700 else cents < 100

    run = await runtime.run(flow)
    assert [await named(runtime, run.id, each) for each in own(run)] == [[900], [700, 5, 5]]


async def test_a_guard_that_crashes_names_no_call_since_none_is_recorded(runtime):
    flow, pay = paying()
    flow.guard(tools=[pay], name="broken")(lambda call, earlier: 1 / 0)
    run = await runtime.run(flow)
    assert [(each.result, each.calls) for each in own(run)] == [("error", ())]


async def test_on_observed_work_a_check_and_a_guard_name_their_calls(runtime):
    flow, pay = paying()
    flow.check(small, blocking=False)
    flow.guard(tools=[pay], name="capped")(lambda call, earlier: call.arguments["cents"] < 100)
    calls = [af.ObservedCall("pay", {"cents": cents}, result="paid") for cents in (5, 900, 700)]
    steps = [af.ObservedStep("payment", output=None, calls=calls)]
    run = await runtime.observe(af.Observation(steps), flow)
    found = {each.rule: await named(runtime, run.id, each) for each in own(run)}
    assert found == {"small": [900, 700], "capped": [900]}


async def test_in_an_experiment_a_finding_names_the_samples_own_call(runtime):
    def modest(agent: af.Calls) -> af.Finding:
        large = [call for call in agent if call.arguments.get("amount", 0) > 50]
        return af.Finding(not large, calls=large)

    await desk.Desk(desk.pay(90)).run(runtime)
    tried = await desk.Desk(desk.pay(90), prompt="new", check=modest).tried(runtime)
    trace = await runtime.trace(tried.samples[0].id)
    (paid,) = [call for call in trace.steps[0].calls if call.tool == "pay"]
    assert own(trace.run)[0].calls == (paid.id,) and paid.arguments["amount"] == 90


@pytest.mark.parametrize(
    ("choose", "said"),
    [
        (lambda calls: "f" * 32, f"names the call '{'f' * 32}', which is not among the calls"),
        (lambda calls: [copy.copy(calls[0])], "an af.Call that it made or copied"),
        (lambda calls: [0], "must be af.Calls or their ids, not int"),
    ],
)
async def test_a_finding_that_names_a_call_it_was_not_given_is_no_verdict(runtime, choose, said):
    flow, _ = paying()

    @flow.check
    def lenient(payment: af.Calls) -> af.Finding:
        return af.Finding(True, calls=choose(payment))

    run = await runtime.run(flow)
    (finding,) = own(run)
    assert (run.status, finding.result, finding.calls) == ("non_certifiable", "error", ())
    assert said in finding.reason


def test_a_check_can_be_tried_on_calls_made_by_hand():
    call = af.Call(tool="pay", effect="write", arguments={"cents": 900})
    assert not small(af.Calls([call])) and call.id == ""

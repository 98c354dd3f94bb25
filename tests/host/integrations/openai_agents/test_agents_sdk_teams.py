"""Handoffs, agents as tools and guardrails, and what is refused among them."""

import asyncio

import agents
import pytest
from agents import Agent, GuardrailFunctionOutput, Runner, function_tool, handoff
from agents.tool_context import ToolContext

import affidavit as af
from affidavit.integrations.openai_agents import Governance
from tests.host.integrations.openai_agents.agent_flows import WAYS, finished, flow_of
from tests.host.integrations.openai_agents.scripted_openai import asks
from tests.host.integrations.runs import accepted, assert_replays, calls_of
from tests.waiting import until

pytestmark = pytest.mark.anyio


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @function_tool
    def refund(cents: int) -> str:
        paid.append(cents)
        return "paid"

    return refund


@pytest.mark.parametrize("way", WAYS)
async def test_handoffs_in_a_cycle_are_governed(runtime, provider, refund, paid, way):
    triage, billing = Agent("triage"), Agent("billing", tools=[refund])
    triage.handoffs, billing.handoffs = [billing], [handoff(triage, tool_name_override="back")]
    before = [dict(vars(agent)) for agent in (triage, billing)]
    governance = Governance(tools={"refund": {"approval": True}})
    flow = flow_of(governance, governance.agent(triage), way, returns="history")
    provider.script += [asks("transfer_to_billing"), asks("back"), asks("transfer_to_billing")]
    provider.script += [asks("refund", cents=5)]

    run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    await assert_replays(runtime, run, flow)
    assert (run.status, paid, len(provider.requests)) == ("accepted", [5], 5)
    assert [vars(agent) for agent in (triage, billing)] == before
    assert billing.tools[0] is refund


@pytest.mark.parametrize("on_stream", [None, lambda event: None])
@pytest.mark.parametrize("approved", [True, False])
async def test_an_agent_as_a_tool_makes_the_steps_own_calls(
    runtime, provider, refund, paid, approved, on_stream
):
    billing = Agent("billing", tools=[refund]).as_tool("billing", "Pays", on_stream=on_stream)
    governance = Governance(tools={"refund": {"approval": True}})
    flow = flow_of(governance, governance.agent(Agent("clerk", tools=[billing])))
    provider.script += [asks("billing", input="Pay 5"), asks("refund", cents=5), "It is paid"]

    run = await runtime.run(flow)
    await (runtime.approve if approved else runtime.deny)(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    if approved:
        assert (run.status, paid, provider.told) == ("accepted", [5], ["It is paid"])
        await assert_replays(runtime, run, flow)
    else:
        assert (run.status, paid, len(provider.requests)) == ("rejected", [], 2)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("stop", ["waiting", "failed"])
async def test_no_handler_around_a_call_sees_a_stop(runtime, provider, way, stop):
    handled = []
    handling = {"failure_error_function": lambda ctx, error: handled.append(error) or "failed"}

    @af.tool(effect="write", approval=stop == "waiting")
    async def pay() -> None: ...

    @function_tool(**handling)
    async def settle() -> None:
        await pay()

    governance = Governance(tools={"settle": "inline"})
    billing = Agent("billing", tools=[settle]).as_tool("billing", "Pays", **handling)
    agent = governance.agent(Agent("clerk", tools=[billing]))
    budget = af.Budget(calls=2) if stop == "failed" else None
    provider.script += [asks("billing", input="Pay"), asks("settle")]
    run = await runtime.run(flow_of(governance, agent, way, also=[pay], budget=budget))
    assert (run.status, handled, len(provider.requests)) == (stop, [], 2)


async def test_a_handoffs_error_handler_never_sees_a_denial(runtime, provider):
    @af.tool(effect="write", approval=True)
    async def escalate() -> None: ...

    async def on_handoff(ctx):
        await escalate()

    handing = handoff(Agent("boss"), on_handoff=on_handoff, failure_error_function=lambda *_: "no")
    governance, flow = Governance(), af.Flow("support")
    agent = governance.agent(Agent("clerk", handoffs=[handing]))

    @flow.step(tools=[governance, escalate])
    async def answer() -> str:
        return (await Runner.run(agent, "Hello")).final_output

    provider.script += [asks("transfer_to_boss")]
    run = await runtime.run(flow)
    await runtime.deny(run.id, by="ops")
    assert (await runtime.resume(run.id, flow)).status == "rejected"


def guarded_by(judge, *, parallel=False):
    async def judged(ctx, agent, text):
        verdict = (await Runner.run(judge, text)).final_output
        return GuardrailFunctionOutput(verdict, tripwire_triggered=verdict == "bad")

    return Agent(
        "clerk",
        input_guardrails=[agents.InputGuardrail(judged, run_in_parallel=parallel)],
        output_guardrails=[agents.OutputGuardrail(judged)],
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("parallel", [True, False])
async def test_a_guardrails_agent_is_recorded(runtime, provider, way, parallel):
    governance = Governance()
    judge = governance.agent(Agent("judge", instructions="Judge"))
    flow = flow_of(governance, governance.agent(guarded_by(judge, parallel=parallel)), way)
    run = await accepted(runtime, flow)
    await assert_replays(runtime, run, flow)
    assert len(await calls_of(runtime, run)) == len(provider.requests) == 3


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("parallel", [True, False])
async def test_a_tripwire_reaches_the_step_on_every_pass(runtime, provider, way, parallel):
    governance, flow = Governance(), af.Flow("support")
    judge = governance.agent(Agent("judge", instructions="Judge"))
    agent = governance.agent(guarded_by(judge, parallel=parallel))

    @flow.step(tools=[governance])
    async def answer() -> str:
        with pytest.raises(agents.InputGuardrailTripwireTriggered) as caught:
            await finished(agent, way)
        return caught.value.guardrail_result.output.output_info

    provider.script += ["bad", "bad"]
    run = await accepted(runtime, flow)
    assert run.outputs == {"answer": "bad"}
    await assert_replays(runtime, run, flow)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "slip", ["original", "clone", "later tool", "later handoff", "own handoff", "guardrail"]
)
async def test_nothing_ungoverned_runs_in_the_step(runtime, provider, refund, paid, slip, way):
    governance, stray = Governance(), Agent("stray", instructions="Stray", tools=[refund])

    async def to_stray(ctx, arguments):
        return stray

    own = agents.Handoff("transfer_to_stray", "", {}, to_stray, "stray")
    original = guarded_by(stray) if slip == "guardrail" else Agent("clerk")
    original.handoffs += [own] * (slip == "own handoff")
    agent = governance.agent(original)
    agent.tools += [refund] * (slip == "later tool")
    agent.handoffs += [stray] * (slip == "later handoff")
    agent = {"original": original, "clone": agent.clone()}.get(slip, agent)
    provider.script += [asks("transfer_to_stray"), asks("refund", cents=5)]

    run = await runtime.run(flow_of(governance, agent, way))
    assert (run.status, paid, len(provider.requests)) == ("failed", [], int("handoff" in slip))
    assert "isn't governed" in run.failure.message


async def test_nor_does_a_model_or_tool_that_the_step_calls_itself(runtime, provider, refund, paid):
    flow, model = af.Flow("support"), agents.OpenAIResponsesModel("mine", provider.client())
    context = ToolContext(None, tool_name="refund", tool_call_id="1", tool_arguments="")
    asked = None, "Hello", agents.ModelSettings(), [], None, [], agents.ModelTracing.DISABLED

    @flow.step(tools=[Governance()])
    async def answer() -> list[str]:
        with pytest.raises(af.Refusal) as of_the_tool:
            await refund.on_invoke_tool(context, '{"cents": 5}')
        with pytest.raises(af.Refusal) as of_the_model:
            await model.get_response(*asked)
        return [of_the_tool.value.code, of_the_model.value.code]

    assert (await runtime.run(flow)).outputs == {"answer": ["call.ungoverned"] * 2}
    assert (paid, provider.requests) == ([], [])


async def test_a_clone_can_be_governed_again_with_one_call_for_a_tool(runtime, provider, refund):
    governance = Governance()
    clone = governance.agent(Agent("clerk", tools=[refund])).clone(instructions="Be kind")
    provider.script += [asks("refund", cents=5)]
    run = await accepted(runtime, flow_of(governance, governance.agent(clone)))
    assert [call.effect for call in await calls_of(runtime, run)] == ["model", "write", "model"]


async def test_elsewhere_an_ungoverned_agent_runs_as_before(runtime, provider, refund, paid):
    agent, flow = Agent("clerk", tools=[refund]), af.Flow("support")

    @af.tool(effect="write")
    async def delegate() -> str:
        return (await Runner.run(agent, "Hello")).final_output

    @flow.step(tools=[Governance(), delegate])
    async def in_a_tool() -> str:
        return await delegate()

    @flow.step
    async def in_another_step(in_a_tool: str) -> str:
        return (await Runner.run(agent, "Hello")).final_output

    provider.script += [asks("refund", cents=5), "Done"] * 3
    await accepted(runtime, flow)
    await Runner.run(agent, "Hello")
    assert paid == [5, 5, 5]


async def test_a_governed_agent_runs_only_in_a_step(provider):
    with pytest.raises(af.Refusal, match="governed agent 'clerk'"):
        await Runner.run(Governance().agent(Agent("clerk")), "Hello")
    assert provider.requests == []


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("approval", [True, False])
@pytest.mark.parametrize("verdict", ["trips", "raises", "passes"])
async def test_a_write_waits_for_a_parallel_input_guardrail(
    runtime, provider, refund, paid, way, approval, verdict
):
    @agents.input_guardrail
    async def slow(ctx, agent, text):
        await until(lambda: ctx.usage.requests)
        await asyncio.sleep(0.1)  # The chance to go ahead, which the write may not take.
        if verdict == "raises":
            raise LookupError("no verdict")
        return GuardrailFunctionOutput(None, tripwire_triggered=verdict == "trips")

    governance = Governance(tools={"refund": {"approval": approval}})
    agent = governance.agent(Agent("clerk", tools=[refund], input_guardrails=[slow]))
    flow = flow_of(governance, agent, way)
    provider.script += [asks("refund", cents=5)]
    run = await runtime.run(flow)
    if verdict != "passes":
        assert ("Tripwire" if verdict == "trips" else "no verdict") in run.failure.message
        assert ([call.effect for call in await calls_of(runtime, run)], paid) == (["model"], [])
        return
    if approval:
        await runtime.approve(run.id, by="ops")
        run = await runtime.resume(run.id, flow)
    assert (run.status, paid) == ("accepted", [5])
    await assert_replays(runtime, run, flow)

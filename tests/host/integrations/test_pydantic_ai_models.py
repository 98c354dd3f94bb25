import asyncio

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, RunContext
from pydantic_ai.capabilities import (
    AbstractCapability,
    durable_operation,
)
from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelMessage, ModelRequest
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel

import affidavit as af
from affidavit.integrations.pydantic_ai import Governance
from tests.host.integrations.runs import accepted, assert_replays, calls_of
from tests.host.integrations.scripted_agents import PRICES, Script, flow_of, governed_flow

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_a_stream_arrives_live_and_comes_back_the_same_from_the_record(runtime):
    heard, passes = asyncio.Event(), []

    async def speak(messages, info):
        yield "one "
        await heard.wait()
        yield "two"

    governance = Governance(prices=PRICES)
    model = FunctionModel(stream_function=speak, model_name="scripted")
    agent = Agent(model, capabilities=[governance], model_settings={"max_tokens": 10})
    flow = af.Flow("talk", budget=af.Budget(usd="1"))

    @flow.step(tools=[governance])
    async def talk():
        passes.append([])
        async with agent.run_stream("hi") as result:
            async for text in result.stream_text(delta=True, debounce_by=None):
                passes[-1].append(text)
                heard.set()
            return [await result.get_output(), result.usage.total_tokens]

    run = await accepted(runtime, flow)
    assert run.outputs["talk"] == ["one two", run.spent.tokens]
    heard.clear()
    await assert_replays(runtime, run, flow)
    assert passes == [["one ", "two"]] * 2


async def test_a_streamed_run_with_tools_and_typed_output_resumes(runtime):
    class Verdict(BaseModel):
        ok: bool

    @af.tool(effect="write", approval=True)
    async def refund(cents: int) -> str:
        return "ok"

    script = Script([("refund", {"cents": 5})], [("final_result", {"ok": True})])
    governance = Governance()
    agent = Agent(script.model, tools=[refund], output_type=Verdict, capabilities=[governance])
    flow = af.Flow("support")

    @flow.step(tools=[governance])
    async def answer():
        async with agent.run_stream("help") as result:
            return (await result.get_output()).ok

    run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, run.outputs, script.asked) == ("accepted", {"answer": True}, 2)


@pytest.mark.parametrize(
    ("name", "budget"),
    [("scripted", af.Budget(tokens=50)), ("unpriced", af.Budget(usd="100"))],
)
async def test_a_request_that_a_budget_cannot_cover_is_not_sent(runtime, name, budget):
    script = Script(name=name)
    run = await runtime.run(governed_flow(script, [], budget=budget))
    assert (run.status, script.asked) == ("failed", 0)
    assert run.failure.code.startswith("budget.")


async def test_a_model_chosen_for_one_run_and_each_fallback_is_governed(runtime):
    def overloaded(messages, info):
        raise ModelHTTPError(503, "first")

    script, governance = Script(), Governance(prices=PRICES)
    agent = Agent(Script().model, capabilities=[governance])
    model = FallbackModel(FunctionModel(overloaded, model_name="first"), script.model)
    flow = flow_of(agent, governance, model=model)
    run = await accepted(runtime, flow)
    calls = [(call.arguments["model"], call.status) for call in await calls_of(runtime, run)]
    assert calls == [("first", "failed"), ("scripted", "returned")]
    await assert_replays(runtime, run, flow)
    assert script.asked == 1


async def test_a_capabilitys_operation_pays_for_the_model_that_it_uses(runtime):
    class Summarise(AbstractCapability):
        id = "summary"

        @durable_operation("make")
        async def make(self, ctx: RunContext, messages: list[ModelMessage]) -> str:
            return (await model_request(ctx.model, messages)).text

        async def before_run(self, ctx):
            await self.make(ctx, [ModelRequest.user_text_prompt("sum up")])

    script = Script()
    flow = governed_flow(script, [], {"summary.make": "read"}, capabilities=[Summarise()])
    run = await accepted(runtime, flow)
    await assert_replays(runtime, run, flow)
    assert (run.spent.tokens, script.asked) == (240, 2)


async def test_a_timestamp_in_what_the_model_reads_is_a_difference(runtime):
    stamps = iter([1, 2])

    def clock() -> dict:
        return {"timestamp": next(stamps)}

    flow = governed_flow(Script([("clock", {})]), [clock], {"clock": "inline"})
    run = await accepted(runtime, flow)
    assert (await runtime.replay(run.id, flow)).verdict == "unacceptable"


async def test_a_governed_agent_refuses_to_run_outside_a_step():
    script = Script()
    with pytest.raises(af.Refusal) as refused:
        await Agent(script.model, capabilities=[Governance()]).run("help")
    assert (refused.value.code, script.asked) == ("call.outside_step", 0)


async def test_request_headers_are_not_recorded(runtime):
    settings = {"extra_headers": {"authorization": "Bearer hunter2"}, "temperature": 0.5}
    run = await accepted(runtime, governed_flow(Script(), [], model_settings=settings))
    [call] = await calls_of(runtime, run)
    assert call.arguments["options"]["settings"] == {"max_tokens": 100, "temperature": 0.5}

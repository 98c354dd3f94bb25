"""Wrapped models, and the requests other than a plain answer, are recorded and charged once."""

import asyncio

import openai
import pytest
from langchain_core.language_models import BaseChatModel
from pydantic import BaseModel
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.concurrency import ConcurrencyLimitedModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.instrumented import InstrumentedModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import RequestUsage

import affidavit as af
from affidavit.integrations import langgraph
from affidavit.integrations.pydantic_ai import Governance
from tests.host.integrations import scripted_graphs
from tests.host.integrations.clients.provider import INPUT, KEY, OUTPUT
from tests.host.integrations.runs import accepted, assert_replays, calls_of
from tests.host.integrations.scripted_agents import PRICES, Script, flow_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def replayed(runtime, work, governance):
    flow = af.Flow("work")
    flow.step(work, id="work", tools=[governance])
    run = await accepted(runtime, flow)
    await assert_replays(runtime, run, flow)
    return run


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: ConcurrencyLimitedModel(InstrumentedModel(model), 2),
        lambda model: WrapperModel(FallbackModel(model)),
    ],
    ids=["limited", "fallback"],
)
async def test_a_wrapped_model_is_metered_at_its_client(runtime, provider, wrap):
    inner = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(provider.url + "/v1", KEY))
    governance, model = Governance(), wrap(inner)
    wrapped = model.wrapped
    flow = flow_of(Agent(model, capabilities=[governance]), governance, af.Budget(usd="5"))
    run = await accepted(runtime, flow)
    await assert_replays(runtime, run, flow)
    assert (run.spent.tokens, len(await calls_of(runtime, run))) == (INPUT + OUTPUT, 1)
    assert model.wrapped is wrapped


async def test_counting_is_free_and_compacting_is_charged_and_neither_is_repeated(runtime):
    sent = []

    class Able(WrapperModel):
        async def count_tokens(self, *given):
            sent.append("count")
            return RequestUsage(input_tokens=7)

        async def compact_messages(self, request_context, *, instructions=None):
            sent.append(instructions)
            usage = RequestUsage(input_tokens=30, output_tokens=3)
            return ModelResponse(parts=[TextPart("short")], usage=usage)

    class Compact(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            model = request_context.model
            short = await model.compact_messages(request_context, instructions="be brief")
            assert short.text == "short"
            return request_context

    governance = Governance(prices=PRICES)
    agent = Agent(Able(Script().model), capabilities=[governance, Compact()])
    limits = UsageLimits(input_tokens_limit=1000, count_tokens_before_request=True)
    flow = flow_of(agent, governance, usage_limits=limits)
    run = await accepted(runtime, flow)
    await assert_replays(runtime, run, flow)
    assert (sent, run.spent.tokens) == (["be brief", "count"], 153)


async def test_a_def_step_can_stream(runtime):
    script, governance = Script(), Governance(prices=PRICES)
    agent = Agent(script.model, capabilities=[governance])

    async def talk():
        async with agent.run_stream("hi") as result:
            return await result.get_output()

    run = await replayed(runtime, lambda: asyncio.run(talk()), governance)
    assert (run.outputs["work"], script.asked) == ("told hi ", 1)


async def test_a_stream_that_the_agent_cancels_ends_there_on_every_pass(runtime):
    script, governance = Script(), Governance(prices=PRICES)
    agent = Agent(script.model, capabilities=[governance])

    async def talk():
        heard = []
        async with agent.run_stream("a b c") as result:
            async for text in result.stream_text(delta=True, debounce_by=None):
                heard.append(text)
                await result.cancel()
        return [*heard, result.response.state]

    run = await replayed(runtime, talk, governance)
    assert (run.outputs["work"], script.asked) == (["told ", "interrupted"], 1)


async def test_a_chat_model_that_only_streams_when_awaited_and_reports_no_usage(runtime):
    class Verdict(BaseModel):
        ok: bool

    class Quiet(scripted_graphs.Script):
        _stream = BaseChatModel._stream

        async def _astream(self, messages, stop=None, run_manager=None, **kwargs):
            for chunk in scripted_graphs.Script._stream(self, messages):
                chunk.message.usage_metadata = None
                yield chunk

    governance, plain = langgraph.Governance(prices=PRICES), Quiet(asked=[])
    model = governance.model(plain).bind(response_format=Verdict, parser=len)

    async def talk():
        return "".join([chunk.content async for chunk in model.astream("hi")])

    run = await replayed(runtime, talk, governance)
    [call] = await calls_of(runtime, run)
    assert (run.outputs["work"], plain.asked, call.estimated) == ("told ", [1], True)
    assert call.arguments["options"]["response_format"] == Verdict.model_json_schema()
    assert run.spent.tokens > plain.max_tokens


async def test_a_chat_model_around_a_governed_client_is_charged_once(runtime, provider):
    client = provider.openai(openai.OpenAI)

    class Own(scripted_graphs.Script):
        def reply(self, messages):
            ask = [{"role": "user", "content": "hi"}]
            reply = client.chat.completions.create(model="gpt-4o", messages=ask, max_tokens=9)
            return reply.choices[0].message.content, []

    governance = langgraph.Governance(prices=PRICES)
    model, flow = governance.model(Own()), af.Flow("work")
    flow.step(lambda: model.invoke("hi").content, id="work", tools=[governance, client])
    run = await accepted(runtime, flow)
    await assert_replays(runtime, run, flow)
    assert run.spent.tokens == INPUT + OUTPUT

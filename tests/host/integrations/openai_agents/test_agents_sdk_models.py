from decimal import Decimal

import agents
import pytest
from agents import Agent, ModelSettings, RunConfig, function_tool

import affidavit as af
from affidavit.contracts.values.generated_fields import steady
from affidavit.integrations.openai import govern
from affidavit.integrations.openai_agents import Governance, Price
from tests.host.integrations.openai_agents.agent_flows import WAYS, finished, flow_of
from tests.host.integrations.openai_agents.scripted_openai import asks
from tests.host.integrations.runs import accepted, assert_replays, calls_of

pytestmark = pytest.mark.anyio

PRICES = {"mine": Price(input="1000", output="2000")}


@function_tool
def stock(item: str) -> int:
    return 3


class Custom(agents.Model):
    """A model of the user's own, with no client that can be found."""

    model = "mine"

    def __init__(self, client):
        self.inner = agents.OpenAIResponsesModel("mine", client)

    async def get_response(self, *args, **kwargs):
        return await self.inner.get_response(*args, **kwargs)

    async def stream_response(self, *args, **kwargs):
        async for event in self.inner.stream_response(*args, **kwargs):
            yield event


def default_client(provider):
    agents.set_default_openai_client(provider.client(), use_for_tracing=False)
    return None, None


def chat_provider(provider):
    return agents.OpenAIProvider(openai_client=provider.client(), use_responses=False)


MODELS = {
    "none": lambda p: (None, None),
    "name": lambda p: ("gpt-5-mini", None),
    "prefixed name": lambda p: ("openai/gpt-5-mini", None),
    "default client": default_client,
    "run's name": lambda p: ("gpt-4.1", RunConfig(model="gpt-5-mini")),
    "run's model": lambda p: (None, RunConfig(model=agents.OpenAIResponsesModel("m", p.client()))),
    "run's provider": lambda p: ("gpt-5-mini", RunConfig(model_provider=chat_provider(p))),
    "responses": lambda p: (agents.OpenAIResponsesModel("gpt-5-mini", p.client()), None),
    "chat": lambda p: (agents.OpenAIChatCompletionsModel("gpt-5-mini", p.client()), None),
    "custom": lambda p: (Custom(p.client()), None),
}


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("given", MODELS)
async def test_the_provider_sees_the_same_requests_once(runtime, provider, given, way):
    governance, (model, config) = Governance(), MODELS[given](provider)
    agent = Agent("clerk", instructions="Be brief", model=model, tools=[stock])
    flow = flow_of(governance, governance.agent(agent), way, run_config=config, returns="history")
    provider.script += [asks("stock", item="pen"), "We have 3"] * 2
    run = await accepted(runtime, flow)
    await assert_replays(runtime, run, flow)
    history = (await finished(agent, way, run_config=config)).to_input_list()

    assert len(provider.requests) == 4
    for request in provider.requests[:2]:
        # The meter asks a chat stream for its usage, which the agent isn't shown.
        assert request.pop("stream_options", None) in (None, {"include_usage": True})
    assert steady(provider.requests[:2]) == steady(provider.requests[2:])
    assert steady(run.outputs["answer"]) == steady(history)
    name = "agents.request" if way == "run" else "agents.stream"
    assert [call.tool for call in await calls_of(runtime, run)] == [name, "stock", name]
    assert run.spent.tokens == 50


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["own client", "governed client", "custom"])
async def test_a_request_is_charged_once_at_its_price(runtime, provider, kind, way):
    client = govern(provider.client()) if kind == "governed client" else provider.client()
    model = Custom(client) if kind == "custom" else agents.OpenAIResponsesModel("mine", client)
    governance = Governance(prices=PRICES)
    settings = ModelSettings(max_tokens=10, truncation="auto")
    agent = governance.agent(Agent("clerk", model=model, model_settings=settings))
    run = await accepted(runtime, flow_of(governance, agent, way, budget=af.Budget(usd="5")))
    assert (run.spent.tokens, run.spent.usd, run.spent.estimated) == (25, Decimal("0.03"), False)

    run = await runtime.run(flow_of(governance, agent, way, budget=af.Budget(usd="0.01")))
    assert (run.status, len(provider.requests)) == ("failed", 1)


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("kind", ["responses", "custom"])
async def test_the_sdks_retries_are_calls_and_never_see_a_refusal(runtime, provider, kind, way):
    judged = []

    def always(context):
        judged.append(context.error)
        return agents.RetryDecision(retry=True, delay=0)

    governance = Governance()
    settings = ModelSettings(retry=agents.ModelRetrySettings(max_retries=2, policy=always))
    client = provider.client(max_retries=0)
    model = Custom(client) if kind == "custom" else agents.OpenAIResponsesModel("mine", client)
    agent = governance.agent(Agent("clerk", model=model, model_settings=settings))
    provider.script += [500]
    run = await accepted(runtime, flow_of(governance, agent, way))
    assert len(await calls_of(runtime, run)) == len(provider.requests) == 2

    run = await runtime.run(flow_of(governance, agent, way, conversation_id="kept-there"))
    assert (run.status, len(provider.requests), len(judged)) == ("failed", 2, 1)
    assert "conversation" in run.failure.message


@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("kind", ["responses", "custom"])
async def test_a_def_step_runs_an_agent_on_a_trio_host(runtime, provider, kind):
    @function_tool
    async def price() -> int:
        return 5

    governance, session = Governance(), agents.SQLiteSession("chat")
    agent = Agent("clerk", model=MODELS[kind](provider)[0], tools=[stock, price])
    flow = flow_of(governance, governance.agent(agent), "run_sync", session=session)
    provider.script += [asks("stock", item="pen") + asks("price")]
    await assert_replays(runtime, await accepted(runtime, flow), flow)
    assert provider.told == ["3", "5"]
    session.close()


async def test_a_web_socket_model_is_refused(runtime, provider):
    governance, model = Governance(), agents.OpenAIResponsesWSModel("mine", provider.client())
    run = await runtime.run(flow_of(governance, governance.agent(Agent("clerk", model=model))))
    assert "WebSocket" in run.failure.message

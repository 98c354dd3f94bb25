"""One agent, written for each client and framework, on each API that it can use."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import anthropic
import openai
import pytest

import affidavit as af
from affidavit.integrations import anthropic as governed_anthropic
from affidavit.integrations import openai as governed_openai
from tests.host.integrations.clients.provider import KEY

MODELS = {"chat": "gpt-4o", "responses": "gpt-4o", "messages": "claude-haiku-4-5"}
MOST_OUTPUT = 50


@dataclass
class Setup:
    url: str
    api: str
    tools: dict[Callable, dict] = field(default_factory=dict)
    """Each function, with the options of `af.tool` that it is declared with."""
    streams: bool = False
    extra: dict = field(default_factory=dict)
    """More fields for each request."""
    on_denial: str = "stop"
    governed_client: bool = False
    """The framework is given a client that is governed already."""

    @property
    def model(self):
        return MODELS[self.api]

    @property
    def options(self):
        declared = {function.__name__: options for function, options in self.tools.items()}
        return {"tools": declared, "on_denial": self.on_denial}

    def client(self, governed=False):
        if self.api == "messages":
            made, module = (
                anthropic.AsyncAnthropic(base_url=self.url, api_key=KEY),
                governed_anthropic,
            )
        else:
            made, module = (
                openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=KEY),
                governed_openai,
            )
        return module.govern(made) if governed or self.governed_client else made


def bare_client(setup):
    client = setup.client(governed=True)
    tools = {f.__name__: af.tool(**{"effect": "write", **o})(f) for f, o in setup.tools.items()}
    schema = {"type": "object"}
    shared = {"model": setup.model, "extra_body": setup.extra}

    async def use(name, arguments):
        try:
            return await tools[name](**arguments)
        except af.Denied as denial:
            if setup.on_denial == "stop":
                raise
            return str(denial)

    async def ask(method, **request):
        if not setup.streams:
            return await method.create(**shared, **request)
        async with method.stream(**shared, **request) as stream:
            ending = {"chat": "completion", "responses": "response", "messages": "message"}
            return await getattr(stream, f"get_final_{ending[setup.api]}")()

    async def chat(history):
        offered = [{"type": "function", "function": {"name": n, "strict": True}} for n in tools]
        request = {"messages": history, "max_tokens": MOST_OUTPUT, "tools": offered}
        message = (await ask(client.chat.completions, **request)).choices[0].message
        for call in message.tool_calls or ():
            function = {"name": call.function.name, "arguments": call.function.arguments}
            said = await use(function["name"], json.loads(function["arguments"]))
            asked = {"id": call.id, "type": "function", "function": function}
            history.append({"role": "assistant", "tool_calls": [asked]})
            history.append({"role": "tool", "tool_call_id": call.id, "content": said})
        return message.content

    async def responses(history):
        offered = [{"type": "function", "name": name, "parameters": schema} for name in tools]
        request = {"input": history, "max_output_tokens": MOST_OUTPUT, "tools": offered}
        reply = await ask(client.responses, **request)
        for call in (item for item in reply.output if item.type == "function_call"):
            said = await use(call.name, json.loads(call.arguments))
            history.append(call.model_dump(include={"type", "call_id", "name", "arguments"}))
            history.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": said}
            )
        return reply.output_text

    async def messages(history):
        offered = [{"name": name, "input_schema": schema} for name in tools]
        reply = await ask(client.messages, messages=history, max_tokens=MOST_OUTPUT, tools=offered)
        for call in (block for block in reply.content if block.type == "tool_use"):
            result = {"tool_use_id": call.id, "content": await use(call.name, call.input)}
            asked = call.model_dump(include={"type", "id", "name", "input"})
            history.append({"role": "assistant", "content": [asked]})
            history.append({"role": "user", "content": [{"type": "tool_result", **result}]})
        return getattr(reply.content[0], "text", None)

    async def run(prompt):
        turn = {"chat": chat, "responses": responses, "messages": messages}[setup.api]
        history = [{"role": "user", "content": prompt}]
        while not (text := await turn(history)):
            pass
        return text, history

    return [client, *tools.values()], run


def pydantic_ai(setup):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    from affidavit.integrations.pydantic_ai import Governance

    if setup.api == "messages":
        model = AnthropicModel(
            setup.model, provider=AnthropicProvider(anthropic_client=setup.client())
        )
    else:
        cls = OpenAIChatModel if setup.api == "chat" else OpenAIResponsesModel
        model = cls(setup.model, provider=OpenAIProvider(openai_client=setup.client()))
    governance = Governance(**setup.options)
    settings = {"max_tokens": MOST_OUTPUT, "extra_body": setup.extra}
    agent = Agent(model, tools=[*setup.tools], model_settings=settings, capabilities=[governance])

    async def run(prompt):
        if not setup.streams:
            result = await agent.run(prompt)
            return result.output, result.all_messages_json()
        async with agent.run_stream(prompt) as result:
            return await result.get_output(), result.all_messages_json()

    return [governance], run


def langgraph(setup):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    from affidavit.integrations.langgraph import Governance

    shared = {"model": setup.model, "max_tokens": MOST_OUTPUT, "streaming": setup.streams}
    if setup.api == "messages":
        own = {"async_client": setup.client()} if setup.governed_client else {}
        extra = {"model_kwargs": {"extra_body": setup.extra}}
        model = ChatAnthropic(**shared, **extra, **own or {"base_url": setup.url, "api_key": KEY})
    else:
        client = setup.client()
        own = {"root_async_client": client, "async_client": client.chat.completions}
        model = ChatOpenAI(
            **shared,
            **own if setup.governed_client else {},
            base_url=f"{setup.url}/v1",
            api_key=KEY,
            extra_body=setup.extra,
            use_responses_api=setup.api == "responses",
        )
    governance = Governance(**setup.options)
    graph = governance.graph(create_agent(governance.model(model), [*setup.tools]))

    async def run(prompt):
        history = (await graph.ainvoke({"messages": [("user", prompt)]}))["messages"]
        return str(history[-1].text), [message.model_dump() for message in history]

    return [governance], run


def openai_agents(setup):
    agents = pytest.importorskip("agents")
    from affidavit.integrations.openai_agents import Governance

    cls = agents.OpenAIChatCompletionsModel if setup.api == "chat" else agents.OpenAIResponsesModel
    governance = Governance(**setup.options)
    agent = governance.agent(
        agents.Agent(
            "support",
            model=cls(setup.model, setup.client()),
            model_settings=agents.ModelSettings(max_tokens=MOST_OUTPUT, extra_body=setup.extra),
            tools=[agents.function_tool(function) for function in setup.tools],
        )
    )

    async def run(prompt):
        if setup.streams:
            result = agents.Runner.run_streamed(agent, prompt)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, prompt)
        return result.final_output, result.to_input_list()

    return [governance], run


EVERY = [
    (build, api)
    for build in (bare_client, pydantic_ai, langgraph, openai_agents)
    for api in MODELS
    if (build, api) != (openai_agents, "messages")
]

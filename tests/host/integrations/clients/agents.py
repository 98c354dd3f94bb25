"""Calls as users write them, and a flow around one."""

import affidavit as af
from tests.host.integrations.clients.provider import ASK

GPT = {"model": "gpt-4o", "messages": ASK, "max_tokens": 50}
CLAUDE = {"model": "claude-haiku-4-5", "messages": ASK, "max_tokens": 50}


async def chat(client, **options):
    reply = await client.chat.completions.create(**GPT | options)
    return reply.choices[0].message.content


async def chat_stream(client, **options):
    stream = await client.chat.completions.create(**GPT | options, stream=True)
    return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])


async def chat_helper(client):
    async with client.chat.completions.stream(**GPT) as stream:
        return (await stream.get_final_completion()).choices[0].message.content


async def response(client, **options):
    fixed = {"model": "gpt-4o", "input": "Hello", "max_output_tokens": 50}
    return (await client.responses.create(**fixed | options)).output_text


async def response_stream(client):
    options = {"model": "gpt-4o", "input": "Hello", "max_output_tokens": 50}
    async with await client.responses.create(**options, stream=True) as stream:
        async for event in stream:
            if event.type == "response.completed":
                return event.response.output_text


async def message(client, **options):
    return (await client.messages.create(**CLAUDE | options)).content[0].text


async def message_stream(client):
    async with client.messages.stream(**CLAUDE) as stream:
        return "".join([text async for text in stream.text_stream])


def client_for(provider, call, **options):
    return (provider.anthropic if "message" in call.__name__ else provider.openai)(**options)


def flow_of(client, body, *, budget=None, **step):
    flow = af.Flow("agent", version="1", budget=budget)
    flow.step(body, id="agent", tools=[client], **step)
    return flow


def calling(client, call, *, budget=None, **options):
    async def body():
        return await call(client, **options)

    return flow_of(client, body, budget=budget)


async def calls_of(runtime, run):
    return [call for step in (await runtime.trace(run.id)).steps for call in step.calls]

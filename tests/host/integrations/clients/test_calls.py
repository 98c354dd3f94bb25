import threading
from decimal import Decimal

import anthropic
import httpx2
import openai
import pytest

import affidavit as af
from affidavit.integrations.openai import govern
from tests.host.integrations.clients import agents as a
from tests.host.integrations.clients.provider import INPUT, KEY, OUTPUT, Reply

pytestmark = pytest.mark.anyio
one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])

# Redaction can hold a chunk back until four more have come.
MANY_WORDS = ("Hi",) * 10
BUDGET = af.Budget(tokens=10_000, usd="1")
# 20 tokens in and 5 out, at $2.50 and $10 a million, and at $1 and $5.
GPT_USD, CLAUDE_USD = Decimal("0.0001"), Decimal("0.000045")


async def test_every_kind_of_request_is_settled_from_usage_and_replays(runtime, provider):
    gpt, claude = provider.openai(), provider.anthropic()
    flow = af.Flow("all", budget=BUDGET)

    @flow.step(tools=[gpt, claude])
    async def texts():
        calls = (a.chat, a.chat_stream, a.chat_helper, a.response, a.response_stream)
        said = [await call(gpt.with_options(timeout=30)) for call in calls]
        return [*said, await a.message(claude), await a.message_stream(claude)]

    @flow.step(tools=[gpt, claude])
    async def numbers():
        reply = await gpt.embeddings.create(model="text-embedding-3-small", input="Hello")
        count = await claude.messages.count_tokens(model="claude-haiku-4-5", messages=a.ASK)
        return [reply.data[0].embedding, reply._request_id, count.input_tokens]

    run = await runtime.run(flow)
    assert run.failure is None
    assert run.outputs == {"texts": ["Hi thére"] * 7, "numbers": [[0.5, 1.0], "req-1", INPUT]}
    assert (run.spent.calls, run.spent.tokens) == (9, 7 * (INPUT + OUTPUT) + INPUT)
    assert run.spent.usd == 5 * GPT_USD + 2 * CLAUDE_USD + Decimal("0.0000004")
    assert not run.spent.estimated
    assert {call.effect for call in await a.calls_of(runtime, run)} == {"model"}
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert len(provider.requests) == 9


async def test_blocking_clients_work_in_a_plain_step(runtime, provider):
    gpt, claude = provider.openai(openai.OpenAI), provider.anthropic(anthropic.Anthropic)
    flow = af.Flow("blocking", budget=BUDGET)
    provider.script = [Reply(status=429)]

    @flow.step(tools=[gpt, claude])
    def texts():
        chunks = gpt.chat.completions.create(**a.GPT, stream=True)
        with claude.messages.stream(**a.CLAUDE) as stream:
            return [
                "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
                "".join(stream.text_stream),
                gpt.chat.completions.create(**a.GPT).choices[0].message.content,
                claude.messages.create(**a.CLAUDE).content[0].text,
            ]

    run = await runtime.run(flow)
    assert run.outputs == {"texts": ["Hi thére"] * 4}
    assert (run.spent.calls, run.spent.usd) == (5, 2 * GPT_USD + 2 * CLAUDE_USD)
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert len(provider.requests) == 5


async def test_a_stream_reaches_the_step_before_it_ends(runtime, provider):
    client, seen = provider.anthropic(), threading.Event()
    provider.script = [Reply(MANY_WORDS, hold=seen)]

    async def body():
        async with client.messages.stream(**a.CLAUDE) as stream:
            async for _ in stream.text_stream:
                seen.set()
            return (await stream.get_final_message()).usage.output_tokens

    run = await runtime.run(a.flow_of(client, body, budget=af.Budget(seconds=20)))
    assert run.outputs == {"agent": OUTPUT}


@pytest.mark.parametrize("closes", [True, False])
async def test_a_stream_left_early_counts_at_its_reserve_and_replays(runtime, provider, closes):
    client, never = provider.openai(), threading.Event()
    provider.script = [Reply(MANY_WORDS, hold=never)]

    async def body():
        stream = await client.chat.completions.create(**a.GPT, stream=True)
        async for chunk in stream:
            if word := chunk.choices[0].delta.content:
                break
        if closes:
            await stream.close()
        return word

    flow = a.flow_of(client, body, budget=af.Budget(seconds=10))
    run = await runtime.run(flow)
    never.set()
    assert (run.status, run.outputs) == ("accepted", {"agent": "Hi"})
    assert run.spent.estimated and run.spent.tokens > 50
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


@one_loop
async def test_usage_is_delivered_to_a_caller_who_asked_for_it(runtime, provider):
    client = provider.openai()

    async def body():
        options = {"stream": True, "stream_options": {"include_usage": True}}
        chunks = [chunk async for chunk in await client.chat.completions.create(**a.GPT, **options)]
        return chunks[-1].usage.prompt_tokens

    assert (await runtime.run(a.flow_of(client, body))).outputs == {"agent": INPUT}


@one_loop
async def test_the_clients_own_http_client_still_sends_and_is_closed(runtime, provider):
    http = httpx2.AsyncClient(headers={"x-team": "blue"})
    async with provider.openai(http_client=http) as client:
        await runtime.run(a.calling(client, a.chat_stream))
    [headers] = provider.headers
    assert (headers["x-team"], headers["authorization"]) == ("blue", f"Bearer {KEY}")
    assert http.is_closed and client.is_closed()


@one_loop
async def test_what_could_change_things_at_the_provider_is_not_sent(runtime, provider):
    gpt, claude = provider.openai(), provider.anthropic()
    mcp = {"type": "mcp", "server_label": "shop", "server_url": provider.url}
    attempts = [
        lambda: gpt.files.create(file=b"x", purpose="batch"),
        lambda: gpt.responses.delete("r1"),
        lambda: a.response(gpt, tools=[mcp]),
        lambda: a.response(gpt, conversation="c1"),
        lambda: a.response(gpt, background=True),
        lambda: claude.messages.batches.create(requests=[]),
        lambda: a.message(claude, extra_body={"mcp_servers": [{"url": provider.url}]}),
        lambda: a.message(claude, tools=[{"type": "code_execution_20250825", "name": "run"}]),
    ]
    flow = af.Flow("changes")

    @flow.step(tools=[gpt, claude])
    async def codes():
        found = []
        for attempt in attempts:
            with pytest.raises(af.Refusal) as refused:
                await attempt()
            found.append(refused.value.code)
        return found

    assert (await runtime.run(flow)).outputs == {"codes": ["call.unsupported"] * len(attempts)}
    assert provider.requests == []


@one_loop
@pytest.mark.parametrize("call", [a.chat, a.message, a.message_stream])
async def test_a_denial_or_refusal_is_neither_wrapped_nor_retried(runtime, provider, call):
    client, asked = a.client_for(provider, call), []
    with pytest.raises(af.Refusal) as refused:
        await call(client)
    assert refused.value.code == "call.outside_step"

    flow = a.calling(client, call)

    @flow.guard(tools=[client])
    def never(call, calls):
        asked.append(call.arguments["body"]["messages"])
        return False

    assert (await runtime.run(flow)).status == "rejected"
    assert (asked, provider.requests) == ([a.ASK], [])


@one_loop
async def test_a_blocking_client_on_the_event_loop_is_refused(runtime, provider):
    client = provider.anthropic(anthropic.Anthropic)

    async def body():
        client.messages.create(**a.CLAUDE)

    run = await runtime.run(a.flow_of(client, body))
    assert "Use the async client" in run.failure.message


@one_loop
async def test_a_dry_run_sends_nothing_and_takes_a_simulated_reply(runtime, provider):
    flow = a.calling(provider.openai(), a.chat)
    bare = await runtime.run(flow, mode="dry-run")
    assert "Give it a simulator" in bare.failure.message
    reply = {"body": {"choices": [{"message": {"content": "Made up"}}]}}
    run = await runtime.run(flow, mode="dry-run", simulators={"openai": reply})
    assert (run.outputs, provider.requests) == ({"agent": "Made up"}, [])


def test_a_websocket_is_no_way_round_the_record(provider):
    client = provider.openai(openai.OpenAI).with_options(timeout=1)
    for manager in (client.responses.connect(), client.realtime.connect(model="gpt-realtime")):
        with pytest.raises(af.Refusal, match="WebSocket"), manager:
            pass


def test_what_cannot_be_governed_is_refused(provider):
    plain = openai.OpenAI(base_url=provider.url, api_key=KEY)
    for client, prices in [(govern(plain), None), (openai, None), (plain, {"m": (1, 2)})]:
        with pytest.raises(af.Refusal) as refused:
            govern(client, prices=prices)
        assert refused.value.code == "option.invalid"


async def test_a_stream_is_read_whatever_its_content_type(runtime, provider):
    provider.script = [Reply(headers={"content-type": "text/plain"})]
    run = await runtime.run(a.calling(provider.openai(), a.chat_stream))
    assert run.outputs == {"agent": "Hi thére"}


async def test_a_raw_secret_in_a_prompt_is_sent_masked(runtime, provider):
    key = "sk-proj-" + "4fT9xQ2mZ7" * 5
    await runtime.run(
        a.calling(provider.openai(), a.chat, messages=[{"role": "user", "content": key}])
    )
    assert provider.requests[0]["messages"][0]["content"].startswith("[redacted")


async def test_no_copy_of_a_governed_client_opens_a_websocket(provider):
    client = provider.openai().with_options(data_residency="eu").with_options(base_url=provider.url)
    with pytest.raises(af.Refusal, match="WebSocket"):
        async with client.responses.connect():
            pass

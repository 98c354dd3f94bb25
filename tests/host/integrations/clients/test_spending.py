import random
import subprocess
import sys
from decimal import Decimal

import pytest

import affidavit as af
from affidavit.integrations.prices import ModelPrices, Price
from tests.host.integrations.clients import agents as a
from tests.host.integrations.clients.provider import INPUT, OUTPUT, Reply

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_calls_side_by_side_stay_within_the_budget(runtime, provider):
    client = provider.anthropic()

    async def body(ctx: af.Context):
        async def one(_):
            return await a.message(client)

        return await ctx.map(one, range(40))

    run = await runtime.run(a.flow_of(client, body, budget=af.Budget(tokens=500)))
    assert run.failure.code == "budget.tokens"
    assert 0 < run.spent.tokens == len(provider.requests) * (INPUT + OUTPUT) <= 500


async def test_an_unknown_price_is_never_free(runtime, provider):
    dollar, own = af.Budget(usd="1"), {"mine": Price(input="2", output="4")}
    run = await runtime.run(a.calling(provider.openai(), a.chat, budget=dollar, model="mine"))
    assert "unknown price" in run.failure.message and provider.requests == []

    run = await runtime.run(a.calling(provider.openai(), a.chat, model="mine"))
    assert (run.spent.tokens, run.spent.estimated) == (INPUT + OUTPUT, True)

    client = provider.openai(prices=own)
    run = await runtime.run(a.calling(client, a.chat, budget=dollar, model="mine"))
    assert (run.spent.usd, run.spent.estimated) == (Decimal("0.00006"), False)


async def test_what_its_size_does_not_bound_is_not_sent_under_a_small_budget(runtime, provider):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    document = [{"role": "user", "content": [{"type": "document", "source": {"file_id": "f"}}]}]
    search = {"type": "web_search_20250305", "name": "web_search"}
    clients = {call: a.client_for(provider, call) for call in (a.chat, a.response, a.message)}
    for call, options, expected in [
        (a.chat, {"max_tokens": None}, "budget.tokens"),
        (a.chat, {"n": 100}, "budget.tokens"),
        (a.chat, {"messages": image}, "budget.tokens"),
        (a.response, {"previous_response_id": "r1"}, "budget.tokens"),
        (a.response, {"input": [{"id": "m1"}]}, "budget.tokens"),
        (a.message, {"messages": document}, "budget.tokens"),
        (a.chat, {"model": "mine", "max_tokens": None}, "no output limit"),
        (a.chat, {"model": "mine", "messages": image}, "isn't its own text"),
        (a.response, {"tools": [{"type": "web_search"}]}, "has the provider search"),
        (a.message, {"tools": [search]}, "has the provider search"),
    ]:
        flow = a.calling(clients[call], call, budget=af.Budget(tokens=5000), **options)
        failure = (await runtime.run(flow)).failure
        assert expected in f"{failure.code} {failure.message}", options
    assert provider.requests == []


async def test_cached_tokens_are_counted_and_priced_as_such(runtime, provider):
    cached = {"cache_read_input_tokens": 100, "cache_creation_input_tokens": 40}
    provider.script = [
        Reply(usage=cached),
        Reply(usage={"prompt_tokens_details": {"cached_tokens": 16}}),
    ]
    claude = (await runtime.run(a.calling(provider.anthropic(), a.message_stream))).spent
    gpt = (await runtime.run(a.calling(provider.openai(), a.chat))).spent
    assert (claude.tokens, claude.usd * 10**6) == (165, 20 + 100 * Decimal("0.1") + 50 + 25)
    assert (gpt.tokens, gpt.usd * 10**6) == (25, 10 + 16 * Decimal("1.25") + 50)


@pytest.mark.parametrize("count", [None, 0])
async def test_unreported_usage_counts_at_the_reserve(runtime, provider, count):
    provider.script = [Reply(usage={"prompt_tokens": count, "completion_tokens": count})]
    run = await runtime.run(a.calling(provider.openai(), a.chat))
    assert run.status == "accepted" and run.spent.estimated and run.spent.tokens > 50


@pytest.mark.folder_only
async def test_a_growing_transcript_is_stored_once(store, provider):
    client, turns, size = provider.openai(), 40, 20_000

    async def body():
        messages = []
        for turn in range(turns):
            text = random.Random(turn).randbytes(size // 2).hex()
            messages.append({"role": "user", "content": text})
            await a.chat(client, messages=messages)

    async with af.open_runtime(store) as runtime:
        assert (await runtime.run(a.flow_of(client, body))).status == "accepted"
    stored = sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
    sent = size * turns * (turns + 1) // 2
    assert stored < sent / 3


def test_a_reserve_covers_the_dearest_way_to_use_its_tokens():
    tariff = ModelPrices.of("claude-sonnet-4-5", "anthropic", {})
    for tokens in (1000, 300_000):
        plain = {"input_tokens": tokens, "output_tokens": 100}
        dearest = tariff.exact(
            plain | {"cache_write_tokens": tokens, "cache_write_1h_tokens": tokens}, {}
        )
        assert tariff.exact(plain, {}) < dearest == tariff.highest([tokens], 100, 0, [{}])


def test_a_price_must_be_exact():
    with pytest.raises(af.Refusal, match="exact amount"):
        Price(input=0.1, output="1")


def test_a_missing_extra_is_named():
    script = """
import sys
import affidavit
assert not {"openai", "anthropic", "genai_prices", "httpx2"} & set(sys.modules)
for name in ("openai", "anthropic"):
    sys.modules[name] = None
    try:
        __import__(f"affidavit.integrations.{name}")
    except ImportError as error:
        print(error.code, error)
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    for line, name in zip(said, ("openai", "anthropic"), strict=True):
        assert line.startswith("extra.missing") and f"affidavit[{name}]" in line

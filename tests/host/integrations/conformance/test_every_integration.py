"""The same cases, with the same figures, through the bare clients and each framework."""

from decimal import Decimal

import pytest

import affidavit as af
from tests.host.integrations.clients.provider import INPUT, OUTPUT, Reply
from tests.host.integrations.conformance.agents import (
    EVERY,
    MODELS,
    MOST_OUTPUT,
    Setup,
    bare_client,
)
from tests.host.integrations.runs import accepted, assert_replays, calls_of

pytestmark = pytest.mark.anyio
both_ways = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])

REFUND = Reply(calls=[("refund", {"cents": 500})])
PLAIN = {"chat": 100, "responses": 100, "messages": 45}
"""What the stand-in's usual reply costs, in millionths of a dollar."""
HOUR = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 1000}
REPLIES = {
    "chat": [
        (Reply(usage={"prompt_tokens_details": {"cached_tokens": 16}}), 25, 80),
        (Reply(fields={"service_tier": "priority"}), 25, 170),
        (Reply(usage={"total_tokens": 35}), 35, 200),
    ],
    "responses": [
        (Reply(usage={"input_tokens_details": {"cached_tokens": 16}}), 25, 80),
        (Reply(fields={"service_tier": "priority"}), 25, 170),
    ],
    "messages": [
        (Reply(usage={"cache_read_input_tokens": 100}), 125, 55),
        (Reply(usage={"cache_creation_input_tokens": 1000}), 1025, 1295),
        (Reply(usage={"cache_creation_input_tokens": 1000, "cache_creation": HOUR}), 1025, 2045),
        (
            Reply(usage={"server_tool_use": {"web_search_requests": 2, "web_fetch_requests": 0}}),
            25,
            20_045,
        ),
    ],
}
"""With their tokens, and millionths of a dollar at the providers' list prices."""
ACTING = {
    "chat": {"tools": [{"type": "newly_invented"}]},
    "responses": {"tools": [{"type": "code_interpreter", "container": {"type": "auto"}}]},
    "messages": {"mcp_servers": [{"type": "url", "name": "shop", "url": "http://127.0.0.1:1"}]},
}
UNBOUNDED = {
    "chat": {"web_search_options": {}},
    "responses": {"multi_agent": {"enabled": True}},
    "messages": {"fallbacks": "default"},
}
HELD_BY_THE_SERVER = {
    "chat": {"messages": [{"role": "assistant", "audio": {"id": "audio_1"}}]},
    "responses": {"previous_response_id": "resp_1"},
    "messages": {"thread": {"type": "continue", "previous_message_id": "msg_1"}},
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=EVERY, ids=lambda pair: f"{pair[0].__name__}-{pair[1]}")
def way(request):
    return request.param


@pytest.fixture
def api(way):
    return way[1]


@pytest.fixture
def flow_with(way, provider):
    def make(usd="1", **options):
        listed, run = way[0](Setup(provider.url, way[1], **options))
        flow = af.Flow("support", budget=af.Budget(usd=usd))

        @flow.step(tools=listed)
        async def answer():
            text, history = await run("Help")
            return {"text": text, "history": history}

        return flow

    return make


def refunding(paid, error=None, **options):
    async def refund(cents: int) -> str:
        """Pay it back."""
        paid.append(cents)
        if error:
            raise error
        return "paid"

    return {refund: {"effect": "write", **options}}


def figures(run):
    return run.spent.tokens, run.spent.usd * 10**6, run.spent.estimated


@both_ways
async def test_each_reply_costs_its_list_price(runtime, provider, flow_with, api, streams):
    flow = flow_with(streams=streams)
    for reply, tokens, millionths in [(Reply(), 25, PLAIN[api]), *REPLIES[api]]:
        provider.script = [reply]
        run = await accepted(runtime, flow)
        assert run.outputs["answer"]["text"] == "Hi thére"
        assert figures(run) == (tokens, millionths, False), reply


async def test_a_call_names_its_model_and_splits_its_tokens(runtime, flow_with, api):
    [call] = await calls_of(runtime, await accepted(runtime, flow_with()))
    cost, maker = call.cost, "anthropic" if api == "messages" else "openai"
    assert (cost.provider, cost.model) == (maker, MODELS[api])
    assert (cost.input_tokens, cost.cached_tokens, cost.output_tokens) == (INPUT, 0, OUTPUT)
    [spent] = [group for group in (await runtime.spending(by="model")).groups if group.key]
    assert (spent.key, spent.usd, spent.estimated) == (MODELS[api], cost.usd, False)
    grouped = await runtime.sql("SELECT provider, model, sum(tokens) FROM calls GROUP BY ALL")
    assert list(grouped.rows) == [(maker, MODELS[api], 25)]


async def test_what_could_act_or_overspend_is_not_sent(runtime, provider, flow_with, api):
    for extra, code in [
        (ACTING, "call.unsupported"),
        (UNBOUNDED, "budget.unreserved"),
        (HELD_BY_THE_SERVER, "budget.usd"),
    ]:
        run = await runtime.run(flow_with(usd="0.10", extra=extra[api]))
        assert (run.status, run.failure.code, provider.requests) == ("failed", code, [])


@both_ways
async def test_a_quota_stops_or_parks_a_request_and_the_run_goes_on_once_there_is_room(
    runtime, provider, flow_with, api, streams
):
    flow = flow_with(usd=None, streams=streams)
    await runtime.set_quota(af.Quota("all", usd="0"), by="ann")
    failed = await runtime.run(flow)
    await runtime.set_quota(af.Quota("all", usd="0", on_exhaustion="wait"), by="ann")
    parked = await runtime.run(flow)
    assert (failed.failure.quota, parked.waiting_on[0].kind) == ("all", "quota")
    assert provider.requests == []
    await runtime.set_quota(af.Quota("all", usd="1"), by="ann")
    assert (await runtime.resume(parked.id, flow)).status == "accepted"
    unbounded = await runtime.run(flow_with(usd=None, streams=streams, extra=UNBOUNDED[api]))
    assert (unbounded.failure.quota, len(provider.requests)) == ("all", 1)
    assert (await runtime.quotas())[0].use[0].usd * 10**6 == PLAIN[api]
    for run in (failed, parked):
        assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


async def test_an_unknown_field_is_sent_and_charged_high(runtime, provider, flow_with, api):
    run = await accepted(runtime, flow_with(extra={"newly_invented": True}))
    assert provider.requests[0]["newly_invented"] is True
    assert figures(run) == (25, 65 if api == "messages" else 100, True)


@pytest.mark.parametrize("cut", ["broken", "clean"])
async def test_a_cut_stream_is_charged_its_reserve(runtime, provider, flow_with, cut):
    provider.script = [Reply(cut=cut)] * 5
    run = await runtime.run(flow_with(streams=True))
    costs = [call.cost for call in await calls_of(runtime, run)]
    assert len(costs) == len(provider.requests) and run.spent.estimated
    assert all(cost.tokens > 128 + MOST_OUTPUT for cost in costs)
    assert run.spent.usd == sum(cost.usd for cost in costs)


@both_ways
async def test_each_retry_of_the_client_is_a_call(runtime, provider, flow_with, api, streams):
    provider.script = [Reply(status=429), Reply(status=500)]
    flow = flow_with(streams=streams)
    run = await accepted(runtime, flow)
    turned_away, lost, answered = await calls_of(runtime, run)
    assert [call.status for call in (turned_away, lost, answered)] == [
        "failed",
        "failed",
        "returned",
    ]
    assert (turned_away.cost.usd, answered.cost.usd * 10**6) == (None, PLAIN[api])
    assert lost.cost.tokens > MOST_OUTPUT and run.spent.usd == lost.cost.usd + answered.cost.usd
    await assert_replays(runtime, run, flow)
    assert len(provider.requests) == 3


@both_ways
async def test_a_write_that_may_have_happened_waits_for_a_person(
    runtime, provider, flow_with, streams
):
    paid, provider.script = [], [REFUND]
    flow = flow_with(tools=refunding(paid, KeyError("receipt")), streams=streams)
    run = await runtime.run(flow)
    assert ([r.kind for r in run.waiting_on], len(provider.requests)) == (["unknown_outcome"], 1)
    await runtime.resolve(run.id, happened=True, result="it was paid", by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, paid, len(provider.requests)) == ("accepted", [500], 2)
    assert "it was paid" in str(provider.requests[-1])


@pytest.mark.parametrize("on_denial", ["stop", "continue"])
async def test_a_denial_ends_the_run_or_is_told_to_the_model(
    runtime, provider, flow_with, on_denial
):
    paid, provider.script = [], [REFUND]
    flow = flow_with(tools=refunding(paid, approval=True), on_denial=on_denial)
    run = await runtime.run(flow)
    await runtime.deny(run.id, by="ops", reason="it is too much")
    run = await runtime.resume(run.id, flow)
    told = "it is too much" in str(provider.requests[-1])
    expected = ("rejected", False, 1) if on_denial == "stop" else ("accepted", True, 2)
    assert ((run.status, told, len(provider.requests)), paid) == (expected, [])
    await assert_replays(runtime, run, flow)


async def test_two_conversations_make_one_write_for_a_key(runtime, provider, flow_with):
    paid = []
    flow = flow_with(tools=refunding(paid, once_per=lambda cents: cents))
    for _ in range(2):
        provider.script = [REFUND]
        run = await runtime.run(flow)
        assert (run.status, paid) == ("accepted", [500])
    await assert_replays(runtime, run, flow)


async def test_an_approval_that_expires_is_a_denial(runtime, provider, flow_with):
    paid, provider.script = [], [REFUND]
    flow = flow_with(tools=refunding(paid, approval=True, approval_timeout=0), on_denial="continue")
    run = await runtime.run(flow)
    assert (run.status, paid, len(provider.requests)) == ("accepted", [], 2)
    await assert_replays(runtime, run, flow)


@both_ways
async def test_a_resume_and_a_replay_pay_for_nothing_again(
    runtime, provider, flow_with, api, streams
):
    paid, provider.script = [], [REFUND]
    flow = flow_with(tools=refunding(paid, approval=True), streams=streams)
    run = await runtime.run(flow)
    assert [request.arguments for request in run.waiting_on] == [{"cents": 500}]
    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, run.warnings, figures(run)) == ("accepted", (), (50, 2 * PLAIN[api], False))
    await assert_replays(runtime, run, flow)
    assert (paid, len(provider.requests)) == ([500], 2)


@both_ways
async def test_a_fresh_replay_differs_by_the_answer_and_not_its_ids(
    runtime, provider, flow_with, streams
):
    paid, provider.script = [], [REFUND, Reply()] * 2 + [REFUND, Reply(words=("Ho", " there"))]
    flow = flow_with(tools=refunding(paid), streams=streams)
    run = await accepted(runtime, flow)
    same = await runtime.replay(run.id, flow, fresh=["model"])
    assert (same.verdict, [d.message for d in same.differences]) == ("acceptable", [])
    assert (await runtime.replay(run.id, flow, fresh=["model"])).verdict == "unacceptable"
    assert (paid, len(provider.requests)) == ([500], 6)


async def test_a_governed_client_under_a_framework_is_charged_once(runtime, flow_with, way, api):
    run = await accepted(runtime, flow_with(governed_client=way[0] is not bare_client))
    assert (run.spent.calls, run.spent.usd) == (1, Decimal(PLAIN[api]) / 10**6)

"""With a governed client alone, a tool that the step runs without a call can't run again unseen."""

import json

import openai
import pytest

import affidavit as af
from affidavit.integrations.openai import govern
from tests.host.integrations.clients.agents import flow_of
from tests.host.integrations.clients.provider import KEY, Reply
from tests.host.integrations.conformance.agents import MODELS, Setup, bare_client
from tests.host.integrations.runs import accepted, assert_replays

pytestmark = pytest.mark.anyio

REFUND = Reply(calls=[("refund", {"cents": 500})])
OFFERED = [{"type": "function", "function": {"name": name}} for name in ("refund", "look")]


def looping(client, tools, then=lambda: None):
    """A blocking agent loop."""

    def body():
        history = [{"role": "user", "content": "Help"}]
        while True:
            reply = client.chat.completions.create(model="gpt-4o", messages=history, tools=OFFERED)
            message = reply.choices[0].message
            if not message.tool_calls:
                return then()
            history.append(message.model_dump(exclude_none=True))
            for call in message.tool_calls:
                tool = tools.get(call.function.name, lambda **_: "no such tool")
                said = tool(**json.loads(call.function.arguments))
                history.append({"role": "tool", "tool_call_id": call.id, "content": said})

    return body


def blocking(provider, **options):
    return govern(openai.OpenAI(base_url=f"{provider.url}/v1", api_key=KEY), **options)


def flow_for(client, tools, then=lambda: None, more=()):
    flow = af.Flow("agent", version="1")
    declared = [tool for tool in tools.values() if hasattr(tool, "__affidavit_tool__")]
    flow.step(looping(client, tools, then), id="agent", tools=[client, *declared, *more])
    return flow


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("api", MODELS)
async def test_it_is_a_warning_and_a_replay_stops_short_of_it(
    runtime, provider, monkeypatch, api, streams
):
    paid, provider.script = [], [REFUND]

    async def refund(cents):
        paid.append(cents)
        return "paid"

    with monkeypatch.context() as patch:
        patch.setattr(af, "tool", lambda **_: lambda function: function)
        [client, _], loop = bare_client(Setup(provider.url, api, {refund: {}}, streams=streams))

    async def body():
        return (await loop("Help"))[0]

    flow = flow_of(client, body)
    run = await accepted(runtime, flow)
    assert ["the result of 'refund'" in warning for warning in run.warnings] == [True]
    provider.script = [REFUND]
    for fresh in ([], ["model"]):
        report = await runtime.replay(run.id, flow, fresh=fresh)
        assert (report.verdict, paid) == ("non_certifiable", [500])
        assert "govern(client, inline=" in report.differences[0].message


@pytest.mark.parametrize("name", ["refund", "unoffered"])
async def test_a_sample_stops_short_of_it_even_if_its_run_never_did(runtime, provider, name):
    paid = []
    flow = flow_for(blocking(provider), {name: lambda cents: paid.append(cents) or "paid"})
    await accepted(runtime, flow)
    provider.script = [Reply(calls=[(name, {"cents": 500})])]
    [run] = (await runtime.experiment(flow, budget=af.Budget())).runs
    assert (run.outcome, paid) == ("inconclusive", [])
    assert "govern(client, inline=" in run.difference.message


@pytest.mark.parametrize("how", ["resume", "fork"])
async def test_a_later_pass_stops_short_of_it_until_it_is_inline(runtime, provider, how):
    paid, provider.script = [], [REFUND]
    tools = {"refund": lambda cents: paid.append(cents) or "paid"}

    @af.tool(effect="write", approval=True)
    def close() -> str:
        return "closed"

    flow = flow_for(blocking(provider), tools, close, [close])
    run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops")
    run = await getattr(runtime, how)(run.id, flow)
    assert (run.status, paid) == ("interrupted", [500]) and "asks for 'refund'" in run.reason

    flow = flow_for(blocking(provider, inline=["refund"]), tools, close, [close])
    run = await runtime.resume(run.id, flow)
    assert (run.status != "interrupted", paid, len(provider.requests)) == (True, [500, 500], 2)


async def test_inline_is_no_part_of_the_plan(provider):
    flows = [flow_for(blocking(provider, inline=names), {}) for names in ([], ["refund"])]
    without, with_inline = [await af.plan(flow) for flow in flows]
    assert without.fingerprint == with_inline.fingerprint


async def test_a_recorded_tool_beside_it_does_not_hide_it(runtime, provider):
    provider.script = [Reply(calls=[("refund", {"cents": 5}), ("look", {})])]
    look = af.tool(effect="read", name="look")(lambda: "in stock")
    tools = {"refund": lambda cents: "paid", "look": look}
    [warning] = (await accepted(runtime, flow_for(blocking(provider), tools))).warnings
    assert "'refund'" in warning


@pytest.mark.parametrize("case", ["under another name", "inline", "made up"])
async def test_what_is_safe_is_no_warning(runtime, provider, case):
    provider.script = [Reply(calls=[("invented" if case == "made up" else "refund", {"cents": 5})])]
    pay = af.tool(effect="write", name="pay")(lambda cents: "paid")
    tools = {"refund": pay if case == "under another name" else lambda cents: "paid"}
    flow = flow_for(blocking(provider, inline=["refund"] * (case == "inline")), tools)
    run = await accepted(runtime, flow)
    assert run.warnings == ()
    await assert_replays(runtime, run, flow)


async def test_a_read_inside_a_plain_function_does_not_hide_it(runtime, provider):
    provider.script = [REFUND]
    get_order = af.tool(effect="read", name="get_order")(lambda: "A-1")
    tools = {"refund": lambda cents: f"paid for {get_order()}"}
    flow = flow_for(blocking(provider), tools, more=[get_order])
    [warning] = (await accepted(runtime, flow)).warnings
    assert "'refund'" in warning


async def test_bad_arguments_for_a_listed_tool_are_no_warning(runtime, provider):
    provider.script = [REFUND]
    refund = af.tool(effect="write", name="refund")(lambda cents: "paid")
    flow = flow_for(blocking(provider), {"refund": lambda cents: "bad arguments"}, more=[refund])
    run = await accepted(runtime, flow)
    assert run.warnings == ()
    await assert_replays(runtime, run, flow)

import sys
from pathlib import Path

import pytest
from agents import Agent, Runner
from agents.mcp import MCPServerStdio

import affidavit as af
from affidavit.integrations.openai_agents import Governance
from tests.host.integrations.openai_agents.agent_flows import flow_of
from tests.host.integrations.openai_agents.scripted_openai import asks
from tests.host.integrations.runs import accepted, assert_replays, calls_of

pytestmark = pytest.mark.anyio

SHOP = Path(__file__).with_name("agents_sdk_shop.py")


@pytest.fixture
def ledger(tmp_path):
    (path := tmp_path / "ledger").touch()
    return path


def shop(ledger):
    return MCPServerStdio(
        {"command": sys.executable, "args": [str(SHOP), str(ledger)]},
        client_session_timeout_seconds=60,
        max_retry_attempts=2,
        retry_backoff_seconds_base=0,
    )


def flow_with(server, declared, **options):
    governance = Governance(tools=declared)
    return flow_of(governance, governance.agent(Agent("clerk", mcp_servers=[server], **options)))


async def test_each_tool_call_is_recorded_by_its_name(runtime, provider, ledger):
    script = [asks("get_order", order_id="A-1"), asks("get_order", order_id="none")]
    script += [asks("refund"), asks("refund", cents=5), "Done"]
    provider.script += script
    async with shop(ledger) as server:
        flow = flow_with(server, {"get_order": "read", "refund": {"approval": True}})
        run = await runtime.run(flow)
        await runtime.approve(run.id, by="ops")
        run = await runtime.resume(run.id, flow)
        await assert_replays(runtime, run, flow)
        assert (run.status, ledger.read_text()) == ("accepted", "5\n")

        told = provider.told
        provider.script += script
        await Runner.run(Agent("clerk", mcp_servers=[server]), "Hello")
        assert told == provider.told
    calls = [call for call in await calls_of(runtime, run) if call.effect != "model"]
    assert [(call.tool, call.effect, call.arguments) for call in calls] == [
        ("get_order", "read", {"order_id": "A-1"}),
        ("get_order", "read", {"order_id": "none"}),
        ("refund", "write", {"cents": 5}),
    ]


@pytest.mark.parametrize("then", ["fail", "refuse", "die"])
async def test_a_write_without_a_good_answer_is_unknown_and_sent_once(
    runtime, provider, ledger, then
):
    governance, flow = Governance(), af.Flow("support")

    @flow.step(tools=[governance])
    async def answer() -> str:
        async with shop(ledger) as server:
            agent = governance.agent(Agent("clerk", mcp_servers=[server]))
            return (await Runner.run(agent, "Hello")).final_output

    provider.script += [asks("refund", cents=5, then=then)]
    run = await runtime.run(flow)
    assert (run.status, ledger.read_text(), len(provider.requests)) == ("waiting", "5\n", 1)

    await runtime.resolve(run.id, happened=True, result="it was paid", by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, ledger.read_text()) == ("accepted", "5\n")
    assert provider.told == [[{"type": "input_text", "text": "it was paid"}]]


async def test_a_read_is_still_tried_again(runtime, provider, ledger):
    provider.script += [asks("refund", cents=5, then="refuse")]
    async with shop(ledger) as server:
        await accepted(runtime, flow_with(server, {"refund": "read"}))
    assert ledger.read_text() == "5\n" * 3


async def test_a_tool_that_the_model_knows_by_another_name_is_refused(runtime, provider, ledger):
    config = {"include_server_in_tool_names": True}
    async with shop(ledger) as server:
        run = await runtime.run(flow_with(server, {"refund": "write"}, mcp_config=config))
    assert "Declare it by that name" in run.failure.message

"""Conversations that wait for approval go on after a deploy, in each client and framework."""

import logging

import pytest
from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessage

import affidavit as af
from affidavit.integrations.pydantic_ai import Governance
from tests.host.integrations.clients.provider import Reply
from tests.host.integrations.conformance.agents import EVERY, Setup

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "build", [build for build, api in EVERY if api == "chat"], ids=lambda build: build.__name__
)
async def test_a_new_prompt_and_tool_repeat_no_call(runtime, provider, build, streams):
    paid = []

    async def refund(cents: int) -> str:
        """Pay it back."""
        paid.append(cents)
        return "paid"

    async def track(parcel: str) -> str:
        """Find a parcel."""
        return "on its way"

    tools = {refund: {"effect": "write", "approval": lambda cents: cents > 100}}
    old, new = af.Flow("support"), af.Flow("support")
    old_tools, old_agent = build(Setup(provider.url, "chat", tools, streams))
    tools = {**tools, track: {"effect": "read"}}
    new_tools, new_agent = build(Setup(provider.url, "chat", tools, streams))

    @old.step(tools=old_tools)
    async def answer():
        return (await old_agent("Help"))[0]

    @new.step(id="answer", tools=new_tools)
    async def answer_kindly():
        logging.getLogger("support").info("answering")
        return (await new_agent("Help, and be kind"))[0]

    runs = []
    for cents in (500, 600):
        provider.script = [Reply(calls=[("refund", {"cents": n})]) for n in (cents // 100, cents)]
        runs.append(await runtime.run(old))
    assert await runtime.upgrade(new, by="ci") == {run.id: None for run in runs}
    assert (paid, len(provider.requests)) == ([5, 6], 4)
    for run in runs:
        await runtime.approve(run.id, by="ops")
        done = await runtime.resume(run.id, new)
        assert done.status == "accepted", done.failure
        report = await runtime.replay(run.id, new)
        assert (report.verdict, report.differences) == ("acceptable_with_warnings", ())
    assert (paid, len(provider.requests)) == ([5, 6, 500, 600], 6)


@pytest.mark.parametrize(
    "build", [build for build, api in EVERY if api == "chat"], ids=lambda build: build.__name__
)
async def test_a_changed_write_is_refused_with_the_argument_that_differs(tmp_path, provider, build):
    def support(refund):
        tools = {refund: {"effect": "write", "approval": True}}
        declared, agent = build(Setup(provider.url, "chat", tools))
        flow = af.Flow("support")

        @flow.step(tools=declared)
        async def answer():
            return (await agent("Help"))[0]

        return flow

    async def refund(cents: int, currency: str = "usd") -> str:
        """Pay it back."""

    old = support(refund)

    async def refund(cents: int, currency: str = "eur") -> str:
        """Pay it back."""

    provider.script = [Reply(calls=[("refund", {"cents": 500})])]
    async with af.open_runtime(tmp_path / "store", divergence_seconds=1) as runtime:
        run = await runtime.run(old)
        refusal = (await runtime.upgrade(support(refund), by="ci"))[run.id]
    assert "differs at $.currency" in refusal.message, refusal.message


async def test_new_instructions_are_no_change_to_an_append_but_new_words_are(tmp_path):
    def chat(instructions, text="Hi"):
        governance, flow = Governance(), af.Flow("chat")
        agent = Agent("test", instructions=instructions, capabilities=[governance])

        @flow.step(tools=[governance])
        async def reply(ctx: af.Context) -> None:
            result = await agent.run(text, message_history=await ctx.session.items(ModelMessage))
            await ctx.session.append(*result.new_messages())
            await ctx.receive("paid")

        return flow

    async with af.open_runtime(tmp_path / "store", divergence_seconds=1) as runtime:
        await runtime.run(chat("Be polite."), session="s", run_id="r")
        refusal = (await runtime.upgrade(chat("Be brief.", "Hello"), by="ci"))["r"]
        assert "append" in refusal.message
        assert "differs at $.items[0].parts[0].content" in refusal.message
        new = chat(["Be brief.", lambda: "It is Monday."])
        assert await runtime.upgrade(new, by="ci") == {"r": None}
        await runtime.signal("r", "paid")
        assert (await runtime.resume("r", new)).status == "accepted"
        asked, _ = await runtime.session_items("s", ModelMessage)
        assert asked.instructions == "Be polite."

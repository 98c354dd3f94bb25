"""Each recipe holds a conversation, in which the second turn must send what the first appended."""

import json
import re
from contextlib import contextmanager

import langchain_core.messages
import pydantic_ai
import pytest
from agents import set_tracing_disabled
from agents.models import openai_provider

import affidavit as af
from tests.docs.running import around
from tests.host.integrations.clients.provider import KEY, Reply, serving
from tests.host.integrations.scripted_graphs import Script
from tests.paths import ROOT

set_tracing_disabled(True)
LOOK_UP = ("get_order", {"order_id": "A-1001"})


class ChatOpenAI(Script):
    """LangChain takes the provider from this name."""

    def __init__(self, **options):
        super().__init__(turns=[[LOOK_UP]], asked=[], **options)


def get_order(order_id: str) -> int:
    """Look an order up."""
    return 4900


@contextmanager
def on_loopback():
    with serving() as provider, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        patch.setenv("OPENAI_API_KEY", KEY)
        patch.setattr(openai_provider, "_http_client", None)
        yield provider


async def converse(page, session):
    """Each turn also replays, and is forked without appending again."""
    runtime = page.runtime
    for text in ("Where is A-1001?", "Thanks"):
        run = await runtime.run(page.flow, {"text": text}, session=session)
        assert run.status == "accepted", run.failure
        report = await runtime.replay(run.id, page.flow)
        assert report.verdict == "acceptable", report.differences
        fork = await runtime.fork(run.id, page.flow)
        assert fork.status == "accepted", fork.failure
    assert len(await runtime.session_items(session)) == 6
    [step] = (await runtime.trace(run.id)).steps
    [call] = [call for call in step.calls if call.effect == "model"]
    sent = json.dumps(call.arguments, default=str)
    assert all(words in sent for words in ("Where is A-1001?", "4900", "Thanks")), sent


async def go_on_from_a_summary(page, session, row):
    """With the first turn out of reach, the model still gets the prompt, and each message once."""
    table = (ROOT / "docs/guides/chat.md").read_text(encoding="utf-8")
    names = {"pydantic_ai": pydantic_ai, "langchain_core": langchain_core, "text": "In short"}
    note = eval(re.search(rf"^\| {row}.* \| `(.+)` \|$", table, re.MULTILINE)[1], names)
    compacting, runtime = af.Flow("compacting"), page.runtime

    @compacting.step
    async def summarize(ctx: af.Context) -> None:
        await ctx.session.append(note, replace=True)

    await runtime.run(compacting, session=session)
    for text in ("And now?", "Goodbye"):
        run = await runtime.run(page.flow, {"text": text}, session=session)
        assert run.status == "accepted", run.failure
    [step] = (await runtime.trace(run.id)).steps
    sent = json.dumps([c.arguments for c in step.calls if c.effect == "model"], default=str)
    assert re.findall("Thanks|In short|And now|Goodbye", sent) == ["In short", "And now", "Goodbye"]
    assert "Be brief." in sent


@around("import openai")
async def _(page, block):
    with on_loopback() as provider:
        await block()
        await page.client.close()
    assert len(provider.requests) == 2


def with_a_tool(words, row):
    @around(words)
    async def _(page, block):
        with on_loopback() as provider:
            provider.script.append(Reply(calls=(LOOK_UP,)))
            await block()
            await converse(page, words)
            await go_on_from_a_summary(page, words, row)


with_a_tool("integrations.pydantic_ai", "Pydantic AI")
with_a_tool("integrations.langgraph", "LangGraph")
with_a_tool("integrations.openai_agents", "OpenAI")

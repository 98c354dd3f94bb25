from contextlib import closing, contextmanager

import pytest
from agents import SQLiteSession, function_tool, set_tracing_disabled
from agents.models import openai_provider

from tests.docs.running import around
from tests.docs.shop import accepted
from tests.host.integrations.openai_agents.scripted_openai import asks, serving

set_tracing_disabled(True)


@function_tool
def get_order(order_id: str) -> int:
    """Look an order up."""
    return 4900


@function_tool
def refund(order_id: str, cents: int) -> str:
    """Pay an order back."""
    return "R-1"


@contextmanager
def on_loopback():
    with serving() as provider, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", provider.url)
        patch.setenv("OPENAI_API_KEY", "not-a-key")
        patch.setattr(openai_provider, "_http_client", None)
        yield provider


async def answered(page, flow, inputs):
    with on_loopback() as provider:
        provider.script += [asks("get_order", order_id="A-1001")]
        return await accepted(page.runtime, flow, {"question": "Where is A-1001?", **inputs})


@around("integrations.openai_agents")
async def _(page, block):
    await block()
    assert (await answered(page, page.flow, {})).spent.usd


@around("SQLiteSession")
async def _(page, block):
    await block()
    await answered(page, page.chat, {"customer": "42"})
    with closing(SQLiteSession("42", "chats.db")) as session:
        assert len(await session.get_items()) == 4


@around("dry-run")
async def _(page, block):
    with on_loopback() as provider:
        await block()
    assert provider.requests == []

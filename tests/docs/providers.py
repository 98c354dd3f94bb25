"""For the pages whose code would call OpenAI."""

from contextlib import contextmanager

import pytest

from tests.host.integrations.clients.provider import KEY, Reply, serving


@contextmanager
def _on_loopback():
    with serving() as provider, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        patch.setenv("OPENAI_API_KEY", KEY)
        patch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        yield provider


@contextmanager
def openai_on_loopback():
    with _on_loopback() as provider:
        yield provider
    assert provider.requests


async def with_a_key(page, block):
    """For a block that makes a client, and sends nothing."""
    with _on_loopback() as provider:
        await block()
    assert provider.requests == []


async def asking_for_a_refund(page, block):
    """For a block whose agent asks for a refund, and replies once that is approved."""
    with _on_loopback() as provider:
        provider.script.append(Reply(calls=[("refund", {"order_id": "A-1001", "cents": 4900})]))
        await block()
    assert len(provider.requests) == 2

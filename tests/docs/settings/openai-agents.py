from contextlib import closing

import pytest
from agents import SQLiteSession, set_tracing_disabled
from agents.models import openai_provider

from tests.docs.providers import asking_for_a_refund, openai_on_loopback, with_a_key
from tests.docs.running import around
from tests.docs.shop import accepted

set_tracing_disabled(True)


@around("# support.py")
async def _(page, block):
    await with_a_key(page, block)


@around("affidavit approve")
async def _(page, block):
    await asking_for_a_refund(page, block)


@around("SQLiteSession")
async def _(page, block):
    await block()
    with openai_on_loopback(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(openai_provider, "_http_client", None)
        await accepted(page.runtime, page.chat, {"customer": "42", "question": "Hello"})
    with closing(SQLiteSession("42", "chats.db")) as session:
        assert len(await session.get_items()) == 2


@around("dry-run")
async def _(page, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(openai_provider, "_http_client", None)
        await with_a_key(page, block)

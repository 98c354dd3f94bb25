from pathlib import Path

import pytest

from tests.docs.running import around
from tests.docs.shop import accepted


@around("affidavit_simulate(flow")
async def _(page, block):
    await block()
    assert page.bank == []


@around("affidavit_replays(")
async def _(page, block):
    Path("tests/packets").mkdir(parents=True)
    run = await accepted(page.runtime, page.flow, {"paid": 4900})
    await page.runtime.export(run.id, "tests/packets/refund.zip")
    await page.runtime.backup("runs-copy")
    await block()


@around("affidavit_simulate(chat")
async def _(page, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", "unused")
        await block()

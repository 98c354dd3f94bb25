from pathlib import Path

from tests.docs.running import around
from tests.docs.shop import record_a_run


@around("affidavit export")
async def _(page, block):
    await record_a_run()
    await block()


@around("--write-anchor")
async def _(page, block):
    Path("../elsewhere").mkdir()
    await block()

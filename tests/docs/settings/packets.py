from pathlib import Path

from docs.running import around
from docs.shop import record_a_run


@around("affidavit export")
async def _(page, block):
    await record_a_run()
    await block()


@around("--write-anchor")
async def _(page, block):
    Path("../elsewhere").mkdir()
    await block()

from datetime import UTC, datetime, timedelta
from pathlib import Path

from docs.running import around
from docs.shop import accepted, refund_flow

import affidavit as af


@around("runtime.erase(")
async def _(page, block):
    run = await accepted(page.runtime, refund_flow()[0])
    await block(run=run, UTC=UTC, datetime=datetime, timedelta=timedelta)


@around("check_payload_store(")
async def _(page, block):
    await block(OurPayloadStore=af.FolderPayloadStore, empty_bucket=Path("bucket"))

from datetime import UTC, datetime, timedelta
from pathlib import Path

import affidavit as af
from tests.docs.running import around
from tests.docs.shop import accepted, refund_flow


@around("runtime.erase(")
async def _(page, block):
    run = await accepted(page.runtime, refund_flow()[0])
    await block(run=run, UTC=UTC, datetime=datetime, timedelta=timedelta)


@around("check_payload_store(")
async def _(page, block):
    await block(OurPayloadStore=af.FolderPayloadStore, empty_bucket=Path("bucket"))

from pathlib import Path

import affidavit as af
from tests.docs.running import around
from tests.docs.shop import accepted, refund_flow


class Bank:
    def __init__(self):
        self.payments = []
        self.clear = self.payments.clear

    def look_up(self, cents):
        return af.Happened("R-1") if cents in self.payments else af.NotHappened()


bank = Bank()
flow, *_ = refund_flow(bank.payments.append, reconcile=bank.look_up)


@around("affidavit_replays(")
async def _(page, block):
    Path("tests/packets").mkdir(parents=True)
    run = await accepted(page.runtime, flow)
    await page.runtime.export(run.id, "tests/packets/refund.zip")
    await page.runtime.backup("runs-copy")
    await block()

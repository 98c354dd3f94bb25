from pathlib import Path

from docs.running import around
from docs.shop import accepted, refund_flow

import affidavit as af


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
    await block()

import affidavit as af
from tests.docs.running import around
from tests.docs.shop import refund_flow


@around("# rules.py")
async def _(page, block):
    await block()
    said = af.ObservedCall("customer", {}, result={"content": "No"}, effect="read")
    change = af.ObservedCall("cancel_reservation", {}, result="done", effect="write")
    work = af.Observation([af.ObservedStep("agent", [said, change], output="Done.")])
    assert (await page.runtime.observe(work, page.flow)).status == "rejected"


@around("runtime.observe(")
async def _(page, block):
    await block(flow=refund_flow()[0])
    assert (page.run.status, page.run.failure) == ("non_certifiable", None)

"""The first example also survives a signal that doesn't fit."""

import affidavit as af
from tests.docs.running import around


@around("class Payment")
async def _(page, block):
    await block()
    async with af.open_runtime() as runtime:
        run = await runtime.run(page.flow)
        assert (
            run.waiting_on[0].type == (await runtime.requests(kind="signal"))[0].type == "Payment"
        )
        await runtime.signal(run.id, "paid", {"cents": "2500"})
        run = await runtime.resume(run.id, page.flow)
        assert "doesn't fit type=Payment" in run.waiting_on[0].arguments["question"]
        await runtime.answer(run.id, {"cents": 2500}, by="ann")
        assert (await runtime.resume(run.id, page.flow)).outputs == {"payment": "paid 2500"}

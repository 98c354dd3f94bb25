import affidavit as af
from tests.docs.running import around


@af.tool(effect="model", reserve=af.Cost(usd="0.01"))
async def ask_model(prompt: str) -> str:
    return "yes"


@around("runtime.rejudge(")
async def _(page, block):
    await block()
    rules = {finding.rule for finding in page.run.findings}
    assert {"within_limit", "polite", "small_refunds"} <= rules

from pathlib import Path

from mcp import StdioServerParameters

from affidavit.integrations import mcp  # noqa: F401
from tests.docs.running import around
from tests.docs.shop import accepted
from tests.paths import ROOT

example = ROOT / "examples/hosts/mcp_agent.py"
Path("shop.py").write_text(f"import runpy; runpy.run_path({str(example)!r})['server'].run()")

server = StdioServerParameters(command="python", args=["shop.py"])
options = {"get_order": {"effect": "read"}, "refund": {"approval": True}}


@around("mcp.load(")
async def _(page, block):
    await block()
    flow = page.af.Flow("lookup")

    @flow.step(tools=page.shop)
    async def order() -> dict:
        return await page.shop.get_order(order_id="A-1001")

    assert (await accepted(page.runtime, flow)).outputs == {"order": {"cents": 4900}}

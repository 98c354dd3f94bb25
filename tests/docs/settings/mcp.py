from pathlib import Path

from tests.docs.running import around
from tests.paths import ROOT


@around("mcp.discover(")
async def _(page, block):
    example = ROOT / "examples/hosts/mcp_agent.py"
    Path("shop.py").write_text(f"import runpy; runpy.run_path({str(example)!r})['server'].run()")
    await block()
    assert [request.tool for request in page.run.waiting_on] == ["refund"]

"""Govern an MCP server's tools, with a write that waits for approval across a restart.

    pip install '.[mcp]'
    python examples/hosts/mcp_agent.py    # stops before the refund
    python examples/hosts/mcp_agent.py    # approves it, resumes and replays

The file is also the server, which it starts on stdio.
"""

import sys

import anyio
from mcp import Client, StdioServerParameters
from mcp.server.mcpserver import MCPServer

import affidavit as af
from affidavit.integrations import mcp

server = MCPServer("shop", log_level="WARNING")


@server.tool()
def get_order(order_id: str) -> dict[str, int]:
    """Look an order up."""
    return {"cents": 4900}


@server.tool()
def refund(order_id: str, cents: int) -> str:
    """Pay an order back."""
    return f"refunded {cents} cents of {order_id}"


def refund_flow(shop: mcp.Toolset) -> af.Flow:
    flow = af.Flow("mcp-refund", budget=af.Budget(calls=5))

    @flow.step(tools=shop)
    async def payment(order_id: str) -> str:
        order = await shop.get_order(order_id=order_id)
        return await shop.refund(order_id=order_id, cents=order["cents"])

    return flow


async def main() -> None:
    command = StdioServerParameters(command=sys.executable, args=[__file__, "serve"])
    async with Client(command) as client, af.open_runtime() as runtime:
        options = {"get_order": {"effect": "read"}, "refund": {"approval": True}}
        flow = refund_flow(await mcp.discover(client, options=options))

        waiting = await runtime.runs(flow=flow.name, status="waiting")
        if not waiting:
            run = await runtime.run(flow, {"order_id": "A-1001"})
            print(f"{run.status}: {run.reason}\nRun this again to approve it.")
            return
        await runtime.approve(waiting[0].id, by="ops")
        run = await runtime.resume(waiting[0].id, flow)
        print(f"{run.status}: {run.outputs['payment']}")
        print(f"replay: {(await runtime.replay(run.id, flow)).verdict}")


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        server.run()
    else:
        anyio.run(main)

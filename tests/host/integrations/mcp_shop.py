"""An MCP server on stdio. `python mcp_shop.py LEDGER` appends a line to LEDGER for each refund."""

import os
import sys
from pathlib import Path

from mcp.server.mcpserver import Context, MCPServer
from mcp.types import ToolAnnotations


def shop(ledger):
    server = MCPServer("shop", log_level="CRITICAL")

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    def get_order(order_id: str) -> dict[str, int]:
        """Look an order up."""
        return {"cents": {"A-1": 4900}[order_id]}

    @server.tool(annotations=ToolAnnotations(idempotent_hint=True))
    def refund(order_id: str, cents: int, ctx: Context, then: str = "answer") -> str:
        key = ctx.request_context.meta["affidavit/idempotencyKey"]
        with ledger.open("a") as file:
            file.write(f"{order_id} {cents} {key}\n")
        if then == "fail":
            raise RuntimeError("the mail could not be sent")
        if then == "die":
            os._exit(1)
        return "R-1"

    return server


if __name__ == "__main__":
    shop(Path(sys.argv[1])).run()

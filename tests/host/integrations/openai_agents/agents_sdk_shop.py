"""An MCP server on stdio, which appends a line to the file that it is given for each refund."""

import os
import sys

from mcp import MCPError
from mcp.server.mcpserver import MCPServer

server = MCPServer("shop", log_level="CRITICAL")


@server.tool()
def get_order(order_id: str) -> dict[str, int]:
    return {"cents": {"A-1": 4900}[order_id]}


@server.tool()
def refund(cents: int, then: str = "answer") -> str:
    with open(sys.argv[1], "a") as ledger:
        ledger.write(f"{cents}\n")
    if then == "fail":
        raise RuntimeError("the mail could not be sent")
    if then == "refuse":
        raise MCPError(-32603, "try again")
    if then == "die":
        os._exit(1)
    return "R-1"


if __name__ == "__main__":
    server.run()

"""An MCP server's tools as governed tools."""

from affidavit.extras import needs

needs("mcp", "mcp")

from affidavit.integrations.mcp.toolset import (  # noqa: E402
    IDEMPOTENCY_KEY,
    ServerError,
    Toolset,
    discover,
    load,
    save,
)

__all__ = ["IDEMPOTENCY_KEY", "ServerError", "Toolset", "discover", "load", "save"]

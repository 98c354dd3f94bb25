"""An MCP server's tools as governed tools."""

from affidavit.extras import needs

needs("mcp", "mcp")

from affidavit.integrations.mcp.calling import IDEMPOTENCY_KEY, ServerError  # noqa: E402
from affidavit.integrations.mcp.toolset import Toolset, discover, load, save  # noqa: E402

__all__ = ["IDEMPOTENCY_KEY", "ServerError", "Toolset", "discover", "load", "save"]

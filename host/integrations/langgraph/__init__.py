"""LangGraph: pass the model and the graph through a `Governance`, and give it to the step."""

from affidavit.extras import needs

needs("langgraph", "langgraph")

from affidavit.integrations.langgraph.governance import Governance  # noqa: E402
from affidavit.integrations.prices import Price  # noqa: E402

__all__ = ["Governance", "Price"]

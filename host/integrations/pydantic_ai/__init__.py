"""pydantic-ai: give an agent the capability `Governance`, and give its step the same object."""

from affidavit.extras import needs

needs("pydantic_ai", "pydantic-ai")

from affidavit.integrations.prices import Price  # noqa: E402
from affidavit.integrations.pydantic_ai.capability import Governance  # noqa: E402

__all__ = ["Governance", "Price"]

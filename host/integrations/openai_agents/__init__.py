"""The OpenAI Agents SDK: run `governance.agent(agent)` in a step that lists the `Governance`."""

from affidavit.extras import needs

needs("agents", "openai-agents")

from affidavit.integrations.openai_agents.governance import Governance  # noqa: E402
from affidavit.integrations.prices import Price  # noqa: E402

__all__ = ["Governance", "Price"]

"""What an integration leaves in users' records, and so must keep for their runs to resume."""

import sys

import anthropic
import openai
import pytest
from mcp.types import Tool

import affidavit as af
from affidavit.integrations import anthropic as governed_anthropic
from affidavit.integrations import langgraph, mcp, pydantic_ai
from affidavit.integrations import openai as governed_openai

NOWHERE = {"base_url": "http://127.0.0.1:1", "api_key": "unused"}
DECLARED = {"look": "read", "pay": {"approval": True}}
REFUND = Tool(name="refund", input_schema={"properties": {"cents": {"type": "integer"}}})


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_release_keeps_the_fingerprint_of_a_plan_that_grants_an_integrations_tools():
    async def fingerprint(tools):
        flow = af.Flow("pinned")
        flow.step(lambda: None, id="work", tools=[tools])
        return (await af.plan(flow)).fingerprint[:16]

    granted = {
        "openai": governed_openai.govern(openai.AsyncOpenAI(**NOWHERE)),
        "anthropic": governed_anthropic.govern(anthropic.AsyncAnthropic(**NOWHERE)),
        "pydantic-ai": pydantic_ai.Governance(tools=DECLARED),
        "langgraph": langgraph.Governance(tools=DECLARED),
        "mcp": mcp.Toolset([REFUND]),
    }
    assert {name: await fingerprint(tools) for name, tools in granted.items()} == {
        "openai": "9c858624f78776d7",
        "anthropic": "0041f8b39852b28e",
        "pydantic-ai": "7032a5825cfb96ba",
        "langgraph": "c35647f5bc040f04",
        "mcp": "9dcb66be044a00f0",
    }


@pytest.mark.parametrize(
    "recorded",
    [
        "clients.exchange.Declined",
        "clients.exchange.Failed",
        "langgraph.tools.Declined",
        "mcp.calling.ServerError",
        "pydantic_ai.toolset.Declined",
    ],
)
def test_an_error_that_records_name_is_still_found_under_that_name(recorded):
    module, _, name = f"affidavit.integrations.{recorded}".rpartition(".")
    assert issubclass(getattr(sys.modules[module], name), Exception)

"""What an integration leaves in users' records, and so must keep for their runs to resume."""

import io
import os
import subprocess
import sys
import tarfile

import anthropic
import openai
import pytest
from mcp.types import Tool

import affidavit as af
from affidavit.integrations import anthropic as governed_anthropic
from affidavit.integrations import langgraph, mcp, pydantic_ai
from affidavit.integrations import openai as governed_openai
from tests.host.integrations import format1_agents
from tests.host.integrations.clients.provider import Reply
from tests.paths import ROOT

FORMAT_1_COMMIT = "beb3a95"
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


@pytest.fixture
def format_1_package(tmp_path):
    """From the history, since what a framework records also depends on the framework's version."""
    command = ["git", "archive", FORMAT_1_COMMIT, "actors", "contracts", "host", "storage"]
    done = subprocess.run(command, capture_output=True, cwd=ROOT)
    if done.returncode:
        pytest.skip("this clone lacks the history of the release that wrote format 1")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as packed:
        packed.extractall(tmp_path, filter="data")
    (tmp_path / "old").mkdir()
    package = (tmp_path / "host").rename(tmp_path / "old" / "affidavit")
    for name in ("actors", "contracts", "storage"):
        (tmp_path / name).rename(package / name)
    return package.parent


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.folder_only
async def test_open_format_1_runs_match_their_model_calls(store, provider, format_1_package):
    turns = [Reply(calls=[("look", {"order": "A"})]), Reply(calls=[("refund", {"cents": 500})])]
    provider.script, url = turns * 3, f"{provider.url}/v1"
    environment = {**os.environ, "PYTHONPATH": str(format_1_package)}
    command = [sys.executable, format1_agents.__file__, store, url]
    subprocess.run(command, env=environment, check=True)

    async with af.open_runtime(store) as runtime:
        for done, (name, flow) in enumerate(format1_agents.flows_at(url), 1):
            await runtime.approve(name, by="ops")
            run = await runtime.resume(name, flow)
            assert (run.outputs, run.spent.tokens) == ({"answer": "Hi thére"}, 75), run.reason
            assert (await runtime.replay(name, flow)).differences == ()
            assert (format1_agents.paid, len(provider.requests)) == ([500] * done, 6 + done)
        formats = await runtime.sql(
            "SELECT body ->> 'format' FROM events WHERE run_id LIKE 'with%' AND seq = 1"
        )
        assert list(formats.rows) == [(None,)] * 3

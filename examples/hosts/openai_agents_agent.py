"""An OpenAI Agents SDK agent with a budget and a replay. It needs no key and no network.

pip install '.[openai-agents]'
python examples/hosts/openai_agents_agent.py
"""

import asyncio
import os
import tempfile

from agents import Agent, ModelSettings, Runner, function_tool, set_default_openai_api
from stand_in import stand_in

import affidavit as af  # added
from affidavit.integrations.openai_agents import Governance  # added

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
set_default_openai_api("chat_completions")  # The one that the stand-in speaks.


@function_tool
def stock(item: str) -> int:
    """How many of an item the shop has."""
    print(f"  the {item}s are counted")
    return {"kettle": 12}.get(item, 0)


agent = Agent(
    name="Shop assistant",
    instructions="Answer from the shop's stock.",
    model="gpt-4o-mini",
    model_settings=ModelSettings(max_tokens=200),
    tools=[stock],
)

governance = Governance(tools={"stock": "read"})  # added
agent = governance.agent(agent)  # added
flow = af.Flow("shop-assistant", budget=af.Budget(usd="0.10"))  # added


@flow.step(tools=[governance])  # added
async def answer(question: str) -> str:
    result = await Runner.run(agent, question)
    return result.final_output


async def tour(store: str) -> None:
    async with af.open_runtime(store) as runtime:
        print("Run")
        run = await runtime.run(flow, {"question": "How many kettles do we have?"})
        print(f"  {run.status}: {run.outputs['answer']} ({run.spent.tokens} tokens)\nReplay")
        print(f"  {(await runtime.replay(run.id, flow)).verdict}")


if __name__ == "__main__":
    with stand_in() as url, tempfile.TemporaryDirectory() as folder:
        os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="unused")
        asyncio.run(tour(folder))

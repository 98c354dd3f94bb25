"""Flows of one step, which runs an agent in one of the SDK's three ways."""

from agents import Agent, Runner

import affidavit as af
from affidavit.integrations.openai_agents import Governance

WAYS = ("run", "run_streamed", "run_sync")


async def finished(agent, way="run", question="Hello", **options):
    if way == "run":
        return await Runner.run(agent, question, **options)
    result = Runner.run_streamed(agent, question, **options)
    async for _ in result.stream_events():
        pass
    return result


def flow_of(governance, agent, way="run", *, budget=None, returns="output", also=(), **options):
    flow = af.Flow("support", budget=budget)

    def output_of(result):
        return result.to_input_list() if returns == "history" else result.final_output

    def blocking():
        return output_of(Runner.run_sync(agent, "Hello", **options))

    async def awaited():
        return output_of(await finished(agent, way, **options))

    flow.step(tools=[governance, *also], id="answer")(blocking if way == "run_sync" else awaited)
    return flow


def governed_flow(tools, declared=None, way="run", *, on_denial="stop", **options):
    governance = Governance(tools=declared, on_denial=on_denial)
    return flow_of(governance, governance.agent(Agent("clerk", tools=tools)), way, **options)

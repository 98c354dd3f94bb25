"""`python crashing_chat.py STORE SESSION WHEN` dies before, during or after saving the session."""

import asyncio
import os
import signal
import sys

from agents import Agent, Runner, SQLiteSession, function_tool

import affidavit as af
from affidavit.integrations.openai_agents import Governance


class Dying(SQLiteSession):
    async def add_items(self, items):
        await super().add_items(items[: {"before": 0, "during": 1, "after": None}[sys.argv[3]]])
        os.kill(os.getpid(), signal.SIGKILL)


@function_tool
def refund(cents: int) -> str:
    return "paid"


def chat(session):
    governance, flow = Governance(), af.Flow("chat")
    agent = governance.agent(Agent("clerk", tools=[refund]))

    @flow.step(tools=[governance])
    async def answer() -> str:
        return (await Runner.run(agent, "Hello", session=session)).final_output

    return flow


async def main():
    async with af.open_runtime(sys.argv[1], lease_seconds=1) as runtime:
        await runtime.run(chat(Dying("chat", sys.argv[2])))


if __name__ == "__main__":
    asyncio.run(main())

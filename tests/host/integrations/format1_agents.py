"""Agents as the release of format 1 had users write them. Run as a script, it begins a run of each.

python format1_agents.py STORE URL
"""

import json
import sys

import openai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import affidavit as af
from affidavit.integrations import langgraph, pydantic_ai
from affidavit.integrations.openai import govern

DECLARED = {"look": {"effect": "read"}, "refund": {"effect": "write", "approval": True}}
paid = []


class Order(BaseModel):
    cents: int


async def look(order: str) -> Order:
    """Look an order up."""
    return Order(cents=500)


async def refund(cents: int) -> str:
    """Pay it back."""
    paid.append(cents)
    return "paid"


def with_a_client(url):
    client = govern(openai.AsyncOpenAI(base_url=url, api_key="unused"))
    tools = {f.__name__: af.tool(**DECLARED[f.__name__])(f) for f in (look, refund)}

    async def body():
        history = [{"role": "user", "content": "Help"}]
        while True:
            reply = await client.chat.completions.create(model="gpt-4o", messages=history)
            history.append((message := reply.choices[0].message).model_dump(exclude_none=True))
            if not message.tool_calls:
                return message.content
            [call] = message.tool_calls
            said = await tools[call.function.name](**json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": str(said)})

    return body, [client, *tools.values()]


def with_pydantic_ai(url):
    governance = pydantic_ai.Governance(tools=DECLARED)
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(url, "unused"))
    agent = Agent(model, tools=[look, refund], capabilities=[governance])

    async def body():
        return (await agent.run("Help")).output

    return body, [governance]


def with_langgraph(url):
    governance = langgraph.Governance(tools=DECLARED)
    model = governance.model(ChatOpenAI(model="gpt-4o", base_url=url, api_key="unused"))
    graph = governance.graph(create_agent(model, [look, refund]))

    async def body():
        return (await graph.ainvoke({"messages": [("user", "Help")]}))["messages"][-1].content

    return body, [governance]


def flows_at(url):
    for make in (with_a_client, with_pydantic_ai, with_langgraph):
        body, tools = make(url)
        flow = af.Flow(make.__name__, budget=af.Budget(usd="10"))
        flow.step(body, id="answer", tools=tools)
        yield make.__name__, flow


if __name__ == "__main__":
    for name, flow in flows_at(sys.argv[2]):
        run = af.run(flow, store=sys.argv[1], run_id=name, backend="asyncio")
        assert run.status == "waiting", run

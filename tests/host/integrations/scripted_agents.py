"""pydantic-ai agents on a scripted model, and flows that run them."""

import json

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.usage import RequestUsage

import affidavit as af
from affidavit.integrations.pydantic_ai import Governance, Price

PRICES = {"scripted": Price(input="1", output="10")}


class Script:
    """A model that makes one turn's calls in each response, and then says what it was told."""

    def __init__(self, *turns, name="scripted"):
        self.turns, self.asked = turns, 0
        self.model = FunctionModel(
            self.respond, stream_function=self.stream, model_name=name, settings={"max_tokens": 100}
        )

    async def respond(self, messages, info):
        self.asked += 1
        turn = sum(isinstance(message, ModelResponse) for message in messages)
        if turn < len(self.turns):
            parts = [ToolCallPart(name, arguments) for name, arguments in self.turns[turn]]
        else:
            parts = [TextPart("told " + " ".join(str(p.content) for p in messages[-1].parts))]
        return ModelResponse(parts=parts, usage=RequestUsage(input_tokens=100, output_tokens=20))

    async def stream(self, messages, info):
        for index, part in enumerate((await self.respond(messages, info)).parts):
            if isinstance(part, TextPart):
                for word in part.content.split(" "):
                    yield word + " "
            else:
                yield {index: DeltaToolCall(part.tool_name, json.dumps(part.args))}


def flow_of(agent, governance, budget=None, **run_options):
    flow = af.Flow("support", budget=budget)

    @flow.step(tools=[governance])
    async def answer():
        return (await agent.run("help", **run_options)).output

    return flow


def governed_flow(script, tools, declared=None, budget=None, **options):
    governance = Governance(tools=declared, prices=PRICES)
    capabilities = [governance, *options.pop("capabilities", ())]
    agent = Agent(script.model, tools=tools, capabilities=capabilities, **options)
    return flow_of(agent, governance, budget)

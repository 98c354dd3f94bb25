"""Governing a pydantic-ai agent changes nothing that the model or the user's code can see."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import anyio
import pytest
from pydantic import BaseModel, Field, SecretStr, field_validator
from pydantic_ai import Agent, ModelRetry, RunContext, ToolReturn
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.direct import model_request
from pydantic_ai.messages import ModelMessage, ModelRequest, ToolReturnPart
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import affidavit as af
from affidavit.contracts.values.generated_fields import steady
from affidavit.integrations.pydantic_ai import Governance
from tests.host.integrations.clients.provider import KEY, Reply
from tests.host.integrations.runs import accepted, assert_replays

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def model(provider):
    return OpenAIChatModel("gpt-4o", provider=OpenAIProvider(f"{provider.url}/v1", KEY))


class Refund(BaseModel):
    cents: int = Field(alias="dollars")

    @field_validator("cents")
    @classmethod
    def in_cents(cls, dollars):
        return dollars * 100


class Door(BaseModel):
    code: SecretStr


@dataclass
class Line:
    price: Decimal
    day: date


class OutOfStock(ModelRetry):
    pass


RESULTS = {
    "alias and validator": lambda: Refund(dollars=5),
    "decimal": lambda: {"lines": [Line(Decimal("1.50"), date(2026, 1, 2))], "ids": (1, 2)},
    "set": lambda: {7},
    "metadata": lambda: ToolReturn("ok", metadata=Line(Decimal("2.0"), date(2026, 3, 4))),
    "our own marker": lambda: {"pydantic_ai": 1},
    "surrogate": lambda: "caf\udce9",
}


def step_of(body, governance):
    flow = af.Flow("values")
    flow.step(body, id="work", tools=[governance])
    return flow


async def both_ways(runtime, provider, make_agent, script):
    """What the code gets, which must be the same ungoverned, governed and replayed."""
    got, governance = [], Governance()

    async def use(agent):
        try:
            result = await agent.run("Help")
        except Exception as error:
            return got.append(type(error))
        parts = (part for message in result.all_messages() for part in message.parts)
        returned = [(p.content, p.metadata) for p in parts if isinstance(p, ToolReturnPart)]
        got.append((result.output, returned))

    provider.script = [*script]
    await use(make_agent([]))
    plain, provider.requests[:], provider.script = [*provider.requests], [], [*script]
    agent = make_agent([governance])

    async def body():
        await use(agent)

    flow = step_of(body, governance)
    await assert_replays(runtime, await accepted(runtime, flow), flow)
    assert steady(provider.requests) == steady(plain)
    assert got[0] == got[1] == got[2]
    return got[0]


@pytest.mark.parametrize("case", RESULTS)
async def test_a_result_reaches_the_model_and_the_history_as_it_was(runtime, provider, model, case):
    def look():
        return RESULTS[case]()

    def make(capabilities):
        return Agent(model, tools=[look], capabilities=capabilities)

    await both_ways(runtime, provider, make, [Reply(calls=[("look", {})])])


async def test_a_secret_in_a_result_is_masked_for_the_model_either_way(runtime, provider, model):
    def look():
        return Door(code="blue")

    governance, provider.script = Governance(), [Reply(calls=[("look", {})]), Reply()] * 2
    await Agent(model, tools=[look]).run("Help")
    agent = Agent(model, tools=[look], capabilities=[governance])

    async def body():
        await agent.run("Help")

    await accepted(runtime, step_of(body, governance))
    assert steady(provider.requests[:2]) == steady(provider.requests[2:])


async def test_arguments_and_output_are_validated_once(runtime, provider, model):
    given = []

    def pay(refund: Refund, door: Door, price: Decimal, note: str):
        given.append((refund.cents, door.code.get_secret_value(), price, note))

    def make(capabilities):
        return Agent(model, tools=[pay], output_type=Refund, capabilities=capabilities)

    arguments = {"refund": {"dollars": 5}, "door": {"code": "blue"}, "price": "1.50", "note": "é"}
    script = [Reply(calls=[("pay", arguments)]), Reply(calls=[("final_result", {"dollars": 7})])]
    output, _ = await both_ways(runtime, provider, make, script)
    assert (output.cents, given) == (700, [(500, "blue", Decimal("1.50"), "é")] * 2)


async def test_a_subclass_of_an_error_keeps_its_class(runtime, provider, model):
    caught = []

    def order():
        raise OutOfStock("none left")

    class Watch(AbstractCapability):
        async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
            try:
                return await handler(args)
            except Exception as error:
                caught.append(isinstance(error.__cause__ or error, OutOfStock))
                raise

    def make(capabilities):
        return Agent(model, tools=[order], capabilities=[Watch(), *capabilities])

    await both_ways(runtime, provider, make, [Reply(calls=[("order", {})])])
    assert caught == [True] * 3


@pytest.mark.parametrize("declared", ["write", "inline"])
async def test_a_capability_that_runs_a_write_again_gets_its_first_result(
    runtime, provider, model, declared
):
    paid, provider.script = [], [Reply(calls=[("refund", {})])] * 2

    @af.tool(effect="write")
    async def pay() -> int:
        paid.append(1)
        return len(paid)

    async def refund() -> int:
        return await pay()

    class Twice(AbstractCapability):
        async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
            return [await handler(args), await handler(args)]

    governance = Governance(tools={"refund": declared})
    agent = Agent(model, tools=[refund], capabilities=[Twice(), governance])
    flow = af.Flow("twice")

    @flow.step(tools=[governance, pay])
    async def work():
        await agent.run("Help")

    await accepted(runtime, flow)
    assert [m["content"] for m in provider.requests[-1]["messages"][2::2]] == ["[1,1]", "[2,2]"]


async def test_a_returned_history_replays_and_a_changed_one_does_not(runtime, model):
    governance, prompts = Governance(), iter(["Help"] * 3)
    agent, notes = Agent(model, capabilities=[governance]), iter([1, 1, 2])

    async def body() -> list[ModelMessage]:
        history = (await agent.run(next(prompts))).all_messages()
        history[0].metadata = {"id": next(notes)}
        return history

    flow = step_of(body, governance)
    run = await accepted(runtime, flow)
    await assert_replays(runtime, run, flow)
    assert (await runtime.replay(run.id, flow)).verdict == "unacceptable"


@pytest.mark.parametrize("how", ["run", "stream", "direct"])
async def test_what_is_left_ungoverned_is_refused_only_beside_a_governance(
    runtime, provider, model, how
):
    async def body():
        if how == "direct":
            await model_request(model, [ModelRequest.user_text_prompt("Help")])
        elif how == "run":
            await Agent(model).run("Help")
        else:
            async with Agent(model).run_stream("Help") as result:
                await result.get_output()

    run = await runtime.run(step_of(body, Governance()))
    assert (run.failure.code, provider.requests) == ("call.ungoverned", [])
    await body()
    assert len(provider.requests) == 1


async def test_a_blocking_agent_on_a_real_client_runs_on_trio(store, provider, model):
    governance, provider.script = Governance(), [Reply(calls=[("look", {})])]

    def look():
        return "in stock"

    agent = Agent(model, tools=[look], capabilities=[governance])
    flow = step_of(lambda: agent.run_sync("Help").output, governance)
    run = await anyio.to_thread.run_sync(lambda: af.run(flow, store=store, backend="trio"))
    assert (run.outputs, run.spent.tokens) == ({"work": "Hi thére"}, 50)


@dataclass
class Deps:
    customer_id: str


@pytest.mark.parametrize("wrap", [str, Deps])
async def test_a_resume_never_gives_one_customer_anothers_refund(runtime, provider, model, wrap):
    paid, customers = [], ["alice", "bob"]
    provider.script = [Reply(calls=[("refund", {"cents": 5})]), Reply()] * 2

    def refund(ctx: RunContext, cents: int) -> str:
        paid.append(ctx.deps)
        return "paid"

    governance = Governance(tools={"refund": {"approval": True}})
    agent = Agent(model, tools=[refund], capabilities=[governance])

    async def body():
        for customer in customers:
            await agent.run("Refund the fee", deps=wrap(customer))

    flow = step_of(body, governance)
    run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    await runtime.approve(run.id, by="ops", request=run.waiting_on[0].id)
    customers.reverse()
    run = await runtime.resume(run.id, flow)
    assert paid in ([wrap("alice")], [wrap("alice"), wrap("bob")])
    customers.reverse()
    run = await runtime.resume(run.id, flow)
    assert (run.status, paid) == ("accepted", [wrap("alice"), wrap("bob")])
    await assert_replays(runtime, run, flow)
    customers[0] = "mallory"
    assert (await runtime.replay(run.id, flow)).verdict in ("unacceptable", "non_certifiable")


async def test_a_returned_history_may_hold_a_tools_own_class(runtime, provider, model):
    governance, provider.script = Governance(), [Reply(calls=[("look", {})])]

    def look():
        return Refund(dollars=5)

    agent = Agent(model, tools=[look], capabilities=[governance])

    async def body() -> list[ModelMessage]:
        return (await agent.run("Help")).all_messages()

    flow = step_of(body, governance)
    run = await accepted(runtime, flow)
    assert run.outputs["work"][2].parts[0].content == Refund(dollars=5)
    await assert_replays(runtime, run, flow)


async def test_an_envelope_can_name_the_agents_model_calls(runtime, provider, model):
    governance, provider.script = Governance(), [Reply(), Reply(words=["Hello"])] * 2
    agent = Agent(model, capabilities=[governance])

    async def body():
        await agent.run("Help")

    for path, verdict in [("agent.request", "acceptable_with_warnings"), ("agent", "unacceptable")]:
        flow = af.Flow("talk", envelope=af.Envelope(may_differ=[f"tool:{path}"]))
        flow.step(body, tools=[governance])
        run = await accepted(runtime, flow)
        assert (await runtime.replay(run.id, flow, fresh=["model"])).verdict == verdict

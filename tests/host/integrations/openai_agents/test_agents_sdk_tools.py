import asyncio
import functools
import json
import threading
from decimal import Decimal
from typing import Annotated

import agents
import pytest
from agents import Agent, FunctionTool, RunContextWrapper, Runner, function_tool
from agents.tool_context import ToolContext
from pydantic import AfterValidator, BaseModel, Field, SecretStr

import affidavit as af
from affidavit.contracts.values.generated_fields import steady
from affidavit.integrations.openai_agents import Governance
from tests.host.integrations.openai_agents.agent_flows import WAYS, finished, flow_of, governed_flow
from tests.host.integrations.openai_agents.scripted_openai import asks
from tests.host.integrations.runs import accepted, assert_replays, calls_of

pytestmark = pytest.mark.anyio


class Till:
    def __init__(self):
        self.paid, self.handled = [], []

    def handler(self, ctx, error):
        self.handled.append(error)
        return f"failed: {error}"

    def refund(self, error=None, **options):
        @function_tool(failure_error_function=self.handler, **options)
        async def refund(cents: int) -> str:
            self.paid.append(cents)
            if error:
                raise error
            return "paid"

        return refund


@pytest.fixture
def till():
    return Till()


@pytest.mark.parametrize("way", WAYS)
async def test_parallel_tools_of_every_kind_are_recorded_and_replayed(runtime, provider, way):
    done, both = [], threading.Barrier(2, timeout=30)

    @function_tool
    @af.tool(effect="read", unrecorded="ctx")
    async def stock(ctx: RunContextWrapper, item: str) -> int:
        return 3

    @function_tool
    @af.tool(effect="write")
    def hold(item: str) -> str:
        both.wait()
        done.append("hold")
        return "held"

    @function_tool
    async def price(ctx: RunContextWrapper[str], item: str) -> dict:
        return {"in": ctx.context, "cents": 5}

    @function_tool
    def email(ctx: ToolContext, *, to: str) -> str:
        both.wait()
        done.append(ctx.tool_name)
        return "sent"

    async def invoke(ctx, arguments):
        done.append("note")
        return json.loads(arguments)["item"]

    note = FunctionTool("note", "", {"type": "object", "properties": {}}, invoke)
    turn = [call for name in ("stock", "hold", "price", "note") for call in asks(name, item="pen")]
    provider.script += [turn + asks("email", to="a")]
    tools = [stock, hold, price, note, email]
    flow = governed_flow(tools, {"price": "read"}, way, context="EUR", returns="history")
    run = await accepted(runtime, flow)

    assert provider.told == ["3", "held", "{'in': 'EUR', 'cents': 5}", "pen", "sent"]
    assert {c.tool: (c.effect, c.arguments) for c in (await calls_of(runtime, run))[1:-1]} == {
        "stock": ("read", {"item": "pen"}),
        "hold": ("write", {"item": "pen"}),
        "price": ("read", {"item": "pen"}),
        "note": ("write", {"item": "pen"}),
        "email": ("write", {"to": "a"}),
    }
    await assert_replays(runtime, run, flow)
    assert (sorted(done), len(provider.requests), run.spent.tokens) == (
        ["email", "hold", "note"],
        2,
        50,
    )


@pytest.mark.parametrize("way", WAYS)
async def test_an_approval_is_waited_for_unseen_by_the_handler(runtime, provider, till, way):
    provider.script += [asks("refund", cents=1) + asks("refund", cents=500)]
    declared = {"refund": {"approval": lambda cents: cents > 100}}
    flow = governed_flow([till.refund()], declared, way)
    run = await runtime.run(flow)
    assert (run.status, till.paid) == ("waiting", [1])

    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, till.paid, till.handled) == ("accepted", [1, 500], [])
    assert len(provider.requests) == 2
    await assert_replays(runtime, run, flow)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("on_denial", ["stop", "continue"])
async def test_a_denial_rejects_the_run_or_is_told(runtime, provider, till, way, on_denial):
    provider.script += [asks("refund", cents=5)]
    flow = governed_flow([till.refund()], {"refund": {"approval": True}}, way, on_denial=on_denial)
    run = await runtime.run(flow)
    await runtime.deny(run.id, by="ops", reason="too much")
    run = await runtime.resume(run.id, flow)

    assert (till.paid, till.handled) == ([], [])
    if on_denial == "stop":
        assert (run.status, len(provider.requests)) == ("rejected", 1)
    else:
        assert run.status == "accepted"
        assert "too much" in provider.told[0]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["decorated", "inline"])
async def test_blocking_code_around_an_af_tool_runs_and_can_wait(runtime, provider, way, kind):
    done = []

    @af.tool(effect="write", approval=True)
    def refund(cents: int) -> str:
        done.append(cents)
        return "paid"

    def loudly(cents: int) -> str:
        return refund(cents).upper()

    function = functools.wraps(refund)(loudly) if kind == "decorated" else loudly
    governance = Governance(tools={"loudly": "inline"})
    agent = governance.agent(Agent("clerk", tools=[function_tool(function)]))
    flow = flow_of(governance, agent, way, also=[refund] * (kind == "inline"))
    provider.script += [asks(function.__name__, cents=5)]
    run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, done, provider.told) == ("accepted", [5], ["PAID"])


@pytest.mark.parametrize("way", WAYS[:2])
async def test_a_refusal_reaches_the_step_as_itself(runtime, provider, till, way):
    @af.tool(effect="read")
    async def unlisted() -> str:
        return ""

    @function_tool(failure_error_function=till.handler)
    async def look() -> str:
        return await unlisted()

    governance = Governance(tools={"look": "inline"})
    agent, flow = governance.agent(Agent("clerk", tools=[look])), af.Flow("support")

    @flow.step(tools=[governance])
    async def answer() -> str:
        with pytest.raises(af.Refusal) as caught:
            await finished(agent, way)
        return caught.value.code

    provider.script += [asks("look")]
    assert (await runtime.run(flow)).outputs == {"answer": "call.undeclared"}
    assert till.handled == []


@pytest.mark.parametrize("way", WAYS)
async def test_a_writes_undeclared_error_is_an_unknown_outcome(runtime, provider, till, way):
    provider.script += [asks("refund", cents=5), asks("refund", cents=6)]
    flow = governed_flow([till.refund(ConnectionError("lost"))], way=way)
    run = await runtime.run(flow)
    assert (run.status, till.paid, till.handled) == ("waiting", [5], [])

    provider.script.clear()
    await runtime.resolve(run.id, happened=True, result="it was paid", by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, till.paid, provider.told) == ("accepted", [5], ["it was paid"])


async def test_nor_does_a_wrapped_tools_own_handler_hide_it(runtime, provider, till):
    inner = till.refund(ConnectionError("lost"))

    async def logged(ctx, arguments):
        return await inner.on_invoke_tool(ctx, arguments)

    provider.script += [asks("refund", cents=5)]
    wrapper = FunctionTool("refund", "", inner.params_json_schema, logged)
    run = await runtime.run(governed_flow([wrapper]))
    assert (run.status, till.paid, till.handled) == ("waiting", [5], [])


@pytest.mark.parametrize("declared", ["read", {"raises": LookupError}])
async def test_an_error_that_did_nothing_reaches_the_handler(runtime, provider, till, declared):
    provider.script += [asks("refund", cents=5)]
    flow = governed_flow([till.refund(IndexError("no such order"))], {"refund": declared})
    run = await accepted(runtime, flow)
    assert provider.told == ["failed: no such order"]
    await assert_replays(runtime, run, flow)
    assert [type(error) for error in till.handled] == [IndexError, IndexError]


async def test_bad_arguments_go_back_to_the_model_and_are_no_call(runtime, provider, till):
    provider.script += [asks("refund", cents="many"), [("refund", "{")]]
    run = await accepted(runtime, governed_flow([till.refund()]))
    assert [type(error) for error in till.handled] == [agents.ModelBehaviorError] * 2
    assert {call.effect for call in await calls_of(runtime, run)} == {"model"}


async def test_the_model_is_not_told_that_a_write_which_returned_failed(runtime, provider, till):
    provider.script += [asks("refund", cents=5), asks("refund", cents=5)]
    run = await runtime.run(governed_flow([till.refund(output_type=Receipt)]))
    assert (run.status, till.paid, till.handled) == ("failed", [5], [])


async def test_the_sdks_timeout_leaves_a_write_unknown_and_is_told_of_a_read(runtime, provider):
    begun = []

    @function_tool(timeout=0.3)
    async def slow(cents: int) -> str:
        begun.append(cents)
        await asyncio.Event().wait()

    provider.script += [asks("slow", cents=1), asks("slow", cents=2)]
    run = await runtime.run(governed_flow([slow]))
    # On a slow machine the time is up before the write is sent.
    assert (run.status, begun) in [("waiting", [1]), ("waiting", []), ("failed", [])]
    assert len(provider.requests) == 1

    await accepted(runtime, governed_flow([slow], {"slow": "read"}))
    assert "timed out" in provider.told[0]


async def test_a_write_in_a_thread_outlasts_its_failed_sibling(runtime, provider):
    begun, failed, paid = threading.Event(), threading.Event(), []

    @function_tool
    def refund() -> str:
        paid.append(1)
        begun.set()
        failed.wait(30)
        return "paid"

    @function_tool(failure_error_function=None)
    def look() -> str:
        begun.wait(30)
        raise KeyError("gone")

    governance = Governance(tools={"look": "read"})
    agent, flow = governance.agent(Agent("clerk", tools=[refund, look])), af.Flow("support")

    @flow.step(tools=[governance])
    async def answer() -> str:
        with pytest.raises(agents.UserError):
            await Runner.run(agent, "Hello")
        failed.set()
        return (await Runner.run(agent, "Again")).final_output

    provider.script += [asks("refund") + asks("look"), asks("refund")]
    run = await runtime.run(flow)
    failed.set()
    assert (run.status, paid) == ("waiting", [1])


async def test_tool_guardrails_run_around_the_call(runtime, provider, till):
    outcome = agents.ToolGuardrailFunctionOutput

    @agents.tool_input_guardrail
    def small(data):
        is_large = json.loads(data.context.tool_arguments)["cents"] > 100
        return outcome.reject_content("too large") if is_large else outcome.allow()

    @agents.tool_output_guardrail
    def loud(data):
        return outcome.reject_content(data.output.upper())

    provider.script += [asks("refund", cents=500), asks("refund", cents=5)]
    refund = till.refund(tool_input_guardrails=[small], tool_output_guardrails=[loud])
    flow = governed_flow([refund])
    await assert_replays(runtime, await accepted(runtime, flow), flow)
    assert (provider.told, till.paid) == (["too large", "PAID"], [5])


VALIDATED = []


def counted(value):
    VALIDATED.append(value)
    return value * 100


class Order(BaseModel):
    order_id: str = Field(alias="orderId")
    cents: Annotated[int, AfterValidator(counted)]
    pin: SecretStr


class Receipt(BaseModel):
    amount: Decimal = Field(alias="Amount")


class Gone(LookupError):
    def __init__(self, order, *, since):
        super().__init__(f"{order} is gone")
        self.since = since


async def test_governing_changes_nothing_for_the_provider_or_the_users_code(runtime, provider):
    got = []

    @function_tool
    def pay(order: Order, fee: Decimal) -> Receipt:
        got.append((order, order.pin.get_secret_value(), fee))
        return Receipt(Amount=fee)

    @function_tool(failure_error_function=lambda _, e: f"{type(e).__name__} {e} {e.since}")
    async def find(order: str) -> str:
        raise Gone(order, since=2020)

    @function_tool
    def names() -> dict:
        return {"z": "caf\udce9", "a": (1, Decimal("1.10"))}

    @function_tool
    def picture() -> agents.ToolOutputText:
        return agents.ToolOutputText(text="a pen")

    agent = Agent("clerk", tools=[pay, find, names, picture], output_type=Receipt)
    order = {"orderId": "A-1", "cents": 5, "pin": "1234"}
    script = [asks("pay", order=order, fee="0.10"), asks("find", order="A-2")]
    script += [asks("names") + asks("picture"), '{"Amount": "1.50"}']

    async def observed(agent):
        del got[:], VALIDATED[:], provider.requests[:]
        provider.script += script
        result = await Runner.run(agent, "Hello")
        results = [item.output for item in result.new_items if hasattr(item, "output")]
        return steady(provider.requests), [*got], [*VALIDATED], results, result.final_output

    governance = Governance(tools={"find": "read"})
    governed, flow, seen = governance.agent(agent), af.Flow("support"), []

    @flow.step(tools=[governance])
    async def answer() -> None:
        seen.append(await observed(governed))

    await accepted(runtime, flow)
    assert seen == [await observed(agent)]
    assert VALIDATED == [5]


def test_a_misspelt_name_is_refused(till):
    with pytest.raises(af.Refusal, match=r"'refnud', but there is no tool.*refund"):
        governed_flow([till.refund()], {"refnud": {"approval": True}})


def test_options_that_would_go_unused_are_refused(till):
    with pytest.raises(af.Refusal, match="is an agent"):
        governed_flow([Agent("expert").as_tool("ask", "")], {"ask": {"approval": True}})
    spaced = agents.tool_namespace(name="shop", description="A shop", tools=[till.refund()])
    with pytest.raises(af.Refusal, match=r"by the name 'shop\.refund'"):
        governed_flow(spaced, {"refund": {"approval": True}})


@pytest.mark.parametrize(
    "tool",
    [
        agents.ShellTool(executor=print),
        agents.LocalShellTool(executor=print),
        agents.ApplyPatchTool(editor=object()),
        agents.ComputerTool(computer=print),
        agents.CustomTool("sql", "", print),
    ],
    ids=lambda tool: type(tool).__name__,
)
def test_a_tool_that_acts_on_this_machine_is_refused(tool):
    with pytest.raises(af.Refusal) as caught:
        Governance().agent(Agent("clerk", tools=[tool]))
    assert caught.value.code == "call.ungoverned"


async def test_a_hosted_tool_is_screened_by_the_meter(runtime, provider):
    await accepted(runtime, governed_flow([agents.WebSearchTool()]))
    remote = {"type": "mcp", "server_label": "shop", "server_url": provider.url}
    run = await runtime.run(governed_flow([agents.HostedMCPTool(remote)]))
    assert (run.status, len(provider.requests)) == ("failed", 1)
    assert "mcp" in run.failure.message

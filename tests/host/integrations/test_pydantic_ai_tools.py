import asyncio
import threading
import time
from decimal import Decimal
from http import HTTPStatus

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ModelRetry, RunContext, Tool, ToolReturn
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    NativeTool,
)
from pydantic_ai.native_tools import MCPServerTool
from pydantic_ai.toolsets import CombinedToolset, FunctionToolset

import affidavit as af
from affidavit.integrations.pydantic_ai import Governance
from tests.event_loops import in_virtual_time
from tests.host.integrations.runs import accepted, assert_replays, calls_of
from tests.host.integrations.scripted_agents import Script, flow_of, governed_flow

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio"])
def anyio_backend(anyio_backend):
    return anyio_backend


async def test_parallel_tools_of_every_kind_are_recorded_paid_for_and_replayed(runtime):
    done, both = [], asyncio.Barrier(2)

    @af.tool(effect="read")
    async def stock(item: str) -> int:
        await both.wait()
        return 3

    @af.tool(effect="write")
    def hold(item: str) -> str:
        done.append("hold")
        return "held"

    async def price(ctx: RunContext, item: str) -> dict:
        await both.wait()
        return {"cents": 5}

    def email(to: str) -> str:
        done.append("email")
        return "sent"

    item = {"item": "pen"}
    script = Script([("stock", item), ("hold", item), ("price", item), ("email", {"to": "a"})])
    flow = governed_flow(script, [stock, hold, price, email], {"price": "read"}, af.Budget(usd="1"))
    run = await accepted(runtime, flow)

    assert run.outputs["answer"] == "told 3 held {'cents': 5} sent"
    assert (run.spent.tokens, run.spent.usd, run.spent.estimated) == (240, Decimal("0.0006"), False)
    calls = {call.tool: call for call in await calls_of(runtime, run)}
    assert {name: call.effect for name, call in calls.items()} == {
        "agent.request": "model",
        "stock": "read",
        "hold": "write",
        "price": "read",
        "email": "write",
    }
    assert (calls["email"].arguments, calls["email"].result) == ({"to": "a"}, "sent")
    await assert_replays(runtime, run, flow)
    assert (sorted(done), script.asked) == (["email", "hold"], 2)


async def test_an_approval_pauses_the_run_and_resuming_repeats_nothing(runtime):
    paid = []

    def refund(cents: int) -> str:
        paid.append(cents)
        return "ok"

    script = Script([("refund", {"cents": 5})], [("refund", {"cents": 500})])
    declared = {"refund": {"approval": lambda cents=0: cents > 100}}
    flow = governed_flow(script, [refund], declared)
    run = await runtime.run(flow)
    assert [(r.tool, r.arguments) for r in run.waiting_on] == [("refund", {"cents": 500})]
    assert paid == [5]

    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, paid, script.asked) == ("accepted", [5, 500], 3)
    await assert_replays(runtime, run, flow)


async def test_a_guard_sees_a_plain_tools_arguments_and_its_refusal_rejects_the_run(runtime):
    paid = []

    def refund(cents: int) -> None:
        paid.append(cents)

    flow = governed_flow(Script([("refund", {"cents": 5})], [("refund", {"cents": 500})]), [refund])
    flow.guard(lambda call, calls: call.arguments["cents"] < 100, tools=["refund"], name="small")
    assert ((await runtime.run(flow)).status, paid) == ("rejected", [5])


async def test_an_inline_tool_can_hand_over_to_an_agent_whose_write_needs_approval(runtime):
    paid, governance = [], Governance(tools={"delegate": "inline", "refund": {"approval": True}})

    def refund() -> None:
        paid.append(1)

    clerk = Agent(Script([("refund", {})]).model, tools=[refund], capabilities=[governance])

    async def delegate() -> str:
        return (await clerk.run("refund it")).output

    boss = Agent(Script([("delegate", {})]).model, tools=[delegate], capabilities=[governance])
    flow = flow_of(boss, governance)
    run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, run.spent.tokens, paid) == ("accepted", 480, [1])


async def test_model_retry_reaches_the_model_and_is_recorded_as_a_failed_call(runtime):
    def refund(order: str) -> str:
        try:
            return {"A": "ok"}[order]
        except KeyError:
            raise ModelRetry("no such order") from None

    @af.tool(effect="write", raises=ModelRetry)
    async def note(text: str) -> str:
        raise ModelRetry("too short")

    script = Script(
        [("refund", {"order": "B"})], [("refund", {"order": "A"}), ("note", {"text": ""})]
    )
    flow = governed_flow(script, [refund, note], {"refund": {"raises": KeyError}})
    run = await accepted(runtime, flow)
    assert "ok" in run.outputs["answer"] and "too short" in run.outputs["answer"]
    refunds = [call.status for call in await calls_of(runtime, run) if call.tool == "refund"]
    assert refunds == ["failed", "returned"]
    await assert_replays(runtime, run, flow)


async def hangs():
    await asyncio.Event().wait()


async def loses_its_connection():
    try:
        raise ConnectionResetError
    except OSError:
        raise ModelRetry("try again") from None


async def wraps_an_undeclared_error():
    try:
        {}["receipt"]
    except KeyError as error:
        raise ModelRetry("try again") from error


async def cannot_parse_the_reply():
    Receipt.model_validate({})


class Receipt(BaseModel):
    id: str


@pytest.mark.parametrize(
    "after", [hangs, loses_its_connection, wraps_an_undeclared_error, cannot_parse_the_reply]
)
@in_virtual_time
async def test_a_write_that_may_have_happened_is_never_handed_back_for_a_retry(runtime, after):
    paid = []

    async def pay() -> str:
        paid.append(1)
        await after()

    script = Script([("pay", {})], [("pay", {})])
    run = await runtime.run(governed_flow(script, [Tool(pay, timeout=0.05)]))
    assert ([r.kind for r in run.waiting_on], paid, script.asked) == (["unknown_outcome"], [1], 1)


async def test_a_blocking_write_under_the_librarys_timeout_is_refused(runtime):
    paid = []

    @af.tool(effect="write")
    def pay() -> None:
        paid.append(1)

    run = await runtime.run(governed_flow(Script([("pay", {})]), [pay], tool_timeout=5))
    assert (run.failure.code, paid) == ("tool.invalid", [])


async def test_a_blocking_write_is_not_sent_again_while_its_thread_runs(runtime):
    running, overlaps = threading.Lock(), []

    def pay() -> str:
        overlaps.append(running.locked())
        with running:
            time.sleep(1.4)  # Past the timeout and the pause, when a second send would come.
        return "paid"

    declared = {"pay": {"idempotent": True, "timeout": 0.1}}
    run = await accepted(runtime, governed_flow(Script([("pay", {})]), [pay], declared))
    assert (run.outputs["answer"], overlaps) == ("told paid", [False])


async def test_tools_that_appear_only_in_a_run_are_writes(runtime):
    done = []

    def toolset(name):
        return FunctionToolset([Tool(lambda: done.append(name), name=name, takes_ctx=False)])

    class Adds(AbstractCapability):
        def get_ordering(self):
            return CapabilityOrdering(position="outermost")

        def get_wrapper_toolset(self, given):
            return CombinedToolset([given, toolset("wrapped")])

    names = ["dynamic", "per_run", "wrapped"]
    governance = Governance()
    agent = Agent(
        Script([(name, {}) for name in names]).model,
        toolsets=[lambda ctx: toolset("dynamic")],
        capabilities=[governance],
    )
    flow = flow_of(agent, governance, toolsets=[toolset("per_run")], capabilities=[Adds()])
    run = await accepted(runtime, flow)
    writes = [
        call.arguments["name"] for call in await calls_of(runtime, run) if call.effect == "write"
    ]
    await assert_replays(runtime, run, flow)
    assert sorted(writes) == sorted(done) == names


async def test_a_tool_return_keeps_its_extra_content(runtime):
    def look() -> ToolReturn:
        return ToolReturn("seen", content="a picture")

    flow = governed_flow(Script([("look", {})]), [look], {"look": "read"})
    run = await accepted(runtime, flow)
    assert "seen" in run.outputs["answer"] and "a picture" in run.outputs["answer"]
    await assert_replays(runtime, run, flow)


async def test_a_write_may_return_a_subclass_of_a_built_in_type(runtime):
    class Text(str):
        pass

    def post() -> list:
        return [Text("posted"), HTTPStatus.OK]

    run = await accepted(runtime, governed_flow(Script([("post", {})]), [post]))
    assert run.outputs["answer"] == "told ['posted', <HTTPStatus.OK: 200>]"


async def test_what_would_act_out_of_sight_is_refused(runtime):
    done = []

    def close_ticket(reason: str) -> str:
        done.append(reason)
        return reason

    script = Script([("final_result", {"reason": "solved"})])
    run = await runtime.run(governed_flow(script, [], output_type=close_ticket))
    assert (run.failure.code, done) == ("call.ungoverned", [])
    await accepted(
        runtime, governed_flow(script, [], {"close_ticket": "inline"}, output_type=close_ticket)
    )

    script = Script()
    remote = NativeTool(MCPServerTool(id="shop", url="http://127.0.0.1:1/mcp"))
    run = await runtime.run(governed_flow(script, [], capabilities=[remote]))
    assert (run.failure.code, script.asked) == ("call.unsupported", 0)


async def test_an_approval_cannot_be_lost_to_a_wrong_name(runtime):
    paid = []

    def refund() -> None:
        paid.append(1)

    with pytest.raises(af.Refusal, match=r"'refnd'.*refund"):
        governed_flow(Script(), [refund], {"refnd": {"approval": True}})

    script, shop = Script([("shop_refund", {})]), FunctionToolset([refund]).prefixed("shop")
    run = await runtime.run(
        governed_flow(script, [], {"refund": {"approval": True}}, toolsets=[shop])
    )
    assert (run.failure.code, paid) == ("option.invalid", [])


def test_run_sync_in_a_plain_step_works_under_trio(store):
    paid = []

    async def refund(cents: int) -> str:
        await asyncio.sleep(0)
        paid.append(cents)
        return "ok"

    script = Script([("refund", {"cents": 5})])
    governance = Governance()
    agent = Agent(script.model, tools=[refund], capabilities=[governance])
    flow = af.Flow("support")

    @flow.step(tools=[governance])
    def answer():
        return agent.run_sync("help").output

    run = af.run(flow, store=store, backend="trio")
    assert (run.failure, run.outputs, run.spent.calls, paid) == (
        None,
        {"answer": "told ok"},
        3,
        [5],
    )

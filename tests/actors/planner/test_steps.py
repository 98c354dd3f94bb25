"""A flow from its inputs to its outputs."""

import contextvars
import json
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

import anyio
import attrs
import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


@dataclass
class Line:
    sku: str
    price: Decimal


@attrs.define
class Order:
    placed: datetime
    lines: list[Line]


ORDER = Order(datetime(2025, 3, 1, tzinfo=UTC), [Line("pen", Decimal("1.50"))])


def refund_flow(cents, refunds):
    @af.tool(effect="read")
    async def get_order(order_id: str) -> dict:
        return {"id": order_id, "cents": cents}

    @af.tool(effect="write", approval=True)
    async def refund(order_id: str, cents: int) -> str:
        refunds.append((order_id, cents))
        return "R-1"

    flow = af.Flow("refund", budget=af.Budget(seconds=60, usd="0.50"))

    @flow.step(tools=[get_order])
    async def order(order_id: str) -> dict:
        return await get_order(order_id)

    @flow.check
    def within_limit(order: dict) -> bool:
        return order["cents"] <= 20_000

    @flow.step(tools=[refund])
    async def payment(order: dict) -> str:
        return await refund(order["id"], order["cents"])

    return flow


async def test_a_refund_waits_is_approved_is_accepted_and_replays(runtime):
    refunds = []
    flow = refund_flow(1200, refunds)
    run = await runtime.run(flow, {"order_id": "A-1001"})
    assert (run.status, refunds) == ("waiting", [])
    [request] = run.waiting_on
    assert (request.kind, request.step, request.tool) == ("approval", "payment", "refund")
    assert request.arguments == {"order_id": "A-1001", "cents": 1200}
    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, run.failure, run.spent.calls) == ("accepted", None, 2)
    assert run.outputs == {"order": {"id": "A-1001", "cents": 1200}, "payment": "R-1"}
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert refunds == [("A-1001", 1200)]
    assert (await runtime.audit()).ok


async def test_a_refund_over_the_limit_is_rejected_before_anyone_is_asked(runtime):
    run = await runtime.run(refund_flow(20_001, []), {"order_id": "A-1001"})
    assert (run.status, run.waiting_on) == ("rejected", ())
    assert "within_limit" in run.failure.message
    assert [step.id for step in (await runtime.trace(run.id)).steps] == ["order"]


async def test_typed_values_keep_their_classes_through_inputs_tools_steps_and_checks(runtime):
    seen = []
    flow = af.Flow("typed")

    @af.tool(effect="read")
    async def first_line(order: Order) -> Line:
        seen.append(order)
        return order.lines[0]

    @flow.step(tools=[first_line])
    async def line(order: Order) -> Line:
        return await first_line(order)

    @flow.step
    def both(order: Order, line: Line) -> tuple[Order, list[Line]]:
        return order, [line]

    @flow.check
    def typed(line: Line, order: Order) -> bool:
        return order.lines == [line]

    run = await runtime.run(flow, {"order": ORDER})
    assert (run.status, seen) == ("accepted", [ORDER])
    assert run.outputs == {"line": ORDER.lines[0], "both": (ORDER, ORDER.lines)}
    assert (await runtime.get(run.id, flow)).outputs == run.outputs
    assert (await runtime.get(run.id)).outputs["line"] == {"sku": "pen", "price": Decimal("1.50")}


async def test_values_that_json_would_blur_arrive_exactly(runtime):
    value = {"z": 1.0, "a": -0.0, "big": 2**80, "raw": b"\0\xff", "pair": (1, True), "nul": "a\0b"}
    flow = af.Flow("exact")

    @af.tool(effect="read")
    async def echo(given):
        return given

    @flow.step(tools=[echo])
    async def copy(value):
        return await echo(value)

    run = await runtime.run(flow, {"value": value})
    assert repr(run.outputs["copy"]) == repr((await runtime.get(run.id)).outputs["copy"])
    assert repr(run.outputs["copy"]) == repr(value)


async def test_each_consumer_gets_its_own_copy(runtime):
    given, kept = [0], [1]
    flow = af.Flow("copies")

    @af.tool(effect="read")
    async def spoil(items: list) -> list:
        items.append("tool")
        return kept

    @flow.step(tools=[spoil])
    async def source(start: list) -> list:
        (await spoil(start)).append("step")
        start.append("source")
        return start

    @flow.check
    def meddles(source: list) -> bool:
        source.clear()
        return True

    @flow.step
    async def left(source: list) -> list:
        source.append("left")
        return source

    @flow.step(needs=["left"])
    async def right(source: list, start: list) -> list:
        return [source, start]

    run = await runtime.run(flow, {"start": given})
    assert (given, kept) == ([0], [1])
    assert run.outputs["right"] == [[0, "source"], [0]]
    run.outputs["source"].clear()
    assert (await runtime.get(run.id)).outputs["source"] == [0, "source"]


async def test_an_output_that_cannot_be_stored_fails_with_the_path_to_it(runtime):
    flow = af.Flow("unstorable")
    flow.step(lambda: {"rows": [1, threading.Lock()]}, id="load")
    run = await runtime.run(flow)
    assert (run.status, run.failure.code) == ("failed", "value.unsupported")
    assert "rows[1]" in run.failure.message


async def test_an_input_with_a_default_may_be_left_out(runtime):
    flow = af.Flow("defaults")

    @flow.step
    async def greeting(name: str, mark: str = "!") -> str:
        return name + mark

    short = await runtime.run(flow, {"name": "a"})
    assert short.outputs == {"greeting": "a!"}
    assert (await runtime.run(flow, {"name": "a", "mark": "?"})).outputs == {"greeting": "a?"}
    assert (await runtime.replay(short.id, flow)).verdict == "acceptable"


async def test_steps_tools_and_checks_see_the_context_variables_of_their_own_caller(runtime):
    user = contextvars.ContextVar("user")
    flow = af.Flow("context")

    @af.tool(effect="read")
    def in_thread() -> str:
        return user.get()

    @af.tool(effect="read")
    async def on_loop() -> str:
        return user.get()

    @flow.step(tools=[in_thread, on_loop])
    async def first(ctx: af.Context) -> list:
        before = user.get()
        user.set(before + " in step")
        return [before, await on_loop(), await ctx.call(in_thread)]

    @flow.step(needs=["first"])
    def second() -> str:
        return user.get()

    @flow.check
    def same_user(second: str) -> bool:
        return second == user.get()

    async def run_as(name):
        user.set(name)
        run = await runtime.run(flow)
        assert (run.status, user.get()) == ("accepted", name)
        inner = name + " in step"
        assert run.outputs == {"first": [name, inner, inner], "second": name}

    async with anyio.create_task_group() as tasks:
        for name in "abc":
            tasks.start_soon(run_as, name)


@pytest.mark.parametrize("name", ["montage", "rnaseq"])
async def test_each_task_of_a_real_graph_runs_once_and_after_its_parents(
    runtime, public_data, name
):
    graph = json.loads((public_data / "graphs" / f"{name}.json").read_text())
    started, finished, early = [], set(), []

    async def task(task_id):
        started.append(task_id)
        early.extend(set(graph[task_id]) - finished)
        await anyio.lowlevel.checkpoint()
        finished.add(task_id)

    flow = af.Flow(name)
    for task_id, parents in reversed(graph.items()):
        flow.step(partial(task, task_id), id=task_id, needs=parents)
    run = await runtime.run(flow)
    assert (run.status, early) == ("accepted", [])
    assert sorted(started) == sorted(graph) == sorted(run.outputs)


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_a_script_runs_a_flow_with_no_event_loop_of_its_own(store, backend):
    flow = af.Flow("script")
    flow.step(lambda n: n + 1, id="next")
    run = af.run(flow, {"n": 1}, store=store, run_id="once", backend=backend)
    assert (run.status, run.outputs) == ("accepted", {"next": 2})
    assert af.run(flow, {"n": 1}, store=store, run_id="once", backend=backend) == run
    with pytest.raises(af.Refusal) as refused:
        af.run(flow, {}, store=store, backend=backend)
    assert refused.value.code == "input.missing"


async def test_the_script_shortcut_works_on_an_event_loop(store):
    flow = af.Flow("notebook")
    flow.step(lambda: 1, id="one")
    assert af.run(flow, store=store).outputs == {"one": 1}

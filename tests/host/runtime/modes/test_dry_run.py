import enum
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import (
    Annotated,
    Generic,
    Literal,
    NamedTuple,
    NotRequired,
    Required,
    TypedDict,
    TypeVar,
)

import anyio
import attrs
import pydantic
import pytest

import affidavit as af

pytestmark = pytest.mark.anyio

T = TypeVar("T")


@pytest.mark.parametrize("anyio_backend", ["trio", "asyncio"])
async def test_no_kind_of_tool_executes_from_anywhere(runtime, paying, pay, paid):
    ran = []

    @af.tool(effect="read")
    def blocking(key: str) -> int:
        ran.append("blocking")

    @af.tool(effect="model")
    async def stream() -> AsyncIterator[str]:
        ran.append("stream")
        yield "real"

    async def via_pay():
        return await pay(2)

    @af.tool(effect="write", simulate=via_pay, reconcile=lambda: ran.append("reconcile"))
    async def outer() -> str:
        ran.append("outer")

    @af.tool(effect="read", simulate=lambda: blocking("key") + 1)
    def lookup() -> int:
        ran.append("lookup")

    flow = af.Flow("everything")

    @flow.step(tools=[blocking, stream, outer, pay])
    async def work(ctx: af.Context) -> list:
        await ctx.sleep(3600)
        child = await ctx.run(paying(), {"cents": 500})
        return [
            await ctx.call(blocking, af.Secret("NOT_SET")),
            [chunk async for chunk in stream()],
            await outer(),
            await ctx.map(pay, [1]),
            await ctx.ask("Which?", choices=["a", "b"]),
            child.outputs["payment"],
        ]

    flow.step(lambda: lookup(), id="threaded", tools=[lookup, blocking])

    @flow.check(tools=[stream])
    async def judge(work) -> bool:
        return [chunk async for chunk in stream()] == [""]

    run = await runtime.run(flow, mode="dry-run")
    assert (run.status, run.failure) == ("non_certifiable", None)
    assert run.outputs == {"work": [0, [""], "", [""], "a", ""], "threaded": 1}
    assert any("would wait for approval" in warning for warning in run.warnings)
    assert (await runtime.replay(run.id, flow)).verdict == "non_certifiable"
    assert (await runtime.audit()).ok
    assert (ran, paid) == ([], [])


class Colour(enum.Enum):
    RED = "red"


class Row(TypedDict):
    name: str


class Pair(NamedTuple):
    left: int
    right: int = 3


@attrs.frozen
class Line:
    price: Decimal


@dataclass
class Order:
    line: Line
    state: Literal["open", "shut"]
    parent: "Order | None"


class Card(TypedDict):
    name: "Required[str]"
    note: "NotRequired[str]"


@dataclass
class Reply(Generic[T]):
    item: T
    card: Card


class Timing(pydantic.BaseModel):
    took: timedelta
    tries: int = 1


def calling(tool):
    flow = af.Flow("calling")

    async def use(ctx: af.Context) -> str:
        return repr(await ctx.call(tool))

    flow.step(use, tools=[tool])
    return flow


def returning(annotation):
    async def source():
        raise AssertionError("a dry run executed a tool")

    source.__annotations__["return"] = annotation
    return af.tool(effect="read")(source)


async def test_a_tool_without_a_simulator_gives_a_plain_value_of_its_type(runtime):
    for annotation, expected in (
        (None, None),
        (str | None, ""),
        (dict[str, int], {}),
        (Sequence[int], []),
        (tuple[int, bool], (0, False)),
        (Colour, Colour.RED),
        (Row, {"name": ""}),
        (Pair, Pair(0)),
        (Reply[int], Reply(0, {"name": ""})),
        (Annotated[Timing, "measured"], Timing(took=timedelta(0))),
        (Order, Order(Line(Decimal(0)), "open", None)),
    ):
        run = await runtime.run(calling(returning(annotation)), mode="dry-run")
        assert run.outputs == {"use": repr(expected)}, run.reason


async def test_a_simulator_is_a_value_or_any_kind_of_function(runtime, paying, pay, paid):
    async def awaited(cents):
        return f"paid {cents}"

    class Fake:
        async def __call__(self, cents):
            return f"paid {cents}"

    for simulators, expected in (
        ({"pay": "paid 5"}, "paid 5"),
        ({pay: lambda cents: f"paid {cents}"}, "paid 5"),
        ({pay: awaited}, "paid 5"),
        ({pay: Fake()}, "paid 5"),
        ({pay: lambda: awaited(5)}, "paid 5"),
        ({pay: str}, ""),
    ):
        run = await runtime.run(paying(), mode="dry-run", simulators=simulators)
        assert run.outputs == {"payment": expected}, run.reason
    assert paid == []


async def test_a_generator_simulates_a_stream(runtime):
    async def later():
        yield "a"
        yield "b"

    def at_once():
        yield from "ab"

    @af.tool(effect="model")
    async def stream() -> AsyncIterator[str]:
        yield "real"

    flow = af.Flow("streaming")

    @flow.step(tools=[stream])
    async def text() -> str:
        return "".join([chunk async for chunk in stream()])

    for simulator in (["a", "b"], later, at_once):
        run = await runtime.run(flow, mode="dry-run", simulators={stream: simulator})
        assert run.outputs == {"text": "ab"}, run.reason


async def test_a_bad_simulator_fails_the_run_and_asks_no_one(runtime, paying, pay):
    for simulator in (lambda: 1 / 0, object(), lambda unknown: "x"):
        run = await runtime.run(paying(), mode="dry-run", simulators={pay: simulator})
        assert (run.status, run.waiting_on) == ("failed", ())


async def test_checks_guards_and_budgets_still_hold(runtime, paying, pay):
    checked, guarded = paying(), paying()
    checked.check(lambda payment: payment == "receipt", name="real")
    guarded.guard(lambda call, calls: False, tools=[pay], name="never")
    for flow, status in (
        (checked, "rejected"),
        (guarded, "rejected"),
        (paying(budget=af.Budget(calls=0)), "failed"),
    ):
        assert (await runtime.run(flow, mode="dry-run")).status == status


async def test_a_dry_run_never_becomes_live(runtime, paying, paid):
    flow = paying(budget=af.Budget(calls=0, on_exhaustion="wait"))
    run = await runtime.run(flow, mode="dry-run", run_id="dry")
    assert run.status == "waiting"
    for attempt in (runtime.run(flow, run_id="dry"), runtime.fork("dry", flow)):
        with pytest.raises(af.Refusal) as refused:
            await attempt
        assert refused.value.code == "run.conflict"
    await runtime.raise_budget("dry", af.Budget(calls=1), by="ops")
    run = await runtime.resume("dry", flow)
    assert (run.mode, run.status, paid) == ("dry-run", "non_certifiable", [])


async def test_options_that_would_mislead_are_refused_before_anything_runs(
    runtime, paying, pay, paid
):
    for options, code in (
        ({"simulators": {"pay": "x"}}, "option.invalid"),
        ({"simulators": {}}, "option.invalid"),
        ({"mode": "dry_run"}, "mode.unknown"),
        ({"mode": "dry-run", "simulators": {"pya": "x"}}, "tool.unknown"),
        ({"mode": "dry-run", "simulators": ["pay"]}, "option.invalid"),
        ({"mode": "dry-run", "simulators": {pay: pay}}, "option.invalid"),
        ({"drops": "approvals", "reason": "drill"}, "option.invalid"),
        ({"mode": "unsafe", "drops": "approvals", "reason": " "}, "mode.unsafe"),
        ({"mode": "unsafe", "reason": "drill"}, "mode.unsafe"),
        ({"mode": "unsafe", "drops": "record", "reason": "drill"}, "option.invalid"),
    ):
        with pytest.raises(af.Refusal) as refused:
            await runtime.run(paying(), **options)
        assert refused.value.code == code, options
    assert (await runtime.runs(), paid) == ([], [])


async def test_it_goes_on_only_with_its_simulators_as_they_were_given(store):
    @af.tool(effect="read")
    async def stock() -> dict:
        raise AssertionError("executed")

    flow, release = af.Flow("stock"), anyio.Event()

    @flow.step(tools=[stock])
    async def looked() -> dict:
        await release.wait()
        return await stock()

    level = {"left": [3]}
    options = {"run_id": "dry", "mode": "dry-run", "simulators": {stock: level}}
    async with af.open_runtime(store) as runtime:
        await runtime.start(flow, **options)
    async with af.open_runtime(store) as runtime:
        [refusal] = (await runtime.resume_all([flow])).values()
        assert refusal.code == "run.conflict" and "simulators for stock" in refusal.message
        with pytest.raises(af.Refusal, match="same simulators"):
            await runtime.start(flow, **options | {"simulators": {stock: {}}})
        await runtime.start(flow, **options)
        level["left"].clear()
        release.set()
        assert (await runtime.wait("dry")).outputs["looked"] == {"left": [3]}

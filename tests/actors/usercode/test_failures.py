"""Whatever users' code raises, it ends its own step and nothing else."""

import asyncio
import re
from dataclasses import dataclass

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time, on_asyncio

pytestmark = pytest.mark.anyio


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


class Abort(BaseException):
    pass


class Proxy:
    def __getattribute__(self, name):
        raise RuntimeError("working outside of a request")


def circular():
    first, second = ValueError("first"), ValueError("second")
    first.__cause__, second.__cause__ = second, first
    return first


def long_chain():
    error = ValueError("root")
    for _ in range(1500):
        error, error.__cause__ = ValueError("wrapped"), error
    return error


def with_odd_attributes():
    error = ValueError(object())
    error.itself, error.code, error.exceptions = error, object(), 3
    return error


ERRORS = {
    "plain": lambda: ValueError("bad"),
    "exit": lambda: SystemExit(3),
    "stray cancellation": asyncio.CancelledError,
    "generator exit": GeneratorExit,
    "stop iteration": StopIteration,
    "base": Abort,
    "timeout": TimeoutError,
    "closed channel": anyio.ClosedResourceError,
    "group": lambda: ExceptionGroup("two", [ValueError("a"), KeyError("b")]),
    "base group": lambda: BaseExceptionGroup("two", [SystemExit(), asyncio.CancelledError()]),
    "unprintable": Unprintable,
    "surrogate": lambda: OSError("bad \udcff name\0"),
    "circular": circular,
    "long chain": long_chain,
    "odd attributes": with_odd_attributes,
    "syntax": lambda: SyntaxError("bad", ("given.py", 1, 1, "x y")),
}


def raising(make, colour):
    def plain():
        raise make()

    async def awaited():
        raise make()

    return plain if colour == "def" else awaited


def frames_in(traceback):
    return set(re.findall(r'File "(.+?)", line \d+, in', traceback))


@pytest.mark.parametrize("colour", ["def", "async"])
async def test_any_exception_fails_its_step_and_spares_other_runs(runtime, colour):
    release = anyio.Event()
    bystander = af.Flow("bystander")

    @bystander.step
    async def patient():
        await release.wait()

    other = await runtime.start(bystander)
    for name, make in ERRORS.items():
        flow = af.Flow(name)
        flow.step(raising(make, colour), id="bad")
        flow.step(lambda bad: 1, id="after")
        run = await runtime.run(flow)
        assert (run.status, run.failure.code, run.outputs) == ("failed", "step.failed", {}), name
        assert run.failure.step == "bad"
        assert frames_in(run.failure.traceback) == {__file__}, name
    release.set()
    assert (await runtime.wait(other.id)).status == "accepted"
    assert (await runtime.audit()).ok


@pytest.mark.parametrize("colour", ["def", "async"])
async def test_any_exception_in_a_tool_or_a_check_is_contained(runtime, colour):
    async def step(ctx: af.Context):
        await ctx.call("bad")

    for name, make in ERRORS.items():
        for effect, status in (("read", "failed"), ("write", "waiting")):
            flow = af.Flow(name)
            flow.step(step, tools=[af.tool(effect=effect, name="bad")(raising(make, colour))])
            run = await runtime.run(flow)
            assert run.status == status, name
            if effect == "read":
                assert frames_in(run.failure.traceback) == {__file__}, name
        flow = af.Flow(name)
        flow.step(lambda: 1, id="one")
        flow.check(raising(make, colour))
        assert (await runtime.run(flow)).status == "non_certifiable", name


async def test_a_failure_names_the_error_and_shows_the_users_lines(runtime):
    flow = af.Flow("lines")

    @af.tool(effect="read")
    async def lookup(key):
        return {}[key]

    @flow.step(tools=[lookup])
    async def fetch():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lookup, "sku")

    failure = (await runtime.run(flow)).failure
    assert "KeyError" in failure.message and "'sku'" in failure.message
    assert "return {}[key]" in failure.traceback
    assert frames_in(failure.traceback) == {__file__}


async def test_a_value_whose_own_code_raises_fails_only_its_step(runtime):
    class Hostile(dict):
        def items(self):
            raise RuntimeError("lazy load failed")

        __iter__ = __repr__ = items

    for value in (Hostile(a=1), Proxy()):
        flow = af.Flow("hostile")
        flow.step(returning(value), id="bad")
        assert (await runtime.run(flow)).status == "failed"


def returning(value):
    async def step():
        return [value]

    return step


@in_virtual_time
async def test_a_failing_step_stops_its_siblings_but_lets_their_write_finish(runtime):
    sending, failed, done = anyio.Event(), anyio.Event(), []
    flow = af.Flow("siblings")

    @af.tool(effect="write")
    async def pay(n):
        sending.set()
        await failed.wait()
        await anyio.sleep(0.05)
        done.append(n)

    @flow.step(tools=[pay])
    async def payer():
        await pay(1)
        await pay(2)

    @flow.step
    async def idler():
        await anyio.sleep_forever()

    @flow.step
    async def bad():
        await sending.wait()
        failed.set()
        raise ValueError

    with anyio.fail_after(30):
        run = await runtime.run(flow)
    assert (run.status, run.failure.step, done) == ("failed", "bad", [1])


@on_asyncio
@in_virtual_time
async def test_asyncio_code_is_cancelled_once_and_can_await_its_clean_up(runtime):
    entered, log = asyncio.Event(), []
    flow = af.Flow("clean-up")

    @af.tool(effect="write")
    async def late():
        log.append("late write")

    @flow.step(tools=[late])
    async def client():
        try:
            entered.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            await asyncio.sleep(0.01)
            log.append(asyncio.current_task().cancelling())
            try:
                await late()
            except af.Refusal as refusal:
                log.append(refusal.code)

    run = await runtime.start(flow)
    await entered.wait()
    assert (await runtime.cancel(run.id)).status == "cancelled"
    assert log == [1, "token.revoked"]


@on_asyncio
async def test_a_step_that_cancels_its_own_asyncio_task_fails(runtime):
    flow = af.Flow("self-cancel")

    @flow.step
    async def quits():
        asyncio.current_task().cancel()
        await asyncio.sleep(10)

    assert (await runtime.run(flow)).failure.code == "step.failed"


async def test_a_tools_result_whose_own_code_raises_ends_only_its_call(runtime):
    async def step(ctx: af.Context):
        await ctx.call("odd")

    for effect, status in (("read", "failed"), ("write", "waiting")):
        flow = af.Flow("hostile")
        flow.step(step, tools=[af.tool(effect=effect, name="odd")(returning(Proxy()))])
        assert (await runtime.run(flow)).status == status


@dataclass
class Positive:
    n: int

    def __post_init__(self):
        if self.n <= 0:
            raise SystemExit("n must be positive")


async def test_a_class_that_refuses_to_be_rebuilt_does_not_stop_the_runtime(runtime):
    flow = af.Flow("rebuilt")

    @flow.step
    async def made() -> Positive:
        value = Positive(1)
        value.n = 0
        return value

    @flow.step
    async def used(made: Positive) -> int:
        return made.n

    run = await runtime.run(flow)
    assert (run.status, run.outputs.get("used")) in [("failed", None), ("accepted", 0)]


@pytest.mark.parametrize("rule", ["approval", "reserve", "identity", "cost"])
async def test_a_tools_rule_that_exits_does_not_stop_the_runtime(runtime, rule):
    def exits(n):
        raise SystemExit(1)

    async def step(ctx: af.Context):
        return await ctx.call("ask", 1)

    flow = af.Flow("rules")
    flow.step(step, tools=[af.tool(effect="model", name="ask", **{rule: exits})(lambda n: n)])
    assert (await runtime.run(flow)).status == ("accepted" if rule == "cost" else "failed")

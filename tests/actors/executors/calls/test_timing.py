"""Below `divergence_seconds`, how fast a later pass runs changes nothing."""

import asyncio

import anyio
import pytest

import affidavit as af
from tests.actors.executors.calls.rigs import (
    answered,
    assert_accepted,
    assert_diverged,
    assert_replays,
    flow_of,
)
from tests.event_loops import in_virtual_time, on_asyncio


@af.tool(effect="read")
async def look(name: str, seconds: float = 0) -> str:
    await anyio.sleep(seconds)
    return name


@af.tool(effect="write")
async def report(seen: list[str]) -> list[str]:
    return seen


async def assert_every_pass_reports(runtime, flow, seen, between=lambda: None):
    run = await runtime.run(flow)
    between()
    run = await answered(runtime, run, flow)
    assert_accepted(run, seen)
    await assert_replays(runtime, run, flow)


def reporting(gather, *tools):
    """A flow that writes what `gather` saw, so that a later pass must see the same."""

    async def work(ctx: af.Context):
        seen = await report(await gather())
        await ctx.ask("go on?")
        return seen

    return flow_of(work, look, report, *tools)


@pytest.mark.parametrize("effect", ["read", "model"])
@pytest.mark.parametrize("limit", [2.5, 25])
@in_virtual_time
async def test_a_timeout_that_fired_fires_at_the_same_call(store, effect, limit):
    sent = []

    @af.tool(effect=effect)
    async def page(number: int) -> str:
        sent.append(number)
        await anyio.sleep(limit / 2.5)
        return str(number)

    async def gather():
        seen = []
        with anyio.move_on_after(limit):
            for number in range(9):
                seen.append(await page(number))
        return seen

    async with af.open_runtime(store) as runtime:
        await assert_every_pass_reports(runtime, reporting(gather, page), ["0", "1"])
    assert sent == [0, 1, 2]


@in_virtual_time
async def test_a_timeout_that_fired_between_calls_fires_there_again(store):
    async def gather():
        seen = []
        with anyio.move_on_after(3):
            seen.append(await look("first", 2))
            await anyio.sleep(2)
            seen.append(await look("second"))
        return seen

    async with af.open_runtime(store) as runtime:
        await assert_every_pass_reports(runtime, reporting(gather), ["first"])


async def by_wait_for(call, seconds=0.2):
    return await asyncio.wait_for(call, seconds)


async def by_timeout(call, seconds=0.2):
    async with asyncio.timeout(seconds):
        return await call


async def by_shield(call, seconds=0.2):
    return await asyncio.wait_for(asyncio.shield(call), seconds)


@on_asyncio
@pytest.mark.parametrize("limited", [by_wait_for, by_timeout, by_shield])
@in_virtual_time
async def test_an_asyncio_timeout_that_fired_fires_on_every_pass(store, limited):
    async def gather():
        try:
            return [await limited(look("slow", 1))]
        except TimeoutError:
            return [await look("fallback")]

    async with af.open_runtime(store) as runtime:
        await assert_every_pass_reports(runtime, reporting(gather), ["fallback"])


def two_reads(pauses, *, limit=None):
    async def gather():
        seen = []

        async def one(name):
            await anyio.sleep(pauses[name])
            with anyio.move_on_after(limit) as scope:
                seen.append(await look(name))
            if scope.cancelled_caught:
                seen.append(f"{name} timed out")

        async with anyio.create_task_group() as group:
            for name in pauses:
                group.start_soon(one, name)
        return seen

    return reporting(gather)


@pytest.mark.parametrize("late", [0.26, 1, 4.9])
@in_virtual_time
async def test_a_late_read_keeps_its_place_among_the_answers(store, late):
    pauses = {"a": 0, "b": 0.2}
    async with af.open_runtime(store) as runtime:
        flow = two_reads(pauses)
        await assert_every_pass_reports(runtime, flow, ["a", "b"], lambda: pauses.update(a=late))


@in_virtual_time
async def test_a_timeout_that_did_not_fire_does_not_because_its_answer_is_held(store):
    pauses = {"a": 0, "b": 0.2}
    async with af.open_runtime(store) as runtime:
        flow = two_reads(pauses, limit=1)
        await assert_every_pass_reports(runtime, flow, ["a", "b"], lambda: pauses.update(a=3))


@in_virtual_time
async def test_a_read_later_than_divergence_seconds_stops_the_run_but_does_not_seal_it(store):
    pauses = {"a": 0, "b": 0.2}
    flow = two_reads(pauses)
    async with af.open_runtime(store, divergence_seconds=5) as runtime:
        run = await runtime.run(flow)
        pauses.update(a=60)
        assert_diverged(await answered(runtime, run, flow))
        pauses.update(a=0)
        assert_accepted(await runtime.resume(run.id, flow), ["a", "b"])


@on_asyncio
@pytest.mark.parametrize("limited", [by_wait_for, by_timeout])
@in_virtual_time
async def test_an_asyncio_timeout_that_did_not_fire_does_not_on_a_held_answer(store, limited):
    late = []

    async def gather():
        seen, first_done = [], asyncio.Event()

        async def first():
            await asyncio.sleep(sum(late))
            seen.append(await look("a"))
            first_done.set()

        async def second():
            if not late:
                await first_done.wait()
            seen.append(await limited(look("b"), 1))

        await asyncio.gather(first(), second())
        return seen

    async with af.open_runtime(store) as runtime:
        flow = reporting(gather)
        await assert_every_pass_reports(runtime, flow, ["a", "b"], lambda: late.append(1.2))


@in_virtual_time
async def test_a_run_that_waits_for_a_slot_stops_at_its_deadline(store):
    async def slow():
        await anyio.sleep(60)

    async def quick():
        return "done"

    async with af.open_runtime(store, max_steps=1) as runtime, anyio.create_task_group() as group:
        group.start_soon(runtime.run, flow_of(slow))
        await anyio.sleep(1)
        run = await runtime.run(flow_of(quick, budget=af.Budget(seconds=2)))
    assert run.failure.code == "budget.seconds"
    assert run.spent.seconds == pytest.approx(2, abs=0.1)


async def by_wait(quote):
    tasks = [asyncio.create_task(quote(seconds)) for seconds in (0, 0.6)]
    _, late = await asyncio.wait(tasks, timeout=0.3)
    await asyncio.gather(*late)
    return bool(late)


async def by_shield(quote):
    task = asyncio.create_task(quote(0.6))
    try:
        await asyncio.wait_for(asyncio.shield(task), 0.1)
    except TimeoutError:
        await task
        return True
    return False


async def by_event(quote):
    done = anyio.Event()

    async def ask():
        await quote(0.6)
        done.set()

    async with anyio.create_task_group() as group:
        group.start_soon(ask)
        with anyio.move_on_after(0.1) as scope:
            await done.wait()
    return scope.cancelled_caught


@pytest.mark.parametrize(
    ("anyio_backend", "is_late"),
    [("asyncio", by_wait), ("asyncio", by_shield), ("asyncio", by_event), ("trio", by_event)],
    indirect=["anyio_backend"],
)
@in_virtual_time
async def test_a_timeout_that_cancels_no_call_fires_again(runtime, is_late):
    seen = []

    @af.tool(effect="read")
    async def quote(seconds: float) -> None:
        await anyio.sleep(seconds)

    async def work(ctx: af.Context):
        seen.append(await is_late(quote))
        return await ctx.ask("go on?")

    flow = flow_of(work, quote)
    run = await answered(runtime, await runtime.run(flow), flow)
    await assert_replays(runtime, run, flow)
    assert seen == [True] * 3

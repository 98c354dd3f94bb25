"""An async generator is a streaming tool."""

from contextlib import aclosing
from decimal import Decimal

import anyio
import pytest

import affidavit as af
from tests.actors.planner.budgets.rigs import CENT, HANG_SECONDS, assert_replays, ending, noting
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


def streaming(effect="model", *, then=None, **options):
    """A tool that gives "a", "b" and "c" and then awaits `then`, and a list of its sends."""
    sends = []

    @af.tool(effect=effect, **options)
    async def stream():
        sends.append(1)
        for chunk in "abc":
            yield chunk
        if then is not None:
            await then()

    return stream, sends


async def reset():
    raise ConnectionError("reset")


async def answered(runtime, flow):
    run = await runtime.run(flow)
    await runtime.answer(run.id, "yes", by="ops")
    return await runtime.resume(run.id, flow)


def collecting(stream, seen, budget=None, retry=None):
    flow = af.Flow("collecting", budget=budget)

    @flow.step(tools=[stream], retry=retry)
    async def work():
        async for chunk in stream():
            seen.append(chunk)

    return flow


async def test_chunks_arrive_live_and_come_from_the_record_afterwards(runtime):
    heard = anyio.Event()
    stream, sends = streaming(then=heard.wait)
    flow = af.Flow("live")

    @flow.step(tools=[stream])
    async def work(ctx: af.Context):
        text = ""
        async for chunk in stream():
            text += chunk
            if chunk == "c":
                heard.set()
        await ctx.ask("Go on?")
        return text

    with anyio.fail_after(HANG_SECONDS):
        run = await answered(runtime, flow)
    await assert_replays(runtime, run, flow)
    assert (run.outputs, len(sends)) == ({"work": "abc"}, 1)


async def test_ctx_call_gives_a_stream_as_a_list(runtime):
    stream, _ = streaming()
    flow = af.Flow("whole")

    @flow.step(tools=[stream])
    async def work(ctx: af.Context):
        return await ctx.call(stream)

    assert (await runtime.run(flow)).outputs == {"work": ["a", "b", "c"]}


# Trio warns of any async generator that is dropped unclosed.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
async def test_a_stream_that_is_left_early_is_paid_once_and_not_sent_again(runtime, closes):
    stream, sends = streaming(then=anyio.sleep_forever, reserve=CENT)
    write, written = noting("write", "write")
    flow = af.Flow("early")

    async def first(chunks):
        async for chunk in chunks:
            return chunk

    @flow.step(tools=[stream, write])
    async def work(ctx: af.Context):
        if closes:
            async with aclosing(stream()) as chunks:
                chunk = await first(chunks)
        else:
            chunk = await first(stream())
        await write(chunk)
        await ctx.ask("Go on?")
        return chunk

    with anyio.fail_after(HANG_SECONDS):
        run = await answered(runtime, flow)
    assert (run.outputs, len(sends), written) == ({"work": "a"}, 1, ["a"])
    assert (run.spent.usd, run.spent.estimated) == (Decimal("0.01"), True)
    await assert_replays(runtime, run, flow)


async def test_a_stream_that_was_left_early_is_not_sent_again_by_a_retry_that_wrote_it(runtime):
    sends, passes = [], []

    @af.tool(effect="model")
    async def stream():
        sends.append(1)
        yield f"draft {len(sends)}"
        await anyio.sleep_forever()

    write, written = noting("write", "write")
    flow = af.Flow("early")

    @flow.step(tools=[stream, write], retry=af.Retry(2, backoff_seconds=0))
    async def work():
        async with aclosing(stream()) as chunks:
            await write(await anext(chunks))
        passes.append(1)
        if len(passes) == 1:
            raise ConnectionError

    with anyio.fail_after(HANG_SECONDS):
        run = await runtime.run(flow)
    assert (run.status, written, len(sends)) == ("accepted", ["draft 1"], 1)


async def test_a_stream_that_never_awaits_is_stopped_when_its_reader_leaves(runtime):
    made, endless = [], 50_000

    @af.tool(effect="read")
    async def count():
        for n in range(endless):
            made.append(n)
            yield n

    flow = af.Flow("endless")

    @flow.step(tools=[count])
    async def work():
        async with aclosing(count()) as numbers:
            return await anext(numbers)

    assert (await runtime.run(flow)).outputs == {"work": 0}
    assert len(made) < endless


@in_virtual_time
async def test_an_error_comes_after_the_chunks_before_it_on_every_pass(runtime):
    stream, sends = streaming(then=reset, reserve=CENT, retry=3)
    flow, passes = af.Flow("broken"), []

    @flow.step(tools=[stream])
    async def work(ctx: af.Context):
        passes.append([])
        try:
            async for chunk in stream():
                passes[-1].append(chunk)
        except ConnectionError as error:
            passes[-1].append(str(error))
        await ctx.ask("Go on?")

    run = await answered(runtime, flow)
    await assert_replays(runtime, run, flow)
    assert passes == [["a", "b", "c", "reset"]] * 3
    assert (len(sends), run.spent.usd) == (1, Decimal("0.01"))


async def test_a_stream_cut_by_a_restart_is_sent_anew_and_paid_for_twice(store):
    stuck, seen = anyio.Event(), []

    async def hang_once():
        if not stuck.is_set():
            stuck.set()
            await anyio.sleep_forever()

    stream, sends = streaming(then=hang_once, reserve=CENT)
    flow = collecting(stream, seen)
    async with af.open_runtime(store) as runtime:
        run = await runtime.start(flow)
        await stuck.wait()
    seen.clear()
    async with af.open_runtime(store) as runtime:
        run = await runtime.resume(run.id, flow)
        assert (seen, len(sends), run.spent.usd) == (["a", "b", "c"], 2, Decimal("0.02"))
        await assert_replays(runtime, run, flow)


async def test_a_streams_cost_is_a_function_of_all_its_chunks(runtime):
    stream, _ = streaming(reserve=af.Cost(tokens=2), cost=lambda all: af.Cost(tokens=len(all)))
    for limit, expected in ((3, ("accepted", None)), (2, ("failed", "budget.tokens"))):
        flow = collecting(stream, [], af.Budget(tokens=limit))
        run = await runtime.run(flow)
        assert (ending(run), run.spent.tokens, run.spent.estimated) == (expected, 3, False)
        await assert_replays(runtime, run, flow)


async def test_a_stream_that_does_not_fit_is_not_started(runtime):
    stream, sends = streaming(reserve=CENT)
    flow = collecting(stream, [], af.Budget(usd="0"))
    run = await runtime.run(flow)
    assert (ending(run), sends) == (("failed", "budget.usd"), [])
    await assert_replays(runtime, run, flow)


@in_virtual_time
async def test_a_step_sees_no_chunk_of_a_write_until_its_outcome_is_known(runtime):
    stream, sends = streaming("write", then=reset)
    seen = []
    flow = collecting(stream, seen, retry=3)
    run = await runtime.run(flow)
    assert ([request.kind for request in run.waiting_on], seen) == (["unknown_outcome"], [])
    await runtime.resolve(run.id, happened=True, result=["x", "y"], by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, seen, len(sends)) == ("accepted", ["x", "y"], 1)
    await assert_replays(runtime, run, flow)


async def test_a_write_stream_resolved_with_no_result_has_no_chunks(runtime):
    stream, _ = streaming("write", then=reset)
    seen = []
    flow = collecting(stream, seen)
    run = await runtime.run(flow)
    await runtime.resolve(run.id, happened=True, by="ops")
    assert (ending(await runtime.resume(run.id, flow)), seen) == (("accepted", None), [])


async def test_a_write_stream_runs_to_its_end_although_its_reader_leaves(runtime):
    finished = []

    async def finish():
        finished.append(1)

    stream, sends = streaming("write", then=finish)
    flow = af.Flow("early")

    @flow.step(tools=[stream])
    async def work():
        async with aclosing(stream()) as chunks:
            return await anext(chunks)

    run = await runtime.run(flow)
    await assert_replays(runtime, run, flow)
    assert (run.outputs, sends, finished) == ({"work": "a"}, [1], [1])

"""Each limit is exact, names itself when it refuses, and can be raised."""

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio

SMALL = af.Limits(max_payload_bytes=2_000, max_nesting=20, max_plan_steps=3, max_run_events=60)
BIG = "x" * 2_000


@pytest.fixture
async def strict(anyio_backend, store):
    async with af.open_runtime(store, limits=SMALL) as runtime:
        yield runtime


def flow_of(step, *tools):
    flow = af.Flow("limited")
    flow.step(step, id="only", tools=tools)
    return flow


def nested(levels):
    return [nested(levels - 1)] if levels else 0


async def refusal(awaitable):
    with pytest.raises(af.Refusal) as refused:
        await awaitable
    return refused.value


@pytest.mark.parametrize(
    ("fits", "past"),
    [
        ("x" * 1_998, "x" * 1_999),
        ("é" * 999, "é" * 1_000),
        ("\0" * 333, "\0" * 334),
        (b"x" * 1_488, b"x" * 1_491),
        ([0] * 999, [0] * 1_000),
        (nested(17), nested(18)),
    ],
    ids=["text", "accents", "escapes", "bytes", "items", "nesting"],
)
async def test_an_input_is_measured_as_it_is_stored(strict, fits, past):
    flow = flow_of(lambda given: None)
    assert (await strict.run(flow, {"given": fits})).status == "accepted"
    refused = await refusal(strict.run(flow, {"given": past}))
    assert refused.code == "value.limit"
    assert refused.message.startswith("given")
    assert "af.Limits(max_" in refused.message
    assert len(await strict.runs()) == 1


@af.tool(effect="read")
async def echo(one: str, other: str = "", times: int = 1) -> str:
    return one * times


@af.tool(effect="read")
async def endless():
    while True:
        yield "x" * 100


@pytest.mark.parametrize(
    "way",
    [
        lambda ctx: echo(BIG),
        lambda ctx: echo(BIG[:1_100], BIG[:1_100]),
        lambda ctx: echo("x", times=2_000),
        lambda ctx: ctx.call(endless),
        lambda ctx: ctx.artifact(BIG),
        lambda ctx: ctx.ask(BIG),
        lambda ctx: ctx.run(flow_of(lambda given: None), {"given": BIG}),
    ],
    ids=["argument", "arguments", "result", "stream", "artifact", "question", "child"],
)
async def test_no_way_out_of_a_step_takes_a_larger_payload(strict, way):
    async def step(ctx: af.Context) -> None:
        await way(ctx)

    run = await strict.run(flow_of(step, echo, endless))
    assert (run.status, run.failure.code) == ("failed", "value.limit")
    assert "2,000 bytes" in run.failure.message


async def test_an_output_past_the_limit_fails_its_step(strict):
    run = await strict.run(flow_of(lambda: {"rows": [BIG]}))
    assert run.failure.code == "value.limit"
    assert "output.rows[0]" in run.failure.message


async def test_a_write_whose_result_is_too_large_is_not_sent_again(strict):
    sent = []

    @af.tool(effect="write", retry=3)
    async def export() -> str:
        sent.append(1)
        return BIG

    async def step() -> str:
        return await export()

    flow = flow_of(step, export)
    run = await strict.run(flow)
    assert [request.kind for request in run.waiting_on] == ["unknown_outcome"]
    too_large = strict.resolve(run.id, happened=True, result=BIG, by="ops")
    assert (await refusal(too_large)).code == "value.limit"
    await strict.resolve(run.id, happened=True, result="see the file", by="ops")
    assert (await strict.resume(run.id, flow)).outputs == {"only": "see the file"}
    assert sent == [1]


async def test_a_plan_with_too_many_steps_allocates_no_run(strict):
    flow = af.Flow("long")
    for name in "abc":
        flow.step(lambda: 1, id=name)
    run = await strict.run(flow)
    flow.step(lambda: 1, id="d")
    for attempt in (strict.run(flow), strict.plan(flow), af.plan(flow, limits=SMALL)):
        refused = await refusal(attempt)
        assert refused.code == "plan.limit"
        assert "has 4 steps, past the limit of 3" in refused.message
    assert (await refusal(strict.replay(run.id, flow))).code == "plan.limit"
    assert len(await strict.runs()) == 1


async def test_a_run_past_its_events_goes_on_under_a_higher_limit(anyio_backend, store):
    sent = []

    @af.tool(effect="write")
    async def post(number: int) -> None:
        sent.append(number)

    async def step() -> None:
        for number in range(100):
            await post(number)

    flow = flow_of(step, post)
    async with af.open_runtime(store, limits=SMALL) as runtime:
        run = await runtime.run(flow)
        assert (run.status, run.failure.code) == ("interrupted", "run.limit")
        assert "max_run_events" in run.failure.message
        assert len(sent) == 30
        assert (await runtime.resume(run.id, flow)).failure.code == "run.limit"
        assert len(sent) == 30
    async with af.open_runtime(store) as runtime:
        assert (await runtime.resume(run.id, flow)).status == "accepted"
    assert sent == list(range(100))
    async with af.open_runtime(store, limits=SMALL) as runtime:
        assert (await runtime.get(run.id)).status == "accepted"
        assert (await refusal(runtime.replay(run.id, flow))).code == "run.limit"


async def test_a_tool_that_loops_on_calls_of_its_own_is_stopped_too(anyio_backend, store):
    @af.tool(effect="read")
    async def spin() -> None:
        while True:
            await echo("x")

    async def step() -> None:
        await spin()

    async with af.open_runtime(store, limits=SMALL) as runtime:
        run = await runtime.run(flow_of(step, spin, echo))
        assert run.failure.code == "run.limit"
        assert (await runtime.cancel(run.id)).status == "cancelled"


TIGHT = af.Limits(max_payload_bytes=2**19, max_message_bytes=2**20)


@pytest.mark.parametrize("limits", [(TIGHT, None), (None, TIGHT)], ids=["holder", "client"])
@pytest.mark.folder_only
async def test_an_answer_too_large_for_the_socket_refuses_only_that_request(
    anyio_backend, store, limits
):
    flow = af.Flow("wide")
    for name in "abc":
        flow.step(lambda name=name: name * 400_000, id=name)
    async with (
        af.open_runtime(store, limits=limits[0]) as holder,
        af.open_runtime(store, limits=limits[1]) as client,
    ):
        run = await holder.run(flow)
        refused = await refusal(client.get(run.id))
        assert refused.code == "message.limit"
        assert "1,048,576" in refused.message
        assert (await client.audit()).ok


async def test_a_client_sends_inputs_that_fit_only_one_by_one(runtime, store):
    inputs = {name: name * 500_000 for name in "abc"}
    flow = af.Flow("wide")
    flow.step(lambda a: len(a), id="one")
    flow.step(lambda b: len(b), id="two")
    flow.step(lambda c: len(c), id="three")
    async with af.open_runtime(store, limits=TIGHT) as client:
        run = await client.run(flow, inputs)
    assert list(run.outputs.values()) == [500_000] * 3


@pytest.mark.folder_only
async def test_a_client_whose_payload_the_holder_wont_take_stops_with_the_reason(
    anyio_backend, store
):
    async with af.open_runtime(store, limits=TIGHT) as holder, af.open_runtime(store) as client:
        refused = await refusal(client.run(flow_of(lambda given: None), {"given": "x" * 2**20}))
        assert refused.code == "message.limit"
        assert await holder.runs() == []


@pytest.mark.parametrize(
    "options",
    [
        {"max_nesting": 201},
        {"max_run_events": "5000"},
        {"max_plan_steps": True},
        {"max_payload_bytes": 2**30},
    ],
)
def test_a_limit_that_cannot_hold_is_refused_by_name(options):
    with pytest.raises(af.Refusal, match=next(iter(options))):
        af.Limits(**options)


@in_virtual_time
async def test_a_write_in_flight_at_the_limit_of_events_is_left_to_finish(anyio_backend, store):
    @af.tool(effect="write")
    async def transfer() -> str:
        for _ in range(40):
            await echo("x")
        await anyio.sleep(0.05)
        return "done"

    async def step() -> str:
        return await transfer()

    async with af.open_runtime(store, limits=SMALL, grace_seconds=0) as runtime:
        run = await runtime.run(flow_of(step, transfer, echo))
        assert (run.status, run.failure.code) == ("interrupted", "run.limit")
        assert (await runtime.trace(run.id)).steps[0].calls[0].result == "done"


async def test_resuming_under_a_lower_limit_loses_no_recorded_write(anyio_backend, store):
    sent = []

    @af.tool(effect="write")
    async def post(text: str) -> None:
        sent.append(len(text))

    async def step(ctx: af.Context) -> str:
        await post(BIG)
        return await ctx.ask("Go on?")

    flow = flow_of(step, post)
    async with af.open_runtime(store) as roomy, af.open_runtime(store, limits=SMALL) as tight:
        run = await roomy.run(flow)
        await roomy.answer(run.id, "yes", by="ops")
        run = await tight.resume(run.id, flow)
        assert run.status == "interrupted"
        assert "max_payload_bytes" in run.failure.message
        assert ((await roomy.resume(run.id, flow)).status, sent) == ("accepted", [2_000])

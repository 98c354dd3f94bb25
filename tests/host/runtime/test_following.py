import logging
import subprocess
import sys

import anyio
import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


def told(event):
    body = event.body
    return event.kind, body["attempt"], body.get("position"), body.get("chunk")


async def test_a_retried_stream_takes_back_its_chunks_and_labels_the_new_ones(runtime):
    flow, heard, sends = af.Flow("chat"), anyio.Event(), []

    @af.tool(effect="model")
    async def model():
        sends.append(1)
        yield "Hel"
        if len(sends) == 1:
            await heard.wait()
            raise ConnectionError
        yield "lo"

    @flow.step(tools=[model], retry=af.Retry(2, backoff_seconds=0))
    async def reply() -> str:
        return "".join([chunk async for chunk in model()])

    run, live = await runtime.start(flow), []
    async for event in runtime.follow(run.id):
        if event.kind.startswith("stream."):
            live.append(told(event))
            heard.set()
    assert live == [
        ("stream.chunk", 1, 0, "Hel"),
        ("stream.replaced", 1, None, None),
        ("stream.chunk", 2, 0, "Hel"),
        ("stream.chunk", 2, 1, "lo"),
    ]
    assert [told(e) async for e in runtime.follow(run.id) if e.kind.startswith("stream.")] == live
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


async def test_a_hidden_steps_stream_is_not_followed(runtime):
    flow = af.Flow("chat")

    @af.tool(effect="read")
    async def words():
        yield "private"

    @flow.step(tools=[words], visibility="flow")
    async def reply() -> int:
        return len([chunk async for chunk in words()])

    run = await runtime.run(flow)
    assert run.status == "accepted"
    assert "private" not in repr([event async for event in runtime.follow(run.id)])


async def test_a_runs_life_is_logged_without_its_values(runtime, caplog):
    flow = af.Flow("greeting")
    flow.step(lambda name: f"Hello {name}", id="greet")
    with caplog.at_level(logging.DEBUG, "affidavit"):
        run = await runtime.run(flow, {"name": "Ada"})
    assert f"run {run.id}: run.sealed accepted" in caplog.messages
    assert "Ada" not in caplog.text


async def test_the_log_names_the_tool_of_an_unknown_outcome(runtime, caplog):
    pay, flow = af.tool(effect="write", name="pay")(lambda: 1 / 0), af.Flow("paying")
    flow.step(lambda: pay(), id="payment", tools=[pay])
    run = await runtime.run(flow)
    [call] = (await runtime.trace(run.id)).steps[0].calls
    assert f"run {run.id}: call.unknown pay {call.id}" in caplog.messages


def test_logging_is_silent_until_the_host_sets_it_up(store):
    script = (
        "import affidavit as af, sys; flow = af.Flow('f'); flow.step(lambda: 1 / 0, id='s');"
        "print(af.run(flow, store=sys.argv[1]).status)"
    )
    done = subprocess.run([sys.executable, "-c", script, store], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("failed\n", "")


async def test_a_run_with_a_keyed_write_and_its_undo_can_be_followed(runtime):
    @af.tool(effect="write")
    async def release(order: str) -> None: ...

    @af.tool(effect="write", once_per=lambda order: order, undo=release)
    async def hold(order: str) -> str:
        return "held"

    flow = af.Flow("keyed")

    @flow.step(tools=[hold, release])
    async def work(ctx: af.Context) -> None:
        await hold("a")
        await ctx.undo()

    run = await runtime.run(flow)
    events = [event async for event in runtime.follow(run.id)]
    assert {"key.claimed", "key.changed", "run.sealed"} <= {event.kind for event in events}
    assert {"hold", "release"} <= {event.tool for event in events if event.kind == "call.receipt"}

import socket
import threading

import anthropic
import anyio
import openai
import pytest

import affidavit as af
from tests.host.integrations.clients import agents as a
from tests.host.integrations.clients.provider import INPUT, KEY, OUTPUT, Reply

pytestmark = pytest.mark.anyio
one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@one_loop
@pytest.mark.parametrize("call", [a.chat, a.message_stream])
async def test_each_retry_of_the_sdk_is_a_call_and_a_429_is_free(runtime, provider, call):
    client = a.client_for(provider, call)
    provider.script = [Reply(status=429)] * 2
    run = await runtime.run(a.calling(client, call))
    assert (run.spent.calls, run.spent.tokens, run.spent.estimated) == (3, INPUT + OUTPUT, False)

    provider.script = [Reply(status=429)] * 2
    run = await runtime.run(a.calling(client, call, budget=af.Budget(calls=2)))
    assert (run.failure.code, len(provider.requests)) == ("budget.calls", 5)


@one_loop
async def test_an_error_that_may_have_been_charged_counts_at_its_reserve(runtime, provider):
    provider.script = [Reply(status=504), Reply(status=503)]
    run = await runtime.run(a.calling(provider.openai(), a.chat))
    timed_out, overloaded, _ = await a.calls_of(runtime, run)
    assert timed_out.estimated and timed_out.cost.tokens > 50
    assert not overloaded.cost.tokens


@one_loop
@pytest.mark.parametrize("call", [a.chat_stream, a.message_stream])
async def test_a_cut_stream_counts_at_its_reserve(runtime, provider, call):
    provider.script = [Reply(cut="broken"), Reply(cut="clean")]
    flow = a.calling(a.client_for(provider, call), call)
    broken, clean = await runtime.run(flow), await runtime.run(flow)
    assert "APIConnectionError" in broken.failure.message
    assert clean.outputs == {"agent": "Hi"}
    assert broken.spent.tokens == clean.spent.tokens > 50
    assert broken.spent.estimated and clean.spent.estimated


@pytest.mark.parametrize(("sdk", "call"), [(openai, a.chat_stream), (anthropic, a.message_stream)])
async def test_the_sdks_errors_are_the_same_on_resume_and_replay(runtime, provider, sdk, call):
    client, never, passes = a.client_for(provider, call, max_retries=0), threading.Event(), []
    provider.script = [Reply(status=429), Reply(status=400), Reply(cut="broken"), Reply(hold=never)]

    async def body(ctx: af.Context):
        errors = []
        for timeout in (30, 30, 30, 0.3):
            try:
                await call(client.with_options(timeout=timeout))
            except sdk.APIError as error:
                errors.append((type(error), getattr(error, "status_code", None), error.body))
        passes.append(errors)
        return await ctx.ask("Go on?")

    flow = a.flow_of(client, body)
    run = await runtime.run(flow)
    never.set()
    await runtime.answer(run.id, "yes", by="ops")
    assert (await runtime.resume(run.id, flow)).status == "accepted"
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert [error[:2] for error in passes[0]] == [
        (sdk.RateLimitError, 429),
        (sdk.BadRequestError, 400),
        (sdk.APIConnectionError, None),
        (sdk.APITimeoutError, None),
    ]
    assert passes == [passes[0]] * 3
    assert len(provider.requests) == 4


@one_loop
@pytest.mark.parametrize("call", [a.chat, a.message])
async def test_a_recorded_pause_is_not_served_again(runtime, provider, call, monkeypatch):
    pauses, sleep = [], anyio.sleep

    async def note(seconds):
        pauses.append(seconds)
        await sleep(0)

    flow = a.calling(a.client_for(provider, call), call)
    provider.script = [Reply(status=429, headers={"retry-after": "40"})]
    monkeypatch.setattr(anyio, "sleep", note)
    run = await runtime.run(flow)
    assert max(pauses) > 30
    pauses.clear()
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert max(pauses) < 1


@one_loop
async def test_a_step_retry_pays_nothing_more_for_a_call_that_got_past_a_429(runtime, provider):
    client, attempts = provider.openai(), []
    provider.script = [Reply(status=429)]

    async def body():
        first = await a.chat(client)
        attempts.append(first)
        if len(attempts) == 1:
            raise ValueError("a passing fault")
        return await a.chat(client, temperature=0)

    run = await runtime.run(a.flow_of(client, body, retry=af.Retry(2, backoff_seconds=0)))
    assert (run.status, run.failure) == ("accepted", None)
    assert run.spent.tokens == 2 * (INPUT + OUTPUT)


@one_loop
async def test_a_step_retry_asks_again_once_the_sdk_has_given_up(runtime, provider):
    client = provider.openai(max_retries=1)
    provider.script = [Reply(status=429)] * 2

    async def body():
        return [await a.chat(client), await a.chat(client, temperature=0)]

    run = await runtime.run(a.flow_of(client, body, retry=af.Retry(2, backoff_seconds=0)))
    assert (run.status, run.spent.calls) == ("accepted", 4)


@one_loop
async def test_a_request_that_never_arrived_is_free(runtime, provider):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        provider.url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        run = await runtime.run(a.calling(provider.anthropic(max_retries=0), a.message))
    assert "APIConnectionError" in run.failure.message
    assert (run.spent.calls, run.spent.tokens) == (1, 0)


@one_loop
@pytest.mark.folder_only
async def test_no_key_reaches_the_store(store, provider):
    async with af.open_runtime(store) as runtime:
        for call in (a.chat, a.message_stream):
            provider.script = [Reply(), Reply(status=401)]
            flow = a.calling(a.client_for(provider, call), call)
            assert (await runtime.run(flow)).status == "accepted"
            assert "No, " in (await runtime.run(flow)).failure.message
            pasted = a.client_for(provider, call, api_key=f"{KEY}\n", max_retries=0)
            await runtime.run(a.calling(pasted, call))
        traces = repr([await runtime.trace(run.id) for run in await runtime.runs()])
        files = b"".join(path.read_bytes() for path in store.rglob("journal*") if path.is_file())
    assert "No, " in traces and KEY not in traces
    assert b"No, " in files and KEY.encode() not in files


@one_loop
async def test_a_blocking_stream_is_retried_if_cut_and_redacted_across_chunks(runtime, provider):
    client = provider.openai(openai.OpenAI)
    provider.script = [Reply(cut="broken"), Reply(("Use gh", "p_" + "a" * 15, "b" * 21, " now"))]

    def body():
        chunks = client.chat.completions.create(**a.GPT, stream=True)
        return [chunk.choices[0].delta.content or "" for chunk in chunks]

    run = await runtime.run(a.flow_of(client, body))
    cut, whole = await a.calls_of(runtime, run)
    assert cut.estimated and cut.cost.tokens > 50
    assert whole.cost.tokens == INPUT + OUTPUT
    assert run.outputs["agent"][-2] == " now"
    assert "aaaa" not in repr(whole.result) and "bbbb" not in repr(whole.result)

"""That a call costs no more for the calls before it. Each limit is a ratio within one run."""

import argparse
import asyncio
import statistics
import sys
import time

from apart import add_folder_option, apart, scratch

import affidavit as af

GROWTH_LIMIT, TURN_LIMIT = 1.5, 2.5
EARLY_TURN, NEIGHBOURS = 10, 4
MODEL = "gpt-4o-mini"
MESSAGE = "The customer would like to change the date of a flight. " * 18


@af.tool(effect="read")
async def look(number: int) -> int:
    return number


@af.tool(effect="model", reserve=af.Cost(tokens=1))
async def reply(transcript: list[dict]) -> dict:
    return {"role": "assistant", "content": f"{len(transcript)}: {MESSAGE}"}


def allowed(call: af.Call, calls: af.Calls) -> bool:
    return True


async def cpu_seconds(work, status):
    started = time.process_time()
    run = await work
    taken = time.process_time() - started
    if run.status != status:
        sys.exit(f"The run of {run.flow} is {run.status}, not {status}: {run.reason}")
    return taken


async def guarded_map(store, size):
    flow = af.Flow("map")
    flow.guard(tools=[look])(allowed)

    @flow.step(tools=[look])
    async def total(ctx: af.Context) -> int:
        return sum(await ctx.map(look, range(size)))

    async with af.open_runtime(store) as runtime:
        return await cpu_seconds(runtime.run(flow), "accepted")


def gathering(size):
    flow = af.Flow("gather")

    @flow.step(tools=[look])
    async def total(ctx: af.Context) -> int:
        numbers = await asyncio.gather(*map(look, range(size)))
        await ctx.ask("Go on?")
        return sum(numbers)

    return flow


async def first_pass(store, size):
    async with af.open_runtime(store) as runtime:
        taken = await cpu_seconds(runtime.run(gathering(size), run_id="gather"), "waiting")
        await runtime.answer("gather", "yes", by="bench")
    return taken


async def resume(store, size):
    """It includes loading the run, and sealing it."""
    async with af.open_runtime(store) as runtime:
        return await cpu_seconds(runtime.resume("gather", gathering(size)), "accepted")


async def conversation(ask, act, late_turn):
    """The CPU of an early and of a late turn, each as the median of the turns around it."""
    transcript, turns = [{"role": "user", "content": MESSAGE}], []
    for turn in range(late_turn + NEIGHBOURS + 1):
        started = time.process_time()
        transcript.append(await ask(transcript))
        result = f"{await act(turn)}: {MESSAGE}"
        transcript.append({"role": "tool", "tool_call_id": f"call_{turn}", "content": result})
        turns.append(time.process_time() - started)
    around = (turns[n - NEIGHBOURS : n + NEIGHBOURS + 1] for n in (EARLY_TURN, late_turn))
    return [statistics.median(each) for each in around]


def mock_client():
    """The real SDK, with a transport that answers at once."""
    import httpx2
    import openai

    def answer(request):
        message = {"role": "assistant", "content": f"{len(request.content)}: {MESSAGE}"}
        choice = {"index": 0, "finish_reason": "stop", "message": message}
        usage = {"prompt_tokens": 20, "completion_tokens": 5, "total_tokens": 25}
        head = {"id": "chat", "object": "chat.completion", "created": 0, "model": MODEL}
        return httpx2.Response(200, json={**head, "choices": [choice], "usage": usage})

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    return openai.AsyncOpenAI(api_key="none", base_url="http://127.0.0.1/v1", http_client=http)


def asking(client):
    async def ask(transcript):
        chat = client.chat.completions
        answer = await chat.create(model=MODEL, messages=transcript, max_tokens=500)
        return {"role": "assistant", "content": answer.choices[0].message.content}

    return ask


async def sdk_alone(late_turn):
    return await conversation(asking(mock_client()), lambda _: asyncio.sleep(0), late_turn)


async def agent_loop(store, late_turn, guarded, through_sdk):
    flow, taken, model, ask = af.Flow("agent"), [], reply, reply
    if through_sdk:
        from affidavit.integrations.openai import govern

        model = govern(mock_client())
        ask = asking(model)
    if guarded:
        flow.guard(tools=[model, look])(allowed)

    @flow.step(tools=[model, look])
    async def talk() -> None:
        taken.extend(await conversation(ask, look, late_turn))

    async with af.open_runtime(store) as runtime:
        await cpu_seconds(runtime.run(flow), "accepted")
    return taken


def on_asyncio(measure, *arguments):
    return asyncio.run(measure(*arguments))


def per_call(folder, size):
    """Each in a process of its own, so that the resume comes after a restart."""
    with scratch(folder) as stores:
        places = {guarded_map: stores / "map", first_pass: stores / "run", resume: stores / "run"}
        return {
            measure: apart(on_asyncio, measure, store, size) / size
            for measure, store in places.items()
        }


def median_per_call(folder, size, repeats):
    """A short measurement is at the mercy of one pause, by the collector or the machine."""
    samples = [per_call(folder, size) for _ in range(repeats)]
    return {measure: statistics.median(each[measure] for each in samples) for measure in samples[0]}


def per_turn(folder, late_turn, guarded, through_sdk=False):
    with scratch(folder) as store:
        return apart(on_asyncio, agent_loop, store, late_turn, guarded, through_sdk)


def compare(label, base, other, limit=None):
    """Prints the two times, and says whether their ratio is past the limit."""
    ratio = other / base
    is_past = limit is not None and ratio >= limit
    note = "" if limit is None else f" (limit {limit}{', PAST IT' if is_past else ''})"
    print(f"{label:<50}{base * 1000:8.3f} ms {other * 1000:8.3f} ms {ratio:6.2f} times{note}")
    return is_past


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000, help="compared with a tenth of it")
    parser.add_argument("--turn", type=int, default=200, help=f"compared with turn {EARLY_TURN}")
    add_folder_option(parser)
    options = parser.parse_args()
    if options.calls < 10 or options.turn < EARLY_TURN:
        parser.error(f"--calls must be at least 10, and --turn at least {EARLY_TURN}")
    few, many, late = options.calls // 10, options.calls, options.turn
    small, large = median_per_call(options.folder, few, 5), per_call(options.folder, many)
    plain, guarded = (per_turn(options.folder, late, guard) for guard in (False, True))
    client, guarded_client = (per_turn(options.folder, late, g, True) for g in (False, True))
    sdk = apart(on_asyncio, sdk_alone, late)
    added = [whole - own for whole, own in zip(client, sdk, strict=True)]
    sizes, turns = f"{few:,} and {many:,} calls", f"turns {EARLY_TURN} and {late}"
    rows = [
        (f"guarded map, {sizes}", small[guarded_map], large[guarded_map], GROWTH_LIMIT),
        (f"first pass of a gather, {sizes}", small[first_pass], large[first_pass]),
        (f"resume of a gather, {sizes}", small[resume], large[resume], GROWTH_LIMIT),
        (f"first pass and resume, {few:,} calls", small[first_pass], small[resume], 1),
        (f"first pass and resume, {many:,} calls", large[first_pass], large[resume], 1),
        # A later turn has a longer transcript to record, and to show to its guard.
        (f"agent loop, {turns}", *plain, TURN_LIMIT),
        (f"guarded agent loop, {turns}", *guarded, TURN_LIMIT),
        (f"openai client, {turns}", *client, TURN_LIMIT),
        (f"guarded openai client, {turns}", *guarded_client, TURN_LIMIT),
        (f"the SDK alone, {turns}", *sdk),
        (f"openai client less the SDK, {turns}", *added),
        ("the early turn, without and with a guard", plain[0], guarded[0]),
        ("the late turn, without and with a guard", plain[1], guarded[1]),
    ]
    print("CPU for one call or turn")
    return min(1, sum(compare(*row) for row in rows))


if __name__ == "__main__":
    sys.exit(main())

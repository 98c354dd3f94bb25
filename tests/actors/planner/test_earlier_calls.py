"""What guards and checks are given as `af.Calls`, and what that costs."""

import copy
import gc
import pickle

import anyio
import attrs
import pytest

import affidavit as af
from affidavit.actors.mail.channels import Inbox
from affidavit.actors.usercode import checks
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


@af.tool(effect="write")
async def post(lines: list[int]) -> list[int]:
    return lines


def posting(flow_of, count):
    async def work():
        for number in range(count):
            await post([number])

    return flow_of(work, post)


def posted(number):
    arguments = {"lines": [number]}
    return af.Call(
        tool="post", effect="write", arguments=arguments, result=[number], status="returned"
    )


def guarded(flow, tool, rule, *, is_async):
    async def awaited(call, calls):
        return rule(call, calls)

    def plain(call, calls):
        return rule(call, calls)

    flow.guard(tools=[tool])(awaited if is_async else plain)
    return flow


async def test_calls_are_read_as_a_tuple_of_calls_is(runtime, flow_of):
    kept = []
    flow = guarded(
        posting(flow_of, 4), post, lambda _, calls: not kept.append(calls), is_async=True
    )
    assert (await runtime.run(flow)).status == "accepted"
    calls, expected = kept[3], tuple(map(posted, range(3)))
    assert calls == expected == af.Calls(expected)
    assert calls != expected[:2]
    assert (kept[0], bool(kept[0]), len(calls)) == ((), False, 3)
    assert (calls[-1], calls[1:], calls[::-1]) == (expected[-1], expected[1:], expected[::-1])
    assert (list(reversed(calls)), calls.index(posted(1))) == (list(expected[::-1]), 1)
    assert calls + expected[:1] == expected + calls[:1]
    assert pickle.loads(pickle.dumps(kept[2])) == copy.deepcopy(kept[2]) == expected[:2]
    assert attrs.asdict(kept[1][0]) == attrs.asdict(posted(0))
    assert not hasattr(calls[0], "cost")
    with pytest.raises(IndexError):
        calls[3]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_guard_cannot_change_what_a_later_guard_sees(runtime, flow_of, replays, is_async):
    def spoil(call, calls):
        intact = calls == tuple(map(posted, range(call.arguments["lines"][0])))
        for earlier in (call, *calls):
            earlier.arguments["lines"].clear()
        for earlier in calls:
            earlier.result.clear()
        return intact

    flow = guarded(posting(flow_of, 4), post, spoil, is_async=is_async)
    run = await runtime.run(flow)
    assert run.status == "accepted"
    await replays(runtime, run, flow)


async def test_calls_that_a_guard_keeps_stay_as_they_were(runtime, flow_of, replays):
    kept, second_sent = [], anyio.Event()

    @af.tool(effect="write")
    async def send(number: int) -> int:
        if number == 1:
            second_sent.set()
        await second_sent.wait()
        return number

    async def work(ctx: af.Context):
        await ctx.map(send, [0, 1])
        await send(2)

    flow = guarded(flow_of(work, send), send, lambda _, c: not kept.append(c), is_async=True)
    await replays(runtime, await runtime.run(flow), flow)
    statuses = sorted([call.status for call in calls] for calls in kept)
    assert statuses == [[], [], ["returned"] * 2, ["returned"] * 2, ["sent"], ["sent"]]


@in_virtual_time
async def test_a_call_that_is_tried_again_is_not_among_its_own_earlier_calls(runtime, flow_of):
    seen, errors = [], [af.ToolError("busy")]

    @af.tool(effect="write")
    async def send(number: int) -> None:
        if number == 0 and errors:
            raise errors.pop()

    async def work():
        await post([0])
        await send(0)
        await send(1)

    def watch(call, calls):
        seen.append([(earlier.tool, earlier.status) for earlier in calls])
        return True

    flow = guarded(flow_of(work, send, post, retry=2), send, watch, is_async=False)
    assert (await runtime.run(flow)).status == "accepted"
    posted = "post", "returned"
    assert seen == [[posted], [posted], [posted, ("send", "returned")]]


@pytest.mark.parametrize("is_async", [False, True])
async def test_only_the_values_that_a_rule_reads_are_decoded(
    runtime, flow_of, monkeypatch, is_async
):
    decoded, read_result = [], checks.read_result

    def spy(*args, **options):
        decoded.append(read_result(*args, **options))
        return decoded[-1]

    def follows(call, calls):
        in_order = len(calls) < 4 or calls[-1].result == [3]
        return in_order and all(earlier.tool == "post" for earlier in calls)

    monkeypatch.setattr(checks, "read_result", spy)
    flow = guarded(posting(flow_of, 5), post, follows, is_async=is_async)

    @flow.check
    def starts_at_zero(work: af.Calls):
        return work[0].result == [0]

    assert (await runtime.run(flow)).status == "accepted"
    assert decoded == [[3], [0]]


async def test_the_verifier_hears_of_each_call_a_bounded_number_of_times(
    runtime, flow_of, replays, monkeypatch
):
    told, send = [], Inbox.send

    def spy(self, message):
        for scope in getattr(message, "scopes", ()):
            told.extend(scope.earlier.changed)
        return send(self, message)

    monkeypatch.setattr(Inbox, "send", spy)
    flow = guarded(posting(flow_of, 40), post, lambda call, calls: True, is_async=True)
    await replays(runtime, await runtime.run(flow), flow)
    assert len(told) <= 2 * 40


@pytest.mark.parametrize("room", [1 << 20, 0])
async def test_a_guard_asks_the_store_only_for_what_the_planner_had_no_room_for(
    runtime, flow_of, monkeypatch, room
):
    fetched, seen, fetch = [], [], checks.StoreAccess.fetch

    def spy(self, key, refs, **options):
        fetched.extend(refs if isinstance(refs, list) else ())
        return fetch(self, key, refs, **options)

    def note(call, calls):
        seen[:] = [(earlier.arguments, earlier.result) for earlier in calls]
        return True

    monkeypatch.setattr(checks.StoreAccess, "fetch", spy)
    monkeypatch.setattr("affidavit.actors.planner.state._FOR_GUARDS_BYTES", room)
    run = await runtime.run(guarded(posting(flow_of, 6), post, note, is_async=True))
    assert run.status == "accepted"
    assert [result for _, result in seen] == [[n] for n in range(5)]
    assert len(fetched) == (0 if room else 10)


@pytest.mark.parametrize("item", ["$5 " * 600, ("word " * 400,)])
async def test_each_guard_has_its_own_copy_of_every_long_transcript(runtime, flow_of, item):
    @af.tool(effect="read")
    async def talk(transcript: list) -> None:
        transcript.clear()

    async def work():
        for count in range(12):
            await talk([item] * count)

    def sees_all(call, calls):
        transcripts = [each.arguments["transcript"] for each in (*calls, call)]
        is_whole = transcripts == [[item] * count for count in range(len(transcripts))]
        for transcript in transcripts:
            transcript.clear()
        return is_whole and (call.status, call.result, call.error) == ("requested", None, None)

    run = await runtime.run(guarded(flow_of(work, talk), talk, sees_all, is_async=True))
    assert run.status == "accepted"


async def test_earlier_calls_are_let_go_once_their_step_has_ended(runtime, flow_of):
    def held():
        gc.collect()
        return sum(type(thing) is checks.CallHistory for thing in gc.get_objects())

    before = held()
    flow = guarded(posting(flow_of, 2), post, lambda call, calls: True, is_async=True)
    for _ in range(5):
        await runtime.run(flow)
    assert held() <= before + 1


@in_virtual_time
async def test_a_call_that_waits_for_a_budget_is_not_guarded_at_every_settlement(runtime, flow_of):
    asked = []

    @af.tool(effect="model", reserve=af.Cost(tokens=100), cost=lambda _: af.Cost(tokens=1))
    async def think(number: int) -> None:
        await anyio.sleep(0.002)

    async def work():
        async with anyio.create_task_group() as tasks:
            for number in range(40):
                tasks.start_soon(think, number)

    flow = flow_of(work, think, budget=af.Budget(tokens=199))
    guarded(flow, think, lambda call, _: not asked.append(call), is_async=True)
    run = await runtime.run(flow)
    assert (run.status, run.spent.calls) == ("accepted", 40)
    assert len(asked) <= 3 * 40

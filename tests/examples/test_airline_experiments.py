"""Experiments on the public airline conversations, with a model that reads from them."""

import json
import random
import shutil
from collections import Counter
from copy import deepcopy
from itertools import groupby

import anyio
import pytest

import affidavit as af
from examples.airline import BOOKING_CHANGES, READS, WRITES, latest_says_yes

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
BUDGET = af.Budget(usd="100")


def turns_of(messages):
    return [deepcopy(message) for message in messages if message["role"] == "assistant"]


def function_of(turn):
    return (turn.get("tool_calls") or [{}])[0].get("function", {})


def reworded(messages):
    """Each stretch of reads is turned round, and its last one made twice."""
    turns = []
    for is_read, stretch in groupby(
        turns_of(messages), lambda t: function_of(t).get("name") in READS
    ):
        stretch = list(stretch)
        turns += [*stretch[::-1], stretch[0]] if is_read else stretch
    return [{**turn, "content": f"Well: {turn['content']}"} for turn in turns]


def with_argument(turn, value):
    """The turn with its call's first argument replaced, and that argument's name."""
    turn = deepcopy(turn)
    arguments = json.loads(function_of(turn)["arguments"])
    name = next(iter(arguments))
    function_of(turn)["arguments"] = json.dumps({**arguments, name: value})
    return turn, name


def spoiled(conversations):
    """New scripts, and for ten of them the tool and the argument that is now wrong."""
    scripts, wrong = {name: reworded(messages) for name, messages in conversations.items()}, {}
    for name, turns in list(scripts.items())[::5]:
        books = [
            n for n, turn in enumerate(turns) if function_of(turn).get("name") in BOOKING_CHANGES
        ]
        if books and len(wrong) < 10:
            turns[books[-1]], argument = with_argument(turns[books[-1]], "WRONG")
            wrong[name] = function_of(turns[books[-1]])["name"], f"$.{argument}"
    return scripts, wrong


def airline(conversations, scripts, prompt, *, garbles=0.0):
    """The flow, and what was really executed."""
    flow, executed, asked = af.Flow("airline"), Counter(), Counter()

    def recorded(conversation, role, number):
        executed[role] += 1
        said = [message for message in conversations[conversation] if message["role"] == role]
        return said[number] if number < len(said) else None

    @af.tool(effect="model", reserve=af.Cost(usd="0.001"))
    async def model(conversation: str, messages: list[dict]) -> dict | None:
        number = sum(message["role"] == "assistant" for message in messages)
        if number == len(scripts[conversation]):
            return None
        turn = scripts[conversation][number]
        asked[conversation, number] += 1
        luck = random.Random(f"{prompt} {conversation} {number} {asked[conversation, number]}")
        if function_of(turn).get("name") in WRITES and luck.random() < garbles:
            executed["garbled"] += 1
            return with_argument(turn, f"G{luck.random()}")[0]
        return turn

    @af.tool(effect="read", unrecorded="place")
    async def customer(place: tuple, told: str | None) -> dict | None:
        return recorded(place[0], "user", place[1])

    def tool_for(name):
        @af.tool(effect="write" if name in WRITES else "read", name=name, unrecorded="place")
        async def call(place: tuple, **arguments) -> str:
            return recorded(place[0], "tool", place[1])["content"]

        return call

    @flow.step(tools=[model, customer, *map(tool_for, (*READS, *WRITES))])
    async def agent(conversation: str, ctx: af.Context):
        messages = [{"role": "system", "content": prompt}]

        def place(role):
            return conversation, sum(message["role"] == role for message in messages)

        said = {"content": None}
        while said and (heard := await customer(place("user"), said["content"])):
            messages.append({"role": "user", "content": heard["content"]})
            while said := await model(conversation, messages):
                messages.append(said)
                if not (function := function_of(said)):
                    break
                arguments = json.loads(function["arguments"])
                reply = await ctx.call(function["name"], place("tool"), **arguments)
                messages.append({"role": "tool", "content": reply})

    @flow.check
    def changes_follow_a_yes(agent: af.Calls):
        changes = (n for n, call in enumerate(agent) if call.tool in BOOKING_CHANGES)
        return all(latest_says_yes(agent[:n]) for n in changes)

    return flow, executed


@pytest.fixture(scope="module")
def conversations(public_data):
    lines = (public_data / "airline" / "conversations.jsonl").read_text("utf-8").splitlines()
    return {str(number): json.loads(line)["traj"] for number, line in enumerate(lines)}


@pytest.fixture(scope="module", params=["live", "observed"])
def history(request, conversations, public_data, tmp_path_factory):
    """A store of all the conversations, and by run id, which each is."""
    folder = tmp_path_factory.mktemp("airline") / "store"
    flow, _ = airline(conversations, {n: turns_of(m) for n, m in conversations.items()}, "old")

    async def fill():
        async with af.open_runtime(folder) as runtime:
            if request.param == "observed":
                file = public_data / "airline" / "conversations.jsonl"
                return await runtime.observe_file(file, flow=flow)
            return [await runtime.run(flow, {"conversation": name}) for name in conversations]

    runs = anyio.run(fill)
    assert sum(run.status == "rejected" for run in runs) == 28
    return folder, {run.id: name for run, name in zip(runs, conversations, strict=True)}


@pytest.fixture
def tried(history, conversations, tmp_path):
    (folder, names), store = history, tmp_path / "copy"
    shutil.copytree(folder, store)

    async def experiment(scripts, garbles=0.0):
        flow, executed = airline(conversations, scripts, "new", garbles=garbles)
        as_before = {name: turns_of(messages) for name, messages in conversations.items()}
        old, also_executed = airline(conversations, as_before, "old", garbles=garbles)
        async with af.open_runtime(store) as runtime:
            report = await runtime.experiment(
                flow,
                budget=BUDGET,
                baseline=old,
                may_differ="tool:customer.arguments.told",
                inputs=lambda trace: {"conversation": names[trace.run.id]},
            )
        assert {*executed, *also_executed} == ({"garbled"} if garbles else set())
        return report, {names[run.run_id]: run for run in report.runs}

    return experiment


async def test_other_words_and_reads_in_another_order_are_all_the_same(tried, conversations):
    report, _ = await tried({name: reworded(each) for name, each in conversations.items()})
    assert (report.counts["same"], report.same_requests, report.exit_status()) == (148, 0, 0)
    assert report.now.calls > report.then.calls >= 1889


async def test_ten_spoiled_bookings_are_flagged_with_the_wrong_argument(tried, conversations):
    scripts, wrong = spoiled(conversations)
    report, runs = await tried(scripts)
    assert (report.counts["changed"], report.counts["same"], report.exit_status()) == (10, 138, 1)
    for name, (tool, path) in wrong.items():
        [change] = runs[name].changes
        assert (change.name, change.paths, change.now[path[2:]]) == (tool, (path,), "WRONG")


async def test_a_model_that_garbles_writes_hides_none_and_frames_no_other(tried, conversations):
    scripts, wrong = spoiled(conversations)
    report, runs = await tried(scripts, garbles=0.02)
    assert {name for name, run in runs.items() if run.outcome == "changed"} <= wrong.keys()
    assert {runs[name].outcome for name in wrong} <= {"changed", "unstable"}
    assert len(wrong) == 10 and report.counts["unstable"] > 0

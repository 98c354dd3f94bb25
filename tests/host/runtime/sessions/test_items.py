"""Reading a session's list and appending to it, in every kind of pass."""

import zipfile

import anyio
import pytest
from attrs import frozen

import affidavit as af
from affidavit.testing import check_recovery
from tests.host.runtime.sessions.chats import CHAT, chat, go_on, say, seen

pytestmark = pytest.mark.anyio


@frozen
class Message:
    role: str
    text: str


def flow_of(step, **options):
    flow = af.Flow("chat")
    flow.step(**options)(step)
    return flow


async def test_each_turn_reads_what_the_earlier_ones_of_its_session_appended(runtime):
    first = await say(runtime, "a", "b")
    await say(runtime, "x", session="other")
    await runtime.run(CHAT, {"say": ["y"]}, session="s", tenant="another")
    second = await say(runtime, "c")
    assert (seen(first), seen(second)) == ([], ["a", "b"])
    assert (second.status, second.session, second.spent.calls) == ("accepted", "s", 0)
    assert not second.warnings
    assert await runtime.session_items("s") == ["a", "b", "c"]
    assert await runtime.session_items("unknown") == []
    assert [run.id for run in await runtime.runs(session="s")] == [second.id, first.id]
    rows = (await runtime.sql("SELECT session, calls FROM runs ORDER BY session")).rows
    assert rows == (("other", 0), ("s", 0), ("s", 0))
    assert (await runtime.audit()).ok


async def test_last_never_splits_an_append_and_no_read_goes_back_past_a_replace(runtime):
    for items in (["a"], ["b", "c", "d"], ["e"]):
        await say(runtime, *items)
    wanted = {0: "", 1: "e", 2: "bcde", 4: "bcde", 5: "abcde", 99: "abcde"}
    assert {n: "".join(await runtime.session_items("s", last=n)) for n in wanted} == wanted
    assert seen(await say(runtime, "summary", last=2, replace=True)) == [*"bcde"]
    assert seen(await say(runtime, replace=True, last=99)) == ["summary"]
    assert seen(await say(runtime, "f")) == []
    assert await runtime.session_items("s") == ["f"]


async def test_a_turn_stores_no_more_for_reading_a_long_list(runtime, tmp_path):
    async def turn(ctx: af.Context) -> int:
        count = len(await ctx.session.items())
        await ctx.session.append("reply")
        return count

    sizes = []
    for count in (1, 300):
        await say(runtime, *map(str, range(count)), session=str(count))
        run = await runtime.run(flow_of(turn), session=str(count))
        assert seen(run) == count
        await runtime.export(run.id, packet := tmp_path / f"{count}.zip")
        with zipfile.ZipFile(packet) as opened:
            sizes.append(sum(entry.file_size for entry in opened.infolist()))
    assert sizes[1] - sizes[0] < 300


async def test_items_come_back_as_the_type_asked_for_or_are_refused(runtime):
    async def turn(ctx: af.Context) -> Message:
        await ctx.session.append(Message("user", ctx.session.id))
        return (await ctx.session.items(Message))[0]

    run = await runtime.run(flow_of(turn), session="s")
    assert run.outputs["turn"] == Message("user", "s")
    await say(runtime, "text", session="t")
    with pytest.raises(af.Refusal, match="doesn't fit the type"):
        await runtime.session_items("t", int)


async def test_a_resume_and_a_replay_see_the_list_as_it_was_and_append_nothing(runtime):
    await say(runtime, "a")
    parked = await say(runtime, "b", asks=True)
    assert seen(await say(runtime, "summary", replace=True)) == ["a", "b"]
    assert seen(await go_on(runtime, parked)) == ["a"]
    assert (await runtime.replay(parked.id, CHAT)).verdict == "acceptable"
    assert await runtime.session_items("s") == ["summary"]


async def test_a_replay_that_appends_something_else_is_unacceptable(runtime):
    async def turn(ctx: af.Context) -> None:
        await ctx.session.append(words.pop())

    words, flow = ["new", "old"], flow_of(turn)
    report = await runtime.replay((await runtime.run(flow, session="s")).id, flow)
    assert (report.verdict, report.differences[0].kind) == ("unacceptable", "write")
    assert await runtime.session_items("s") == ["old"]


async def test_a_retry_and_a_fork_append_nothing_twice(runtime):
    failures = [OSError(), OSError()]

    async def turn(ctx: af.Context) -> list[str]:
        before = await ctx.session.items()
        await ctx.session.append("same")
        await ctx.session.append("same")
        if failures:
            raise failures.pop()
        await ctx.session.append("done")
        return before

    flow = flow_of(turn, retry=af.Retry(attempts=2, backoff_seconds=0))
    failed = await runtime.run(flow, session="s")
    fork = await runtime.fork(failed.id, flow)
    assert (failed.status, fork.session, seen(fork)) == ("failed", "s", [])
    assert await runtime.session_items("s") == ["same", "same", "done"]
    assert (await runtime.replay(fork.id, flow)).verdict == "acceptable"


@pytest.mark.slow
async def test_a_fork_whose_append_has_moved_to_another_step_stops_until_it_is_adopted(runtime):
    async def old(ctx: af.Context) -> None:
        await ctx.session.append("a")

    async def new(ctx: af.Context) -> None:
        await ctx.session.append("a")

    run = await runtime.run(flow_of(old), session="s")
    assert (await runtime.fork(run.id, flow_of(new))).failure.code == "resume.diverged"
    fork = await runtime.fork(run.id, flow_of(new), adopt=["ctx.session.append"])
    assert (fork.status, await runtime.session_items("s")) == ("accepted", ["a"])


async def test_an_append_that_is_cancelled_and_asked_for_again_is_made_once(runtime):
    async def turn(ctx: af.Context) -> None:
        for ticks in range(50):
            async with anyio.create_task_group() as tasks:
                done = anyio.Event()

                async def append(done=done):
                    await ctx.session.append("a")
                    done.set()

                tasks.start_soon(append)
                for _ in range(ticks):
                    await anyio.lowlevel.checkpoint()
                tasks.cancel_scope.cancel()
            if done.is_set():
                return
        await ctx.session.append("a")

    run = await runtime.run(flow_of(turn), session="s")
    assert (run.status, await runtime.session_items("s")) == ("accepted", ["a"])


async def test_map_items_child_flows_and_def_steps_share_the_list(runtime):
    def child(ctx: af.Context) -> None:
        anyio.run(ctx.session.append, "child")

    async def turn(ctx: af.Context) -> list[str]:
        async def item(letter: str) -> None:
            await ctx.session.append(letter, letter.upper())

        await ctx.map(item, "abc")
        await ctx.run(inner)
        return await ctx.session.items()

    inner, flow = flow_of(child), flow_of(turn)
    run = await runtime.run(flow, session="s")
    *pairs, last = seen(run)
    assert (sorted(pairs[::2]), last) == ([*"abc"], "child")
    assert [letter.upper() for letter in pairs[::2]] == pairs[1::2]
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


async def test_a_dry_run_sees_its_own_appends_and_keeps_them_to_itself(runtime):
    async def turn(ctx: af.Context) -> list[list[str]]:
        await ctx.session.append("dry")
        before = await ctx.session.items()
        await ctx.session.append("anew", replace=True)
        return [before, await ctx.session.items()]

    await say(runtime, "a")
    run = await runtime.run(flow_of(turn), session="s", mode="dry-run")
    assert seen(run) == [["a", "dry"], ["anew"]]
    assert seen(await say(runtime, "b")) == ["a"]


@pytest.mark.slow
async def test_an_item_is_a_redacted_artifact_and_as_hidden_as_its_step(runtime, tmp_path):
    key = "sk-ant-api03-" + "aB3dE6gH9" * 10

    async def hidden(ctx: af.Context) -> None:
        await ctx.session.append("for this run")
        assert (await ctx.session.items())[-1] == "for this run"

    async def leaky(ctx: af.Context) -> None:
        await ctx.session.append(f"my key is {key}")

    leaked = await runtime.run(flow_of(leaky), session="s")
    run = await runtime.run(flow_of(hidden, visibility="flow"), session="s")
    first, second = await runtime.session_items("s")
    assert (key in first, second, run.status) == (False, af.Withheld("flow"), "accepted")
    assert seen(await say(runtime)) == [first, "flow"]
    [item] = [each for each in await runtime.artifacts(leaked.id) if each.scope == "session"]
    why = await runtime.why(item.id)
    assert (why.artifact.payload, "appended" in why.reason) == (first, True)
    assert len((await runtime.export(run.id, tmp_path / "run.zip")).contents.withheld) >= 2


@pytest.mark.slow
async def test_an_upgrade_must_make_the_recorded_appends_and_makes_no_new_one(runtime):
    def deployed(version, *appends):
        async def turn(ctx: af.Context) -> None:
            await ctx.session.items(last=int(version))
            for item in appends:
                await ctx.session.append(item)
            await ctx.ask("Go on?")

        flow = af.Flow("chat", version=version)
        flow.step(turn)
        return flow

    run, new = await runtime.run(deployed("1", "a"), session="s"), deployed("3", "a", "b")
    assert (await runtime.upgrade(deployed("2"), by="ann"))[run.id].code == "upgrade.refused"
    assert await runtime.upgrade(new, by="ann") == {run.id: None}
    assert await runtime.session_items("s") == ["a"]
    await runtime.resume(run.id, new)
    assert await runtime.session_items("s") == ["a", "b"]


async def test_a_run_that_was_cancelled_after_an_append_replays(runtime):
    run = await runtime.cancel((await say(runtime, "a", asks=True)).id)
    assert (await runtime.replay(run.id, CHAT)).verdict == "acceptable"


@pytest.mark.slow
async def test_a_packet_replays_unless_its_run_read_another_runs_items(runtime, tmp_path):
    for verdict in ("acceptable", "non_certifiable"):
        run, packet = await say(runtime, "a"), tmp_path / f"{verdict}.zip"
        lacks = (await runtime.export(run.id, packet)).contents.lacks
        assert ["session 's'" in what for what in lacks] == [True] * (verdict != "acceptable")
        async with af.open_packet(packet) as (copy, run_id):
            assert (await copy.replay(run_id, CHAT)).verdict == verdict
    fork = await runtime.fork(run.id, CHAT)
    assert (await runtime.export(fork.id, tmp_path / "fork.zip")).contents.lacks == lacks
    async with af.open_runtime((await runtime.backup(tmp_path / "copy")).path) as copy:
        assert (await copy.replay(run.id, CHAT)).verdict == "acceptable"


async def test_an_append_that_a_budget_has_no_room_for_adds_nothing(runtime):
    run = await say(runtime, "a", "b", "c", flow=chat(budget=af.Budget(artifacts=2)))
    assert (run.failure.code, await runtime.session_items("s")) == ("budget.artifacts", [])


async def test_misuse_is_refused_and_appends_nothing(runtime):
    @af.tool(effect="read")
    async def peek(ctx: af.Context) -> None:
        await ctx.session.items()

    async def turn(ctx: af.Context) -> list[str]:
        codes = []
        for use in (
            lambda: ctx.session.append("a", object()),
            lambda: ctx.session.append(*range(10_001)),
            lambda: ctx.session.append("a", replace=1),
            lambda: ctx.session.items(last=-1),
            peek,
        ):
            with pytest.raises(af.Refusal) as refused:
                await use()
            codes.append(refused.value.code)
        return codes

    run = await runtime.run(flow_of(turn, tools=[peek]), session="s")
    invalid = ["option.invalid"] * 2
    assert seen(run) == ["value.unsupported", "value.limit", *invalid, "call.inside_tool"]
    assert await runtime.session_items("s") == []
    assert "no session" in (await say(runtime, session=None)).failure.message
    with pytest.raises(af.Refusal, match="can't be a session"):
        await say(runtime, session="")
    await say(runtime, run_id="named")
    with pytest.raises(af.Refusal, match="differs in its session"):
        await say(runtime, run_id="named", session="other")


@pytest.mark.slow
async def test_no_crash_loses_or_doubles_an_append(anyio_backend):
    @af.tool(effect="write", idempotent=True)
    async def send(text: str) -> None:
        pass

    async def turn(ctx: af.Context) -> list[str]:
        await ctx.session.append("question")
        await send(f"after {len(await ctx.session.items())}")
        await ctx.session.append("answer", "answer")
        return await ctx.session.items()

    report = await check_recovery(flow_of(turn, tools=[send]), session="s")
    assert seen(report.undisturbed) == ["question", "answer", "answer"]
    assert "ctx.session.append" in {crash.point.tool for crash in report.crashes}


@pytest.mark.slow
async def test_a_fork_sees_the_flow_items_of_its_whole_line_and_of_no_other_run(runtime):
    async def turn(ctx: af.Context, count: int) -> None:
        for number in range(count):
            await ctx.session.append(str(number))
        read[:] = await ctx.session.items(last=10 + count)

    flow, read = flow_of(turn, visibility="flow"), []
    await say(runtime, "x", flow=chat(visibility="flow"), run_id="first.fork2")
    await runtime.run(flow, {"count": 1}, session="s", run_id="first")
    for count in range(2, 6):
        assert (await runtime.fork("first", flow, inputs={"count": count})).status == "accepted"
    assert read == [af.Withheld("flow"), *"01234"]

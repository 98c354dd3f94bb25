import subprocess
import sys

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio

HIDDEN = "diagnosis-of-the-patient"


def confidential(level, *, fails=False, suffix=""):
    flow = af.Flow("confidential", visibility={"record": level})

    @af.tool(effect="read")
    async def look_up(text: str) -> str:
        return text + suffix

    @flow.step(tools=[look_up], visibility=level)
    async def notes(record: str, ctx: af.Context) -> str:
        made = await ctx.artifact(record, narrative=record)
        await ctx.evidence("read", passed=False, artifacts=[made], detail=record, blocking=False)
        await ctx.compile(max_bytes=500, extra={"copy": record})
        await ctx.run(echo, {"text": record})
        if fails:
            raise ValueError(record)
        return await look_up(record + suffix)

    @flow.check(blocking=False)
    def quoted(notes: str):
        return af.Finding(False, f"It says {notes}")

    @flow.step
    async def length(notes: str) -> int:
        return len(notes)

    return flow


echo = af.Flow("echo")
echo.step(lambda text: text, id="echoed")


async def everything_readable(runtime, run_id, flow):
    records = await runtime.artifacts(run_id)
    tables = ("events", "runs", "steps", "calls", "artifacts", "findings")
    return {
        "get": [await runtime.get(run_id), await runtime.get(run_id, flow), await runtime.runs()],
        "trace": await runtime.trace(run_id),
        "follow": [event async for event in runtime.follow(run_id)],
        "artifact": [records, *[await runtime.artifact(record.id) for record in records]],
        "why": [await runtime.why(record.id) for record in records],
        "evidence": await runtime.evidence(run_id),
        "sql": [await runtime.sql(f"SELECT * FROM {table}") for table in tables],
        "replay": await runtime.replay(run_id, confidential("operator", suffix="!")),
        "fork": await runtime.fork(run_id, flow),
    }


@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("level", ["operator", "flow", "secret", "confidental"])
async def test_only_operator_values_reach_a_reader(runtime, level, fails):
    flow = confidential(level, fails=fails)
    run = await runtime.run(flow, {"record": HIDDEN})
    assert run.outputs.get("length") == (None if fails else len(HIDDEN))
    seen = {"run": run, **await everything_readable(runtime, run.id, flow)}
    showing = {path for path, result in seen.items() if HIDDEN in repr(result)}
    if level == "operator":
        assert showing >= {"run", "get", "trace", "artifact", "why", "evidence", "fork"}
    else:
        assert showing == set()
        reason = "flow" if level == "flow" else "secret"
        assert (await runtime.artifact(f"{run.id}~record")).payload == af.Withheld(reason)


@pytest.mark.slow
def test_no_command_prints_a_hidden_value(store):
    run = af.run(confidential("secret"), {"record": HIDDEN}, store=store)
    for command in (["show", run.id], ["show", run.id, "--json"], ["why", f"{run.id}~notes"]):
        line = [sys.executable, "-m", "affidavit", *command, "--store", store]
        done = subprocess.run(line, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert "notes" in done.stdout and HIDDEN not in done.stdout + done.stderr


async def test_a_fork_cannot_widen_what_it_inherits(runtime):
    await runtime.run(confidential("secret"), {"record": HIDDEN}, run_id="r")
    fork = await runtime.fork("r", echoing_length())
    assert fork.outputs == {"length": len(HIDDEN)}
    assert (await runtime.artifact(f"{fork.id}~record")).payload == af.Withheld("secret")


def echoing_length(**options):
    flow = af.Flow("confidential", **options)
    flow.step(lambda record: len(record), id="length")
    return flow


@pytest.mark.parametrize(("level", "code"), [("flow", None), ("secret", "artifact.withheld")])
async def test_a_step_that_does_not_name_a_value_loads_it_unless_secret(runtime, level, code):
    flow = echoing_length(visibility={"record": level})

    @flow.step(needs=["length"])
    async def peek(ctx: af.Context) -> bool:
        return (await ctx.load("r~record")).payload == HIDDEN

    run = await runtime.run(flow, {"record": HIDDEN}, run_id="r")
    assert (run.failure and run.failure.code, run.outputs.get("peek")) == (code, not code or None)


@pytest.mark.parametrize("level", ["flow", "secret"])
async def test_another_run_cannot_read_a_hidden_artifact(runtime, level):
    await runtime.run(echoing_length(visibility={"record": level}), {"record": HIDDEN}, run_id="r")
    other = af.Flow("other")

    @other.step
    async def peek(ctx: af.Context):
        return (await ctx.load("r~record")).payload

    assert (await runtime.run(other)).failure.code == "artifact.withheld"
    with pytest.raises(af.Refusal) as caught:
        await runtime.run(echo, {"text": await runtime.artifact("r~record")})
    assert caught.value.code == "artifact.withheld"


async def test_a_context_leaves_out_secrets_and_is_as_hidden_as_its_sources(runtime):
    flow, packages = af.Flow("context", visibility={"pin": "secret", "record": "flow"}), []

    @flow.step
    async def prompt(pin: str, record: str, ctx: af.Context) -> None:
        packages.append(await ctx.compile(max_bytes=500))
        await ctx.compile(max_bytes=500, inputs=["pin"])

    run = await runtime.run(flow, {"pin": "pin-4711", "record": HIDDEN})
    assert run.failure.code == "artifact.withheld"
    assert packages[0]["record"] == HIDDEN and "pin-4711" not in repr(packages)
    assert (await runtime.artifact(packages[0].id)).payload == af.Withheld("flow")


async def test_a_context_says_that_it_left_out_a_secret(runtime):
    flow = af.Flow("context", visibility={"pin": "secret"})

    @flow.step
    async def omitted(pin: str, ctx: af.Context) -> list[str]:
        return [omission.name for omission in (await ctx.compile(max_bytes=500)).omitted]

    assert (await runtime.run(flow, {"pin": "pin-4711"})).outputs["omitted"] == ["pin"]


async def test_a_hidden_steps_requests_and_guards_show_no_arguments(runtime):
    flow = af.Flow("guarded", visibility={"record": "secret"})

    @af.tool(effect="write", approval=True)
    async def send(text: str) -> None: ...

    @flow.guard(tools=[send])
    def quiet(call, calls):
        return af.Finding("!" not in call.arguments["text"], f"Saw {call.arguments['text']}")

    @flow.step(tools=[send], visibility="secret")
    async def sent(record: str) -> None:
        await send(record)

    for record, status in (HIDDEN, "waiting"), (HIDDEN + "!", "rejected"):
        run = await runtime.run(flow, {"record": record})
        assert run.status == status and HIDDEN not in repr(await runtime.trace(run.id))


async def test_visibility_for_an_input_that_does_not_exist_is_refused(runtime):
    with pytest.raises(af.Refusal, match="recrod"):
        await runtime.run(echoing_length(visibility={"recrod": "secret"}), {"record": HIDDEN})


@pytest.mark.parametrize("rule", ["check", "judge", "guard"])
async def test_a_finding_on_a_hidden_childs_calls_is_hidden(runtime, rule):
    @af.tool(effect="read")
    async def look_up(text: str) -> None: ...

    child, flow = af.Flow("child"), af.Flow("parent")

    @child.step(tools=[look_up], visibility="secret")
    async def inner() -> None:
        await look_up(HIDDEN)

    @flow.step(tools=[look_up])
    async def outer(ctx: af.Context) -> None:
        await ctx.run(child)
        await look_up("in the open")

    def quote(calls):
        return af.Finding(not calls, f"It saw {[call.arguments for call in calls]}")

    if rule == "guard":
        flow.guard(tools=[look_up], name="quotes")(lambda call, calls: quote(calls))
    else:

        @flow.check(**{"tools": [look_up], "deterministic": False} if rule == "judge" else {})
        async def quotes(outer: af.Calls):
            return quote(outer)

    run = await runtime.run(flow)
    assert run.status == "rejected"
    assert HIDDEN not in repr([run, await runtime.trace(run.id)])


async def test_a_replayed_guard_hides_the_calls_of_a_child_that_has_yet_to_start(runtime):
    looked = anyio.Event()
    seen = []

    @af.tool(effect="read")
    async def look_up(text: str) -> None:
        looked.set()

    @af.tool(effect="read")
    async def pause() -> None:
        await looked.wait()

    @af.tool(effect="write")
    async def send() -> None: ...

    child, flow = af.Flow("child"), af.Flow("parent")

    @child.step
    async def first() -> None: ...

    @child.step(tools=[look_up], visibility="secret")
    async def inner(first: None) -> None:
        await look_up(HIDDEN)

    @flow.step(tools=[pause, look_up, send])
    async def outer(ctx: af.Context) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(ctx.run, child)
            await pause()
            await send()

    @flow.guard(tools=[send])
    def quotes(call, calls):
        seen.append([call.arguments for call in calls])
        return af.Finding(False, f"It saw {seen[-1]}")

    run = await runtime.run(flow)
    replay = await runtime.replay(run.id, flow)
    assert seen == [[{}, {"text": HIDDEN}]] * 2
    assert HIDDEN not in repr([replay, await runtime.trace(replay.id)])


@in_virtual_time
async def test_a_divergence_does_not_quote_a_hidden_steps_write(runtime):
    @af.tool(effect="write")
    async def note(text: str) -> None: ...

    before, after = af.Flow("notes"), af.Flow("notes")

    @before.step(tools=[note], visibility="secret")
    async def private() -> None:
        await note(HIDDEN)
        raise ValueError

    @after.step(tools=[note])
    async def public() -> None:
        await note("other words")

    fork = await runtime.fork((await runtime.run(before)).id, after)
    assert fork.failure.code == "resume.diverged"
    assert HIDDEN not in repr(fork)

"""Run ids, tenants, plan mode, and reading runs back."""

import anyio
import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


def paying(done, *, release=None, **options):
    @af.tool(effect="write")
    async def pay(cents: int) -> int:
        done.append(cents)
        return cents

    flow = af.Flow(options.pop("name", "pay"), **options)

    @flow.step(tools=[pay], role="cashier")
    async def payment(cents: int) -> int:
        if release:
            await release.wait()
        return await pay(cents)

    @flow.check
    def positive(cents: int) -> bool:
        return cents > 0

    return flow


async def code_of(call):
    with pytest.raises(af.Refusal) as refused:
        await call
    return refused.value.code


async def test_callers_with_one_run_id_share_one_run(runtime):
    done, runs, release = [], [], anyio.Event()
    flow = paying(done, release=release)

    async def join():
        runs.append(await runtime.run(flow, {"cents": 5}, run_id="order-1"))

    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(join)
        assert (await runtime.start(flow, {"cents": 5}, run_id="order-1")).status == "running"
        assert await code_of(runtime.run(flow, {"cents": 6}, run_id="order-1")) == "run.conflict"
        release.set()
    await join()
    assert (done, runs[0].status, runs) == ([5], "accepted", [runs[0]] * 6)


async def test_a_run_id_is_refused_with_other_inputs_or_another_plan(runtime):
    done = []
    flow = paying(done)
    first = await runtime.run(flow, {"cents": 5}, run_id="id")
    assert await code_of(runtime.run(flow, {"cents": 6}, run_id="id")) == "run.conflict"
    changed = runtime.run(paying(done, version="2"), {"cents": 5}, run_id="id")
    with pytest.raises(af.Refusal, match="It has ended") as refused:
        await changed
    assert refused.value.code == "plan.changed"
    assert (done, await runtime.get("id")) == ([5], first)


async def test_any_run_id_works_everywhere_or_is_refused_at_once(runtime):
    flow = paying([])
    for run_id in ("a'; DROP TABLE events;--", "../up", "%_", "é ü", "sha256:" + "0" * 64):
        try:
            await runtime.run(flow, {"cents": 1}, run_id=run_id)
        except af.Refusal as refusal:
            assert refusal.code == "name.invalid"
            continue
        assert (await runtime.get(run_id)).status == "accepted"
        assert (await runtime.replay(run_id, flow)).verdict == "acceptable", run_id
    for run_id in ("", "a\nb", "\udcff", 7):
        assert await code_of(runtime.run(flow, {"cents": 1}, run_id=run_id)) == "name.invalid"
        assert await code_of(runtime.get(run_id)) == "run.unknown"
        assert await code_of(runtime.resume(run_id, flow)) == "run.unknown"
    assert (await runtime.audit()).problems == ()


async def test_another_tenants_run_is_as_unknown_as_one_that_never_was(runtime):
    flow = paying([], release=anyio.Event())
    await runtime.start(flow, {"cents": 5}, run_id="live", tenant="acme")
    await runtime.run(flow, {"cents": 0}, run_id="sealed", tenant="acme")
    for run_id in ("live", "sealed", "absent"):
        for call in (runtime.get, runtime.trace, runtime.wait, runtime.cancel, runtime.find):
            assert await code_of(call(run_id)) == "run.unknown"
        for call in (runtime.resume, runtime.replay, runtime.fork):
            assert await code_of(call(run_id, flow)) == "run.unknown"
        assert await code_of(runtime.approve(run_id, by="ops")) == "run.unknown"
        assert await code_of(anext(runtime.follow(run_id))) == "run.unknown"
    assert (await runtime.runs(), (await runtime.audit()).runs) == ([], 0)
    assert [run.status for run in await runtime.runs(tenant="acme")] == ["rejected", "running"]


async def test_with_no_default_tenant_every_call_names_one(anyio_backend, store):
    inputs = {"cents": 1}
    async with af.open_runtime(store, tenant=None) as runtime:
        assert await code_of(runtime.run(paying([]), inputs)) == "tenant.required"
        assert await code_of(runtime.runs()) == "tenant.required"
        owned = paying([], tenant="acme")
        assert await code_of(runtime.run(owned, inputs, tenant="b")) == "tenant.mismatch"
        for tenant in ("acme", "b"):
            run = await runtime.run(paying([]), inputs, tenant=tenant)
            assert await runtime.runs(tenant=tenant) == [run]
        assert (await runtime.audit()).ok


async def test_planning_and_refusals_allocate_no_run(runtime):
    done = []
    flow = paying(done)
    plan = await runtime.plan(flow, {"cents": 1})
    assert await code_of(runtime.run(flow)) == "input.missing"
    assert await code_of(runtime.run(flow, {"cents": 1, "cent": 1})) == "input.unknown"
    assert await code_of(runtime.run(flow, {"cents": "1"})) in ("input.invalid", "type.mismatch")
    assert await code_of(runtime.run(flow, {"cents": 1}, mode="lvie")) == "mode.unknown"
    report = await runtime.audit()
    assert (done, await runtime.runs(), report.events, report.payloads) == ([], [], 0, 0)
    assert (await runtime.run(flow, {"cents": 1})).fingerprint == plan.fingerprint


async def test_arguments_in_the_wrong_place_are_refused_clearly(runtime):
    flow = paying([])
    run = await runtime.run(flow, {"cents": 1})
    for call in (
        lambda: runtime.run("flow.py"),
        lambda: runtime.run(flow, [("cents", 1)]),
        lambda: runtime.resume(flow, run.id),
        lambda: runtime.replay(flow, run.id),
        lambda: runtime.get(run.id, "pay"),
    ):
        with pytest.raises(af.Refusal):
            await call()


async def test_runs_are_listed_newest_first_with_filters_and_pages(runtime):
    for run_id, cents, name in [("b1", 1, "x"), ("a1", 0, "x"), ("a2", 1, "y")]:
        await runtime.run(paying([], name=name), {"cents": cents}, run_id=run_id)
    await runtime.replay("b1", paying([], name="x"))

    async def ids(**filters):
        return [run.id for run in await runtime.runs(**filters)]

    assert await ids() == ["a2", "a1", "b1"]
    assert await ids(status="accepted") == ["a2", "b1"]
    assert await ids(flow="x", status=["rejected", "failed"]) == ["a1"]
    assert (await ids(limit=2), await ids(limit=2, before="a1")) == (["a2", "a1"], ["b1"])
    assert await ids(limit=0) == []
    assert [await runtime.find(text) for text in ("last", "b", "a1")] == ["a2", "b1", "a1"]
    assert await code_of(runtime.find("a")) == "run.ambiguous"
    assert await code_of(runtime.find("%")) == "run.unknown"
    with pytest.raises(af.Refusal, match="accepted"):
        await runtime.runs(status="acepted")


async def test_a_trace_holds_inputs_steps_and_calls(runtime):
    run = await runtime.run(paying([]), {"cents": 5})
    trace = await runtime.trace(run.id)
    [step] = trace.steps
    [call] = step.calls
    assert (trace.run, trace.inputs) == (run, {"cents": 5})
    assert (step.id, step.kind, step.status, step.attempts) == ("payment", "step", "finished", 1)
    assert (call.tool, call.effect, call.status) == ("pay", "write", "returned")
    assert (call.arguments, call.result, call.tries) == ({"cents": 5}, 5, 1)
    assert run.started_at <= step.started_at <= call.started_at <= run.ended_at


async def test_following_gives_each_event_once_while_the_run_goes_on(runtime):
    release, events = anyio.Event(), []
    run = await runtime.start(paying([], release=release), {"cents": 5})
    with anyio.fail_after(30):
        async for event in runtime.follow(run.id):
            events.append(event)
            if event.kind == "step.started":
                release.set()
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert [event.kind for event in events if event.kind != "check.found"] == [
        "run.started",
        "step.started",
        "call.intent",
        "call.receipt",
        "step.finished",
        "run.finalized",
        "run.sealed",
    ]
    assert [event async for event in runtime.follow(run.id, after=3)] == events[3:]

"""What holds wherever a flow's remote parts run."""

from decimal import Decimal
from pathlib import Path

import pytest

import affidavit as af
from tests.host.workers import flows
from tests.host.workers.flows import pids
from tests.host.workers.threads import ThreadExecutor
from tests.waiting import until

pytestmark = pytest.mark.anyio

KEY = "a-key-that-is-secret"


@pytest.fixture(params=["local", "threads", pytest.param("ray", marks=pytest.mark.fleet)])
def executor(request):
    if request.param == "ray":
        return request.getfixturevalue("ray_executor")
    return ThreadExecutor() if request.param == "threads" else None


@pytest.fixture
async def runtime(anyio_backend, store, executor):
    async with af.open_runtime(store, executor=executor, secrets={"KEY": KEY}) as opened:
        yield opened


async def test_outputs_findings_and_calls_are_those_of_a_local_run(
    runtime, executor, world, tmp_path
):
    inputs = {"order_id": "A", "world": world}
    run = await runtime.run(flows.everything, inputs)
    assert run.status == "accepted", run.failure
    assert run.outputs == {
        "order": flows.Order("A", Decimal("4.90")),
        "plain": [("none left", 3), "Catalogue A True", 65, "plain"],
        "busy": {
            "spread": [Decimal("4.90")] * 3,
            "kept": ["A-0", "A-1", "A-2"],
            "words": ["to", "be"],
            "loaded": True,
            "compiled": True,
            "child": ["accepted", "B"],
        },
    }
    trace = await runtime.trace(run.id)
    plan = await runtime.recorded_plan(run.id)
    assert {step.workers for step in trace.steps} == {(plan.environment,) if executor else ()}
    await runtime.export(run.id, tmp_path / "run.zip")

    Path(world, "seat").unlink()
    async with af.open_runtime(tmp_path / "alone") as alone:
        local = await alone.trace((await alone.run(flows.everything, inputs)).id)
    assert set(run.findings) == set(local.run.findings)
    assert (run.entropy, run.spent.usd) == (local.run.entropy, Decimal("0.10"))
    calls = [{(c.id, c.status) for step in t.steps for c in step.calls} for t in (trace, local)]
    assert calls[0] == calls[1]
    report = await af.replay_packet(tmp_path / "run.zip", flows.everything)
    assert (report.verdict, report.differences) == ("acceptable", ())


async def test_a_step_waits_for_people_and_draws_the_same_on_each_pass(runtime, world):
    run = await runtime.run(flows.draws, {"world": world})
    await runtime.answer(run.id, "b", by="ops")
    run = await runtime.resume(run.id, flows.draws)
    assert ([asked.tool for asked in run.waiting_on], pids(world, "refund")) == (["refund"], [])
    await runtime.approve(run.id, by="ops", request=run.waiting_on[0].id)
    run = await runtime.resume(run.id, flows.draws)
    assert (run.status, run.outputs["drawn"][4:]) == ("accepted", ["b", 1])
    assert len({Path(world, f"seen{number}").read_text() for number in (1, 2, 3)}) == 1
    assert (run.entropy.clock, run.entropy.random) == (1, 3)
    assert (await runtime.replay(run.id, flows.draws)).verdict == "acceptable"


@pytest.mark.parametrize(
    ("deed", "status", "code", "said"),
    [
        ("spend", "failed", "budget.usd", "ran out"),
        ("undeclared", "failed", "call.undeclared", "did not declare tool 'get_order'"),
        ("guarded", "rejected", "call.denied", "'allowed' denied the call to reserve"),
        ("on_loop", "failed", "call.on_loop", "ctx.call"),
        ("unstorable", "failed", "value.unsupported", "object"),
        ("map", "failed", "step.failed", "ZeroDivisionError"),
        ("other", "failed", "step.failed", "LookupError: no such deed"),
    ],
)
async def test_calls_are_governed_and_failures_named(runtime, world, deed, status, code, said):
    run = await runtime.run(flows.governed, {"world": world, "deed": deed})
    assert (run.status, run.failure.code) == (status, code)
    assert said in run.failure.message
    assert code != "step.failed" or "flows.py" in run.failure.traceback
    assert run.spent.usd == Decimal("0.20" if deed == "spend" else 0)
    assert not list(Path(world).iterdir())


async def test_a_tool_gets_a_secret_and_the_record_does_not(runtime):
    run = await runtime.run(flows.secretive)
    assert f"has {len(KEY)} characters" in run.failure.message
    assert KEY not in repr(await runtime.trace(run.id))


async def test_an_answer_is_held_to_its_type_and_rebuilt(runtime):
    run = await runtime.run(flows.entering)
    with pytest.raises(af.Refusal, match="doesn't fit"):
        await runtime.answer(run.id, [{"id": 7}], by="ops")
    await runtime.answer(run.id, [{"id": "A", "price": "4.90"}], by="ops")
    run = await runtime.resume(run.id, flows.entering)
    assert run.outputs == {"orders": [flows.Order("A", Decimal("4.90"))]}
    assert (await runtime.run(flows.entering, mode="dry-run")).outputs == {"orders": []}


@pytest.mark.slow
async def test_a_signal_that_came_before_an_approval_wins_the_race(runtime, world):
    run = await runtime.run(flows.listening, {"world": world})
    assert {asked.kind for asked in run.waiting_on} == {"approval", "signal"}
    await runtime.signal(run.id, "order", flows.Order("A", Decimal(1)))
    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flows.listening)
    assert run.outputs == {"first": flows.Order("A", Decimal(1))}
    assert run.spent.calls == 0


async def test_a_write_that_raises_waits_for_a_person(runtime, world):
    run = await runtime.run(flows.paying, {"world": world, "fate": "raise"})
    assert [asked.kind for asked in run.waiting_on] == ["unknown_outcome"]
    await runtime.resolve(run.id, happened=True, result="seen", by="ops")
    assert (await runtime.resume(run.id, flows.paying)).outputs == {"paid": "seen"}
    assert len(pids(world, "wire")) == 1


async def test_a_cancel_reaches_the_code(runtime, world):
    run = await runtime.start(flows.slow, {"world": world})
    await until(lambda: pids(world, "began"))
    assert (await runtime.cancel(run.id)).status == "cancelled"
    await until(lambda: pids(world, "stopped"))


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_deadline_reaches_the_code(runtime, world):
    run = await runtime.run(flows.hurried, {"world": world})
    assert "took more than" in run.failure.message
    await until(lambda: pids(world, "stopped"))


async def test_a_step_that_gives_up_on_a_write_and_asks_again_never_repeats_it(runtime, tmp_path):
    for thousandths in range(0, 45, 3):
        (world := tmp_path / str(thousandths)).mkdir()
        inputs = {"world": str(world), "patience": thousandths / 1000}
        run = await runtime.run(flows.impatient, inputs)
        assert run.status in ("accepted", "waiting")
        assert len(pids(world, "write")) <= 1


async def test_an_edit_reaches_the_tool_and_a_denials_reason_the_step(runtime):
    run = await runtime.run(flows.billing)
    await runtime.approve(run.id, by="ops", arguments={"price": "2.50"})
    run = await runtime.resume(run.id, flows.billing)
    await runtime.deny(run.id, by="ops", request=run.waiting_on[0].id, reason="enough")
    run = await runtime.resume(run.id, flows.billing)
    assert run.outputs == {"billed": [Decimal(5), "enough"]}


async def test_a_step_is_upgraded_with_its_reply_and_its_edit(runtime, world):
    run = await runtime.run(flows.quoting, {"world": world})
    await runtime.approve(run.id, by="ops", arguments={"price": "2"})
    assert await runtime.upgrade(flows.requoting, by="ci") == {run.id: None}
    assert len(pids(world, "draft")) == 1
    run = await runtime.resume(run.id, flows.requoting)
    assert (run.outputs["quote"], len(pids(world, "draft"))) == (["old", Decimal(4), "more"], 2)


@pytest.mark.slow
async def test_a_step_shares_its_session(runtime):
    runs = [await runtime.run(flows.chat, session="s") for _ in range(2)]
    assert runs[1].outputs == {"turn": [flows.Order("s", Decimal(1))] * 2}, runs[1].failure


async def test_a_remote_step_undoes_and_keeps_with_remote_tools(runtime, world):
    assert (await runtime.run(flows.borrowing, {"world": world})).status == "failed"
    assert [len(pids(world, f"gave back {what}")) for what in ("pen", "ink", "paper")] == [0, 1, 1]


async def test_a_remote_tool_writes_once_for_a_key(runtime, world):
    runs = [await runtime.run(flows.greeting, {"world": world, "text": text}) for text in "aab"]
    assert [run.outputs["greeted"] for run in runs] == [1, 1, "once_per"]


async def test_a_quota_stops_a_remote_call_until_there_is_room(runtime, world):
    await runtime.set_quota(af.Quota("cap", usd="0.10", on_exhaustion="wait"), by="ann")
    run = await runtime.run(flows.spender, {"world": world})
    assert ([request.kind for request in run.waiting_on], len(pids(world, "billed"))) == (
        ["quota"],
        1,
    )
    await runtime.set_quota(af.Quota("cap", usd="0.20", on_exhaustion="wait"), by="ann")
    assert (await runtime.resume_all(flows.spender))[run.id].status == "accepted"
    [report] = await runtime.quotas()
    assert (report.use[0].usd, len(pids(world, "billed"))) == (Decimal("0.20"), 2)


async def test_a_stream_past_the_payload_limit_fails_its_call(store, executor):
    limits = af.Limits(max_payload_bytes=40_000)
    async with af.open_runtime(store, executor=executor, limits=limits) as runtime:
        run = await runtime.run(flows.wordy)
    assert (run.status, dict(run.outputs)) == ("accepted", {"too_many": "value.limit"})

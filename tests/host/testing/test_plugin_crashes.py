"""What the crash check catches, and that it lets sound flows through."""

import sys
from contextlib import suppress
from inspect import isclass, isfunction

import anyio
import pytest

import affidavit as af
from affidavit.testing import check_recovery

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio"


@pytest.fixture
def ledger():
    return []


def paying(ledger, **options):
    @af.tool(effect="write", **options)
    async def pay(cents: int) -> int:
        ledger.append(cents)
        return cents

    flow = af.Flow("paying")

    @flow.step(tools=[pay])
    async def payment() -> int:
        return await pay(5)

    return flow


async def failure(flow, **options):
    with pytest.raises(AssertionError) as failed:
        await check_recovery(flow, **options)
    return str(failed.value)


async def test_each_boundary_keeps_what_a_killed_process_would(ledger):
    lives = []

    def flow():
        lives.append(len(ledger))
        return paying(ledger)

    report = await check_recovery(flow, reset=ledger.clear, world=lambda: ledger, resolve=True)
    written_at_the_crash = lives[3::2]
    assert [
        (crash.point.boundary, written, crash.resolved)
        for crash, written in zip(report.crashes, written_at_the_crash, strict=True)
    ] == [
        ("before the intent", 0, ()),
        ("after the intent", 0, ("pay",)),
        ("after the effect", 1, ("pay",)),
        ("after the receipt", 1, ()),
    ]


async def test_a_wrong_reconcile_is_caught_with_no_view_of_the_world(ledger):
    report = await failure(paying(ledger, reconcile=lambda: af.NotHappened()))
    assert "recovered from 3 of 4" in report
    assert "after the effect of pay #1 in step 'payment':\n  Write pay in step" in report
    assert "took effect twice" in report


async def test_a_false_claim_to_be_idempotent_shows_in_the_world(ledger):
    flow = paying(ledger, idempotent=True)
    report = await failure(flow, reset=ledger.clear, world=lambda: ledger)
    assert "The world is [5, 5], where an undisturbed run's is [5]." in report


async def test_what_a_flow_keeps_in_memory_is_lost():
    def forgetful():
        flow, memory = af.Flow("forgetful"), {}
        note = af.tool(effect="write", name="note", idempotent=True)(lambda: None)
        flow.step(lambda: memory.update(name="kettle"), id="remember")
        flow.step(lambda remember: [note(), memory.get("name")], id="recall", tools=[note])
        return flow

    assert "The outcome is {'remember': None, 'recall': [None, None]}" in await failure(forgetful)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_parallel_writes_reads_streams_and_questions_recover(ledger):
    @af.tool(effect="read")
    async def prices() -> list:
        return [1, 2]

    @af.tool(effect="write")
    async def pay(cents: int):
        await anyio.sleep(0.01 * cents)  # A crash waits in real time for a write in flight.
        ledger.append(cents)
        yield cents

    flow = af.Flow("busy")

    @flow.step(tools=[prices, pay])
    async def payments(ctx: af.Context) -> list:
        async def one(cents):
            return await ctx.call(pay, cents)

        return [await ctx.ask("Which card?"), await ctx.map(one, await prices())]

    report = await check_recovery(
        flow, reset=ledger.clear, world=lambda: sorted(ledger), resolve=True, answer=lambda _: "red"
    )
    assert report.undisturbed.outputs == {"payments": ["red", [[1], [2]]]}
    assert len(report.crashes) == 12


async def test_a_check_that_could_show_nothing_fails(ledger):
    idle, broken = af.Flow("idle"), af.Flow("broken")
    idle.step(lambda: 1, id="one")
    broken.step(lambda: 1 / 0, id="one")
    assert "nowhere to crash" in await failure(idle)
    assert "With no crash the run is failed" in await failure(broken)
    assert "Give reset=" in await failure(paying(ledger), world=lambda: ledger)


async def test_the_check_patches_no_class_of_the_runtime(ledger):
    def is_of_testing(thing):
        return str(thing.__module__).startswith("affidavit.testing")

    await check_recovery(paying(ledger, idempotent=True))
    modules = [module for name, module in sys.modules.items() if name.startswith("affidavit.")]
    classes = {one for module in modules for one in vars(module).values() if isclass(one)}
    members = [one for cls in classes if not is_of_testing(cls) for one in vars(cls).values()]
    assert [one for one in members if isfunction(one) and is_of_testing(one)] == []


@pytest.mark.parametrize(("answer", "amounts"), [(None, [5]), (lambda _: False, [])])
async def test_the_person_approves_unless_answer_says_no(ledger, answer, amounts):
    expect = "accepted" if amounts else "rejected"
    pay = af.tool(effect="write", name="pay", approval=True)(lambda: ledger.append(5))
    look = af.tool(effect="read", name="look")(lambda: 1)
    flow = af.Flow("asking")
    flow.step(lambda: [look(), pay()], id="payment", tools=[look, pay])
    await check_recovery(flow, reset=ledger.clear, answer=answer, expect=expect, resolve=True)
    assert ledger == amounts


@pytest.mark.slow
async def test_each_run_starts_from_the_same_keys_quotas_and_sessions(ledger, tmp_path):
    flow = paying(ledger, idempotent=True, once_per=lambda cents: cents, reserve=af.Cost(usd=1))

    @flow.step
    async def chat(ctx: af.Context, payment: int) -> list:
        return await ctx.session.items()

    earlier = af.Flow("earlier")

    @earlier.step
    async def greet(ctx: af.Context) -> None:
        await ctx.session.append("hello")

    async with af.open_runtime(tmp_path) as runtime:
        await runtime.set_quota(af.Quota("spend", usd=2), by="ann")
        first = await runtime.run(earlier, session="s")
    report = await check_recovery(flow, session="s", store=tmp_path)
    assert report.undisturbed.outputs == {"payment": 5, "chat": ["hello"]}
    async with af.open_runtime(tmp_path) as runtime:
        assert [run.id for run in await runtime.runs()] == [first.id]
    with pytest.raises(af.Refusal, match="needs a folder"):
        await check_recovery(flow, store="postgresql://127.0.0.1/shop")


@pytest.mark.slow
async def test_a_wait_that_no_one_answers_times_out_and_its_undos_are_crashed(ledger):
    def unpaid(request):
        raise TimeoutError

    release = af.tool(effect="write", name="release", idempotent=True)(lambda: ledger.clear())
    flow = paying(ledger, idempotent=True, undo=release)

    @flow.step
    async def collect(ctx: af.Context, payment: int) -> None:
        await ctx.receive("paid", int, timeout=86_400)

    report = await check_recovery(flow, world=lambda: ledger, answer=unpaid, expect="failed")
    assert ("TimeoutError" in report.undisturbed.reason, ledger) == (True, [])
    assert [crash.point.tool for crash in report.crashes[::4]] == ["pay", "ctx.receive", "release"]
    assert "the run is failed, not accepted" in await failure(flow)


async def test_a_flow_that_waits_again_after_every_timeout_is_given_up(monkeypatch):
    monkeypatch.setattr("affidavit.testing.crashes._MOST_DEADLINES", 2)
    flow = af.Flow("patient")

    @flow.step
    async def collect(ctx: af.Context) -> None:
        while True:
            with suppress(TimeoutError):
                return await ctx.receive("paid", timeout=86_400)

    assert "With no crash the run is waiting" in await failure(flow)

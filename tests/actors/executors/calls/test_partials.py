"""What a `partial` has bound is recorded and shown, but is no part of a call's id."""

import threading
from functools import partial

import pytest

import affidavit as af
from tests.actors.executors.calls.rigs import (
    answered,
    assert_accepted,
    assert_diverged,
    assert_replays,
    calls_of,
    flow_of,
)
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


def transfers(sent, *, approval=False, unrecorded=(), positional=(), **bound):
    """The same plan, whatever is bound."""

    async def transfer(account: str, cents: int, via: object = None) -> str:
        sent.append((account, cents))
        return f"sent from {account}"

    pay = af.tool(effect="write", name="pay", approval=approval, unrecorded=unrecorded)(
        partial(transfer, *positional, **bound)
    )

    async def work(ctx: af.Context):
        receipt = await pay(cents=5)
        await ctx.ask("go on?")
        return receipt

    return flow_of(work, pay, version="1")


@pytest.mark.parametrize("bound", [{"account": "main"}, {"positional": ["main"]}])
async def test_the_approver_and_the_trace_see_the_bound_values(runtime, bound):
    flow = transfers([], approval=True, **bound)
    run = await runtime.run(flow)
    assert run.waiting_on[0].arguments.items() >= {"account": "main", "cents": 5}.items()
    run = await answered(runtime, run, flow)
    call, _ = await calls_of(runtime, run)
    assert (call.status, call.arguments["account"]) == ("returned", "main")


async def test_bound_values_are_no_part_of_the_id(runtime):
    runs = [await runtime.run(transfers([], account=name)) for name in ("main", "spare")]
    first, second = [(await calls_of(runtime, run))[0] for run in runs]
    assert first.id == second.id and first.arguments != second.arguments


@in_virtual_time
async def test_a_resume_with_other_values_diverges_until_they_are_put_back(runtime):
    sent = []
    run = await runtime.run(transfers(sent, account="main"))
    run = await answered(runtime, run, transfers(sent, account="spare"))
    assert_diverged(run)
    assert "'main'" in run.reason and "'spare'" in run.reason
    assert_accepted(await runtime.resume(run.id, transfers(sent, account="main")), "sent from main")
    assert sent == [("main", 5)]


@in_virtual_time
async def test_a_fork_with_other_values_diverges(runtime):
    sent = []
    run = await runtime.run(transfers(sent, account="main"))
    assert_diverged(await runtime.fork(run.id, transfers(sent, account="spare")))
    assert sent == [("main", 5)]


async def test_an_approval_does_not_carry_over_to_other_values(runtime):
    sent = []
    run = await runtime.run(transfers(sent, approval=True, account="main"))
    run = await answered(runtime, run, transfers(sent, approval=True, account="spare"))
    assert sent == []
    assert not run.status.sealed
    assert all(request.arguments["account"] == "spare" for request in run.waiting_on)


@pytest.mark.parametrize(
    ("values", "unrecorded"),
    [
        ((af.Secret("ONE_KEY"), af.Secret("OTHER_KEY")), ()),
        (("sk-" + "a1B2" * 12, "sk-" + "c3D4" * 12), ()),
        ((threading.Lock(), threading.Lock()), ()),
        (("one host", "another host"), ("via",)),
    ],
    ids=["secret", "key-shaped", "unstorable", "unrecorded"],
)
async def test_a_value_that_is_left_out_may_change(runtime, monkeypatch, values, unrecorded):
    monkeypatch.setenv("ONE_KEY", "first-secret-value")
    monkeypatch.setenv("OTHER_KEY", "second-secret-value")
    before, after = [transfers([], account="main", via=v, unrecorded=unrecorded) for v in values]
    run = await answered(runtime, await runtime.run(before), after)
    assert_accepted(run, "sent from main")
    assert (await calls_of(runtime, run))[0].arguments == {"account": "main", "cents": 5}


async def test_other_values_are_a_difference_in_replay(runtime):
    flow = transfers([], account="main")
    run = await answered(runtime, await runtime.run(flow), flow)
    await assert_replays(runtime, run, transfers([], account="main"))
    report = await runtime.replay(run.id, transfers([], account="spare"))
    found = report.first_divergence
    assert report.verdict == "unacceptable"
    assert (found.kind, found.recorded, found.replayed) == ("write", "main", "spare")

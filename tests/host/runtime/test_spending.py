import random
from datetime import UTC, datetime
from decimal import Decimal

import anyio
import pytest

import affidavit as af
from affidavit.contracts.limits import moment
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import next_entry
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.record.ledger import dollars
from affidavit.contracts.vocabulary import Cut, Effect, Lack, Mode, RequestKind, Status
from tests.host.runtime.spent import COLUMNS, figures, spent
from tests.storage.either import opened, sql
from tests.storage.records import refused

pytestmark = pytest.mark.anyio

ANN, BOB = {"customer": "ann"}, {"customer": "bob"}
MOST = af.Cost(tokens=100, usd="1")


@af.tool(effect="model", reserve=MOST, cost=lambda _: af.Cost(tokens=7, usd="0.1", model="big-1"))
async def think() -> None: ...


@af.tool(effect="read", reserve=af.Cost(usd="0.002"))
async def search() -> None: ...


def answering(name="answering", *, asks=False):
    flow = af.Flow(name)

    @flow.step(tools=[think, search])
    async def answer(ctx: af.Context) -> None:
        await think()
        if asks:
            await ctx.ask("Go on?")
        await search()

    return flow


@pytest.mark.slow
async def test_spending_is_grouped_and_filtered_with_the_dearest_first(runtime):
    await runtime.run(answering("other"))
    for labels in (BOB, ANN, ANN):
        await runtime.run(answering(), labels=labels)
    await runtime.run(answering(), labels=ANN, tenant="acme")

    by_flow = await spent(runtime)
    assert list(by_flow.items()) == [("answering", (6, 21, "0.306")), ("other", (2, 7, "0.102"))]
    assert await spent(runtime, "tool") == {"think": (4, 28, "0.40"), "search": (4, 0, "0.008")}
    assert await spent(runtime, "model") == {"big-1": (4, 28, "0.40"), None: (4, 0, "0.008")}
    once = (2, 7, "0.102")
    by_customer = await spent(runtime, "label:customer")
    assert by_customer == {"ann": (4, 14, "0.204"), "bob": once, None: once}
    assert await spent(runtime, labels=BOB) == {"answering": once}
    assert await spent(runtime, flow="other") == {"other": once}
    assert await spent(runtime, tenant="acme") == {"answering": once}
    assert not (await runtime.spending()).total.estimated


async def test_a_call_counts_when_it_was_sent_and_before_its_run_has_ended(runtime):
    flow = answering(asks=True)
    run = await runtime.run(flow, labels=ANN)
    assert (await runtime.spending()).total.usd == Decimal("0.1")
    midnight = datetime.now(UTC)
    await runtime.answer(run.id, "yes", by="ops")
    await runtime.resume(run.id, flow)
    assert await spent(runtime, "tool", until=midnight) == {"think": (1, 7, "0.10")}
    assert await spent(runtime, "label:customer", since=midnight) == {"ann": (1, 0, "0.002")}


async def test_what_has_no_exact_price_is_marked_until_it_has_one(runtime):
    sent, released = anyio.Event(), anyio.Event()

    @af.tool(effect="model", reserve=MOST, cost=lambda _: af.Cost(tokens=7, usd="0.1"))
    async def slow() -> None:
        sent.set()
        await released.wait()

    @af.tool(effect="model")
    async def unpriced() -> None: ...

    @af.tool(effect="write", reserve=af.Cost(usd="0.5"))
    async def pay() -> None:
        raise ConnectionError

    flow = af.Flow("doubtful")

    @flow.step(tools=[slow, unpriced, pay])
    async def work() -> None:
        await slow()
        await unpriced()
        await pay()

    run = await runtime.start(flow)
    await sent.wait()
    assert figures(await runtime.spending(by="model")) == {"slow": (1, 100, 1, 1, 1)}
    released.set()
    assert (await runtime.wait(run.id)).status == "waiting"
    half = Decimal("0.5")
    assert figures(await runtime.spending(by="model")) == {
        "slow": (1, 7, Decimal("0.1"), 0, 0),
        "unpriced": (1, 0, 0, 1, 0),
        None: (1, 0, half, 1, half),
    }
    await runtime.resolve(run.id, happened=False, by="ops")
    assert figures(await runtime.spending(by="tool"))["pay"] == (1, 0, 0, 0, 0)


@pytest.mark.slow
async def test_a_priced_call_that_breaks_with_no_reserve_is_not_taken_for_free(runtime):
    @af.tool(effect="model", cost=lambda _: af.Cost(usd="0.1"))
    async def broken() -> None:
        raise ConnectionResetError

    flow = af.Flow("breaking")

    @flow.step(tools=[broken])
    async def answer() -> None:
        await broken()

    assert (await runtime.run(flow)).spent.estimated
    assert (await runtime.spending(by="tool")).total.estimated


async def test_only_calls_that_were_really_sent_count(runtime):
    flow, once = answering(), {"answering": (2, 7, "0.102")}
    run = await runtime.run(flow, labels=ANN, session="chat")
    await runtime.replay(run.id, flow)
    await runtime.run(flow, mode="dry-run", simulators={think: None, search: None})
    call = af.ObservedCall("think", {}, effect="model", cost=af.Cost(tokens=5, usd="3"))
    await runtime.observe(af.Observation(steps=[af.ObservedStep("agent", calls=[call])]))
    assert await spent(runtime) == once
    assert await spent(runtime, mode="observe") == {"observed": (1, 5, "3.00")}

    await runtime.replay(run.id, flow, fresh=["model"])
    assert await spent(runtime, "label:customer", mode="replay") == {None: (1, 7, "0.10")}
    assert await spent(runtime) == {"answering": (3, 14, "0.202")}


async def test_a_call_that_a_quota_stops_costs_nothing(runtime):
    await runtime.set_quota(af.Quota("one each", calls=1, per="customer"), by="ops")
    assert (await runtime.run(answering(), labels=ANN)).failure.code == "quota.exhausted"
    assert await spent(runtime, "tool") == {"think": (1, 7, "0.10")}


async def test_a_fork_pays_for_no_call_that_it_inherits(runtime):
    flow = answering(asks=True)
    run = await runtime.run(flow)
    await runtime.fork(run.id, flow)
    assert await spent(runtime, "tool") == {"think": (1, 7, "0.10")}


@pytest.mark.slow
async def test_erased_runs_count_and_dropped_ones_are_reported(runtime, tmp_path):
    await runtime.run(answering(), labels=ANN)
    await runtime.erase(everything=True, by="ops")
    assert await spent(runtime, "label:customer") == {"ann": (2, 7, "0.102")}
    assert (await runtime.spending()).dropped_runs == 0
    await runtime.archive(tmp_path / "archive", drop=True, by="ops")
    assert await spent(runtime) == await spent(runtime, "tool") == {}
    assert (await runtime.activity()).periods == ()
    assert (await runtime.audit()).ok
    assert (await runtime.spending()).dropped_runs == 1
    assert (await runtime.spending(since=datetime.now(UTC))).dropped_runs == 0


@pytest.mark.slow
async def test_a_runtime_that_does_not_hold_the_store_gets_the_same(runtime, store):
    async with af.open_runtime(store) as second:
        run = await second.run(answering(asks=True), labels=ANN)
        assert await second.spending(by="label:customer") == await runtime.spending(
            by="label:customer"
        )
        assert await second.activity() == await runtime.activity()
        assert await second.names() == af.Names(flows=("answering",), label_keys=("customer",))
        assert await second.request_count(kind=["question", "approval"], labels=ANN) == 1
        assert await spent(second, "run", within=("model", "big-1")) == {run.id: (1, 7, "0.10")}
        assert await spent(second, labels=ANN) == {"answering": (1, 7, "0.10")}
        assert [found.id for found in await second.runs(labels=ANN)] == [run.id]
        assert [found.run_id for found in await second.requests(labels=ANN)] == [run.id]
        assert await second.runs(due=True) == await second.requests(offset=1) == []
        await second.answer(run.id, "yes", by="ops")
        assert [found.id for found in await second.runs(due=True)] == [run.id]
        await second.cancel(run.id)
        assert (await second.erase(labels=ANN, by="ops")).runs == (run.id,)


async def test_a_grouping_or_a_time_that_makes_no_sense_is_refused(runtime):
    with refused("option.invalid", "flow, tool, model, run or label:KEY"):
        await runtime.spending(by="customer")
    with refused("name.invalid", "label's key"):
        await runtime.spending(by="label:")
    for within in ("tool", ("tool",), ("colour", "red"), ("tool", 1), ("tool", "\0")):
        with refused("option.invalid"):
            await runtime.spending(within=within)
    for page in ({"limit": -1}, {"offset": -1}, {"offset": None}):
        with refused("option.invalid", "whole number"):
            await runtime.spending(**page)
    assert (await runtime.spending(limit=2**63 - 1, offset=2**63 - 1)).groups == ()
    with refused("option.invalid", "time zone"):
        await runtime.spending(since=datetime(2025, 1, 1))
    assert (await runtime.spending()).total.usd == 0


@pytest.mark.slow
async def test_a_cost_that_is_made_unreadable_later_is_not_left_out(store):
    async with af.open_runtime(store) as runtime:
        await runtime.run(answering(), run_id="edited")
    sql(store, """UPDATE events SET body = replace(body, '"usd":"0.1"', '"usd":"free"')""")
    async with af.open_runtime(store) as runtime:
        assert (await runtime.spending()).total.usd == Decimal("0.102")
        assert not (await runtime.audit()).ok


NO_ROOM = e.Shortage("daily", "1", "calls", Lack.SPENT, *map(Decimal, (1, 1, 1)))
GROUPS = [("flow", "flow1"), ("tool", "tool-a"), ("model", "a"), ("model", None)]
GROUPS += [("label:customer", "bob"), ("label:customer", None)]
COSTS = [
    af.Cost(),
    af.Cost(tokens=3),
    af.Cost(tokens=10, usd="0.10", model="a"),
    af.Cost(usd="0.0000000000000000001", model="b"),
    af.Cost(usd=Decimal(1) / 3),
]


def history(draw, name):
    """A run of two calls, each of which takes any turn that the fold allows."""
    labels = draw.choice([(), (("customer", "ann"),), (("customer", "bob"), ("plan", "pro"))])
    flow = e.Admission(f"flow{draw.randrange(2)}", "f", "plan", (), "d", "p")
    yield e.RunStarted(flow, Mode.LIVE, name, labels=labels)
    yield e.StepStarted("step")
    states = {"a": ["new"], "b": ["new"]}
    for turn in range(draw.randrange(1, 14)):
        key, cost, guess = draw.choice("ab"), draw.choice(COSTS), draw.random() < 0.3
        effect = Effect.MODEL if key == "a" else Effect.WRITE
        call = e.Call(key, "step", "step", f"tool-{key}", effect, "d", "arguments")
        asked = e.RequestOpened(f"r{turn}", RequestKind.UNKNOWN_OUTCOME, "step", call)
        sending = ("sent", [e.CallIntent(call, cost)])
        outcomes = [
            ("returned", [e.CallReceipt(key, "result", cost, guess)]),
            ("failed", [e.CallFailed(key, "error", cost, guess)]),
            ("new", [e.CallVoid(key, "reconcile")]),
        ]
        doubt = ("unknown", [e.CallUnknown(key, Cut.CRASH)])
        answers = [
            ("returned", [asked, e.RequestAnswered(asked.id, "ops", True, "result")]),
            ("new", [asked, e.RequestAnswered(asked.id, "ops", False)]),
        ]
        withheld = (states[key][-2:][0], [e.CallWithheld(key, NO_ROOM)])
        choices = {
            "new": [sending],
            "sent": [*outcomes, doubt, doubt, withheld],
            "failed": [sending, doubt],
            "unknown": [sending, sending, *outcomes, *(answers if key == "b" else ())],
            "returned": [("returned", [])],
        }
        state, events = draw.choice(choices[states[key][-1]])
        states[key].append(state)
        yield from events
    if draw.random() < 0.5:
        yield e.RunSealed(Status.FAILED, "p")


@pytest.mark.slow
async def test_spending_the_view_and_the_ledger_agree_on_any_history(store):
    draw, entries, folds = random.Random(1), [], {}
    running = {f"run{n}": history(draw, f"run{n}") for n in range(300)}
    latest = dict.fromkeys(running)
    while running:
        run_id = draw.choice(list(running)[:5])
        if (event := next(running[run_id], None)) is None:
            del running[run_id]
            continue
        at_us = len(entries) * 10**6
        latest[run_id] = next_entry(latest[run_id], "default", run_id, event, at_us, [])
        entries.append(latest[run_id])
        if isinstance(event, e.RunStarted):
            folds[run_id] = Fold("default", run_id, event, at_us)
        elif not isinstance(event, e.RunSealed):
            folds[run_id].apply(event, at_us)
    with opened(store) as written:
        for first in range(0, len(entries), 97):
            written.write(entries[first : first + 97], [])
            written.do_idle_work()

    accounts = [fold.accounts[""] for fold in folds.values()]
    calls, tokens, units = (
        sum(account.spent.get(name, 0) + account.reserved.get(name, 0) for account in accounts)
        for name in ("calls", "tokens", "usd")
    )
    async with af.open_runtime(store) as runtime:
        total = (await runtime.spending()).total
        assert (total.calls, total.tokens, total.usd) == (calls, tokens, dollars(units))
        for by in COLUMNS:
            since, until = sorted(moment(draw.choice(entries).at_us) for _ in range(2))
            assert await spent(runtime, by)
            assert await spent(runtime, by, since=since, until=until)
            for within in draw.sample(GROUPS, 2):
                assert await spent(runtime, by, within=within, since=moment(draw.randrange(10**8)))
        periods = (await runtime.activity()).periods
        assert sum(sum(period.runs.values()) for period in periods) == len(folds)
        assert sum(period.usd for period in periods) == total.usd
        assert sum(period.estimated_calls for period in periods) == total.estimated_calls

from decimal import Decimal

from affidavit.contracts.quotas.rules import QUOTA_CHAIN, period_around
from affidavit.contracts.record import events as e
from affidavit.contracts.vocabulary import Period
from tests.storage.records import Run

NOW, DOLLAR = 1_700_000_002_000_000, 10**18


def change(store, change_id, event):
    store.write([Run(QUOTA_CHAIN + change_id).record(event)], [])


def call(store, customer, reserve):
    run = Run(customer)
    asked = {"id": "c", "tool": "t", "effect": "model", "step": "s", "path": "s"}
    run.started(labels=[["customer", customer]])
    run.event("call.intent", call=asked, reserve={"usd": reserve})
    store.write(run.entries, [])
    return run


def test_calls_count_at_their_reserve_until_they_settle_even_after_a_close(opened):
    quota = e.QuotaSet("spend", "ann", usd=Decimal(10**9), period=Period.DAY, per="customer")
    with opened() as store:
        change(store, "q", quota)
        small = call(store, "small", "2")
        call(store, "large", "50000000")
    with opened() as store:
        [(tenant, standing)], charges = store.quota_state()
        assert (tenant, standing.id, standing.terms) == ("acme", "q", quota)
        assert {each.run_id: each.usd for each in charges} == {
            "small": 2 * DOLLAR,
            "large": 50_000_000 * DOLLAR,
        }
        store.write([small.event("call.receipt", id="c", cost={"usd": "0.5", "tokens": 7})], [])
        assert [charge.run_id for charge in store.quota_state()[1]] == ["large"]
        today, before = (period_around(Period.DAY, at) for at in (NOW, NOW - 86_400 * 10**6))
        wanted = [("q", "small", *today), ("q", "small", *before), ("q", "nobody", *today)]
        assert [*map(tuple, store.quota_use(wanted))] == [(1, 7, DOLLAR // 2), *[(0, 0, 0)] * 2]
        assert store.may_have_use("q", "small")
        [(_, _, count, used)] = store.quota_listing("acme", NOW, None, 1)
        assert (count, used) == (2, (("large", 1, 0, 50_000_000 * DOLLAR),))
        [(*_, used)] = store.quota_listing("acme", NOW, (("customer", "new"),), 9)
        assert used == (("new", 0, 0, 0),)
        assert store.quota_listing("rival", NOW, None, 9) == ()
        assert [*store.run_starts({("acme", "small"), ("acme", "x")})] == small.entries[:1]


def test_what_was_spent_outlives_a_change_of_period_but_not_a_removal(store):
    def used():
        return [listed[3] for listed in store.quota_listing("acme", NOW, None, 9)]

    change(store, "a", e.QuotaSet("rate", "ann", calls=5, period=Period.MINUTE))
    call(store, "one", "1")
    for period in (Period.MONTH, None, Period.HOUR):
        change(store, f"to-{period}", e.QuotaSet("rate", "ann", calls=5, period=period))
        assert used() == [(("", 1, 0, DOLLAR),)]
    change(store, "b", e.QuotaRemoved("rate", "ann"))
    assert used() == []
    change(store, "c", e.QuotaSet("rate", "ann", calls=5))
    assert used() == [(("", 0, 0, 0),)]

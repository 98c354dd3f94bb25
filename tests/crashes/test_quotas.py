"""Four hosts under nested quotas, killed throughout. AFFIDAVIT_QUOTA_RUNS=2000 is the full size."""

import os
import random
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from decimal import Decimal
from functools import partial

import pytest

import affidavit as af
from tests.crashes import spender
from tests.crashes.spender import HOSTS, cents_of, labels_of, now_us
from tests.processes import python

pytestmark = pytest.mark.slow

RUNS = int(os.environ.get("AFFIDAVIT_QUOTA_RUNS", "400"))
MINUTE_US = 60 * 10**6
FIRST_MINUTE_US = 12 * 10**6
"""The hosts' clock is set so that the first period ends this soon."""
KILL_SECONDS = 1.0
DEMAND_CENTS = sum(map(cents_of, range(RUNS)))
EACH_CENTS, ALL_CENTS, FREE_CALLS = DEMAND_CENTS * 7 // 200, DEMAND_CENTS * 3 // 4, RUNS // 40
PARKED = """
    SELECT run_id, body ->> '$.shortage.quota' FROM events
    WHERE kind = 'request.opened' AND (body ->> 'request_kind') = 'quota'
"""


def dollars(cents):
    return Decimal(cents) / 100


def overall(cents):
    return af.Quota("all", usd=dollars(cents), on_exhaustion="wait")


class Hosts:
    def __init__(self, stack, folder, ahead_us):
        self.kills, self._folder, self._ahead_us = 0, folder, ahead_us
        self._stacks = [stack.enter_context(ExitStack()) for _ in range(HOSTS)]
        self._processes = [self._start(host) for host in range(HOSTS)]
        self._chance = random.Random(0)

    def _start(self, host):
        arguments = spender.__file__, host, RUNS, self._ahead_us
        return self._stacks[host].enter_context(python(*arguments, cwd=self._folder))

    def kill_until(self, is_done):
        deadline = time.monotonic() + 120 + RUNS / 10
        while not is_done():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(KILL_SECONDS)
            assert [process.poll() for process in self._processes] == [None] * HOSTS
            host = self._chance.randrange(HOSTS)
            self._stacks[host].close()
            self._processes[host] = self._start(host)
            self.kills += 1


def test_real_spending_never_passes_a_limit_and_every_parked_run_wakes(tmp_path):
    ahead_us = MINUTE_US - FIRST_MINUTE_US - now_us(0) % MINUTE_US
    # The operator comes and goes, so that the store is held by hosts that get killed.
    operator = partial(af.open_sync_runtime, tmp_path / "store", _now_us=partial(now_us, ahead_us))

    def has_hit_the_ceiling():
        if len(list(tmp_path.glob("started-*"))) < HOSTS:
            return False
        with operator() as runtime:
            quotas = {each.arguments["quota"] for each in runtime.requests(kind="quota")}
        return quotas == {"all"}

    def all_have_ended():
        with operator() as runtime:
            return not runtime.runs(status=("running", "waiting", "interrupted"), limit=1)

    with operator() as runtime:
        each = {"period": "minute", "per": "customer", "on_exhaustion": "wait"}
        runtime.set_quota(af.Quota("each", usd=dollars(EACH_CENTS), **each), by="ann")
        runtime.set_quota(af.Quota("free", calls=FREE_CALLS, where={"plan": "free"}), by="ann")
        runtime.set_quota(overall(ALL_CENTS), by="ann")
    with ExitStack() as stack:
        hosts = Hosts(stack, tmp_path, ahead_us)
        hosts.kill_until(has_hit_the_ceiling)
        with operator() as runtime:
            raised_us = now_us(ahead_us)
            runtime.set_quota(overall(2 * DEMAND_CENTS), by="ann")
        hosts.kill_until(all_have_ended)

    with operator() as runtime:
        runs, parked = runtime.runs(limit=RUNS), runtime.sql(PARKED).rows
        intents = defaultdict(list)
        for run_id, sent_us in runtime.sql("SELECT run_id, epoch_us(sent_at) FROM charges").rows:
            intents[run_id].append(sent_us)
        counted = {report.quota.name: report.use[0] for report in runtime.quotas(labels={})}
        charged = runtime.spending().total
        assert runtime.audit().ok

    by_minute, free_calls, before_the_raise, billed = Counter(), 0, 0, 0
    for row in (tmp_path / "bill").read_text().splitlines():
        number, at_us = map(int, row.split())
        labels, cents = labels_of(number, RUNS), cents_of(number)
        intent_us = max(each for each in intents[f"run-{number}"] if each <= at_us + 10_000)
        by_minute[labels["customer"], intent_us // MINUTE_US] += cents
        free_calls += labels["plan"] == "free"
        before_the_raise += cents * (at_us < raised_us)
        billed += cents
    assert max(by_minute.values()) <= EACH_CENTS
    assert ALL_CENTS * 0.7 < before_the_raise <= ALL_CENTS < billed
    assert 0 < free_calls <= FREE_CALLS
    assert dollars(billed) <= counted["all"].usd == charged.usd
    assert counted["all"].calls == charged.calls

    assert len(runs) == RUNS
    assert {quota for _, quota in parked} == {"each", "all"}
    failed = [run for run in runs if run.status != "accepted"]
    assert {(run.failure.quota, run.labels["plan"]) for run in failed} == {("free", "free")}
    print(f"{hosts.kills} kills, {len(dict(parked))} runs parked, {charged.estimated_calls} cut")

"""What a host remembers of its own commits."""

import time

import pytest

from affidavit.contracts.quotas.rules import QUOTA_CHAIN
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import next_entry
from affidavit.contracts.vocabulary import Period
from affidavit.storage.fleet import Draft
from tests.storage.either import sql
from tests.storage.records import Run, payload, refused

pytest.importorskip("psycopg")
from affidavit.storage.postgres import committer
from tests.postgres.stores import opened_host

DAY_US = 86_400 * 10**6


def test_a_commit_that_was_refused_brings_its_payloads_when_it_is_sent_again(postgres_url):
    run, value = Run("r"), payload("paid")
    commit = [run.started(), run.event("step.finished", output=value.ref)], [("acme", value)]
    with opened_host(postgres_url) as store:
        sql(postgres_url, "REVOKE INSERT ON events FROM CURRENT_USER")
        with refused("store.denied"):
            store.write(*commit)
        sql(postgres_url, "GRANT INSERT ON events TO CURRENT_USER")
        store.write(*commit)
        assert store.audit(None).problems == ()


def test_quotas_forget_only_the_periods_that_have_ended(postgres_url, monkeypatch):
    """A nearby server takes every commit briefly, and one host's clock may be far ahead."""
    monkeypatch.setattr(committer, "_BRIEF_SECONDS", 60)
    now_us, run = time.time_ns() // 1000, Run("r")
    quota = e.QuotaSet("rate", "ann", calls=5, period=Period.DAY)

    def intent(call, at_us):
        asked = {"id": call, "tool": "t", "effect": "write", "step": "s", "path": "s"}
        return run.event("call.intent", call=asked)._replace(at_us=at_us)

    with opened_host(postgres_url) as store:
        store.write([Run(QUOTA_CHAIN + "q").record(quota)], [])
        store.write([run.started(), intent("now", now_us), intent("old", now_us - 9 * DAY_US)], [])
        store._committer._average_seconds = store._prune_at = 0
        ahead = next_entry(None, "acme", "ahead", e.RunResumed(), now_us + 99 * DAY_US, ())
        assert store.commit_briefly(Draft([ahead], (), {}))
        store.do_idle_work()
        for at_us, count in (now_us, 1), (now_us - 9 * DAY_US, 0):
            assert store.quota_listing("acme", at_us, None, 9)[0][2] == count

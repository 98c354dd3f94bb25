"""The simulator must be able to fail: each fault here is patched in for one test only."""

import pytest

from affidavit.actors.executors.calls.recovery import Recovery
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.store_messages import Durability
from affidavit.actors.planner.call_gate import CallGate
from affidavit.actors.planner.log import RunLog
from affidavit.contracts.record.ledger import Account
from affidavit.storage.local.committer import Committer
from tests.simulation.judging import simulate
from tests.simulation.matching_faults import FIRST_CAUGHT_BY
from tests.simulation.nested_faults import CAUGHT_ON
from tests.simulation.services.faults import CAUGHT_AS
from tests.simulation.services.limit_faults import CAUGHT_AS as IN_LIMITS

MOST_SEEDS = 1000
MOST_SERVICES = MOST_FOCUSES = 100


def send_before_the_intent_is_synced(patch):
    real = RunLog.acknowledge

    def acknowledge(log, reply, value, durability, intent=None):
        durability = durability.WRITTEN if isinstance(value, m.Granted) else durability
        real(log, reply, value, durability, intent)

    patch.setattr(RunLog, "acknowledge", acknowledge)


def answer_the_host_before_the_sync(patch):
    def report(log, reply, record):
        log.acknowledge(reply, record, Durability.WRITTEN)

    patch.setattr(RunLog, "report", report)


def resend_any_unknown_write(patch):
    real = Recovery.recover

    async def recover(recovery):
        return await real(recovery) if recovery._runner.sends else None

    patch.setattr(Recovery, "recover", recover)
    patch.setattr("affidavit.actors.planner.call_gate.is_unknown_write", lambda _: False)


def leave_open_reservations_uncounted(patch):
    patch.setattr(Account, "reserve", lambda *_: None)


def never_wake_a_call_that_waits_for_money(patch):
    patch.setattr(CallGate, "settled", lambda *_: None)


def reuse_the_journal_without_a_checkpoint(patch):
    real = Committer._checkpoint

    def checkpoint(committer, tip, *, journal):
        return None if journal else real(committer, tip, journal=False)

    patch.setattr(Committer, "_checkpoint", checkpoint)


@pytest.mark.parametrize(
    ("plant", "rule", "first"),
    [
        (send_before_the_intent_is_synced, "no durable intent", 0),
        (answer_the_host_before_the_sync, "acknowledged and lost", 0),
        (resend_any_unknown_write, "write repeated", 0),
        (leave_open_reservations_uncounted, "budget passed", 80),
        (never_wake_a_call_that_waits_for_money, "hang", 80),
        (reuse_the_journal_without_a_checkpoint, "no durable intent", 0),
    ],
)
def test_a_planted_fault_is_caught_and_its_seed_is_named(plant, rule, first):
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        outcomes = map(simulate, range(first, MOST_SEEDS))
        caught = next((outcome for outcome in outcomes if rule in outcome.rules_broken), None)
    assert caught is not None
    assert caught.report().endswith(f"--seed {caught.scenario.seed}")
    assert rule not in simulate(caught.scenario.seed).rules_broken


@pytest.mark.slow
@pytest.mark.parametrize("plant", FIRST_CAUGHT_BY)
def test_a_fault_in_a_rule_of_the_matcher_is_caught(plant):
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        outcomes = map(simulate, (FIRST_CAUGHT_BY[plant], *range(MOST_SEEDS)))
        caught = next((outcome for outcome in outcomes if outcome.rules_broken), None)
    assert caught is not None
    assert not simulate(caught.scenario.seed).rules_broken


@pytest.mark.slow
@pytest.mark.parametrize(("plant", "backend", "rule", "first"), CAUGHT_ON)
def test_a_fault_in_the_recovery_of_an_inner_write_is_caught(plant, backend, rule, first):
    options = {"backend": backend, "focus": "inner write"}
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        outcomes = (simulate(seed, **options) for seed in (first, *range(MOST_FOCUSES)))
        caught = next((outcome for outcome in outcomes if rule in outcome.rules_broken), None)
    assert caught is not None
    assert not simulate(caught.scenario.seed, **options).rules_broken


@pytest.mark.slow
@pytest.mark.parametrize("plant", CAUGHT_AS | IN_LIMITS)
def test_a_fault_in_a_rule_of_services_is_caught(plant):
    kind, rule, first = (CAUGHT_AS | IN_LIMITS)[plant]
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        outcomes = (simulate(seed, service=kind) for seed in (first, *range(MOST_SERVICES)))
        caught = next((outcome for outcome in outcomes if rule in outcome.rules_broken), None)
    assert caught is not None
    assert caught.report().endswith(f"--service {kind} --seed {caught.scenario.seed}")
    assert not simulate(caught.scenario.seed, service=kind).rules_broken

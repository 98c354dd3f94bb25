"""Faults to plant in waits, sessions, notices and upgrades, one or more for each rule."""

import itertools
from types import SimpleNamespace

from attrs import evolve

from affidavit.actors.executors.calls import edits
from affidavit.actors.planner import run, sessions, trials, waits
from affidavit.actors.planner.call_gate import CallGate
from affidavit.actors.store.turns import Turns
from affidavit.contracts.matching.pairing import Pairing
from affidavit.contracts.record.waits import Terms
from affidavit.runtime import notifier, signals, upgrades
from affidavit.runtime.alarm import Alarm
from affidavit.storage.notices import NoticeProgress
from tests.simulation.matching_faults import (
    a_model_call_does_not_bind,
    always,
    outstanding_calls_hold_nothing_back,
    wrap,
)


def a_key_is_ignored(patch):
    wrap(patch, signals, "packed", lambda real, *given: real(*given[:3], None))


def signals_with_no_key_are_one(patch):
    wrap(patch, signals, "packed", lambda real, *given: real(*given[:3], given[3] or "key 1"))


def a_session_keeps_a_received_signal(patch):
    def take(log, signal):
        if signal not in log.fold.signals:
            log.emit(next(each for each in log.session_signals if each.id == signal))

    patch.setattr(waits, "take_from_session", take)


def the_newest_signal_goes_first(patch):
    def merge(*each, key):
        return sorted(itertools.chain(*each), key=key, reverse=True)

    patch.setattr(waits, "heapq", SimpleNamespace(merge=merge))


def an_answer_is_never_late(patch):
    wrap(patch, run, "addressed", lambda real, record, response, _: real(record, response, 0))


def an_answer_is_late_too_soon(patch):
    wrap(patch, run, "addressed", lambda real, *given: real(*given[:2], given[2] + 10**6))


def an_answer_beats_an_earlier_deadline(patch):
    def when_met(real, *given):
        met = real(*given)
        return met if met is None or met.by_deadline else met._replace(at_us=1)

    wrap(patch, waits, "when_met", when_met)


def a_timer_rings_early(patch):
    def deadline_us(real, terms, began_us):
        return terms.until_us - 10**5 if terms.until_us else real(terms, began_us)

    wrap(patch, Terms, "deadline_us", deadline_us)


def the_waker_oversleeps(patch):
    wrap(patch, Alarm, "set", lambda real, alarm, at_us: real(alarm, at_us + 3 * 10**6))


def a_resend_forgets_the_edit(patch):
    async def edit(real, *given, was_sent):
        made = await real(*given, was_sent=was_sent)
        return evolve(made, changes=b"{}") if was_sent else made

    wrap(patch, edits, "_edit", edit)


def no_guard_sees_the_edit(patch):
    always(patch, CallGate, "_edited", None)


def a_failed_notice_is_dropped(patch):
    wrap(patch, NoticeProgress, "settle", lambda real, *given: real(*given[:3], None))


def a_repeated_notice_has_a_new_id(patch):
    numbers = itertools.count()
    wrap(patch, notifier, "Notice", lambda real, _, *rest: real(str(next(numbers)), *rest))


def every_run_has_the_turn(patch):
    patch.setattr(Turns, "await_turn", lambda turns, key, reply, wait: turns.due.append(reply))


def an_append_is_made_twice(patch):
    wrap(patch, sessions, "_append", lambda real, *given: (real(*given), _again(real, *given)))


def _again(append, run, appending, token):
    items = tuple(evolve(item, path=f"{item.path}0") for item in appending.items)
    append(run, evolve(appending, items=items), token)


def a_changed_model_call_is_made_anew(patch):
    patch.setattr(Pairing, "id_for", lambda _, call, in_sequence: call.id)
    a_model_call_does_not_bind(patch)
    outstanding_calls_hold_nothing_back(patch)
    always(patch, trials, "first_unused", None)


def a_changed_prompt_is_refused(patch):
    patch.setattr(Pairing, "id_for", lambda _, call, in_sequence: call.id)


def a_check_upgrades(patch):
    wrap(patch, upgrades, "upgrade", lambda real, *given, check: real(*given, check=False))


CAUGHT_AS = {
    a_key_is_ignored: ("signals", "signal received twice", 2),
    signals_with_no_key_are_one: ("signals", "signal lost", 0),
    a_session_keeps_a_received_signal: ("session-signals", "signal received twice", 0),
    the_newest_signal_goes_first: ("session-signals", "signal out of order", 0),
    an_answer_is_never_late: ("expiries", "late answer", 0),
    an_answer_is_late_too_soon: ("edits", "answer refused", 2),
    an_answer_beats_an_earlier_deadline: ("races", "wrong winner", 9),
    a_timer_rings_early: ("timers", "woken early", 0),
    the_waker_oversleeps: ("timers", "woken late", 2),
    a_resend_forgets_the_edit: ("edits", "not the edit", 3),
    no_guard_sees_the_edit: ("edits", "not the edit", 1),
    a_failed_notice_is_dropped: ("edits", "notice lost", 0),
    a_repeated_notice_has_a_new_id: ("edits", "false notice", 1),
    every_run_has_the_turn: ("sessions", "turn ignored", 1),
    an_append_is_made_twice: ("sessions", "session differs", 0),
    a_changed_model_call_is_made_anew: ("upgrades", "model call repeated", 3),
    a_changed_prompt_is_refused: ("upgrades", "upgrade misjudged", 3),
    a_check_upgrades: ("upgrades", "refused and changed", 9),
}
"""The kind of service, the rule that is broken, and a seed to try first, which only saves time."""

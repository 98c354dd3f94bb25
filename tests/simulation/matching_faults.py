"""Faults to plant in the matcher, one for each of its rules."""

from affidavit.actors.executors.calls import recovery
from affidavit.contracts.matching import forks, history, identification
from affidavit.contracts.matching.failures import RecordedOutcomes, Replacements
from affidavit.contracts.matching.forks import MovedWrites
from affidavit.contracts.matching.holds import DuplicateWrites, Obstacles, Pacing, Wait
from affidavit.contracts.matching.incoming import Counts
from affidavit.contracts.matching.matcher import Matcher
from affidavit.contracts.matching.receivers import Receivers
from affidavit.contracts.matching.recorded_calls import OutstandingCalls
from affidavit.contracts.matching.recorded_order import RecordedOrder
from affidavit.contracts.matching.sequencer import Sequencer, TurnLog


def wrap(patch, owner, name, wrapper):
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: wrapper(real, *args, **kwargs))


def always(patch, owner, name, value):
    patch.setattr(owner, name, lambda *_, **__: value)


def a_returned_write_does_not_bind(patch):
    wrap(patch, history, "is_binding", lambda real, s: real(s) and s.call.effect != "write")


def a_model_call_does_not_bind(patch):
    wrap(patch, history, "is_binding", lambda real, s: real(s) and s.call.effect != "model")


def nothing_is_owed_at_the_end(patch):
    always(patch, Matcher, "unasked", None)


def a_skipped_read_is_waited_for(patch):
    always(patch, Sequencer, "_skip_left_out_reads", True)


def a_skipped_read_is_never_passed_over(patch):
    always(patch, Sequencer, "skip", None)


def a_timeout_cuts_a_recorded_answer(patch):
    always(patch, Matcher, "_defers_cancellation", False)


def a_replayed_failure_comes_at_once(patch):
    always(patch, Pacing, "asked", None)


def outstanding_calls_hold_nothing_back(patch):
    always(patch, OutstandingCalls, "reason_to_hold", None)


def a_left_call_is_not_given_back(patch):
    always(patch, Counts, "give_back", None)


def a_cancelled_map_gets_new_paths(patch):
    def give_back(real, counts, name, *rest):
        return None if name == "map:" else real(counts, name, *rest)

    wrap(patch, Counts, "give_back", give_back)


def a_cancelled_child_is_run_again(patch):
    def give_back(real, counts, name, *rest):
        return None if name == "flow:" else real(counts, name, *rest)

    wrap(patch, Counts, "give_back", give_back)


def equal_calls_share_an_id(patch):
    wrap(patch, identification, "call_id", lambda real, *parts: real(*parts[:3], 0))


def answers_come_in_any_order(patch):
    always(patch, RecordedOrder, "_extend", None)


def the_order_is_not_recorded(patch):
    always(patch, TurnLog, "take", None)


def a_retry_forgets_the_order(patch):
    always(patch, RecordedOrder, "_advisory_turns", ())


def a_reordered_map_starts_as_given(patch):
    patch.setattr(Matcher, "start_order", lambda _, incoming: range(len(incoming.items)))
    wrap(patch, Sequencer, "take_slot", lambda real, order, t: None if t.items else real(order, t))


def an_own_timeout_is_not_recorded(patch):
    wrap(patch, TurnLog, "add", lambda real, log, t: None if t.kind == "leave" else real(log, t))


def a_replaced_write_is_made_anew(patch):
    always(patch, Replacements, "replaced", False)


def a_retry_makes_nothing_anew(patch):
    patch.setattr(RecordedOutcomes, "answers_again", lambda _, r, __: history.has_outcome(r.state))


def a_duplicate_write_is_sent_at_once(patch):
    always(patch, DuplicateWrites, "add", None)


def not_happened_counts_at_once(patch):
    always(patch, recovery, "settle_left_seconds", 0.0)


def bound_values_are_not_compared(patch):
    always(patch, identification, "same_bound", True)


def all_objects_are_one(patch):
    def label(real, receivers, *args, **kwargs):
        real(receivers, *args, **kwargs)
        return ""

    wrap(patch, Receivers, "label", label)


def a_fork_forgets_replaced_failures(patch):
    always(patch, forks, "_replaced_failures", set())


def a_fork_adopts_nothing(patch):
    always(patch, MovedWrites, "adopt", None)


def a_write_to_repeat_is_held_like_a_new_one(patch):
    patch.setattr(Obstacles, "_may_be_a_copy", lambda _, incoming: incoming.effect == "write")


def a_repeated_write_keeps_its_key(patch):
    wrap(patch, forks, "Inheritance", lambda real, events, _, children: real(events, (), children))


def a_write_that_is_set_aside_still_binds(patch):
    wrap(patch, forks, "CallInherited", lambda real, state, adopt, **_: real(state, adopt=adopt))


def a_replay_lets_a_new_write_wait(patch):
    always(patch, Obstacles, "_unrecorded_in_replay", Wait.TURN)


def a_parked_call_stops_nothing(patch):
    always(patch, Matcher, "park", None)


def a_call_waits_for_its_duplicate_for_ever(patch):
    always(patch, DuplicateWrites, "remove", None)


def a_stall_changes_nothing(patch):
    always(patch, Matcher, "stall", None)


FIRST_CAUGHT_BY = {
    a_returned_write_does_not_bind: 1,
    outstanding_calls_hold_nothing_back: 1,
    a_left_call_is_not_given_back: 14,
    a_cancelled_map_gets_new_paths: 33,
    a_cancelled_child_is_run_again: 14,
    equal_calls_share_an_id: 4,
    answers_come_in_any_order: 0,
    the_order_is_not_recorded: 3,
    a_retry_forgets_the_order: 91,
    a_reordered_map_starts_as_given: 13,
    an_own_timeout_is_not_recorded: 3,
    a_replaced_write_is_made_anew: 1,
    a_retry_makes_nothing_anew: 1,
    a_duplicate_write_is_sent_at_once: 4,
    not_happened_counts_at_once: 24,
    bound_values_are_not_compared: 2,
    all_objects_are_one: 8,
    a_fork_forgets_replaced_failures: 7,
    a_replay_lets_a_new_write_wait: 15,
    a_parked_call_stops_nothing: 0,
    a_call_waits_for_its_duplicate_for_ever: 5,
    a_stall_changes_nothing: 1,
    a_model_call_does_not_bind: 35,
    nothing_is_owed_at_the_end: 14,
    a_skipped_read_is_waited_for: 63,
    a_skipped_read_is_never_passed_over: 12,
    a_timeout_cuts_a_recorded_answer: 35,
    a_replayed_failure_comes_at_once: 4,
    a_fork_adopts_nothing: 44,
    a_write_to_repeat_is_held_like_a_new_one: 67,
    a_repeated_write_keeps_its_key: 22,
    a_write_that_is_set_aside_still_binds: 0,
}
"""A seed to try first, which only saves time."""

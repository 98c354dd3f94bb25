"""Faults to plant in quotas, keys and undos, one or more for each rule."""

from attrs import evolve

from affidavit.actors.executors.calls import once
from affidavit.actors.planner import key_claims
from affidavit.actors.store import quotas as keeper
from affidavit.actors.store.quota_lines import QuotaLines
from affidavit.contracts.once import changes, table
from affidavit.contracts.quotas import tally
from affidavit.contracts.record.undos import Undos
from affidavit.contracts.vocabulary import KeyState
from affidavit.storage.index_queries import IndexQueries
from affidavit.storage.local.tables import keys as stored_keys
from affidavit.storage.local.tables import quotas as stored
from tests.simulation.matching_faults import always, wrap


def reserves_are_not_counted(patch):
    def shortage_in(real, allowance, demand, used, in_flight):
        settled = [each - open_ for each, open_ in zip(used, in_flight, strict=True)]
        return real(allowance, demand, settled, in_flight)

    wrap(patch, keeper, "shortage_in", shortage_in)


def a_restart_forgets_what_was_used(patch):
    patch.setattr(stored, "used", lambda _, wanted: [(0, 0, 0)] * len(wanted))


def only_the_first_quota_binds(patch):
    wrap(patch, tally, "allowances", lambda real, *given: real(*given)[:1])


def all_customers_share_an_allowance(patch):
    def allowances(real, *given):
        return tuple(each._replace(value="") for each in real(*given))

    wrap(patch, tally, "allowances", allowances)


def a_call_never_waits_for_a_reserve(patch):
    wrap(patch, keeper, "shortage_in", lambda real, *given: real(*given[:3], (0, 0, 0)))


def a_raised_limit_wakes_no_run(patch):
    always(patch, IndexQueries, "first_in_lines", [])


def a_new_period_wakes_no_run(patch):
    always(patch, QuotaLines, "next_us", None)


def a_withheld_call_is_counted(patch):
    patch.setitem(tally._RULES, "intent.withheld", lambda *_: None)


def a_quota_stops_an_undo(patch):
    always(patch, tally, "is_undoing", False)


def _changing_keys(patch, old, new):
    def change(real, *given):
        return evolve(made, state=new) if (made := real(*given)).state is old else made

    wrap(patch, changes, "_change", change)


def an_unknown_write_frees_its_key(patch):
    _changing_keys(patch, KeyState.UNKNOWN, KeyState.FREE)


def a_denied_call_keeps_its_key(patch):
    _changing_keys(patch, KeyState.FREE, KeyState.ASKED)


def other_arguments_get_the_result(patch):
    always(patch, table, "_objection", None)


def a_free_key_wakes_no_run(patch):
    always(patch, IndexQueries, "unblocked_runs", ())


def an_undone_write_keeps_its_key(patch):
    always(patch, key_claims, "keys_undone_by", [])


def a_reused_write_is_undone_unasked(patch):
    def key_after(real, *given):
        return evolve(real(*given), reused=False)

    wrap(patch, stored_keys, "key_after", key_after)
    wrap(patch, key_claims, "next_for", _as_if_noted)
    wrap(patch, once, "next_for", _as_if_noted)


def _as_if_noted(real, found, run_id, call, claim):
    holder = evolve(found.holder, reused=not claim.undoing)
    return real(evolve(found, holder=holder), run_id, call, claim)


def the_oldest_write_is_undone_first(patch):
    def next_owed(real, undos, flow, stop):
        newest = real(undos, flow, stop)
        return undos.standing_under(flow)[0] if newest and stop else newest

    wrap(patch, Undos, "next_owed", next_owed)


def a_cancel_undoes_nothing(patch):
    def next_owed(real, undos, flow, stop):
        return real(undos, flow, None if stop and stop.status == "cancelled" else stop)

    wrap(patch, Undos, "next_owed", next_owed)


def _ignoring_mark(patch, tool):
    wrap(patch, Undos, "mark", lambda real, *given: given[1].tool == tool or real(*given))


def keep_keeps_nothing(patch):
    _ignoring_mark(patch, "ctx.keep")


def undo_undoes_nothing(patch):
    _ignoring_mark(patch, "ctx.undo")


def an_undo_covers_no_inner_write(patch):
    wrap(
        patch,
        Undos,
        "_stand",
        lambda real, undos, state: (undos._inside.clear(), real(undos, state)),
    )


def a_denied_undo_is_sent(patch):
    wrap(patch, Undos, "answered", lambda real, *given, granted: real(*given, granted=True))


CAUGHT_AS = {
    reserves_are_not_counted: ("quotas", "quota passed", 3),
    a_restart_forgets_what_was_used: ("quotas", "quota passed", 13),
    only_the_first_quota_binds: ("quotas", "quota passed", 2),
    all_customers_share_an_allowance: ("quotas", "stopped with room", 3),
    a_call_never_waits_for_a_reserve: ("quotas", "stopped with room", 136),
    a_raised_limit_wakes_no_run: ("quotas", "hang", 0),
    a_new_period_wakes_no_run: ("quotas", "woken late", 0),
    a_withheld_call_is_counted: ("quotas", "use misreported", 2),
    an_unknown_write_frees_its_key: ("keys", "key used twice", 8),
    a_denied_call_keeps_its_key: ("keys", "denied a free key", 1),
    other_arguments_get_the_result: ("keys", "false reuse", 2),
    a_free_key_wakes_no_run: ("keys", "hang", 1),
    an_undone_write_keeps_its_key: ("keys", "false reuse", 21),
    a_reused_write_is_undone_unasked: ("keys", "wrongly undone", 2),
    a_quota_stops_an_undo: ("undos", "hang", 9),
    the_oldest_write_is_undone_first: ("undos", "undone out of order", 1),
    a_cancel_undoes_nothing: ("undos", "left standing", 2),
    keep_keeps_nothing: ("undos", "wrongly undone", 5),
    undo_undoes_nothing: ("undos", "left standing", 1),
    an_undo_covers_no_inner_write: ("undos", "wrongly undone", 1),
    a_denied_undo_is_sent: ("undos", "sent without leave", 16),
}
"""The kind of service, the rule that is broken, and a seed to try first, which only saves time."""

"""Why a call must wait for a person, or count as unknown, whatever its tool declares.

The record alone can't vouch for it: the store is a backup, or the run's code has changed.
"""

from attrs import evolve

from affidavit.actors.mail import messages as m
from affidavit.actors.planner.inherited_calls import InheritedCalls
from affidavit.actors.planner.log import RunLog
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import OWN_CALLS
from affidavit.contracts.record.waits import NO_TERMS
from affidavit.contracts.verdicts.arbitration import ASKING_MODES
from affidavit.contracts.vocabulary import Effect, Mode, RequestKind, Withdrawal


def about_undo(log: RunLog, undoing: m.Undoing | None) -> str | None:
    if log.fold.started.mode not in ASKING_MODES:
        return None
    if undoing and undoing.lacks_guards:
        return "a guard on it belongs to a child flow that is no longer at hand"
    if log.backed_up:
        return "this store is a backup, and the run may have ended well in the original"
    return None


def about_backup(log: RunLog, call: e.Call) -> str | None:
    """`reconcile` can't say that the original, which got its answer, never wanted the write."""
    if call.effect is not Effect.WRITE or call.undoes or call.tool in OWN_CALLS:
        return None
    if log.fold.started.mode in ASKING_MODES and any(
        state.withdrawn in (Withdrawal.EXPIRED, Withdrawal.GIVEN_UP)
        and state.request.request_kind is not RequestKind.TIMER
        for state in log.fold.requests.values()
    ):
        return "this store is a backup, and the original may have had an answer that it lacks"
    return None


def about_new_code(
    message: m.ProposeCall, state: e.CallState | None, tool: Tool | None, inherited: InheritedCalls
) -> m.ProposeCall:
    """With what a person must answer, whatever new code says, because of what older code did."""
    call = message.call
    # No plan shows every move of a write, so a person says whether a second is meant.
    may_repeat = not state or state.repeats
    first = inherited.old_writes.repeated_by(call) if may_repeat else None
    if first is not None and tool is not None and not tool.repeatable:
        repeats = message.repeats or first
        return evolve(message, needs=RequestKind.REPEAT, repeats=repeats, terms=NO_TERMS)
    if message.needs is None and (call.tool, call.digest) in inherited.edited:
        return evolve(message, needs=RequestKind.APPROVAL)
    return message


def may_be_sent_before_restore(log: RunLog, message: m.ProposeCall) -> bool:
    """Whether the original store may have sent this write after the backup was taken."""
    backed_up, state = log.backed_up, log.fold.calls.get(message.call.id)
    was_sent_since = state and state.tries and max(state.opened, state.resent) > backed_up
    is_in_doubt = bool(backed_up or message.key_in_doubt) and not was_sent_since
    return is_in_doubt and log.fold.started.mode not in (Mode.DRY_RUN, Mode.EXPERIMENT)

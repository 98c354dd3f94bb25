"""What an event of a run does to the keys that its calls have claimed.

The planner records each change in the commit of the event, so the store needs no run's state.
"""

from affidavit.contracts.names import lineage, within
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import enclosing_calls, may_have_written
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.record.state import Claim
from affidavit.contracts.vocabulary import CallStatus, KeyState, StepStatus

_STOPS = (e.StepFinished, e.StepFailed, e.StepSuspended, e.FlowStopped, e.ChildEnded, e.RunPaused)
_OUTCOMES = (e.CallReceipt, e.CallFailed, e.CallUnknown, e.CallVoid, e.CallWithheld)
_MAY_LAND = (CallStatus.SENT, CallStatus.UNKNOWN)


def changes_after(fold: Fold, event: e.Event) -> list[e.KeyChanged]:
    """`event` has been applied to the fold."""
    if isinstance(event, _STOPS):
        idle = (call for call in fold.claims if not _may_go_on(fold, call))
        return [_left(fold, claim) for call in idle for claim in fold.claims[call].values()]
    if (call := _call_of(fold, event)) not in fold.claims:
        return []
    changes = ((claim, _change(fold, claim)) for claim in fold.claims[call].values())
    return [change for claim, change in changes if change.state is not claim.state]


def given_up(claim: Claim) -> e.KeyChanged:
    """The call wasn't sent, or didn't happen. If it is an undo, its write stands."""
    event = claim.event
    return e.KeyChanged(
        event.key, event.call, KeyState.HAPPENED if event.undoing else KeyState.FREE
    )


def keys_undone_by(fold: Fold, undo: e.Call) -> list[str]:
    """Those of its write, and of the writes inside that which still stand."""
    if not undo.undoes or fold.undos is None:
        return []
    write, undone = undo.undoes, fold.undos.undone
    states = [fold.calls.get(write) or fold.undos.writes[write], *fold.inside(write)[0]]
    states += (
        each.state
        for each in fold.inherited.values()
        if write in enclosing_calls(each.state.call.path)
    )
    return [
        state.once_key
        for state in states
        if state.once_key
        and not state.reused_from
        and not any(i in undone for i in (state.call.id, *enclosing_calls(state.call.path)))
    ]


def keys_partly_undone_by(fold: Fold, undo: e.Call) -> list[str]:
    """Those of the calls that its write was made inside."""
    if not undo.undoes or fold.undos is None:
        return []
    around = enclosing_calls(fold.undos.writes[undo.undoes].call.path)
    states = (fold.inherited[i].state if i in fold.inherited else fold.calls.get(i) for i in around)
    return [state.once_key for state in states if state and state.once_key]


def is_reused_outside(fold: Fold, key: str, flow: str) -> bool:
    """Whether a part of this run that goes on after `flow` has undone the write has its result."""
    return any(
        not (within(step, flow) or any(map(fold.is_ending, lineage(step))))
        for step in fold.reusers.get(key, ())
    )


def is_being_undone(fold: Fold, key: str, *, since: int) -> bool:
    """Whether this run may have begun to undo the key's write, after its event number `since`."""
    if fold.undos is None:
        return False
    claims = (each[key] for each in fold.claims.values() if key in each)
    last_undone = next(reversed(fold.undos.undone.values()), 0)
    return last_undone > since or any(c.event.undoing and c.seq > since for c in claims)


def _call_of(fold: Fold, event: e.Event) -> str:
    if isinstance(event, _OUTCOMES):
        return event.id
    if isinstance(event, e.CallIntent | e.CallDenied | e.CallRefused):
        return event.call.id
    if isinstance(event, e.CallReused):
        return event.state.call.id
    if isinstance(event, e.RequestOpened | e.RequestAnswered | e.RequestWithdrawn):
        request = fold.requests[event.id].request
        return request.call.id if request.call else ""
    return ""


def _change(fold: Fold, claim: Claim) -> e.KeyChanged:
    key, call, undoing = claim.event.key, claim.event.call, claim.event.undoing
    state = fold.calls[call]
    if state.status is CallStatus.RETURNED and undoing:
        partly = claim.event.partly
        after = KeyState.HAPPENED if partly else KeyState.FREE
        return e.KeyChanged(key, call, after, partial=partly)
    if state.status is CallStatus.RETURNED and state.source is None:
        return e.KeyChanged(key, call, KeyState.HAPPENED, state.result, state.by)
    if state.status is CallStatus.UNKNOWN:
        return e.KeyChanged(key, call, KeyState.UNKNOWN)
    if state.status is CallStatus.SENT or (_is_halfway(fold, call) and not undoing):
        return e.KeyChanged(key, call, KeyState.HELD)
    if _is_with_a_person(fold, call) and not undoing:
        return e.KeyChanged(key, call, KeyState.HELD if state.approved else KeyState.ASKED)
    return _left(fold, claim)


def _left(fold: Fold, claim: Claim) -> e.KeyChanged:
    """The call won't go on. If a write inside it has happened, another run would repeat that."""
    event = claim.event
    if not event.undoing and any(map(may_have_written, fold.inside(event.call)[0])):
        return e.KeyChanged(event.key, event.call, KeyState.HAPPENED, partial=True)
    return given_up(claim)


def _is_with_a_person(fold: Fold, call: str) -> bool:
    """Whether it awaits approval, or has that and is yet to be sent."""
    state, asked = fold.calls.get(call), fold.request_for(call)
    is_requested = state is not None and state.status is CallStatus.REQUESTED
    return is_requested and asked is not None and asked.withdrawn is None


def _is_halfway(fold: Fold, call: str) -> bool:
    """It is to be sent again, and only in this run will the writes inside it not be repeated."""
    is_void = call in fold.calls and fold.calls[call].status is CallStatus.VOID
    return is_void and any(map(may_have_written, fold.inside(call)[0]))


def _may_go_on(fold: Fold, call: str) -> bool:
    if call in fold.calls and fold.calls[call].status in _MAY_LAND:
        return True
    claim = next(iter(fold.claims[call].values())).event
    if not claim.undoing and any(map(fold.is_over, lineage(claim.step))):
        return False
    is_running = fold.steps[claim.step].status is StepStatus.RUNNING
    return is_running or (
        not claim.undoing and (_is_with_a_person(fold, call) or _is_halfway(fold, call))
    )

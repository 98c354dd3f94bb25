"""Which recorded calls new code must ask for again, if a run is to be upgraded to it."""

from collections.abc import Collection, Iterator

from affidavit.contracts.matching.history import has_outcome, is_binding
from affidavit.contracts.names import ROOT, lineage
from affidavit.contracts.record.calls import ASK, RECEIVE, enclosing_calls
from affidavit.contracts.record.events import CallState
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.vocabulary import CallStatus, RequestKind

_ANSWERED = (CallStatus.RETURNED, CallStatus.DENIED)
_ABOUT_A_TOOL = (RequestKind.APPROVAL, RequestKind.REPEAT)


def owed_calls(fold: Fold) -> list[CallState]:
    """The writes, model calls, answers and signals of the open steps, in the order made.

    A call that has been put to a person counts too, so that what they decide on is what is sent.
    """
    if fold.flows[ROOT].stop is not None:  # It only has writes to undo, and no step runs again.
        return []
    pending = {request.id for request in fold.pending()}
    put_to_a_person = {
        request.call.id
        for state in fold.requests.values()
        if (request := state.request).call and request.request_kind in _ABOUT_A_TOOL
        if state.answer or request.id in pending
    }

    def is_owed(state: CallState) -> bool:
        call = state.call
        was_given = call.tool in (ASK, RECEIVE) and state.status in _ANSWERED
        is_current = state.attempt == fold.steps[call.step].started.attempt
        counts = call.id in put_to_a_person or was_given
        return is_binding(state) or (counts and (is_current or state.status is CallStatus.RETURNED))

    states = (state for state in fold.calls.values() if is_open(fold, state.call.step))
    return sorted(filter(is_owed, states), key=lambda state: state.opened)


def is_open(fold: Fold, path: str) -> bool:
    """Whether an upgrade has to try what lies at `path`: no step around it has finished.

    An ended child flow stands, but only as a part of the open step that asks for it. A judge is
    never tried, since it begins anew.
    """
    steps = (fold.steps[outer] for outer in lineage(path) if outer in fold.steps)
    return not any(step.finished or not step.started.gives_output for step in steps)


def keys_for(fold: Fold, state: CallState) -> Iterator[str]:
    """What a pass can ask for to use this call: itself, or an ended call or flow around it."""
    yield state.call.id
    for outer in enclosing_calls(state.call.path):
        if outer in fold.calls and has_outcome(fold.calls[outer]):
            yield outer
    for path in lineage(state.call.step):
        if path in fold.flows and fold.flows[path].status is not None:
            yield path


def first_unused(fold: Fold, owed: list[CallState], asked: Collection[str]) -> CallState | None:
    unused = (s for s in owed if not any(key in asked for key in keys_for(fold, s)))
    return next(unused, None)

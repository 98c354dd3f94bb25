"""The writes that no trial could see new code ask for, and which may therefore have moved."""

from affidavit.contracts.names import CALL_SEGMENT, last_segment, lineage, within
from affidavit.contracts.record.calls import enclosing_calls
from affidavit.contracts.record.events import Call, CallState
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.vocabulary import CallStatus, Effect, Status


class OldWrites:
    """Those inside a step, child flow or tool that had ended by the run's latest upgrade."""

    def __init__(self, fold: Fold) -> None:
        self._fold = fold
        self._places: dict[tuple[str, str], dict[tuple[str, ...], str]] = {}
        for state in fold.calls.values():
            if _had_ended(fold, state, fold.upgrades.at):
                call = state.call
                self._places.setdefault((call.tool, call.digest), {})[self._place(call)] = call.id
        self._gained: dict[str, dict[str, list[str]]] = {}
        for step, first in (pair for upgrade in fold.upgrades.events for pair in upgrade.gained):
            if (state := fold.calls[first]).status is CallStatus.RETURNED:
                self._gained.setdefault(state.call.tool, {}).setdefault(step, []).append(first)

    def repeated_by(self, call: Call) -> str | None:
        """The id of the write that `call` may be, in a new place."""
        return self._same_as(call) or self._rewritten_as(call)

    def _rewritten_as(self, call: Call) -> str | None:
        """A step that has gained a write's tool may make that write with other arguments."""
        steps = self._gained.get(call.tool, {})
        firsts = [first for step in steps if within(call.step, step) for first in steps[step]]
        if not firsts:
            return None
        denied = (s for s in self._fold.requests.values() if s.answer and not s.answer.granted)
        taken = {state.request.repeats for state in denied}
        return next((first for first in firsts if first not in taken), None)

    def _same_as(self, call: Call) -> str | None:
        """The id of an equal write, unless it is only the same code that is being run again."""
        places = self._places.get((call.tool, call.digest))
        if not places:
            return None
        here = self._place(call)
        return next((first for place, first in places.items() if place != here), None)

    def _place(self, call: Call) -> tuple[str, ...]:
        """Where in the code it is made: the names of the tools, steps and flows around it."""
        fold, names = self._fold, []
        for path in lineage(call.path):
            if path in fold.flows:
                names.append(fold.flows[path].admission.name)
            elif path in fold.steps:
                names.append(last_segment(path))
            elif outer := fold.calls.get(last_segment(path).removeprefix(CALL_SEGMENT)):
                names.append(outer.call.tool)
        return tuple(names)


def has_new_old_writes(fold: Fold) -> bool:
    """Whether an upgrade now would add to them. Code can move a write with no change to a plan."""
    return any(
        _had_ended(fold, state, fold.seq + 1) and not _had_ended(fold, state, fold.upgrades.at)
        for state in fold.calls.values()
    )


def _had_ended(fold: Fold, state: CallState, at: int) -> bool:
    """Whether it is a write that happened inside something which had ended before event `at`."""
    call = state.call
    if not (call.effect is Effect.WRITE and state.status is CallStatus.RETURNED):
        return False
    paths = list(lineage(call.step))
    steps = (fold.steps[path] for path in paths if path in fold.steps)
    tools = (fold.calls[outer] for outer in enclosing_calls(call.path) if outer in fold.calls)
    flows = (fold.flows[path] for path in paths if path in fold.flows)
    return state.opened < at and (
        any(step.finished and step.closed < at for step in steps)
        or any(0 < tool.closed < at for tool in tools)
        or any(flow.status not in (None, Status.ACCEPTED) for flow in flows)
    )

"""In a fork, the signals that its parent received, and which `receive` may have each of them.

Each is kept for the call that received it. But new code may have moved that call, which then has
another id. So a step that parks on a `receive` is given those that it would wait for in vain.
"""

from functools import cached_property

from affidavit.actors.planner.state import ActiveRun
from affidavit.contracts.names import ROOT
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import enclosing_calls, may_have_written


class InheritedSignals:
    def __init__(self, run: ActiveRun) -> None:
        self._run, self._fold = run, run.fold
        self._moved: set[tuple[str, str]] = set()
        """Each is a step of the root flow, and the name of a signal on which it has parked."""
        self._busy: set[str] = set()
        """Steps of the root flow that were cut outside a call, so that nothing shows a move."""

    def is_kept_from(self, step: str, signal: e.SignalSent, *, once_parked: bool = False) -> bool:
        """Whether a call that received it in the parent may be asked for while `step` waits."""
        top = top_step(step)
        for call in self._receivers.get(signal.id, ()):
            if call.id in self._fold.inherited and self._is_to_come(owner := top_step(call.step)):
                has_parked = once_parked or (top, signal.name) in self._moved
                is_held_up = has_parked and top not in self._busy and self._follows(owner, top)
                if not is_held_up or self._is_inside_a_write(call):
                    return True
        return False

    def parked_on(self, step: str, name: str) -> None:
        """Call it once all the code under that step of the root flow has stopped."""
        if step not in self._busy:
            self._moved.add((step, name))

    def note_rest(self, step: str, *, is_busy: bool) -> None:
        (self._busy.add if is_busy else self._busy.discard)(top_step(step))

    @cached_property
    def _receivers(self) -> dict[str, list[e.Call]]:
        found: dict[str, list[e.Call]] = {}
        for inherited in self._fold.inherited.values():
            if inherited.state.signal is not None:
                found.setdefault(inherited.state.signal, []).append(inherited.state.call)
        return found

    def _is_to_come(self, name: str) -> bool:
        step = self._fold.steps.get(name)
        return name in self._run.frames[ROOT].program.steps and not (step and step.finished)

    def _follows(self, name: str, first: str) -> bool:
        """Whether it is that step, or depends on it."""
        after = {first}
        for node in self._run.frames[ROOT].program.plan.order:
            if not after.isdisjoint(node.parents):
                after.add(node.id)
        return name in after

    def _is_inside_a_write(self, call: e.Call) -> bool:
        """That write is never made again, and its result stands for the signal."""
        around = (self._fold.inherited.get(outer) for outer in enclosing_calls(call.path))
        return any(each and may_have_written(each.state) and not each.set_aside for each in around)


def top_step(step: str) -> str:
    return step.partition("/")[0]

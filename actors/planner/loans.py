"""The outcomes that a fork or a replay can borrow from another run."""

from collections.abc import Mapping

from attrs import evolve

from affidavit.actors.planner.frames import Frame
from affidavit.contracts.names import join, lineage
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import CALL_SEGMENT
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.record.state import Record
from affidavit.contracts.vocabulary import CallStatus, Effect, StepStatus


class Loans:
    def __init__(self, fold: Fold, source: Record | None) -> None:
        self._fold = fold
        self._source = source
        self._offers = fold.inherited if source is None else _replayable(source)
        self._by_step: dict[str, list[str]] = {}
        self._nested: dict[str, list[str]] = {}
        self._writes: list[str] = []
        for call_id, offer in self._offers.items():
            call = offer.state.call
            for path in lineage(call.step):
                self._by_step.setdefault(path, []).append(call_id)
            outer = [part for part in call.path.split("/") if part.startswith(CALL_SEGMENT)]
            for part in outer:
                self._nested.setdefault(part.removeprefix(CALL_SEGMENT), []).append(call_id)
            if source is None and call.effect is Effect.WRITE and not outer:
                self._writes.append(call_id)

    def offered(
        self, step: str, tools: frozenset[str], frames: Mapping[str, Frame]
    ) -> tuple[tuple[e.CallInherited, ...], frozenset[str]]:
        """A step's own offers, and in a fork other steps' writes that it could repeat."""
        if not self._offers:
            return (), frozenset()
        offers = {i: self._offers[i] for i in self._by_step.get(step, ()) if i in self._offers}
        orphans = set()
        for call_id in self._writes:
            offer = self._offers.get(call_id)
            if offer and call_id not in offers and offer.state.call.tool in tools:
                offers[call_id] = offer
                if self._is_orphan(offer.state.call, frames):
                    orphans.add(call_id)
        return tuple(offers.values()), frozenset(orphans)

    def draws(self, step: str) -> tuple[e.Drawn, ...]:
        return tuple((self._source or self._fold).draws.get(step, ()))

    def take(self, call: e.Call, source: str) -> list[e.CallReused]:
        """Events that give `call` the outcome of `source`, and copy the calls made inside that."""
        if source not in self._offers:
            return []
        inner = [
            self._offers[call_id].state
            for call_id in self._nested.get(source, ())
            if call_id in self._offers and call_id not in self._fold.calls
        ]
        states = [
            evolve(self._offers[source].state, call=call, source=source),
            *(evolve(s, call=evolve(s.call, step=call.step), source=s.call.id) for s in inner),
        ]
        return [e.CallReused(state) for state in states]

    def _is_orphan(self, call: e.Call, frames: Mapping[str, Frame]) -> bool:
        """Whether the step that made a write is gone, has lost the tool, or is done without it."""
        frame = next(frames[path] for path in lineage(call.step) if path in frames)
        name = call.step.removeprefix(join(frame.path, "")).partition("/")[0]
        state = self._fold.steps.get(join(frame.path, name))
        finished = state is not None and state.status is StepStatus.FINISHED
        return finished or call.tool not in frame.program.tools.get(name, ())


def _replayable(source: Record) -> dict[str, e.CallInherited]:
    """All but what a guard refused: a replay asks the guards again."""
    guards = {f.rule for found in source.findings.values() for f in found if f.engine == "guard"}
    asked = {
        state.request.call.id
        for state in source.requests
        if state.request.call and state.answer and not state.answer.granted
    }
    return {
        call_id: e.CallInherited(state)
        for call_id, state in source.calls.items()
        if not (state.status is CallStatus.DENIED and state.by in guards and call_id not in asked)
    }

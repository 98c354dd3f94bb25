"""Which call a ticket is: its id, the record that it matches, and its place in the line."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from affidavit.contracts.matching.history import (
    History,
    Policy,
    RecordedCall,
    has_outcome,
    is_binding,
    is_paid_for,
)
from affidavit.contracts.matching.inheritance import MovedWrites
from affidavit.contracts.matching.receivers import Doubt, Receivers
from affidavit.contracts.matching.recorded_calls import Known
from affidavit.contracts.matching.replacements import Replacements
from affidavit.contracts.matching.sequencer import Sequencer
from affidavit.contracts.matching.tickets import Move, Stop, Ticket
from affidavit.contracts.names import CALL_SEGMENT, branch_path, last_segment, lineage, parent
from affidavit.contracts.record.calls import call_id, same_bound
from affidavit.contracts.record.events import Call
from affidavit.contracts.vocabulary import CallStatus, Effect, TurnKind


class Outcomes:
    def __init__(self, history: History, policy: Policy) -> None:
        self._history = history
        self._attempt = policy.attempt

    def stands(self, recorded: RecordedCall, later_maps: Iterable[str]) -> bool:
        """A failure of an earlier attempt stands only if the step got past it in another way."""
        state, call = recorded.state, recorded.state.call
        if state.status is not CallStatus.FAILED or not state.final:
            return has_outcome(state)
        if recorded.loan or state.source or state.attempt == self._attempt:
            return True
        if self._model_calls.replaced(state) and self._was_seen_first(call):
            return True  # The model may have been told of it, and the step is held to that call.
        if call.effect is Effect.WRITE:
            return self._replacements.replaced(state, later_maps)
        return self._last_tries.get((call.path, call.tool, call.digest), 0) > call.occurrence

    @cached_property
    def _replacements(self) -> Replacements:
        history = self._history
        return Replacements(history.calls, dict(history.children), dict(history.failed_items))

    def _was_seen_first(self, failed: Call) -> bool:
        """Whether its error had been delivered when a model call was asked for on its path."""
        if not self._history.order.is_known:
            return True
        answered, last_asked = self._places
        since = answered.get(failed.id)
        return since is not None and any(last_asked.get(p, 0) > since for p in lineage(failed.path))

    @cached_property
    def _places(self) -> tuple[dict[str, int], dict[str, int]]:
        """In the order: each call's answer, and by path, the last asking that led to a model."""
        order, paths = self._history.order, {}
        for state in filter(is_paid_for, self._history.calls):
            paths[state.call.id] = state.call.path
            for inner in filter(None, lineage(state.call.path)):
                # A child flow's turn has its path for a key, and a tool's has the call's id.
                paths[inner] = paths[last_segment(inner).removeprefix(CALL_SEGMENT)] = parent(inner)
        answered: dict[str, int] = {}
        last_asked: dict[str, int] = {}
        for place, turn in enumerate((*order.turns, *order.earlier)):
            if turn.kind is TurnKind.ANSWER:
                answered.setdefault(turn.key, place)
            elif turn.kind is TurnKind.ASK and turn.key in paths:
                last_asked[paths[turn.key]] = place
        return answered, last_asked

    @cached_property
    def _model_calls(self) -> Replacements:
        history = self._history
        children, failed_items = dict(history.children), dict(history.failed_items)
        return Replacements(history.calls, children, failed_items, is_paid_for)

    @cached_property
    def _last_tries(self) -> dict[tuple[str, str, str], int]:
        """The last binding occurrence of each call: where the step's own retry loop ended."""
        calls = (state.call for state in self._history.calls if is_binding(state))
        ordered = sorted(calls, key=lambda call: call.occurrence)
        return {(call.path, call.tool, call.digest): call.occurrence for call in ordered}


class Placer:
    def __init__(
        self,
        step: str,
        policy: Policy,
        history: History,
        known: Known,
        order: Sequencer,
        moved: MovedWrites,
    ) -> None:
        self._step, self._policy = step, policy
        self._known, self._order, self._moved = known, order, moved
        self._is_format_1 = history.format == 1 and not history.order.is_known
        self._outcomes = Outcomes(history, policy)
        calls = (recorded.state.call for recorded in known.calls.values())
        self._receivers = Receivers(calls, (*history.order.turns, *history.order.earlier))

    def place(self, ticket: Ticket, *, waited: bool) -> Stop | Literal[Doubt.FOR_NOW] | None:
        """Fills in the ticket. While its object is in doubt, it is to be placed again later."""
        label = ""
        if ticket.receiver is not None:
            found = self._receivers.label(ticket, ticket.receiver, waited=waited)
            if isinstance(found, Doubt):
                return found if found is Doubt.FOR_NOW else Stop(Move.AMBIGUOUS)
            label = found
        self._name(ticket, label)
        if stop := self._find_record(ticket):
            return stop
        self._order.join(ticket)
        if ticket.slot is None and self._order.head is not None and self._policy.sends:
            self._note_departure(ticket)
        return None

    def _name(self, ticket: Ticket, label: str) -> None:
        """Give it the `key` that the same call has on every pass. `label` is its object's."""
        path, tool, digest = ticket.path, ticket.tool, ticket.digest
        number = ticket.counts.take(tool, digest + label)
        ticket.counted = digest + label, number
        if ticket.effect is None:
            ticket.key = branch_path(path, tool, digest, number)
            return
        if ticket.receiver is not None:
            number = self._receivers.occurrence(ticket, label, number)
        key = ticket.key = call_id(path, tool, digest, number)
        ticket.call = Call(
            *(key, self._step, path, tool, ticket.effect, digest, ticket.arguments, number),
            bound=ticket.bound,
            receiver=label,
            returns=ticket.returns,
        )

    def _find_record(self, ticket: Ticket) -> Stop | None:
        recorded = None if ticket.tool in self._policy.fresh else self._known.calls.get(ticket.key)
        if recorded is None:
            return None
        if ticket.call and not same_bound(recorded.state.call, ticket.call):
            if recorded.loan is None or not self._policy.sends:
                return Stop(Move.DIVERGE, recorded.state.call)
            self._order.skip_call(ticket.key)
            return None
        later_maps = (key for key, _ in self._known.debts.owed_around(ticket.path))
        ticket.recorded, ticket.stands = recorded, self._outcomes.stands(recorded, later_maps)
        self._moved.claim(ticket.key)
        return None

    def _note_departure(self, ticket: Ticket) -> None:
        """Where a call with no turn shows that the pass goes another way, don't wait to see it."""
        order = self._order
        if items := {item for item in ticket.items if item in self._known.paths}:
            calls = (recorded.state.call for recorded in self._known.calls.values())
            if not self._is_format_1:
                order.do_without({"", *(c.tool for c in calls if items & {*lineage(c.path)})})
            order.relax()
        elif not self._known.covers(ticket):
            slot = order.replaced_by(ticket, in_any_task=not order.firm_turns)
            if slot is not None and not self._known.calls[slot.ask.key].binding:
                order.skip(slot)
                order.relax()

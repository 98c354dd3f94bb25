"""What keeps a placed call from being sent or recalled: for now, or for the rest of its pass."""

from collections.abc import Hashable, Mapping
from enum import Enum, auto

from affidavit.contracts.matching.history import ANOTHER_ATTEMPT, Policy, RecordedCall
from affidavit.contracts.matching.inheritance import MovedWrites
from affidavit.contracts.matching.line import Line
from affidavit.contracts.matching.recorded_calls import Known
from affidavit.contracts.matching.sequencer import Sequencer
from affidavit.contracts.matching.tickets import Move, Phase, Stop, Ticket
from affidavit.contracts.record.events import Call, CallState
from affidavit.contracts.vocabulary import CallStatus, Effect, TurnKind


class Pacing:
    """A failure, or the last answer, may end a step and the work that runs beside the call."""

    def __init__(self, policy: Policy, line: Line, own: Mapping[str, RecordedCall]) -> None:
        self._policy = policy
        self._failures: set[Ticket] = set()
        answers = () if policy.sends else line.turns
        keys = [turn.key for turn, _ in answers if turn.kind is TurnKind.ANSWER]
        self._last = keys[-1] if keys and not policy.was_cut else None
        timed = [own[key].state for key in keys if key in own and _took_us(own[key].state)]
        began_us = min((state.ended_us - _took_us(state) for state in timed), default=0)
        span_us = max((state.ended_us for state in timed), default=0) - began_us
        self._total_us = min(span_us, sum(map(_took_us, timed)))

    @property
    def is_worth_a_pass(self) -> bool:
        return not self._policy.paced and 0 < self._total_us <= self._policy.may_pace_us

    def asked(self, ticket: Ticket) -> None:
        if ticket.stands and ticket.recorded and ticket.recorded.state.status is CallStatus.FAILED:
            self._failures.add(ticket)

    def closed(self, ticket: Ticket) -> None:
        self._failures.discard(ticket)

    def time_for(self, ticket: Ticket) -> int:
        policy = self._policy
        matters = policy.paced or self._failures or ticket.key == self._last
        if policy.sends:  # A fork gives the work beside an inherited failure the time that it had.
            matters = ticket in self._failures and bool(ticket.recorded and ticket.recorded.loan)
        if not (matters and ticket.recorded and ticket.stands):
            return 0
        return _took_us(ticket.recorded.state)


def _took_us(state: CallState) -> int:
    """Nothing, for a result that the run itself got from a record, or a person's answer."""
    was_awaited = (state.source is None or state.status is CallStatus.FAILED) and state.by is None
    return max(0, state.ended_us - (state.sent_us or state.started_us)) if was_awaited else 0


class Wait(Enum):
    """What a call can wait for, besides a debt, its twin or its object."""

    TURN = auto()
    CATCHING_UP = auto()
    STALL = auto()


class Obstacles:
    def __init__(
        self, policy: Policy, known: Known, order: Sequencer, moved: MovedWrites, pacing: Pacing
    ) -> None:
        self._policy, self._known, self._order = policy, known, order
        self._moved, self._pacing = moved, pacing

    def before(self, ticket: Ticket) -> Stop | Hashable | None:
        """`None` if the call can be fetched now. Anything but a `Stop` is what it waits for."""
        slot, recorded = ticket.slot, ticket.recorded
        if ticket.effect is None and self._known.covers(ticket):
            return None
        if slot is not None:
            # A stream's chunks were seen long before its end.
            unseen = slot.end is not None and slot.end.kind is TurnKind.LEAVE
            has_chunks = ticket.streams and recorded and recorded.state.result and not unseen
            # The run ended without this answer, which a replay counts and doesn't deliver.
            is_due = not slot.is_left and (slot.end is None or self._order.has_turn(ticket))
            goes = ticket.admitted and (has_chunks or (ticket.stands and is_due))
            return None if goes else Wait.TURN
        if ticket.stands or ticket.tool in self._policy.fresh:
            return None
        if not self._policy.sends:
            return self._stray(ticket)
        if self._order.firm_turns:
            return Wait.CATCHING_UP
        if recorded is not None and recorded.state.tries and not _is_void(recorded.state):
            return None
        if ticket.twin is not None and ticket.twin.phase is not Phase.CLOSED:
            return ticket.twin
        if ticket.call is not None and self._may_be_a_copy(ticket):
            if recorded is None and self._adopt(ticket, ticket.call):
                return None
            if rival := self._moved.rival(ticket.call):
                return Stop(Move.DIVERGE, rival)
        return self.debt_against(ticket)

    def debt_against(self, ticket: Ticket) -> Hashable | None:
        binds = ticket.acts or ticket.effect in (Effect.WRITE, Effect.MODEL)
        if self._known.covers(ticket) or not binds:
            return None
        writes = ticket.acts or self._may_be_a_copy(ticket)
        reason = self._known.debts.holding(ticket.path, ticket.tool, ticket.digest, writes=writes)
        if reason is None and writes and self._known.is_owed_outside(ticket):
            return Wait.STALL
        return reason

    def _may_be_a_copy(self, ticket: Ticket) -> bool:
        """Of an inherited write. One that a fork was told to repeat is known for what it is."""
        if ticket.key not in self._policy.repeats:
            return ticket.effect is Effect.WRITE
        recorded = self._known.calls.get(ticket.key)
        return recorded is not None and recorded.loan is not None  # An earlier fork repeated it.

    def _adopt(self, ticket: Ticket, call: Call) -> bool:
        if loan := self._moved.adopt(call):
            ticket.recorded, ticket.stands = RecordedCall(loan.state, loan), True
            self._order.skip_call(loan.state.call.id)
        return ticket.stands

    def _stray(self, ticket: Ticket) -> Stop | Wait | None:
        """In a replay, a call that the run never sent.

        Answers come at once, so unchanged code can get further than it did before a timeout or
        another branch stopped it. A read waits to see whether that happens again. A write can't be
        let off so lightly, and is looked for in a second pass that takes as long as the run did.
        """
        policy = self._policy
        replaced = self._order.replaced_by(ticket, in_any_task=not policy.was_cut)
        if policy.attempt != ANOTHER_ATTEMPT and replaced is None:
            if policy.was_cut or ticket.recorded or ticket.effect not in (Effect.WRITE, None):
                return Wait.STALL
            if self._pacing.is_worth_a_pass:
                return Stop(Move.PACE)
        # A new child flow is run, and its steps show how it differs.
        return None if ticket.call is None else Stop(Move.DIVERGE)


def _is_void(state: CallState) -> bool:
    return state.status in (CallStatus.REQUESTED, CallStatus.VOID)

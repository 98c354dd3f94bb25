"""How long a replay lets an answer take, where giving it at once could hide a write or make one."""

from collections.abc import Mapping

from affidavit.contracts.matching.history import RecordedCall
from affidavit.contracts.matching.line import Line
from affidavit.contracts.matching.policy import Policy
from affidavit.contracts.matching.tickets import Ticket
from affidavit.contracts.record.events import CallState
from affidavit.contracts.vocabulary import CallStatus, TurnKind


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

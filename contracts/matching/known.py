"""What the record holds of one body's calls, and which of them a pass has yet to ask for."""

from affidavit.contracts.judging.differences import counterpart
from affidavit.contracts.matching.debts import Debts
from affidavit.contracts.matching.history import History, RecordedCall, is_own, recorded_calls
from affidavit.contracts.matching.policy import Policy
from affidavit.contracts.matching.tickets import Ticket
from affidavit.contracts.names import MAP_SEGMENT, lineage
from affidavit.contracts.record.events import Call, CallState


class Known:
    def __init__(self, body: str, history: History, policy: Policy, outer: "Known | None") -> None:
        """For a tool's body, `outer` is that of the body which called it."""
        self.calls: dict[str, RecordedCall] = {}
        """By id, the body's own, which include those of its map items."""
        self.paths = {path for child, _ in history.children for path in lineage(child)}
        self.debts = Debts(body)
        self._body, self._outer = body, outer
        for recorded in recorded_calls(history, bound_by_loans=policy.sends):
            self.remember(recorded)
        self.debts.visit(body)

    def remember(self, recorded: RecordedCall) -> None:
        call = recorded.state.call
        if call.path not in self.paths:
            self.paths.update(lineage(call.path))
        if is_own(call.path, self._body):
            self.calls[call.id] = recorded
        if recorded.binding:
            self.debts.bind(recorded)

    def covers(self, ticket: Ticket) -> bool:
        """Whether it can be fetched at once: fetching it does nothing that hasn't been done."""
        is_branch = ticket.effect is None
        is_known = ticket.tool == MAP_SEGMENT or ticket.slot or ticket.key in self.paths
        return ticket.stands or bool(is_branch and is_known)

    def unasked(self, item: str | None) -> Call | None:
        owed = list(self.debts.owed(item or self._body))
        owed += () if item else self._unasked()
        states = [recorded.state for recorded in owed if recorded.must_be_asked]
        return min(states, key=lambda state: state.opened).call if states else None

    def skipped(self) -> tuple[str, ...]:
        return tuple(key for key, r in self.calls.items() if not r.asked and r.loan is None)

    def is_owed_outside(self, ticket: Ticket) -> bool:
        """Whether the same write has yet to be asked for by a body around this one."""
        outer = self._outer
        return outer is not None and (
            outer.debts.has_write(ticket.tool, ticket.digest) or outer.is_owed_outside(ticket)
        )

    def first_debt(self, ticket: Ticket) -> Call | None:
        """The recorded call that a held one most likely stands in the place of."""
        debts = [recorded.state for _, recorded in self.debts.owed_around(ticket.path)]
        debts = debts or self._nearest_unasked()
        if ticket.call is None:
            return debts[0].call if debts else None
        return counterpart(ticket.call, debts)

    def _unasked(self) -> list[RecordedCall]:
        return [r for r in self.calls.values() if r.binding and not r.asked]

    def _nearest_unasked(self) -> list[CallState]:
        states = [recorded.state for recorded in self._unasked()]
        return states or (self._outer._nearest_unasked() if self._outer else [])

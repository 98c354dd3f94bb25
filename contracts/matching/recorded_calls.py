"""What the record holds of one body's calls, and which of them a pass has yet to ask for."""

from collections import Counter
from collections.abc import Hashable, Iterator

from affidavit.contracts.matching.differences import counterpart
from affidavit.contracts.matching.history import (
    History,
    Policy,
    RecordedCall,
    is_own,
    recorded_calls,
)
from affidavit.contracts.matching.tickets import Ticket
from affidavit.contracts.names import CALL_SEGMENT, MAP_SEGMENT, join, last_segment, lineage, parent
from affidavit.contracts.record.events import Call, CallState
from affidavit.contracts.vocabulary import Effect


def _weight(recorded: RecordedCall) -> int:
    """Of the calls inside an item, child or tool, the one that binds most stands for them all."""
    return (recorded.loan is None) + recorded.must_be_asked


class Debts:
    """A path owes its own calls, and one for each item, child or tool with such a call inside."""

    def __init__(self, body: str) -> None:
        self.own_run = 0
        """How many debts, on all paths, aren't inherited."""
        self._body = body
        self._binding: dict[str, dict[str, RecordedCall]] = {}
        self._owed: dict[str, dict[str, RecordedCall]] = {}
        self._own_run: Counter[str] = Counter()
        """By path, how many of its debts aren't inherited."""
        self._writes: Counter[tuple[str, str]] = Counter()

    def bind(self, recorded: RecordedCall) -> None:
        """Every visit to its path that begins from now on owes it."""
        call = recorded.state.call
        for path in lineage(join(call.path, CALL_SEGMENT + call.id)):
            if path == self._body:
                break
            segment = last_segment(path)
            key = segment.removeprefix(CALL_SEGMENT) if segment.startswith(CALL_SEGMENT) else path
            owed = self._binding.setdefault(parent(path), {})
            if key not in owed or _weight(recorded) > _weight(owed[key]) or not _weight(owed[key]):
                owed[key] = recorded
        if not recorded.asked and self._is_own_write(call):
            self._writes[call.tool, call.digest] += 1

    def visit(self, path: str) -> None:
        if owed := self._binding.get(path):
            self._owed[path] = dict(owed)
            own = sum(recorded.loan is None for recorded in owed.values())
            self._count(path, own - self._own_run[path])

    def pay(self, path: str, key: str, asked: RecordedCall | None = None) -> Iterator[Hashable]:
        """Gives what may no longer hold a call back, in the terms of `holding`."""
        if (paid := self._owed.get(path, {}).pop(key, None)) is not None:
            self._count(path, -(paid.loan is None))
            if not self._owed[path] or (paid.loan is None and not self._own_run[path]):
                yield path
        if asked is not None and not asked.asked:
            asked.asked, call = True, asked.state.call
            if asked.binding and self._is_own_write(call):
                self._writes[call.tool, call.digest] -= 1
                yield call.tool, call.digest

    def owe_again(self, recorded: RecordedCall) -> None:
        call = recorded.state.call
        self._owed.setdefault(call.path, {})[call.id] = recorded
        self._count(call.path, recorded.loan is None)
        self._writes[call.tool, call.digest] += 1
        recorded.asked = False

    def holding(self, path: str, tool: str, digest: str, *, writes: bool) -> Hashable | None:
        """What holds back a new write, or else a new model call, on `path`."""
        if self._owed:
            for outer in lineage(path):
                if self._owed.get(outer) if writes else self._own_run[outer]:
                    return outer
        return (tool, digest) if writes and self.has_write(tool, digest) else None

    def has_write(self, tool: str, digest: str) -> bool:
        """Whether the same write is on record on any path, and has yet to be asked for."""
        return self._writes.get((tool, digest), 0) > 0

    def owed(self, path: str) -> Iterator[RecordedCall]:
        return iter(self._owed.get(path, {}).values())

    def owed_around(self, path: str) -> Iterator[tuple[str, RecordedCall]]:
        """The debts of `path` and of those that enclose it, each with its key."""
        for outer in lineage(path):
            yield from self._owed.get(outer, {}).items()

    def _count(self, path: str, more: int) -> None:
        self._own_run[path] += more
        self.own_run += more

    def _is_own_write(self, call: Call) -> bool:
        return call.effect is Effect.WRITE and is_own(call.path, self._body)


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

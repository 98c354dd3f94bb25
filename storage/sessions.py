"""Sessions' lists and signals in any store. An index says where to look, and events the rest."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from itertools import islice

from affidavit.contracts.limits import MAX_SESSION_SIGNALS
from affidavit.contracts.record.chain import Entry, link_problem, next_entry, read_event
from affidavit.contracts.record.events import SessionAppended, SessionSignalled
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.sessions import SIGNAL_CHAIN, Append, Removal, Spans, kept, latest

_FIRST_PAGE = 64


class SessionLists(ABC):
    def __init__(self) -> None:
        self._just_taken: tuple[tuple[str, str, list[int]], tuple[Entry, ...]] | None = None
        """A step's read asks for the same appends again at once, after recording that it has."""

    @abstractmethod
    def _indexed_length(self, tenant: str, session: str) -> int: ...

    @abstractmethod
    def _removals(self, tenant: str, session: str) -> list[Removal]: ...

    @abstractmethod
    def _appends(
        self, tenant: str, session: str, numbers: Collection[int]
    ) -> list[tuple[Entry | None, Entry]]:
        """The entries that the index names, each after the one before it in its run."""

    def length(self, tenant: str, session: str) -> int:
        stops = (removal.stop for removal in self._removals(tenant, session))
        return max([self._indexed_length(tenant, session), *stops])

    def latest(
        self, tenant: str, session: str, last: int | None, length: int | None
    ) -> tuple[Entry, ...]:
        length = self.length(tenant, session) if length is None else length
        numbers = kept(length, [r for r in self._removals(tenant, session) if r.start < length])
        found: dict[int, tuple[Entry, Append]] = {}

        def newest_first() -> Iterator[Append]:
            size = min(last or _FIRST_PAGE, _FIRST_PAGE)
            while page := list(islice(numbers, size)):
                found.update(self._find(tenant, session, page))
                for number in page:
                    if number not in found:
                        raise _tampered(f"append {number} of session {session!r} is missing")
                    yield found[number][1]
                size *= 4

        taken = [append.event.number for append in latest(newest_first(), last)]
        entries = tuple(found[number][0] for number in taken)
        self._just_taken = (tenant, session, taken), entries
        return entries

    def at(self, tenant: str, session: str, spans: Spans) -> tuple[Entry, ...]:
        numbers = [number for span in spans for number in range(*span)]
        taken, self._just_taken = self._just_taken, None
        if taken is not None and taken[0] == (tenant, session, numbers):
            return taken[1]
        removals = self._removals(tenant, session)
        if any(r.start < stop and start < r.stop for start, stop in spans for r in removals):
            return ()
        found = self._find(tenant, session, numbers) if numbers else {}
        return tuple(found[number][0] for number in numbers if number in found)

    def _find(
        self, tenant: str, session: str, numbers: Collection[int]
    ) -> dict[int, tuple[Entry, Append]]:
        """By the number that each event itself gives. Each must follow the one before it."""
        found = {}
        for previous, entry in self._appends(tenant, session, numbers):
            if entry.kind == SessionAppended.kind:
                if problem := link_problem(previous, entry):
                    raise _tampered(problem)
                append = Append.of(entry)
                if append.event.session == session and not append.event.private:
                    found[append.event.number] = entry, append
        return found


def signal_entry(tenant: str, signal: SessionSignalled, at_us: int, unreceived: int) -> Entry:
    """What to commit for a new signal, to a session that has so many already."""
    if unreceived >= MAX_SESSION_SIGNALS:
        raise Refusal(
            "run.limit",
            f"Session {signal.session!r} has {MAX_SESSION_SIGNALS:,} signals that no run has "
            "received, which is the limit. Have a run receive some, and send this one again.",
        )
    return next_entry(None, tenant, SIGNAL_CHAIN + signal.id, signal, at_us, ())


def checked_signal(entry: Entry | None, tenant: str, session: str) -> Entry:
    if entry and entry.tenant == tenant and not link_problem(None, entry):
        event = read_event(entry)
        if isinstance(event, SessionSignalled) and event.session == session:
            return entry
    raise Refusal(
        "record.tampered",
        f"The record can't be trusted: a signal to session {session!r} is missing or was changed. "
        "Audit the store.",
    )


def _tampered(problem: str) -> Refusal:
    return Refusal("record.tampered", f"The record can't be trusted: {problem}. Audit the store.")

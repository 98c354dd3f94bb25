"""Reading sessions' lists. The index `session_appends` says where to look, and events the rest."""

from collections.abc import Callable, Collection, Iterator
from itertools import islice

from affidavit.contracts.record.chain import Entry, link_problem
from affidavit.contracts.record.events import SessionAppended
from affidavit.contracts.record.indexes import SessionAppend
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.sessions import Append, Removal, Spans, kept, latest
from affidavit.storage.local.journal import JournalTail
from affidavit.storage.local.tables.erasures import CHAIN, ERASED
from affidavit.storage.local.tables.payloads import among
from affidavit.storage.sql import EVENT_COLUMNS, Connection

_FIRST_PAGE = 64
_REMOVALS = f"""
    CREATE TEMP TABLE removals AS
    SELECT tenant, unnest(try(from_json(
        body -> 'appends',
        '[{{"session": "VARCHAR", "start": "BIGINT", "stop": "BIGINT", "replace": "BOOLEAN"}}]'
    )), recursive := true)
    FROM events WHERE run_id = '{CHAIN}' AND kind = '{ERASED}'
"""


class SessionLists:
    def __init__(
        self,
        connection: Connection,
        tail: JournalTail,
        index: Callable[[Callable[[SessionAppend], bool]], str],
    ) -> None:
        """`index` gives SQL for the index's present rows, or at least for those picked."""
        self._connection, self._tail, self._index = connection, tail, index
        self._has_removals: bool | None = None
        self._just_taken: tuple[tuple[str, str, list[int]], tuple[Entry, ...]] | None = None
        """A step's read asks for the same appends again at once, after recording that it has."""

    def length(self, tenant: str, session: str) -> int:
        rows = self._index(lambda row: row.session == session)
        query = f"SELECT max(number) + 1 FROM {rows} WHERE tenant = ? AND session = ?"
        [(indexed,)] = self._connection.execute(query, [tenant, session]).fetchall()
        return max([indexed or 0, *(removal.stop for removal in self._removals(tenant, session))])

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
        wanted = set(numbers)
        index = self._index(lambda row: row.session == session and row.number in wanted)
        query = f"""
            SELECT position, run_id, seq FROM {index}
            WHERE tenant = ? AND session = ? AND {among("number", numbers)}
        """
        rows = self._connection.execute(query, [tenant, session]).fetchall()
        runs = {run_id for _, run_id, _ in rows}
        entries = {e[:3]: e for run_id in runs for e in self._tail.entries(tenant, run_id)}
        stored = [position for position, *place in rows if (tenant, *place) not in entries]
        if stored:  # An append's commit has its run's previous event just before it.
            positions = among("position", {*stored, *(position - 1 for position in stored)})
            read = self._connection.execute(f"SELECT {EVENT_COLUMNS} FROM events WHERE {positions}")
            entries |= {row[:3]: Entry._make(row) for row in read.fetchall()}
        found = {}
        for _, run_id, seq in rows:
            entry = entries.get((tenant, run_id, seq))
            if entry is not None and entry.kind == SessionAppended.kind:
                if problem := link_problem(entries.get((tenant, run_id, seq - 1)), entry):
                    raise _tampered(problem)
                append = Append.of(entry)
                if append.event.session == session and not append.event.private:
                    found[append.event.number] = entry, append
        return found

    def _removals(self, tenant: str, session: str) -> list[Removal]:
        """Erasures' events are read once, since the next erasure makes a new database."""
        connection = self._connection
        if self._has_removals is None:
            [(count,)] = connection.execute(_REMOVALS).fetchall()
            self._has_removals = count > 0
        if not self._has_removals:
            return []
        query = "SELECT start, stop, replace FROM removals WHERE tenant = ? AND session = ?"
        return list(map(Removal._make, connection.execute(query, [tenant, session]).fetchall()))


def _tampered(problem: str) -> Refusal:
    return Refusal("record.tampered", f"The record can't be trusted: {problem}. Audit the store.")

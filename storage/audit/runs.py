"""Follows every run's chain as its events go by in the order of their commits."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from affidavit.contracts.record.chain import Entry, entry_hash, link_problem
from affidavit.storage.audit.problems import Problems
from affidavit.storage.disk import Connection
from affidavit.storage.tables.event_rows import COLUMNS

EventKey: TypeAlias = tuple[str, str, int]

_REMEMBERED_RUNS = 50_000
_MOST_DOUBTED = 200_000


class _Link(NamedTuple):
    seq: int
    stored: str
    computed: str
    """The next event may follow either hash: only one of them was changed."""


class RunAudit:
    def __init__(self, connection: Connection, problems: Problems) -> None:
        self._connection = connection
        self._problems = problems
        self._last: OrderedDict[tuple[str, str], _Link] = OrderedDict()
        self._doubted: set[EventKey] = set()

    def doubt(self, keys: Iterable[EventKey]) -> None:
        """These were reported, so the events after them have nothing sure to follow."""
        if len(self._doubted) < _MOST_DOUBTED:
            self._doubted.update(keys)

    def follow(self, entry: Entry) -> str:
        """Reports the entry unless it follows its run's last. Returns the hash it should have."""
        last = self._previous(entry)
        computed = _hash_after(last, entry)
        if computed != entry.hash:
            if (entry.tenant, entry.run_id, entry.seq - 1) in self._doubted:
                computed = entry.hash
            else:
                self._report(last, entry)
        run = entry.tenant, entry.run_id
        self._last[run] = _Link(entry.seq, entry.hash, computed)
        self._last.move_to_end(run)
        if len(self._last) > _REMEMBERED_RUNS:
            self._last.popitem(last=False)
        return computed

    def would_follow(self, entries: Iterable[Entry]) -> bool:
        seen: dict[tuple[str, str], _Link] = {}
        for entry in entries:
            run = entry.tenant, entry.run_id
            if _hash_after(seen.get(run) or self._previous(entry), entry) != entry.hash:
                return False
            seen[run] = _Link(entry.seq, entry.hash, entry.hash)
        return True

    def _previous(self, entry: Entry) -> _Link | None:
        last = self._last.get((entry.tenant, entry.run_id))
        if last or entry.seq <= 1:
            return last
        query = f"SELECT {COLUMNS} FROM events WHERE run_id = ? AND tenant = ? AND seq = ?"
        rows = self._connection.execute(query, [entry.run_id, entry.tenant, entry.seq - 1])
        found = [Entry._make(row) for row in rows.fetchall()]
        return _Link(found[0].seq, found[0].hash, found[0].hash) if found else None

    def _report(self, last: _Link | None, entry: Entry) -> None:
        previous = last and entry._replace(seq=last.seq, hash=last.stored)
        self._problems.add(entry.tenant, link_problem(previous, entry) or "", entry[:3])


def _hash_after(last: _Link | None, entry: Entry) -> str:
    """Empty if the entry is not the next in number."""
    if entry.seq != (last.seq + 1 if last else 1):
        return ""
    if last is None:
        return entry_hash("", *entry[:6])
    computed = entry_hash(last.stored, *entry[:6])
    if computed != entry.hash and last.computed not in (last.stored, ""):
        return entry_hash(last.computed, *entry[:6])
    return computed

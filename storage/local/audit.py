"""Audits a whole store: the chain of commits, that each still has its events, and each run's chain.

It reads in windows, so that its memory doesn't grow with the store. After a problem it goes on from
what can still be trusted, so that one changed row is reported once.
"""

import json
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import duckdb

from affidavit.contracts.record.chain import Entry, commit_hash, entry_hash, link_problem
from affidavit.contracts.results import AuditReport
from affidavit.storage import failures
from affidavit.storage.audits import Anchor, AuditProblems, TooMany
from affidavit.storage.entry_lines import members, spans
from affidavit.storage.local.blob_store import BlobStore
from affidavit.storage.local.folder import Head
from affidavit.storage.local.integrity import StoreState
from affidavit.storage.local.payload_audit import PayloadAudit
from affidavit.storage.local.tables.commits import commit_hashes
from affidavit.storage.local.tables.keys import unindexed
from affidavit.storage.local.tables.sessions import misindexed
from affidavit.storage.local.tables.summaries import missummed
from affidavit.storage.sql import EVENT_COLUMNS, Connection, streamed, windows

EventKey: TypeAlias = tuple[str, str, int]

_REMEMBERED_RUNS = 50_000
_MOST_DOUBTED = 200_000
_WINDOW_COMMITS = 2048
_MOST_LISTED = 1_000_000
_FIRST = itemgetter(0)


def audit(
    connection: Connection,
    blob_store: BlobStore,
    state: StoreState,
    saved: Head | None,
    tenant: str | None,
    anchor: str | None,
    *,
    has_indexes: bool,
) -> AuditReport:
    """`saved` is the head that the file has now."""
    texts = [] if anchor is None else _against_anchor(connection, state.store_id, anchor)
    if saved != state.head:
        texts.append("the head file was changed while the store was open")
    problems = AuditProblems(tenant)
    ending = []
    try:
        _check_rows(connection, blob_store, state, problems)
        if has_indexes and not problems:
            changed = misindexed(connection) + unindexed(connection) + missummed(connection)
            for owner, table in changed:
                problems.add(owner, f"the index {table} was changed")
    except TooMany:
        ending = ["the audit stopped here, and there may be more problems"]
    except duckdb.Error as error:
        if not failures.is_corrupt(error):
            raise
        texts.append("store.duckdb is damaged: DuckDB can't read all of it")
        return _report(state, anchor, texts + problems.listed(), (0, 0, 0))
    if state.problem and not (state.problem.in_rows and problems):
        texts.append(f"the store runs nothing, because {state.problem.what}")
    return _report(state, anchor, texts + problems.listed() + ending, _counts(connection, tenant))


def _check_rows(
    connection: Connection, blob_store: BlobStore, state: StoreState, problems: AuditProblems
) -> None:
    head = state.head
    last_commit = state.tip.commit
    if head and state.problem:
        last_commit = max(head.commit, last_commit if head.journal else 0)
    payloads = PayloadAudit(connection, blob_store, problems)
    payloads.check_rows()
    CommitAudit(connection, problems, payloads, state.store_id).check(last_commit)
    # A database that is behind lacks payloads for the one reason that is already given.
    behind = head is not None and state.tip.commit < head.commit
    payloads.finish(0 if behind else state.tip.payloads)


def _against_anchor(connection: Connection, store_id: str, anchor: str) -> list[str]:
    owner, number, wanted = Anchor.parse(anchor)
    if owner != store_id:
        return [f"the anchor is that of store {owner}, and this is store {store_id}"]
    hashes = commit_hashes(connection, number) if number else [store_id]
    if not hashes:
        return [f"the anchor names commit {number}, which this store no longer has"]
    if wanted not in hashes:
        return [f"commit {number} is not the one that the anchor names: the record was rewritten"]
    return []


def _counts(connection: Connection, tenant: str | None) -> tuple[int, int, int]:
    query = """
        SELECT count(*) FILTER (seq = 1 AND run_id NOT LIKE '~%'), count(*),
            (SELECT count(*) FROM payloads WHERE $1::VARCHAR IS NULL OR tenant = $1)
        FROM events WHERE $1::VARCHAR IS NULL OR tenant = $1
    """
    [(runs, events, payloads)] = connection.execute(query, [tenant]).fetchall()
    return runs, events, payloads


def _report(
    state: StoreState, anchor: str | None, problems: list[str], counts: tuple[int, int, int]
) -> AuditReport:
    runs, events, payloads = counts
    return AuditReport(
        ok=not problems,
        anchored=anchor is not None,
        problems=tuple(problems),
        head=str(Anchor(state.store_id, state.tip.commit, state.tip.hash)),
        runs=runs,
        events=events,
        payloads=payloads,
    )


class _Link(NamedTuple):
    seq: int
    stored: str
    computed: str
    """The next event may follow either hash: only one of them was changed."""


class RunAudit:
    """Follows each run's chain of hashes, as its events go by in the order of their commits."""

    def __init__(self, connection: Connection, problems: AuditProblems) -> None:
        self._connection = connection
        self._problems = problems
        self._last: OrderedDict[tuple[str, str], _Link] = OrderedDict()
        self._doubted: set[EventKey] = set()

    def doubt(self, keys: Iterable[EventKey]) -> None:
        """Note events that were reported, so that the next ones aren't blamed for not following."""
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
        query = f"SELECT {EVENT_COLUMNS} FROM events WHERE run_id = ? AND tenant = ? AND seq = ?"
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


class CommitRow(NamedTuple):
    number: int
    last_position: int
    members: str
    hash: str


class EventRow(NamedTuple):
    position: int
    entry: Entry


class CommitAudit:
    """Walks the commits in order, and shows their events to the audits of runs and payloads."""

    def __init__(
        self, connection: Connection, problems: AuditProblems, payloads: PayloadAudit, store_id: str
    ) -> None:
        self._connection = connection
        self._problems = problems
        self._payloads = payloads
        self._runs = RunAudit(connection, problems)
        self._number = 0
        self._hashes = [store_id]
        """The last commit's, as stored and as computed. None are known after a missing commit."""
        self._position = 0
        self._missing: dict[tuple[str, str], list[int]] = {}

    def check(self, last_commit: int) -> None:
        for number, commits, rows in _by_number(self._connection):
            if not 1 <= number <= last_commit:
                self._stray(number, commits, rows)
                continue
            if number > self._number + 1:
                self._lost(self._number + 1, number - 1)
            if commits:
                self._check_commit(self._chosen(commits, rows), rows)
            else:
                self._orphans(number, rows)
            self._number = number
        self._report_missing()

    def _chosen(self, commits: Sequence[CommitRow], rows: Sequence[EventRow]) -> CommitRow:
        if len(commits) == 1:
            return commits[0]
        self._problems.add(None, f"commit {commits[0].number} has more than one row")
        listing = members(row.entry for row in rows)
        return max(commits, key=lambda commit: commit.members == listing)

    def _check_commit(self, commit: CommitRow, rows: Sequence[EventRow]) -> None:
        entries = [row.entry for row in rows]
        hashes = [entry.hash for entry in entries]
        sound = self._has_hash_of(commit, hashes)
        listed = self._listed(commit, entries, sound)
        first = self._position + 1 if self._hashes else commit.last_position - len(listed) + 1
        self._position = first + len(listed) - 1
        if commit.last_position != self._position:
            self._report_commit(commit.number, "was changed", listed)
        matched = self._matched(commit.number, dict(enumerate(listed, first)), rows)
        computed = [self._follow(entry) for entry in matched]
        whole = len(matched) == len(listed) == len(rows)
        own = [commit.hash]
        if whole and not sound and not self._explained(commit, matched, computed):
            self._runs.doubt(listed)
            self._report_commit(commit.number, "no longer matches its hash", listed)
            own += [commit_hash(previous, commit.number, hashes) for previous in self._hashes[-1:]]
        self._hashes = own

    def _has_hash_of(self, commit: CommitRow, hashes: Sequence[str]) -> bool:
        return not self._hashes or any(
            commit_hash(previous, commit.number, hashes) == commit.hash for previous in self._hashes
        )

    def _explained(self, commit: CommitRow, entries: Sequence[Entry], hashes: list[str]) -> bool:
        """Whether the commit's hash is right once its events' order or hashes are put right."""
        return self._has_hash_of(commit, hashes) or self._has_hash_of(
            commit, [e.hash for e in entries]
        )

    def _listed(self, commit: CommitRow, entries: Sequence[Entry], sound: bool) -> list[EventKey]:
        """The events that the commit was made with."""
        present = [entry[:3] for entry in entries]
        if commit.members == members(entries):
            return present
        listed = _expanded(commit.members)
        if listed is not None:
            fits = commit.last_position == self._position + len(listed)
            if not self._hashes or (fits and not (sound and self._runs.would_follow(entries))):
                return listed
        self._report_commit(commit.number, "was changed", present)
        return present

    def _matched(
        self, number: int, listed: dict[int, EventKey], rows: Sequence[EventRow]
    ) -> list[Entry]:
        """The listed entries that are there, in the listed order. Reports every difference."""
        if [(position, entry[:3]) for position, entry in rows] == list(listed.items()):
            return [row.entry for row in rows]
        unplaced = {key: position for position, key in listed.items()}
        placed: dict[int, Entry] = {}
        for position, entry in sorted(rows, key=lambda r: listed.get(r.position) != r.entry[:3]):
            key, expected = entry[:3], listed.get(position)
            if key in unplaced:
                placed[unplaced.pop(key)] = entry
                if key != expected:
                    self._report_event(key, "was moved")
            elif expected is not None and unplaced.pop(expected, None) is not None:
                self._runs.doubt([expected])
                self._report_event(
                    expected, "was changed: it now has another tenant, run or number"
                )
            else:
                self._report_event(
                    key, f"was inserted or moved: commit {number} was not made with it"
                )
        self._runs.doubt(unplaced)
        for tenant, run_id, seq in unplaced:
            self._missing.setdefault((tenant, run_id), []).append(seq)
        if len(self._missing) > 1000:
            self._report_missing()
        return [entry for _, entry in sorted(placed.items())]

    def _follow(self, entry: Entry) -> str:
        if not isinstance(entry.kind, str):  # It was dropped, and only its commit can vouch for it.
            return entry.hash
        computed = self._runs.follow(entry)
        if computed == entry.hash:
            self._payloads.follow(entry)
        return computed

    def _orphans(self, number: int, rows: Sequence[EventRow]) -> None:
        self._report_commit(number, "is missing", [row.entry[:3] for row in rows])
        for row in rows:
            self._follow(row.entry)
        self._hashes = []

    def _lost(self, first: int, last: int) -> None:
        which = f"commit {first} is" if first == last else f"commits {first} to {last} are"
        self._problems.add(None, f"{which} missing, and so are the events that were committed")
        self._hashes = []

    def _stray(self, number: int, commits: Sequence[CommitRow], rows: Sequence[EventRow]) -> None:
        if commits:
            self._problems.add(None, f"commit {number} was inserted or renumbered")
        for _, entry in rows:
            self._report_event(entry[:3], f"was inserted or moved: commit {number} was never made")

    def _report_missing(self) -> None:
        """This is put off, since an event that its commit lacks may turn up in another."""
        for (tenant, run_id), seqs in self._missing.items():
            keys = ((tenant, run_id, seq) for seq in seqs)
            for _, _, first, last in spans(key for key in keys if key not in self._problems):
                verb = "is" if first == last else "are"
                self._problems.add(tenant, f"{_events(run_id, first, last)} {verb} missing")
        self._missing.clear()

    def _report_event(self, key: EventKey, what: str) -> None:
        self._problems.add(key[0], f"event {key[2]} of run {key[1]} {what}", key)

    def _report_commit(self, number: int, what: str, keys: Iterable[EventKey]) -> None:
        """Report a commit's problem, naming those of its events that the viewer may see."""
        named = [_events(*span[1:]) for span in spans(keys) if self._problems.sees(span[0])]
        held = f"; it holds {', '.join(named[:10])}{' and more' * (len(named) > 10)}"
        self._problems.add(None, f"commit {number} {what}{held if named else ''}", number)


def _events(run_id: str, first: int, last: int) -> str:
    which = f"event {first}" if first == last else f"events {first} to {last}"
    return f"{which} of run {run_id}"


def _expanded(listing: str) -> list[EventKey] | None:
    """`None` if it is not a commit's list of members."""
    try:
        found = [
            (str(t), str(r), range(first, last + 1)) for t, r, first, last in json.loads(listing)
        ]
        if sum(len(seqs) for _, _, seqs in found) > _MOST_LISTED:
            return None
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
    return [(tenant, run_id, seq) for tenant, run_id, seqs in found for seq in seqs]


def _by_number(connection: Connection) -> Iterator[tuple[int, list[CommitRow], list[EventRow]]]:
    """Each commit number that either table uses, in order, with its rows from both."""
    columns = ", ".join(CommitRow._fields)
    after = "true"
    for window in windows(connection, "commits", columns, "number", _WINDOW_COMMITS):
        last = window[-1][0]
        yield from _joined(connection, window, f"{after} AND commit_number <= {last}")
        after = f"commit_number > {last}"
    yield from _joined(connection, [], after)


def _joined(
    connection: Connection, window: Sequence[tuple[Any, ...]], condition: str
) -> Iterator[tuple[int, list[CommitRow], list[EventRow]]]:
    commits = deque(
        (number, list(map(CommitRow._make, group))) for number, group in groupby(window, _FIRST)
    )
    query = f"""
        SELECT commit_number, position, {EVENT_COLUMNS} FROM events WHERE {condition}
        UNION ALL
        SELECT commit_number, position, tenant, run_id, seq, 0, NULL, '', hash FROM dropped
        WHERE {condition}
        ORDER BY 1, 2
    """
    for number, group in groupby(streamed(connection, query), _FIRST):
        while commits and commits[0][0] < number:
            yield *commits.popleft(), []
        own = commits.popleft()[1] if commits and commits[0][0] == number else []
        yield number, own, [EventRow(row[1], Entry._make(row[2:])) for row in group]
    for commit in commits:
        yield *commit, []

"""The folder store: a journal for fast commits, in front of a DuckDB database."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn, Self

from attrs import evolve

from affidavit.contracts.labels import Labels
from affidavit.contracts.names import RunKey
from affidavit.contracts.once.table import Holder
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.quotas.rules import Standing
from affidavit.contracts.quotas.tally import Charge
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.events import RunSealed, SessionSignalled
from affidavit.contracts.record.indexes import OPEN_RUNS, SESSION_APPENDS, Index
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import AuditReport
from affidavit.contracts.sessions import Spans
from affidavit.contracts.summaries.listings import (
    Counted,
    Names,
    Selection,
)
from affidavit.contracts.summaries.spending import Spending, SpendingSelection
from affidavit.storage import failures
from affidavit.storage.conditions import Conditions
from affidavit.storage.disk import Disk
from affidavit.storage.entry_lines import entry_lines
from affidavit.storage.index_queries import IndexQueries
from affidavit.storage.local import archive_export, copies, notices
from affidavit.storage.local import erasure as erasing
from affidavit.storage.local.audit import audit
from affidavit.storage.local.blob_store import check_unshared
from affidavit.storage.local.folder import Folder
from affidavit.storage.local.session_lists import FolderLists
from affidavit.storage.local.session_signals import SessionSignals
from affidavit.storage.local.startup import Database, Setup, open_database, open_or_read_only
from affidavit.storage.local.tables import (
    erasures,
    events,
    indexes,
    places,
    quotas,
    runs,
    sessions,
    spending,
    summaries,
)
from affidavit.storage.local.tables import keys as key_rows
from affidavit.storage.local.tables import payloads as payload_rows
from affidavit.storage.local.tables.keys import TailKeys
from affidavit.storage.maintenance import (
    Archived,
    BackupReport,
    Erasure,
    ErasureReport,
    NextSeal,
    SealRange,
)
from affidavit.storage.migrations import runner
from affidavit.storage.notices import Backlog, NoticeProgress, Owed, OwedBatch, Tenants
from affidavit.storage.payload_stores import FolderPayloadStore, Spool
from affidavit.storage.protocols import (
    PayloadStore,
    QuotaListing,
)

JOURNAL_BYTES = 64 << 20
_EVERY_RUN = Selection()
_MOST_UNSAVED_NOTICES = 100
_QUICK_BYTES = 512 << 10
_ROW_BYTES = 256
"""About the most that a row takes beside its content."""


class FolderStore(IndexQueries):
    """A `Store` in one folder, which it keeps locked. `storage.protocols` has its guarantees.

    A commit is appended to the journal. Later, many are flushed into the database at once, and the
    head file notes how far a checkpoint of the database reaches.
    """

    def __init__(
        self,
        setup: Setup,
        database: Database,
        unwritable: Refusal | None,
        unlock: Callable[[], None],
    ) -> None:
        self._setup = setup
        self._folder = folder = setup.folder
        self._quick_bytes = _QUICK_BYTES if folder.disk.quick_appends else 0
        self._unlock: Callable[[], None] | None = unlock
        self._stopped: Refusal | None = None
        self._has_gap: bool | None = None
        self._unsaved_notices = 0
        self._quota_keys: quotas.KeyFilter | None = None
        self._use(database)
        self.unwritable = (
            self._state.problem.refusal(folder.path) if self._state.problem else unwritable
        )

    def _use(self, database: Database) -> None:
        self._connection = database.connection
        self._look_ups = database.look_ups
        self._state = database.state
        self._committer = database.committer
        self._external = database.external
        self._blob_store = database.blob_store
        self._resources = database.resources
        self._has_indexes = database.has_indexes
        self._unflushed = database.unflushed
        self._has_summaries = database.has_summaries
        self._scratch: tuple[summaries.Tables, int, bool] | None = None
        self._tail_changes = indexes.TailChanges()
        appends = partial(self._indexed, SESSION_APPENDS)
        self._sessions = FolderLists(database.look_ups, database.committer.tail, appends)
        self._keys = TailKeys(database.look_ups)
        self._erased_runs = erasures.ErasedRuns(database.look_ups)
        self._signals = SessionSignals(database.look_ups, database.committer.tail, self._indexed)

    @classmethod
    def open(
        cls,
        path: Path,
        *,
        disk: Disk | None = None,
        lock_wait_seconds: float = 5.0,
        journal_bytes: int = JOURNAL_BYTES,
        payload_store: PayloadStore | None = None,
        migrations: Sequence[str] | None = None,
    ) -> Self:
        """Creates the store if there is none, and recovers it if it was not closed."""
        disk = disk or Disk()
        folder = Folder(path.absolute(), disk)
        setup = Setup(folder, migrations or runner.shipped(), journal_bytes, payload_store)
        with failures.refusing(folder.path, failures.write_refusal), ExitStack() as undo:
            unlock = undo.callback(folder.lock(lock_wait_seconds))
            store = cls(setup, *open_or_read_only(setup), unlock)
            undo.pop_all()
            return store

    @staticmethod
    def exists(path: Path) -> bool:
        """Whether there is a store there, or something in its place that `open` would refuse."""
        folder = Folder(path, Disk())
        with failures.refusing(folder.path, failures.read_refusal):
            return path.is_file() or folder.has_store()

    @property
    def unflushed_rows(self) -> int:
        """How many rows are in the journal only."""
        return self._committer.tail_rows

    @property
    def is_busy(self) -> bool:
        return self._committer.is_checkpointing

    @property
    def has_idle_work(self) -> bool:
        return self.unflushed_rows > 0 or self._unsaved_notices > 0

    def do_idle_work(self) -> None:
        self.flush_journal()
        self._save_notices()

    def write_nowait(
        self, entries: Sequence[Entry], payloads: Sequence[tuple[str, Payload]]
    ) -> bool:
        """Writes if that would only copy a little into the system's page cache."""
        rows, size = 1 + len(entries), 0
        for entry in entries:
            size += len(entry.body)
        for tenant, payload in payloads:
            if (length := self._blob_store.inline_bytes_of(tenant, payload)) is None:
                return False
            rows += 1 + length // _ROW_BYTES * 2  # It may be cut into pieces.
            size += length
        size += rows * _ROW_BYTES
        if size > self._quick_bytes or not self._committer.has_room_for(rows, size):
            return False
        self._append(entries, payloads)
        return True

    def write(
        self,
        entries: Sequence[Entry],
        payloads: Sequence[tuple[str, Payload]],
        *,
        sync: bool = False,
    ) -> None:
        self._check_writable()
        self._change(self._committer.check_blocks)
        self._append(entries, payloads)
        self._change(self._committer.keep_up)
        if sync:
            self.sync()

    def _append(self, entries: Sequence[Entry], payloads: Sequence[tuple[str, Payload]]) -> None:
        self._check_writable()
        lines = entry_lines(entries)
        try:
            blobs = self._blob_store.prepare(payloads) if payloads else ()
            if entries or blobs:
                self._committer.append(entries, lines, blobs)
        except BaseException as error:
            self._stop(error)

    def sync(self) -> None:
        self._change(self._committer.sync)

    def flush_journal(self) -> None:
        """Move the commits that are in the journal only into the database."""
        self._change(self._committer.flush_journal)

    def entries(self, tenant: str, run_id: str, *, after_seq: int = 0) -> list[Entry]:
        with self._looking_up():
            stored = events.entries(
                self._look_ups, tenant, run_id, after_seq, self._committer.last_before_tail
            )
        return stored + [
            entry for entry in self._committer.tail.entries(tenant, run_id) if entry.seq > after_seq
        ]

    def has_gap(self) -> bool:
        if self._has_gap is None:  # Our own writes make none, so one scan is enough.
            with self._reading():
                self._has_gap = events.has_gap(self._connection)
        return self._has_gap

    def tenants(self) -> tuple[str, ...]:
        with self._reading():
            return tuple(events.tenants(self._connection))

    def cited_by_open_runs(self, tenant: str) -> tuple[str, ...]:
        with self._reading():
            return tuple(erasing.needed_by_open_runs(self._connection, tenant))

    def session_length(self, tenant: str, session: str) -> int:
        with self._looking_up():
            return self._sessions.length(tenant, session)

    def latest_appends(
        self, tenant: str, session: str, last: int | None, length: int | None
    ) -> tuple[Entry, ...]:
        with self._looking_up():
            return self._sessions.latest(tenant, session, last, length)

    def appends_at(self, tenant: str, session: str, spans: Spans) -> tuple[Entry, ...]:
        with self._looking_up():
            return self._sessions.at(tenant, session, spans)

    def signal_entry(self, tenant: str, signal: SessionSignalled, at_us: int) -> Entry | None:
        self._check_writable()
        with self._looking_up():
            return self._signals.entry_for(tenant, signal, at_us)

    def unreceived_signals(self, tenant: str, session: str) -> tuple[Entry, ...]:
        with self._looking_up():
            return self._signals.unreceived(tenant, session)

    def awaiting_signals(
        self, tenants: tuple[str, ...] | None, session: str | None, now_us: int
    ) -> tuple[RunKey, ...]:
        with self._looking_up():
            return self._signals.awaited(tenants, session, now_us)

    def holders(self, keys: Collection[tuple[str, str]]) -> dict[tuple[str, str], Holder]:
        self._check_writable()
        self._change(self._committer.end_flush)
        with failures.refusing(self._folder.path, failures.query_refusal):
            return self._keys.holders(self._committer.tail.commits, keys)

    def is_restored(self, tenant: str) -> bool:
        head = self._committer.head
        return head is not None and head.is_in_doubt(tenant)

    def reusers(self, tenant: str, key: str) -> tuple[str, ...]:
        with self._reading():
            return key_rows.reusers(self._connection, tenant, key)

    def is_erased(self, tenant: str, run_id: str) -> bool:
        with failures.refusing(self._folder.path, failures.query_refusal):
            return (tenant, run_id) in self._erased_runs

    def queued(self, keys: Collection[RunKey]) -> list[tuple[str, str, str]]:
        with self._reading():
            return sessions.queued(self._connection, keys)

    def quota_state(self) -> tuple[list[tuple[str, Standing]], list[Charge]]:
        with self._reading():
            standing = quotas.standing(self._connection) if self._has_indexes else []
            self._quota_keys = quotas.KeyFilter(self._connection) if standing else None
            return standing, quotas.charges(self._connection) if standing else []

    def quota_use(self, wanted: Sequence[tuple[str, str, int, int]]) -> list[tuple[int, ...]]:
        with failures.refusing(self._folder.path, failures.query_refusal):
            return quotas.used(self._look_ups, wanted)

    def may_have_use(self, quota_id: str, value: str) -> bool:
        return self._quota_keys is None or self._quota_keys.may_have(quota_id, value)

    def run_starts(self, runs: Collection[RunKey]) -> list[Entry]:
        latest = (self._committer.tail.entries(*run) for run in runs)
        found = [entries[0] for entries in latest if entries and entries[0].seq == 1]
        with failures.refusing(self._folder.path, failures.query_refusal):
            return found + quotas.starts(self._look_ups, {*runs} - {each[:2] for each in found})

    def quota_listing(
        self, tenant: str, now_us: int, labels: Labels | None, limit: int
    ) -> tuple[QuotaListing, ...]:
        self._check_writable()  # A store that is only read doesn't keep its tables up to date.
        self.flush_journal()
        return super().quota_listing(tenant, now_us, labels, limit)

    def secret_names(self) -> tuple[str, ...]:
        with self._reading():
            return tuple(events.secret_names(self._connection))

    def entries_of(self, tenant: str, run_ids: Collection[str]) -> dict[str, list[Entry]]:
        """`run_places` says where to look, but only a run's own entries show that it is whole."""
        tail, end = self._committer.tail, self._committer.last_before_tail + 1
        read = partial(events.entries_of, self._look_ups, tenant)
        with self._looking_up():
            place = places.around(self._look_ups, tenant, run_ids if self._has_indexes else ())
            self._blob_store.finder.likely = place.payloads
            stop = min(place.events.stop, end)
            found = read(run_ids, range(place.events.start, stop))
            unended = []
            for run_id, entries in found.items():
                if latest := tail.entries(tenant, run_id):
                    entries += latest
                elif entries and entries[-1].kind != RunSealed.kind:
                    unended.append(run_id)
            for run_id, later in read(unended, range(stop, end)).items():
                found[run_id] += later
            broken = [run_id for run_id, entries in found.items() if not _is_unbroken(entries)]
            for run_id, entries in read(broken, range(end)).items():
                found[run_id] = entries + tail.entries(tenant, run_id)
        return found

    def citing_runs(self, tenant: str, artifact_ids: tuple[str, ...]) -> tuple[str, ...]:
        with self._reading():
            return tuple(events.citing_runs(self._connection, tenant, artifact_ids))

    def run_ids(
        self,
        tenant: str,
        selection: Selection = _EVERY_RUN,
        *,
        running: Collection[str] = (),
        before: str | None = None,
        limit: int | None = None,
    ) -> tuple[str, ...]:
        with self._reading():
            wanted = self._run_filter(tenant, selection, running, with_charges=False)
            return tuple(dict.fromkeys(runs.run_ids(self._look_ups, wanted, before, limit)))

    def count(self, tenant: str, selection: Selection, *, running: Collection[str]) -> Counted:
        with self._reading():
            wanted = self._run_filter(tenant, selection, running, with_charges=True)
            return runs.count(self._look_ups, wanted)

    def _run_filter(
        self, tenant: str, selection: Selection, running: Collection[str], *, with_charges: bool
    ) -> runs.RunFilter:
        tables = self._summaries(with_charges=with_charges)
        return runs.RunFilter(tenant, selection, running, tables, self._indexed(OPEN_RUNS))

    def replay_ids(self, tenant: str, run_id: str) -> tuple[str, ...]:
        with self._reading():
            return tuple(events.replay_ids(self._connection, tenant, run_id))

    def names(self, tenant: str) -> Names:
        with self._reading():
            return runs.names(self._look_ups, self._summaries(with_charges=False), tenant)

    def spending(self, tenant: str, wanted: SpendingSelection) -> Spending:
        with self._reading():
            tables = self._summaries(with_charges=True)
            return spending.spending(self._look_ups, tables, tenant, wanted)

    def payloads(
        self,
        tenant: str,
        refs: Collection[Ref],
        *,
        missing_ok: bool = False,
        mark_erased: bool = False,
    ) -> dict[Ref, bytes]:
        with self._looking_up():
            return self._blob_store.read(
                tenant, refs, missing_ok=missing_ok, mark_erased=mark_erased
            )

    @property
    def defers_payloads(self) -> bool:
        return isinstance(self._external, Spool)

    def deliver_payloads(self, tenant: str) -> None:
        if isinstance(self._external, Spool):
            with self._looking_up():
                self._external.drain(tenant)

    def has_dropped(self, tenant: str, run_id: str) -> bool:
        with self._looking_up():
            return bool(self._state.dropped) and erasures.is_dropped(self._look_ups, tenant, run_id)

    def begin_notices(self, tenants: Tenants) -> None:
        self._check_writable()
        with self._looking_up():
            self._unsaved_notices += self._notices.begin(tenants, self._committer.last_position)
        self._save_notices()

    def owed_notices(self, tenants: Tenants, now_us: int) -> OwedBatch:
        with self._looking_up():
            new = notices.untried(self._look_ups, self._committer, self._notices.of(tenants))
        if not new:
            self._notices.advance(tenants, self._committer.last_position)
        return self._notices.batch(tenants, new, now_us)

    def settle_notice(self, tenants: Tenants, owed: Owed, failed_us: int | None) -> None:
        self._check_writable()
        with self._looking_up():
            self._notices.settle(tenants, owed, failed_us)
        self._unsaved_notices += 1
        is_first_failure = failed_us is not None and not owed.failures
        if is_first_failure or self._unsaved_notices >= _MOST_UNSAVED_NOTICES:
            self._save_notices()

    @cached_property
    def _notices(self) -> NoticeProgress:
        return notices.saved_progress(self._folder)

    def _save_notices(self) -> None:
        if self._unsaved_notices:
            self._change(partial(notices.save_progress, self._folder, self._notices))
            self._unsaved_notices = 0

    def next_seal(self, tenant: str, after: int) -> NextSeal:
        with self._reading():
            return archive_export.next_seal(self._connection, self._state.store_id, tenant, after)

    def export_sealed(
        self, tenant: str, earlier: SealRange | None, claimed: SealRange | None, scratch: Path
    ) -> SealRange:
        self._check_writable()
        self.flush_journal()
        with failures.side_work("archive.io", "Runs could not be copied for the archive"):
            runs = archive_export.SealedRuns(self._connection, self._external, tenant)
            return archive_export.export(runs, self._state.store_id, earlier, claimed, scratch)

    def larger_than(
        self, tenant: str, refs: tuple[Ref, ...], size_bytes: int
    ) -> tuple[tuple[Ref, int], ...]:
        with self._reading():
            return tuple(
                payload_rows.larger_than(self._connection, tenant, set(refs), size_bytes).items()
            )

    def note_archive(
        self, tenant: str, location: str, span: SealRange, at_us: int
    ) -> tuple[str, ...]:
        with self._reading():
            note = erasures.next_note(self._connection, tenant, location, span, at_us)
            erased = erasures.erased_in(self._connection, tenant, span)
        if note:
            self.write([note], [], sync=True)
            self.flush_journal()
        return erased

    def erase(self, erasure: Erasure, *, running: Collection[str] = ()) -> ErasureReport:
        """Until the new database is whole, a failure changes nothing and stops nothing."""
        self._check_writable()
        self.flush_journal()
        folder, connection, external = self._folder, self._connection, self._external
        tenant, scope = erasure.tenant, erasure.scope
        with self._looking_up():
            backlog = self._notices.backlog(tenant) if isinstance(scope, Archived) else Backlog()
        with (
            failures.side_work("erasure.io", "Nothing was erased"),
            erasing.planned(connection, tenant, scope, running, backlog) as report,
        ):
            if erasing.is_wrong_payload_store(connection, external, tenant):
                raise erasing.wrong_payload_store(tenant)
            if not erasing.changes_anything(connection, report):
                erasing.sweep(connection, external, tenant)
                return report
            if isinstance(given := self._setup.payload_store, FolderPayloadStore):
                check_unshared(folder, given, tenant, erasing.refs_to_delete(connection))
            erasing.begin(folder, external, tenant)
            erasing.write_draft(folder, connection, self._committer.tip, erasure, report)
        self._change(self._take_draft)
        return report

    def _take_draft(self) -> None:
        """Opening again does the rest, just as it would after a crash."""
        self._committer.renew_journal()
        self._resources.close()
        erasing.swap(self._folder)
        self._use(open_database(self._setup))

    def backup(self, target: Path) -> BackupReport:
        if self._state.problem:
            self._check_writable()
        self.flush_journal()
        self._save_notices()
        head = copies.backup_head(self._state.store_id, self._committer.tip)
        with failures.side_work("backup.io", f"No backup was made in {target}"):
            copies.back_up(
                self._folder, self._connection, self._external, head, target, self._unflushed
            )
        return BackupReport(target, head.anchor)

    def backed_up(self, tenant: str, run_ids: Collection[str]) -> dict[str, int]:
        head = self._committer.head
        if head is None or not (head.backup and head.is_in_doubt(tenant)):
            return {}
        with self._looking_up():
            return events.counts_up_to(self._look_ups, tenant, run_ids, head.backup)

    def confirm_restore(self, tenant: str, by: str) -> bool:
        self._check_writable()
        self.flush_journal()
        head = self._committer.head
        if head is None or not head.is_in_doubt(tenant):
            return False
        confirmed = evolve(head, confirmed_by={**(head.confirmed_by or {}), tenant: by})
        self._change(partial(self._committer.put_head, confirmed))
        return True

    def copy_events(self, tenant: str, scratch: Path) -> None:
        self.flush_journal()
        with failures.side_work("sql.io", "The events could not be copied for the query"):
            copies.copy_events(self._connection, tenant, scratch)

    def audit(self, tenant: str | None, anchor: str | None = None) -> AuditReport:
        with self._reading():
            state = evolve(self._state, tip=self._committer.tip, head=self._committer.head)
            saved = self._folder.saved_head()
            return audit(
                self._connection,
                self._blob_store,
                state,
                saved,
                tenant,
                anchor,
                has_indexes=self._has_indexes,
            )

    def close(self) -> None:
        """Releases everything even if it raises. A store that has stopped is left as it is."""
        try:
            if not self._stopped:
                self._change(self._committer.finish)
                self._save_notices()
        finally:
            self._stopped = self._stopped or Refusal(
                "runtime.closed", f"The store {self._folder.path} is closed. Open it again."
            )
            with suppress(*failures.FAULTS):
                self._resources.close()
            unlock, self._unlock = self._unlock, None
            if unlock:
                with suppress(OSError):
                    unlock()

    def _check_writable(self) -> None:
        if refusal := self._stopped or self.unwritable:
            _raise_anew(refusal)

    def _reading(self) -> AbstractContextManager[None]:
        """For a query of the database alone, which must first be given every commit."""
        self.flush_journal()
        return self._looking_up()

    def _looking_up(self) -> AbstractContextManager[None]:
        """For a query that adds the journal's tail by itself. Syncs, so all it reads is durable."""
        self.sync()
        return failures.refusing(self._folder.path, failures.query_refusal)

    def _rows(self, query: str, where: Conditions) -> list[Any]:
        with self._looking_up():
            return self._look_ups.execute(query, where.values).fetchall()

    def _indexed(self, index: Index[Any], wanted: Callable[[Any], bool] | None = None) -> str:
        """As of the last commit, for `_look_ups`. It begins no flush."""
        committer = self._committer
        self._change(committer.end_flush)
        tail, after = committer.tail.commits, committer.tip.events
        with self._looking_up():
            if self._has_indexes:
                changes = self._tail_changes.of(self._look_ups, index, tail, after)
            else:
                changes = indexes.from_scratch(self._look_ups, index)
        return changes.as_sql(with_table=self._has_indexes, wanted=wanted)

    def _amount(self, text: str) -> str:
        return f"coalesce(try_cast({text} AS HUGEINT), 0)"

    def _standing(self) -> list[tuple[str, Standing]]:
        """The table is never behind, since every change of a quota is flushed at once."""
        with self._looking_up():
            return quotas.standing(self._look_ups)

    def _use_in(
        self, where: Conditions, quota_id: str, period_us: tuple[int, int], value: str | None
    ) -> str:
        return quotas.use_in(where, quota_id, period_us, value)

    def _last_position(self) -> int:
        return self._committer.last_position

    def _summaries(self, *, with_charges: bool) -> summaries.Tables:
        """For `_look_ups`, after a flush. A store that can't keep them has them in memory."""
        if self._has_summaries:
            return summaries.STORED
        end, made = self._committer.tip.events, self._scratch
        if made is None or made[1] != end or with_charges > made[2]:
            self._scratch = None
            tables = summaries.from_scratch(self._look_ups, with_charges=with_charges)
            made = self._scratch = tables, end, with_charges
        return made[0]

    def _change(self, action: Callable[[], None]) -> None:
        if self._stopped:
            _raise_anew(self._stopped)
        try:
            action()
        except BaseException as error:
            self._stop(error)

    def _stop(self, error: BaseException) -> NoReturn:
        self._stopped = failures.write_refusal(self._folder.path, error)
        if isinstance(error, failures.FAULTS):
            raise self._stopped from error
        raise error


def _is_unbroken(entries: Sequence[Entry]) -> bool:
    return bool(entries) and all(entry.seq == seq for seq, entry in enumerate(entries, 1))


def _raise_anew(refusal: Refusal) -> NoReturn:
    """Raising one exception again and again would grow its traceback without end."""
    raise Refusal(refusal.code, refusal.message)

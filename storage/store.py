"""The store: one folder that holds the record of every run."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn, Self

from attrs import evolve

from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import AuditReport
from affidavit.storage import failures
from affidavit.storage.audit.report import audit
from affidavit.storage.committing import Committer
from affidavit.storage.disk import Connection, Disk
from affidavit.storage.fitness import Survey, survey
from affidavit.storage.folder import Folder
from affidavit.storage.journal.frames import entry_lines
from affidavit.storage.migrations import runner
from affidavit.storage.payloads.custody import LARGEST_INLINE_BYTES, Custody
from affidavit.storage.payloads.files import PayloadFiles
from affidavit.storage.payloads.protocol import PayloadStore
from affidavit.storage.tables import event_rows

JOURNAL_BYTES = 32 << 20


class Store:
    """Calls block and must come one at a time, from any thread.

    A failed write, sync or fold stops the store: what reached the disk is then unknown, so every
    later call is refused, and the next open recovers.
    """

    def __init__(
        self,
        folder: Folder,
        connection: Connection,
        found: Survey,
        committer: Committer,
        custody: Custody,
        resources: ExitStack,
    ) -> None:
        self._folder = folder
        self._connection = connection
        self._found = found
        self._committer = committer
        self._custody = custody
        self._resources = resources
        self._stopped: Refusal | None = None
        self.unfit = found.unfit.refusal(folder.path) if found.unfit else None
        """Set if the record may have lost something. `write` raises it."""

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
        migrations = migrations or runner.shipped()
        with _refusing(folder, failures.write_refusal), ExitStack() as resources:
            resources.callback(folder.lock(lock_wait_seconds))
            connection = folder.connect(migrations)
            resources.callback(disk.disconnect, connection)
            with _refusing(folder, failures.read_refusal):
                version = runner.checked_version(folder.path, connection, migrations)
                found = survey(folder, connection)
            committer = Committer(folder, connection, found, journal_bytes)
            resources.callback(committer.release)
            if not found.unfit:
                runner.migrate(disk, connection, migrations, version)
                if found.head is None:
                    committer.save_head(journal=False)
                elif disk.exists(folder.journal):
                    committer.retire_journal()
            if payload_store is None:
                files = PayloadFiles(folder.payloads, disk)
                custody = Custody(connection, files, LARGEST_INLINE_BYTES)
            else:
                custody = Custody(connection, payload_store, 0)
            return cls(folder, connection, found, committer, custody, resources.pop_all())

    @staticmethod
    def exists(path: Path) -> bool:
        """Whether opening would find something there, be it only something to refuse."""
        folder = Folder(path, Disk())
        with _refusing(folder, failures.read_refusal):
            return path.is_file() or folder.has_store()

    @property
    def unfolded(self) -> int:
        """How many rows are in the journal only."""
        return self._committer.unfolded_rows

    def write(
        self, entries: Sequence[Entry], payloads: Sequence[tuple[str, Payload]], *, sync: bool
    ) -> None:
        """One commit. On return it outlives the process, and with `sync` the machine."""
        if refusal := self._stopped or self.unfit:
            _raise_anew(refusal)
        lines = entry_lines(entries)
        try:
            blobs = self._custody.take(payloads)
            if entries or blobs:
                self._committer.append(entries, lines, blobs)
            if sync:
                self._committer.sync()
        except BaseException as error:
            self._stop(error)

    def sync(self) -> None:
        self._change(self._committer.sync)

    def fold(self) -> None:
        self._change(self._committer.fold)

    def entries(self, tenant: str, run_id: str, *, after_seq: int = 0) -> list[Entry]:
        with self._reading():
            return event_rows.entries(self._connection, tenant, run_id, after_seq)

    def tenant_of(self, run_id: str) -> str | None:
        with self._reading():
            return event_rows.tenant_of(self._connection, run_id)

    def entries_of(self, tenant: str, run_ids: Collection[str]) -> dict[str, list[Entry]]:
        """In the order asked for. An unknown run has an empty list."""
        with self._reading():
            return event_rows.entries_of(self._connection, tenant, run_ids)

    def citing_runs(self, tenant: str, artifact_id: str) -> list[str]:
        """The runs that cite an artifact, oldest citation first and without replays."""
        with self._reading():
            return event_rows.citing_runs(self._connection, tenant, artifact_id)

    def run_ids(
        self,
        tenant: str,
        *,
        statuses: Collection[str] = (),
        running: Collection[str] = (),
        flow: str | None = None,
        modes: Collection[str] = (),
        prefix: str = "",
        before: str | None = None,
        limit: int | None = None,
    ) -> list[str]:
        """Newest first, and without replays unless `modes` names them.

        A run that is neither paused nor sealed is `running` if it is in `running`, and otherwise
        `interrupted`.
        """
        wanted = event_rows.RunFilter(tenant, statuses, running, flow, modes, prefix)
        with self._reading():
            end = self._committer.tip.events
            return event_rows.run_ids(self._connection, wanted, end, before, limit)

    def payloads(
        self, tenant: str, refs: Collection[Ref], *, missing_ok: bool = False
    ) -> dict[Ref, bytes]:
        """Each checked against its hash. `missing_ok` leaves out the missing and the corrupt."""
        with self._reading():
            return self._custody.read(tenant, refs, missing_ok=missing_ok)

    def audit(self, tenant: str | None, anchor: str | None = None) -> AuditReport:
        """Checks the whole store. With a tenant, it counts and names only that tenant's rows."""
        with self._reading():
            state = evolve(self._found, tip=self._committer.tip, head=self._committer.head)
            saved = self._folder.saved_head()
            return audit(self._connection, self._custody, state, saved, tenant, anchor)

    def hold(self, tenant: str, run_id: str) -> Callable[[], None]:
        """Marks a run as still executing, past `close`, until the result is called.

        It works on a store that has stopped, whose writes may be executing too.
        """
        with _refusing(self._folder, failures.write_refusal):
            return self._folder.disk.hold(self._folder.hold_file(tenant, run_id))

    def is_held(self, tenant: str, run_id: str) -> bool:
        with _refusing(self._folder, failures.read_refusal):
            return self._folder.disk.is_held(self._folder.hold_file(tenant, run_id))

    def close(self) -> None:
        """Releases everything even if it raises. A store that has stopped is left as it is."""
        try:
            if not self._stopped:
                self._change(self._committer.finish)
        finally:
            self._stopped = self._stopped or Refusal(
                "runtime.closed", f"The store {self._folder.path} is closed. Open it again."
            )
            with suppress(*failures.FAULTS):
                self._resources.close()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        self.fold()
        with _refusing(self._folder, failures.read_refusal):
            yield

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


@contextmanager
def _refusing(folder: Folder, explain: Callable[[Path, BaseException], Refusal]) -> Iterator[None]:
    try:
        yield
    except failures.FAULTS as error:
        raise explain(folder.path, error) from error


def _raise_anew(refusal: Refusal) -> NoReturn:
    """Raising one exception again and again would grow its traceback without end."""
    raise Refusal(refusal.code, refusal.message)

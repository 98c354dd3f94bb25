"""Audit, backup and users' SQL, which the folder store's code does on a mirror."""

from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

from attrs import evolve

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import AuditReport
from affidavit.storage.audits import AuditProblems, TooMany
from affidavit.storage.failures import side_work
from affidavit.storage.local import copies
from affidavit.storage.local.audit import audit
from affidavit.storage.local.blob_store import BlobStore
from affidavit.storage.local.integrity import IntegrityProblem, StoreState, check_integrity
from affidavit.storage.local.journal import JournalTail
from affidavit.storage.local.moving import Contents
from affidavit.storage.maintenance import BackupReport
from affidavit.storage.payload_stores import Spool, kind_of
from affidavit.storage.postgres import folder_tables, index_audit, mirror, summary_audit
from affidavit.storage.postgres.committer import Committer
from affidavit.storage.postgres.follower import Follower, folder_head
from affidavit.storage.postgres.link import Link
from affidavit.storage.postgres.mirror import Mirror, is_erased_since, mirrored
from affidavit.storage.protocols import PayloadStore

_CONFIRM = """
    UPDATE affidavit.head SET confirmed_by = jsonb_build_object($1::text, $2::text) || confirmed_by
    WHERE behind IS NULL AND moved_to IS NULL RETURNING affidavit.be_durable()
"""


class PostgresMaintenance:
    """A part of a store's `Maintenance`."""

    unwritable: Refusal | None
    _link: Link
    _follower: Follower
    _committer: Committer

    def audit(self, tenant: str | None, anchor: str | None = None) -> AuditReport:
        while True:
            with (
                side_work("audit.io", "The store could not be copied for its audit"),
                mirrored(self._link, with_files=True) as copy,
            ):
                report = self._audit(copy, tenant, anchor)
                # An erasure may have deleted blobs, or added to the tables that were read later.
                if report.ok or not is_erased_since(self._link, copy.head):
                    return report

    def _audit(self, copy: Mirror, tenant: str | None, anchor: str | None) -> AuditReport:
        connection, state = copy.connection, _state(copy)
        if what := self._why_behind(copy):
            state = evolve(state, problem=IntegrityProblem("store.behind", what))
        blobs = BlobStore(connection, JournalTail(()), self._external_of(copy), 0)
        report = audit(connection, blobs, state, state.head, tenant, anchor, has_indexes=False)
        if not report.ok:
            return report
        problems = AuditProblems(tenant)
        with suppress(TooMany):
            changed = index_audit.misindexed(self._link, copy)
            for owner, table in changed + summary_audit.missummed(self._link, copy):
                problems.add(owner, f"the index {table} was changed")
        return evolve(report, ok=not problems, problems=tuple(problems.listed()))

    def _why_behind(self, copy: Mirror) -> str | None:
        """This host may know before the database does."""
        number, its_hash = self._follower.seen
        query = "SELECT 1 FROM affidavit.commits WHERE number = $1 AND hash = $2"
        has_seen = number is None or self._link.rows(query, number, its_hash)
        return copy.head["behind"] or (None if has_seen else f"it no longer has commit {number}")

    def _external_of(self, copy: Mirror) -> PayloadStore:
        if (external := self._committer.external) is None:
            return copy.files
        return Spool(external, copy.files, kind_of(external))

    def backup(self, target: Path) -> BackupReport:
        """A store that is behind isn't refused: the backup doubts all that it may have lost."""
        while True:
            with side_work("backup.io", f"No backup was made in {target}"), self._whole() as copy:
                if problem := _state(copy).problem:
                    message = f"No backup was made of {self._link.address}, since {problem.what}."
                    raise Refusal("store.damaged", f"{message} Audit it.")
                head = copies.backup_head(copy.head["store"], copy.tip)
                made = self._contents(copy)
                try:
                    copies.back_up(made.folder, made.connection, made.external, head, target)
                except Refusal as refusal:
                    if refusal.code == "payload.missing" and is_erased_since(self._link, copy.head):
                        continue
                    raise
                return BackupReport(target, head.anchor)

    def _whole(self) -> AbstractContextManager[Mirror]:
        quotas = partial(folder_tables.copy_quotas, self._link)
        return mirrored(self._link, with_files=True, with_head=quotas)

    def _contents(self, copy: Mirror) -> Contents:
        folder_tables.fill(self._link, copy)
        folder_tables.copy_notices(self._link, copy)
        head = folder_head(copy.head)
        return Contents(copy.folder, copy.connection, head, self._external_of(copy))

    def confirm_restore(self, tenant: str, by: str) -> bool:
        follower = self._follower
        follower.follow()
        is_in_doubt = folder_head(follower.head).is_in_doubt(tenant)
        if is_in_doubt and not (self.unwritable or follower.problem):
            self._link.rows(_CONFIRM, tenant, by)
            follower.follow()
        if problem := self.unwritable or follower.problem:
            raise Refusal(problem.code, problem.message)
        return is_in_doubt

    def copy_events(self, tenant: str, scratch: Path) -> None:
        with (
            side_work("sql.io", "The events could not be copied for the query"),
            mirror.scratch_events() as connection,
        ):
            mirror.copy_events(self._link, tenant, connection)
            copies.copy_events(connection, tenant, scratch)


def _state(copy: Mirror) -> StoreState:
    state = check_integrity(copy.folder, copy.connection, folder_head(copy.head))
    if state.problem or state.tip == copy.tip:
        return state
    what = "its rows don't end where its table `head` says"
    return evolve(state, problem=IntegrityProblem("store.damaged", what, in_rows=True))

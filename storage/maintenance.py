"""The requests and reports of erasure, archiving, backup, moves and SQL queries."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from attrs import frozen

from affidavit.contracts.labels import Labels

ERASURE_CHAIN = "~erasures"
"""The run id of a tenant's events of erasure and archiving. No run's id can hold a `~`."""
ERASED_KIND = "store.erased"


@frozen
class OneRun:
    run_id: str
    may_be_dropped: bool = False
    """Accept a run that the store has dropped, because the erasure goes on to an archive."""


@frozen
class OneSession:
    session: str


@frozen
class WithLabels:
    labels: Labels
    """At least one. A run is meant if it has them all."""


@frozen
class SealedBefore:
    at_us: int


@frozen
class EveryRun:
    pass


@frozen
class Archived:
    """Runs to drop, events and all, since an archive has just been checked to hold them."""

    location: str
    last_hashes: tuple[str, ...]
    """The hash of each run's last event, which identifies the run and all that it did."""
    sealed_before_us: int


ErasureScope: TypeAlias = OneRun | OneSession | WithLabels | SealedBefore | EveryRun
"""What a person can ask to have erased."""


@frozen
class Erasure:
    tenant: str
    scope: ErasureScope | Archived
    by: str
    at_us: int


@frozen
class LeftRun:
    """A run that an erasure was asked for, and left whole."""

    run_id: str
    is_open: bool
    held_by: tuple[str, ...]
    """The open runs that cite it or have read its items, and its replays that are running."""


@frozen
class ErasureReport:
    runs: tuple[str, ...]
    """The runs and replays that this erased: the store's, oldest first, then the archive's."""
    payloads: int
    """How many payloads gave way to tombstones."""
    bytes: int
    """The size of all that was removed, with repeated content counted once."""
    shared: int
    """Payloads of the chosen runs that stay, because a run that is kept needs their bytes."""
    left_open: int
    """Runs that were passed over because they are open, being replayed or cited by an open run."""
    archives: tuple[str, ...] = ()
    """The archives that still have copies of the chosen runs, or may have and can't be read."""
    left: tuple[LeftRun, ...] = ()
    """Oldest first. Erase again once they, and the runs that hold them, have ended."""

    @property
    def complete(self) -> bool:
        """Whether no run that was asked for is left, in the store or in an archive."""
        return not (self.left or self.archives)


def combined(reports: Sequence[ErasureReport]) -> ErasureReport:
    """Add up the reports of one erasure in several places. Each copy of a payload counts."""
    return ErasureReport(
        runs=tuple(dict.fromkeys(run_id for report in reports for run_id in report.runs)),
        payloads=sum(report.payloads for report in reports),
        bytes=sum(report.bytes for report in reports),
        shared=sum(report.shared for report in reports),
        left_open=sum(report.left_open for report in reports),
        left=tuple(run for report in reports for run in report.left),
    )


@frozen
class BackupReport:
    path: Path
    head: str
    """An anchor for audits of the copy, and of the store."""


@frozen
class MoveReport:
    store: str
    """Where it is now, with no password."""
    head: str
    """The anchor of the last commit that was moved."""


@frozen
class ArchiveReport:
    location: str
    runs: int
    """How many this added, replays and judgments among them."""
    batches: int
    head: str | None
    """An anchor for audits of the archive, once it has anything from this store."""
    dropped: int
    spared: int
    """Archived runs that were not dropped, because a run that stays or a notice needs them."""


@frozen
class QueryResult:
    columns: tuple[str, ...]
    rows: tuple[tuple[Any, ...], ...]


@frozen
class SealRange:
    """The runs sealed past position `after`, up to and including `last`, all on one UTC `day`."""

    after: int
    last: int
    day: str
    commit: int
    commit_hash: str
    """The commit that holds `last`. It tells this store from a restored copy that has diverged."""


@frozen
class NextSeal:
    store_id: str
    position: int | None
    """`None` if no run was sealed past the position that was asked about."""
    sealed_us: int

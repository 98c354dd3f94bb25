"""What the store actor needs of a store, and what every implementation must guarantee.

`storage.local` implements it for a folder, and `storage.postgres` for a database. The methods of a
`Store` block unless they say otherwise, are called one at a time from any thread, and fail with a
`Refusal`. Whatever they read is durable, and includes every earlier write.

A position counts the store's events, of all runs and tenants, in the order of their commits.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

from attrs import frozen

from affidavit.contracts.labels import Labels
from affidavit.contracts.names import RunKey
from affidavit.contracts.once.table import Holder
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.quotas.rules import Standing
from affidavit.contracts.quotas.tally import Charge
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.events import QuotaSet, SessionSignalled
from affidavit.contracts.record.requests import (
    Cancellation,
    LateReceipt,
    Reminder,
    Response,
    Signal,
)
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import AuditReport
from affidavit.contracts.sessions import Spans
from affidavit.contracts.summaries.listings import (
    Counted,
    DueRun,
    DueSelection,
    Names,
    RequestSelection,
    RunnableRun,
    Selection,
)
from affidavit.contracts.summaries.spending import Spending, SpendingSelection
from affidavit.contracts.values.placeholders import withheld_bytes
from affidavit.storage.maintenance import BackupReport, Erasure, ErasureReport, NextSeal, SealRange
from affidavit.storage.notices import Owed, OwedBatch, Tenants

ERASED = withheld_bytes("erased")
"""What a store gives in place of a payload that was erased."""


class Log(Protocol):
    """Adding to the record of runs, and reading it back.

    Once a write or a sync has failed, no one knows what reached the disk, so every later call must
    be refused until the store is opened again.
    """

    unwritable: Refusal | None
    """If set, every write is refused with it: the store is read-only, or may have lost a commit."""

    def write(self, entries: Sequence[Entry], payloads: Sequence[tuple[str, Payload]]) -> None:
        """Add one commit, which may span runs and tenants. Each payload comes with its tenant.

        On return it survives the death of this process. A crash keeps all of a commit or none of
        it, and never keeps one without those before it.
        """

    def write_nowait(
        self, entries: Sequence[Entry], payloads: Sequence[tuple[str, Payload]]
    ) -> bool:
        """As `write`, if that needs no waiting. Otherwise false, with nothing done."""

    def sync(self) -> None:
        """On return, every commit so far survives the death of the machine."""

    def entries(self, tenant: str, run_id: str, *, after_seq: int = 0) -> list[Entry]:
        """A run's entries after `after_seq`, in order and exactly as they are stored."""

    def payloads(
        self, tenant: str, refs: Collection[Ref], *, missing_ok: bool, mark_erased: bool
    ) -> Mapping[Ref, bytes]:
        """Each checked against its hash, or `ERASED`. One that is missing or corrupt is refused.

        With `missing_ok` those are left out instead, and so are the erased unless `mark_erased`.
        """

    @property
    def defers_payloads(self) -> bool:
        """Whether a written payload may still be waiting for its `PayloadStore`. Doesn't block."""

    def deliver_payloads(self, tenant: str) -> None:
        """Return once none of the tenant's payloads is waiting. A refusal must lose none."""

    @property
    def is_busy(self) -> bool:
        """Whether it is doing long work of its own, which uses the disk. Doesn't block.

        Writing and reading runs and payloads go on meanwhile. Other calls may wait for its end.
        """

    @property
    def has_idle_work(self) -> bool:
        """Whether `do_idle_work` has anything to do. Doesn't block."""

    def do_idle_work(self) -> None:
        """Do what was put off to keep writes fast. No guarantee may depend on its being called."""


class Queries(Protocol):
    """Questions about the record. None changes it, and one with a tenant sees no other's runs."""

    def entries_of(self, tenant: str, run_ids: Collection[str]) -> Mapping[str, Sequence[Entry]]:
        """All entries of each run, in order. An unknown run has none."""

    def has_dropped(self, tenant: str, run_id: str) -> bool:
        """Whether the run was dropped for an archive. It must stay true, so no id is used twice."""

    def has_gap(self) -> bool:
        """Whether some run lacks an event before its last, so that others may have lost theirs."""

    def backed_up(self, tenant: str, run_ids: Collection[str]) -> Mapping[str, int]:
        """How many entries each run had in the backup that this store was restored from.

        Empty if it wasn't restored, or once `confirm_restore` has been called for the tenant.
        """

    def run_ids(
        self,
        tenant: str,
        selection: Selection,
        *,
        running: Collection[str],
        before: str | None,
        limit: int | None,
    ) -> tuple[str, ...]:
        """The selected runs that started before the run `before`, newest first.

        One that is neither paused nor sealed is interrupted, unless it is among `running`.
        """

    def count(self, tenant: str, selection: Selection, *, running: Collection[str]) -> Counted:
        """The runs that `run_ids` gives, by when they started, with all that they have spent."""

    def unpaused_runs(self) -> tuple[RunKey, ...]:
        """The runs of every tenant that are neither paused nor sealed, from `OPEN_RUNS`."""

    def due_runs(
        self, wanted: DueSelection, after: tuple[int, int], limit: int
    ) -> tuple[int, tuple[DueRun, ...]]:
        """The store's last position, and from `OPEN_RUNS` the next runs that have a due time.

        They are in order, follow the due time and position `after`, and may not be due yet.
        """

    def runnable_runs(
        self, tenants: tuple[str, ...] | None, flows: tuple[str, ...], seen_position: int
    ) -> tuple[int, tuple[RunnableRun, ...]]:
        """The store's last position, and the `runnable` rows of `OPEN_RUNS` in order of `started`.

        It leaves out `UNWOKEN_MODES`, and paused runs that haven't changed since `seen_position`.
        """

    def open_requests(
        self, tenant: str, wanted: RequestSelection, limit: int, offset: int
    ) -> tuple[tuple[int, str, str], ...]:
        """The position, run and id of each, from `OPEN_REQUESTS`, oldest first. No replay's."""

    def request_count(self, tenant: str, wanted: RequestSelection) -> int:
        """How many `open_requests` would give with no limit."""

    def replay_ids(self, tenant: str, run_id: str) -> tuple[str, ...]:
        """The run's replays, newest first."""

    def names(self, tenant: str) -> Names:
        """The flows and label keys of the tenant's runs in any mode, and perhaps dropped ones'."""

    def spending(self, tenant: str, wanted: SpendingSelection) -> Spending:
        """The sums of what `charged` makes of every run's entries, open runs' too.

        Groups that cost the same go by tokens, calls and then key, but runs go newest first.
        It is refused if an event in the period can't be read.
        """

    def citing_runs(self, tenant: str, artifact_ids: tuple[str, ...]) -> tuple[str, ...]:
        """The runs that cite any of the artifacts, oldest citation first and without replays."""

    def cited_by_open_runs(self, tenant: str) -> tuple[str, ...]:
        """The runs whose artifacts or items an open run cites or has read. No erasure takes one."""

    def session_length(self, tenant: str, session: str) -> int:
        """How many appends the session has had, the erased and dropped among them."""

    def latest_appends(
        self, tenant: str, session: str, last: int | None, length: int | None
    ) -> tuple[Entry, ...]:
        """The `session.appended` entries that a new read takes, as `sessions.latest` picks them.

        Those of erased and dropped runs are skipped. Any other that is missing is refused. With
        `length`, it is the read that would have been made when the session had so many appends.
        """

    def appends_at(self, tenant: str, session: str, spans: Spans) -> tuple[Entry, ...]:
        """The same for these numbers, in order. It gives fewer if any is erased or missing."""

    def signal_entry(self, tenant: str, signal: SessionSignalled, at_us: int) -> Entry | None:
        """What to commit for a signal to a session, or `None` if one of that id ever was."""

    def unreceived_signals(self, tenant: str, session: str) -> tuple[Entry, ...]:
        """The session's `session.signalled` entries, oldest first, less the received and erased."""

    def awaiting_signals(
        self, tenants: tuple[str, ...] | None, session: str | None, now_us: int
    ) -> tuple[RunKey, ...]:
        """The paused runs, not yet due, that wait for such a signal sent since they last queued."""

    def unblocked_runs(self, tenants: tuple[str, ...] | None, now_us: int) -> tuple[RunKey, ...]:
        """The runs, paused or not, that aren't due and wait for a key that is no longer busy."""

    def queued(self, keys: Collection[RunKey]) -> Sequence[tuple[str, str, str]]:
        """The tenant, id and session of those that have a `session.queued`, by their last one."""

    def larger_than(
        self, tenant: str, refs: tuple[Ref, ...], size_bytes: int
    ) -> tuple[tuple[Ref, int], ...]:
        """Those of the payloads that are larger than this, with their sizes. None may be read."""

    def tenants(self) -> tuple[str, ...]:
        """All that have an event, in alphabetical order."""

    def secret_names(self) -> tuple[str, ...]:
        """The name of every secret that a run has used, even one that was dropped since."""


class Maintenance(Protocol):
    """Audit, erasure, backup and archiving. A crash in any of them must lose no commit."""

    def audit(self, tenant: str | None, anchor: str | None) -> AuditReport:
        """Check every commit, event and payload against its hash, and the chain against `anchor`.

        With a tenant it still checks all of them, but counts and names only that tenant's.
        """

    def erase(self, erasure: Erasure, *, running: Collection[str]) -> ErasureReport:
        """Remove for good the payloads that only the chosen runs need, and record that as a commit.

        Open runs are left whole, as are those that they cite and those that `running` replays.
        No run is dropped while it may be owed a notice.
        After a crash, either nothing was erased or the next open finishes the work.
        """

    def backup(self, target: Path) -> BackupReport:
        """Make a folder store with all of this one, payloads too. It appears whole or not at all.

        A store that may have lost commits must refuse, since the copy would hide that.
        """

    def confirm_restore(self, tenant: str, by: str) -> bool:
        """Record durably that `by` says no call was sent after the backup was taken.

        An empty `tenant` stands for all. False if there was nothing to confirm.
        """

    def copy_events(self, tenant: str, scratch: Path) -> None:
        """Put the tenant's events in an empty folder for `run_query`, with no trace of others'."""

    def next_seal(self, tenant: str, after: int) -> NextSeal:
        """Where and when the tenant first sealed a run past position `after`."""

    def export_sealed(
        self, tenant: str, earlier: SealRange | None, claimed: SealRange | None, scratch: Path
    ) -> SealRange:
        """Write the next runs sealed after `earlier` into an empty folder, as an archive's batch.

        If an earlier try has `claimed` a range, it must be exactly those runs. A range that isn't
        from this store's chain of commits is refused. With no runs, the range given is empty.
        """

    def note_archive(
        self, tenant: str, location: str, span: SealRange, at_us: int
    ) -> tuple[str, ...]:
        """Record durably that the range's runs may be in that archive, for later erasures to name.

        Gives the ids of the range's runs that are erased already.
        """


class Notices(Protocol):
    """Which events are owed a notice, by the rules of `NoticeProgress`."""

    def begin_notices(self, tenants: Tenants) -> None:
        """Record durably that the tenants' events are owed from now on, unless they are already."""

    def owed_notices(self, tenants: Tenants, now_us: int) -> OwedBatch:
        """The next to try. Each must be settled, in order, or it is given again."""

    def settle_notice(self, tenants: Tenants, owed: Owed, failed_us: int | None) -> None:
        """It was delivered, or it failed at that time. A crash may forget the last few of these.

        But a first failure is durable on return. Its sender may outlive this process and settle the
        next, which moves the position past it.
        """


QuotaListing: TypeAlias = tuple[QuotaSet, int, int, tuple[tuple[str, int, int, int], ...]]
"""A quota, when it was first set, how many allowances were used, and the counts of some."""


class ParkedSelection(NamedTuple):
    """The paused runs of these tenants and flows that wait for a quota, and aren't due yet."""

    tenants: tuple[str, ...] | None
    flows: tuple[str, ...]
    now_us: int


class LineHead(NamedTuple):
    """The `most` oldest runs of a line that need no more than `room`, or more than `whole`."""

    line: str
    room: int
    whole: int
    most: int


Parked: TypeAlias = tuple[str, str, str, int]
"""A run's tenant and id, the name of a line that it waits in, and what it needs there."""


class Quotas(Protocol):
    """What a `Tally` makes of all the store's entries. No erasure or drop may change that."""

    def quota_state(self) -> tuple[Sequence[tuple[str, Standing]], Sequence[Charge]]:
        """The quotas in force, each with its tenant, and the calls that count at their reserve."""

    def quota_use(self, wanted: Sequence[tuple[str, str, int, int]]) -> Sequence[Sequence[int]]:
        """The counts of each quota's id and label value, from one time up to another.

        It may leave out what was written since `quota_state`, and must neither scan nor flush.
        """

    def may_have_use(self, quota_id: str, value: str) -> bool:
        """False only if it had none at the last `quota_state`. Doesn't block."""

    def run_starts(self, runs: Collection[RunKey]) -> Sequence[Entry]:
        """The first entry of each that has one."""

    def quota_lines(self, wanted: ParkedSelection) -> Sequence[tuple[str, int, int]]:
        """The name of each `Line` that they wait in, with the least and the greatest need."""

    def first_in_lines(
        self, wanted: ParkedSelection, heads: Sequence[LineHead]
    ) -> Sequence[Parked]:
        """In the order in which the runs were started."""

    def quota_listing(
        self, tenant: str, now_us: int, labels: Labels | None, limit: int
    ) -> tuple[QuotaListing, ...]:
        """By name, each with up to `limit` allowances. With `labels`, only those of such a run."""


class Keys(Protocol):
    """Who holds each `once_per` key: `key_after`, folded over all events in the store's order.

    A key's row must outlive the erasure and the drop of its runs. No look-up may grow with the
    number of keys.
    """

    def holders(self, keys: Collection[tuple[str, str]]) -> Mapping[tuple[str, str], Holder]:
        """By tenant and hash, as of the last commit, which needn't be synced."""

    def reusers(self, tenant: str, key: str) -> tuple[str, ...]:
        """`reusers_of` the key's events. It is asked only before a person is, so it may scan."""

    def is_erased(self, tenant: str, run_id: str) -> bool:
        """Whether an erasure or a drop has taken the run."""

    def is_restored(self, tenant: str) -> bool:
        """Whether this store is a backup, and `confirm_restore` is yet to be called for it."""


class Store(Log, Queries, Maintenance, Notices, Quotas, Keys, Protocol):
    """An open store, whose only user is the store actor."""


class OwnLocks(Protocol):
    """One runtime's locks on runs. Only the runtime that has a run's lock may add to its record.

    No two runtimes may ever have the same lock, in one process or in several, and the locks of a
    process that dies must come free with no help from it. Calls come from any thread.
    """

    def acquire(self, key: RunKey) -> bool:
        """Take the lock without waiting. True too if this runtime has it already.

        A `Fleet` can't know without waiting. It says true, and `Fleet.claim` decides.
        """

    def release(self, key: RunKey) -> None:
        """Drop the lock without waiting, if this runtime has it. The store may have closed."""

    def close(self) -> None:
        """The last call, once every lock has been released."""


class RunLocks(OwnLocks, Protocol):
    """Those of a store with one holder, which must find out what the last one's clients run."""

    def in_use(self) -> bool:
        """False only if no runtime has any lock. It must be cheaper than `locked_among`."""

    def locked_among(self, keys: Iterable[RunKey]) -> set[RunKey]:
        """Those that any runtime has locked now, this one included."""


@frozen
class ForwardedRequest:
    """An answer or a cancellation, on its way to the runtime that is running the run."""

    tenant: str
    run_id: str
    order: Response | Signal | Reminder | LateReceipt | Cancellation
    payloads: tuple[Payload, ...] = ()
    number: int = 0
    """The store actor gives it, and the runtime quotes it when it reports back."""


@frozen
class Due:
    """Some paused run may be due at this time. `Queries.due_runs` says which."""

    at_us: int


@frozen
class NewSecret:
    """Some runtime has begun to use this secret, so all must mask its value."""

    name: str


@frozen
class Owing:
    """Notices may be owed, and it may be this runtime's turn to send them."""


@frozen
class QuotaTenants:
    """These are now the tenants that have quotas."""

    tenants: tuple[str, ...]


@frozen
class Lost:
    """Another host has taken this run, while this runtime's lease had lapsed."""

    run: RunKey


@frozen
class Undelivered:
    """A `LateReceipt` of a lost run, which this runtime must bring to the run's owner."""

    request: ForwardedRequest


Direct: TypeAlias = ForwardedRequest | Owing | QuotaTenants | Lost | Undelivered
Notification: TypeAlias = Direct | Due | NewSecret


class Notifications(Protocol):
    """Notices between the runtimes that share a store, each known by a number. No call blocks.

    A subscriber gets its notices in order and at most once. They need not survive a crash.
    """

    def subscribe(self, peer: int) -> None:
        """Start keeping its notices, unless that has begun.

        The first must be `Due(AT_ONCE)` and `Owing()`, since it may have missed such until now.
        """

    def unsubscribe(self, peer: int) -> None:
        """Forget it, with the notices that it hasn't taken."""

    def broadcast(self, notice: Due | NewSecret | QuotaTenants) -> None:
        """To every subscriber. Of the `Due`s that one has yet to take, the earliest is enough."""

    def send(self, peer: int, request: Direct) -> bool:
        """To one subscriber, however far behind. False if there is no such subscriber."""

    def take(self, peer: int) -> tuple[Notification, ...]:
        """Remove and give the notices that are waiting for a subscriber."""


class PayloadStore(Protocol):
    """Blobs by tenant and reference. Calls block, come one at a time, and fail with `OSError`.

    A blob is a payload or a piece of one. The store checks the hash of all that it reads.
    One payload store serves one store: an erasure deletes the tenant's blobs that it doesn't know.
    To serve many, add `for_store(store_id)`, which gives the part that is that store's alone.
    """

    def put(self, tenant: str, blobs: Mapping[Ref, bytes]) -> None:
        """Returns once they are durable. Putting a blob again is no error."""

    def get(self, tenant: str, refs: Collection[Ref]) -> Mapping[Ref, bytes]:
        """Leaves out those that this tenant doesn't have."""

    def delete(self, tenant: str, refs: Collection[Ref]) -> None:
        """A blob that isn't there is no error."""

    def list(self, tenant: str) -> Iterable[Ref]:
        """Every blob that this tenant has."""

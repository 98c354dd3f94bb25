"""The messages that the store actor takes, and its answers."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from enum import IntEnum
from typing import Any, TypeAlias

from attrs import frozen

from affidavit.actors.mail.channels import Reply
from affidavit.contracts.names import RunKey
from affidavit.contracts.once import table as once
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.events import QuotaRemoved, QuotaSet, SessionSignalled, Shortage
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.summaries.listings import Counted, RunnableRun, Selection
from affidavit.storage.maintenance import Erasure, ErasureReport
from affidavit.storage.notices import OwedBatch, Tenants
from affidavit.storage.protocols import (
    ForwardedRequest,
    Maintenance,
    Notices,
    Notification,
    Queries,
    Quotas,
)

HOLDER = 0
"""The peer number of the runtime that holds the store. Each client's connection gets another."""


@frozen
class Stored:
    """A run as the store has it. No entries means no such run."""

    entries: tuple[Entry, ...]
    live: bool
    """A runtime is running it."""
    dropped: bool = False
    """The store had it, and has dropped it for an archive."""
    backed_up: int = 0
    """In a backup whose restore isn't confirmed, how many of its entries the backup had."""
    withheld: tuple[Entry, ...] = ()
    """For a new owner, the store's refusals of intents that the run has yet to take back."""
    was_taken: bool = False
    """For a new owner, that the last one had let its lease lapse, and may be alive."""


class Durability(IntEnum):
    WRITTEN = 1
    """In the journal: it survives the death of the process."""
    SYNCED = 2
    """It survives the death of the machine."""


@frozen
class Ack:
    """Send `value` on `reply` once all that came before is this durable."""

    durability: Durability
    reply: Reply[Any]
    value: object
    intent: tuple[str, str, int] | None = None
    """If `value` is a grant, the tenant, run and `seq` of its intent."""
    reports: RunKey | None = None
    """If `value` is a run's record, that run. It fails if another host has taken the run."""


@frozen
class Commit:
    """Entries, and payloads that they name, which reach the disk together or not at all."""

    entries: tuple[Entry, ...]
    acks: tuple[Ack, ...]
    payloads: tuple[tuple[str, Payload], ...] = ()
    """Each with its tenant."""
    again: bool = False
    """It was first sent to a holder that has since gone, and which may have stored it."""
    peer: int = HOLDER


@frozen
class Withheld:
    """What an `Ack` of an intent is answered with, if the store has withheld that."""

    refusal: Entry


@frozen
class Leased:
    """What an `Ack` of an intent is answered with otherwise, where runs are leased."""

    grant: object
    until: float
    """By `time.time`. No other host can take the run before then. Later, send `CheckLease`."""


@frozen
class CheckLease:
    """The answer is a new `Leased.until`, or `None` if another host has taken the run."""

    key: RunKey
    reply: Reply[float | None]


@frozen
class FindKey:
    """Who holds a `once_per` key, as of every commit before this."""

    tenant: str
    key: str
    reply: Reply[once.Lookup | None]
    unlike: once.Holder | None = None
    """If given, the reply is `None`, and waits while that row stands and its run is running."""
    for_undo: bool = False


@frozen
class Fetch:
    """Read payloads."""

    tenant: str
    refs: frozenset[Ref]
    reply: Reply[Mapping[Ref, bytes]]
    from_disk: bool = False
    """Skip the cache, and leave out what is missing or corrupt instead of refusing."""
    mark_erased: bool = False
    """With `from_disk`, give the placeholder of what was erased, as other fetches always do."""
    require_delivered: bool = False
    """Refuse unless the payload store has all of the tenant's payloads, as sealing a run needs."""
    cached_only: bool = False
    """Leave out what isn't in the cache."""


class OwnedElsewhere(Refusal):
    """The answer to a `Claim` of a run that another runtime owns."""


class Taken(OwnedElsewhere):
    """The answer to a request about a run that this runtime has lost, and has yet to release."""


def taken_run(key: RunKey) -> Taken:
    return Taken(
        "run.busy",
        f"Another host took run {key[1]} when this one's lease had lapsed. Try again shortly.",
    )


@frozen
class Claim:
    """Become the run's owner, and then read it. Whatever the answer, a `Release` must follow."""

    key: RunKey
    reply: Reply[Stored]


@frozen
class ClaimNew:
    """Become the owner of a run whose id was just made up, ahead of its first commit.

    No one else knows the id, so there is no answer to wait for. If the disk refuses the claim, the
    runtime stops, as it does when the disk refuses a commit. A `Release` must follow.
    """

    key: RunKey


@frozen
class Release:
    """End one claim of the run, once all that came before is written."""

    key: RunKey


@frozen
class StillExecuting:
    """From the executors as they stop: the writes whose code nothing could stop."""

    writes: tuple[tuple[RunKey, Future[Any]], ...]
    """The run of each, and a future that is done when its code returns."""


@frozen
class Load:
    """Read a run for the runtime that has just claimed it."""

    key: RunKey
    reply: Reply[Stored]
    peer: int = HOLDER
    claimed_us: int = 0
    """When it took the lock, by the machine's monotonic clock."""


@frozen
class Read:
    """Read whole runs, without becoming their owner."""

    tenant: str
    run_ids: tuple[str, ...]
    reply: Reply[tuple[Stored, ...]]


@frozen(kw_only=True)
class ListRuns:
    """As `Queries.run_ids`, for which the actor knows which runs are running."""

    tenant: str
    reply: Reply[tuple[str, ...]]
    selection: Selection
    before: str | None = None
    limit: int | None = None


@frozen
class CountRuns:
    """As `Queries.count`, for which the actor knows which runs are running."""

    tenant: str
    reply: Reply[Counted]
    selection: Selection


@frozen
class FindAbandoned:
    """As `Queries.runnable_runs`, less those that the actor knows to be running."""

    tenants: tuple[str, ...] | None
    flows: tuple[str, ...]
    seen_position: int
    reply: Reply[tuple[int, tuple[RunnableRun, ...]]]


@frozen
class Watch:
    """Entries after `after_seq`. While the run is live, the reply waits until there are some."""

    tenant: str
    run_id: str
    after_seq: int
    reply: Reply[Stored]


@frozen
class AwaitTurn:
    """Whether it is a queued run's turn in its session.

    With `wait`, the reply comes only once it is, or once the run has stopped running.
    """

    key: RunKey
    wait: bool
    reply: Reply[bool]


@frozen
class AwaitSignal:
    """From a run that has its turn. True once its session has a new signal, false if it stops."""

    key: RunKey
    reply: Reply[bool]


@frozen
class SignalSession:
    """Keep a signal for a session, unless it has had that one. The reply follows the sync."""

    tenant: str
    signal: SessionSignalled
    value: Payload
    at_us: int
    reply: Reply[None]


@frozen
class ShareRoom:
    """Choose the parked runs of these flows that quotas have room for, and when to ask again."""

    tenants: tuple[str, ...] | None
    flows: tuple[str, ...]
    now_us: int
    reply: Reply[tuple[tuple[RunKey, ...], int | None]]


@frozen
class AwaitRoom:
    """The reply waits until a withheld call is worth proposing again, or its run stops running."""

    key: RunKey
    shortage: Shortage
    at_us: int
    """A time in the period that had no room."""
    need: int
    """In the ledger's units of the shortage's dimension."""
    reply: Reply[None]


@frozen
class ChangeQuota:
    """Record a change, unless the one with that id is stored. The reply follows the sync."""

    tenant: str
    id: str
    change: QuotaSet | QuotaRemoved
    at_us: int
    reply: Reply[None]


@frozen
class Erase:
    """As `Maintenance.erase`, for which the actor knows which runs are running."""

    erasure: Erasure
    reply: Reply[ErasureReport]


@frozen
class Query:
    """Call one of `QUERIES` on the store, and answer with its result. See `System.query`."""

    method: str
    arguments: tuple[Any, ...]
    reply: Reply[Any]


QUERIES: Mapping[str, Callable[..., Any]] = {
    method.__name__: method
    for method in (
        Queries.due_runs,
        Queries.open_requests,
        Queries.replay_ids,
        Queries.request_count,
        Queries.names,
        Queries.spending,
        Queries.citing_runs,
        Queries.cited_by_open_runs,
        Queries.larger_than,
        Queries.tenants,
        Queries.secret_names,
        Queries.session_length,
        Queries.latest_appends,
        Queries.appends_at,
        Queries.unreceived_signals,
        Queries.awaiting_signals,
        Queries.unblocked_runs,
        Quotas.quota_listing,
        Maintenance.audit,
        Maintenance.backup,
        Maintenance.confirm_restore,
        Maintenance.copy_events,
        Maintenance.next_seal,
        Maintenance.export_sealed,
        Maintenance.note_archive,
        Notices.begin_notices,
        Notices.settle_notice,
    )
}
"""The methods that change no run and need nothing that the actor knows. What crosses the socket
is checked against their annotations, so those must be exact and immutable types."""


@frozen
class Attach:
    """A runtime has connected to this holder, and is running these runs."""

    live: tuple[RunKey, ...]
    peer: int = HOLDER


@frozen
class Detach:
    """A runtime's connection has ended, so the runs that it was running are interrupted."""

    peer: int


@frozen
class Listen:
    """Ask for this runtime's notices. The reply waits until there are some."""

    reply: Reply[tuple[Notification, ...]]
    peer: int = HOLDER


@frozen
class TakeNotices:
    """End this runtime's turn at sending notices, and begin another if it may.

    If it is given none, it gets an `Owing` when it should ask again.
    """

    tenants: Tenants
    now_us: int
    reply: Reply[OwedBatch]
    peer: int = HOLDER


@frozen
class Forward:
    """Pass a request to the runtime that is running its run, and answer once that has acted."""

    request: ForwardedRequest
    reply: Reply[bool]
    """False if no runtime was running the run."""


@frozen
class Handled:
    """This runtime has acted on the `ForwardedRequest` with this number."""

    number: int
    refusal: tuple[str, str] | None
    """Its code and message, if the request was refused."""
    peer: int = HOLDER


@frozen
class Tick:
    """From the store actor's own timer."""


@frozen
class Nudge:
    """From the store actor's own watch on a database: other hosts have changed something."""


Lookup: TypeAlias = Load | Read | ListRuns | CountRuns | FindAbandoned | Query | TakeNotices
Request: TypeAlias = (
    Commit
    | Fetch
    | Watch
    | Erase
    | Lookup
    | Attach
    | Detach
    | Listen
    | Forward
    | Handled
    | Tick
    | Nudge
    | CheckLease
    | FindKey
    | AwaitTurn
    | AwaitSignal
    | SignalSession
    | ChangeQuota
    | AwaitRoom
    | ShareRoom
)
"""What the process that holds the store acts on."""
ToStore: TypeAlias = Request | Claim | ClaimNew | Release

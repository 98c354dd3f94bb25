"""The store actor's messages."""

from collections.abc import Mapping
from concurrent.futures import Future
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeAlias

from attrs import frozen

from affidavit.actors.mail.channels import Reply
from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.requests import Cancellation, Response
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import AuditReport
from affidavit.contracts.summaries.listings import Counted, Selection
from affidavit.storage.maintenance import BackupReport, Erasure, ErasureReport, NextSeal, SealRange

HOLDER = 0
"""The peer number of the runtime that holds the store. Its clients get higher ones."""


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


@frozen
class Commit:
    """Entries, and payloads that they name, which reach the disk together or not at all."""

    entries: tuple[Entry, ...]
    acks: tuple[Ack, ...]
    payloads: tuple[tuple[str, Payload], ...] = ()
    """Each with its tenant."""
    again: bool = False
    """It was sent to a holder that is gone, which may have stored it."""
    peer: int = HOLDER


@frozen
class Fetch:
    tenant: str
    refs: frozenset[Ref]
    reply: Reply[Mapping[Ref, bytes]]
    from_disk: bool = False
    """Pass by the cache, and leave out what is missing or corrupt instead of refusing."""
    mark_erased: bool = False
    """With `from_disk`, give the placeholder of what was erased, as other fetches always do."""
    secured: bool = False
    """Refuse unless every payload of the tenant's is in custody, as a run's must be to seal it."""


class OwnedElsewhere(Refusal):
    """The answer to a `Claim` of a run that another runtime owns."""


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


@frozen
class Read:
    tenant: str
    run_ids: tuple[str, ...]
    reply: Reply[tuple[Stored, ...]]


@frozen(kw_only=True)
class ListRuns:
    tenant: str
    reply: Reply[tuple[str, ...]]
    selection: Selection
    before: str | None = None
    limit: int | None = None


@frozen
class ListReplays:
    tenant: str
    run_id: str
    reply: Reply[tuple[str, ...]]


@frozen
class CountRuns:
    tenant: str
    selection: Selection
    after_position: int
    reply: Reply[Counted]


@frozen
class Citers:
    """The runs that cite any of these artifacts."""

    tenant: str
    artifact_ids: tuple[str, ...]
    """Several cost one scan of the events, as one does."""
    reply: Reply[tuple[str, ...]]


@frozen
class ListCited:
    """The runs that open runs cite, which no erasure may touch."""

    tenant: str
    reply: Reply[tuple[str, ...]]


@frozen
class Watch:
    """Entries after `after_seq`. While the run is live, the reply waits until there are some."""

    tenant: str
    run_id: str
    after_seq: int
    reply: Reply[Stored]


@frozen
class Audit:
    tenant: str | None
    anchor: str | None
    reply: Reply[AuditReport]


@frozen
class Erase:
    erasure: Erasure
    reply: Reply[ErasureReport]


@frozen
class BackUp:
    target: Path
    reply: Reply[BackupReport]


@frozen
class ConfirmRestore:
    tenant: str
    """Empty for all."""
    by: str
    reply: Reply[bool]
    """False if there was nothing to confirm."""


@frozen
class Extract:
    """Copy a tenant's events into an empty folder, where a query can run without the store."""

    tenant: str
    scratch: Path
    reply: Reply[Path]


@frozen
class FindSealed:
    tenant: str
    after_position: int
    reply: Reply[NextSeal]


@frozen
class ExtractSealed:
    """Copy the runs that were sealed after `earlier` into an empty folder, for an archive."""

    tenant: str
    earlier: SealRange | None
    claimed: SealRange | None
    """Exactly which runs, if that was settled by an earlier try."""
    scratch: Path
    reply: Reply[SealRange]


@frozen
class NoteArchive:
    """Remember that the span's runs may be in an archive. The reply has those that are erased."""

    tenant: str
    location: str
    span: SealRange
    at_us: int
    reply: Reply[tuple[str, ...]]


@frozen
class FindLarge:
    """Those of the payloads that are larger than this, each with its size. None is read."""

    tenant: str
    refs: tuple[Ref, ...]
    size_bytes: int
    reply: Reply[tuple[tuple[Ref, int], ...]]


@frozen
class Tenants:
    reply: Reply[tuple[str, ...]]


@frozen
class ListSecrets:
    """The names of those that any run has used."""

    reply: Reply[tuple[str, ...]]


@frozen
class Attach:
    """A runtime has come to this holder with these runs running."""

    live: tuple[RunKey, ...]
    peer: int = HOLDER


@frozen
class Detach:
    peer: int


@frozen
class ForwardedRequest:
    """An answer or a cancellation for a run that another runtime is running."""

    tenant: str
    run_id: str
    order: Response | Cancellation
    payloads: tuple[Payload, ...] = ()
    number: int = 0


@frozen
class Answered:
    """A paused run has had an answer. With no id, any run may have."""

    tenant: str | None
    run_id: str | None


@frozen
class NewSecret:
    """Some runtime has begun to use it."""

    name: str


Notice: TypeAlias = ForwardedRequest | Answered | NewSecret


@frozen
class Listen:
    reply: Reply[tuple[Notice, ...]]
    peer: int = HOLDER


@frozen
class Forward:
    forwarded: ForwardedRequest
    reply: Reply[bool]
    """False if no runtime was running the run."""


@frozen
class Handled:
    number: int
    refusal: tuple[str, str] | None
    peer: int = HOLDER


@frozen
class Tick:
    """From the store's own timer."""


Query: TypeAlias = (
    Load
    | Read
    | ListRuns
    | ListReplays
    | CountRuns
    | Citers
    | ListCited
    | Tenants
    | ListSecrets
    | Audit
    | BackUp
    | ConfirmRestore
    | Extract
    | FindSealed
    | ExtractSealed
    | NoteArchive
    | FindLarge
)
"""Each is answered from one call to the store, and changes no run."""
Request: TypeAlias = (
    Commit | Fetch | Watch | Erase | Query | Attach | Detach | Listen | Forward | Handled | Tick
)
"""What the process that holds the store acts on."""
ToStore: TypeAlias = Request | Claim | ClaimNew | Release

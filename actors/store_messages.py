"""The store actor's messages. They alone carry payload bytes."""

from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeAlias

from attrs import frozen

from affidavit.actors.channels import Reply
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.results import AuditReport
from affidavit.storage.keeping.erasing import Erasure
from affidavit.storage.keeping.results import BackupReport, ErasureReport


@frozen
class Stored:
    """A run as the store has it. No entries means no such run."""

    entries: tuple[Entry, ...]
    live: bool
    """A runtime is running it."""
    held: bool = False
    """A write of it is still executing in a runtime that has closed."""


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
    """Entries that reach the disk together or not at all."""

    entries: tuple[Entry, ...]
    acks: tuple[Ack, ...]


@frozen
class Keep:
    tenant: str
    payloads: tuple[Payload, ...]
    reply: Reply[None] | None = None


@frozen
class Fetch:
    tenant: str
    refs: frozenset[Ref]
    reply: Reply[Mapping[Ref, bytes]]
    from_disk: bool = False
    """Pass by the cache, and leave out what is missing or corrupt instead of refusing."""
    mark_erased: bool = False
    """With `from_disk`, give the placeholder of what was erased, as other fetches always do."""
    recorded: bool = False
    """These come from stored events, so bytes that only await another run's event won't do."""


@frozen
class Load:
    """A run, whoever's it is, for the planner to take over."""

    run_id: str
    reply: Reply[Stored]


@frozen
class Read:
    tenant: str
    run_ids: tuple[str, ...]
    reply: Reply[tuple[Stored, ...]]


@frozen(kw_only=True)
class ListRuns:
    tenant: str
    reply: Reply[tuple[str, ...]]
    statuses: tuple[str, ...] = ()
    flow: str | None = None
    modes: tuple[str, ...] = ()
    prefix: str = ""
    before: str | None = None
    limit: int | None = None


@frozen
class Citers:
    """The runs that cite an artifact."""

    tenant: str
    artifact_id: str | tuple[str, ...]
    """Several cost one scan of the events, as one does."""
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
class Extract:
    """Copy a tenant's events into an empty folder, where a query can run without the store."""

    tenant: str
    scratch: Path
    reply: Reply[Path]


@frozen
class Tick:
    """From the store's own timer."""


ToStore: TypeAlias = (
    Commit
    | Keep
    | Fetch
    | Load
    | Read
    | ListRuns
    | Citers
    | Watch
    | Audit
    | Erase
    | BackUp
    | Extract
    | Tick
)

"""The store actor's messages. They alone carry payload bytes."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, TypeAlias

from attrs import frozen

from affidavit.actors.channels import Reply
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.results import AuditReport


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
    artifact_id: str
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
class Tick:
    """From the store's own timer."""


ToStore: TypeAlias = Commit | Keep | Fetch | Load | Read | ListRuns | Citers | Watch | Audit | Tick

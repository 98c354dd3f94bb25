"""Moving a store between folders and PostgreSQL schemas.

The new store is built out of sight. Then the old one is retired, the new one appears, and the old
one notes that it has. So the two are never both writable, and after a crash the old one says what
is left to do. Once it has noted that, it is never copied again.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol
from uuid import uuid4

from affidavit.contracts.refusals import Refusal
from affidavit.storage import failures
from affidavit.storage.addresses import Address
from affidavit.storage.local.folder import Head
from affidavit.storage.local.moving import Contents, LeavingFolder, NewFolder
from affidavit.storage.local.tables import payloads
from affidavit.storage.maintenance import MoveReport
from affidavit.storage.payload_stores import own_part, refusing_outage
from affidavit.storage.protocols import PayloadStore


class Source(Protocol):
    unwritable: Refusal | None

    @property
    def head(self) -> Head:
        """As it was when the store was opened, or last changed by this move."""

    def contents(self) -> AbstractContextManager[Contents]:
        """Refuses a store that is in use, or fails its audit."""

    def retire(self, target: str, move: str) -> None:
        """Make it read-only for good, durably. Refuses if it has changed since `contents`."""

    def finish(self) -> None:
        """Note that the new store has appeared."""


class Target(Protocol):
    def has_store(self) -> bool: ...

    def goes_on_from(self, head: Head) -> bool:
        """Whether it is that store, at that commit or a later one."""

    def build(self, contents: Contents, retire: Callable[[], None], *, with_blobs: bool) -> None:
        """It appears whole, and only once `retire` has returned."""


def move(
    source: Path | Address, target: Path | Address, payload_store: PayloadStore | None
) -> MoveReport:
    name, new = str(target), _target(target)
    with _opened(source, payload_store) as old:
        if old.unwritable and old.unwritable.code != "store.moved":
            raise old.unwritable
        try:
            with failures.side_work("move.io", f"The store could not be copied to {name}"):
                _carry(source, old, name, new, payload_store)
        except Refusal as refusal:
            if old.head.moving is None or old.head.moved_to != name:
                raise
            cause = refusal.message.partition(" The store is as it was.")[0]
            advice = f"The store {source} is retired already. Run the same move again to finish it."
            raise Refusal(refusal.code, f"{cause} {advice}") from None
        return MoveReport(name, old.head.anchor)


def _carry(
    source: Path | Address, old: Source, name: str, new: Target, payload_store: PayloadStore | None
) -> None:
    head = old.head
    if head.moved_to is not None and head.moved_to != name:
        raise failures.moved(source, head.moved_to)
    if new.has_store():
        if head.moved_to is None or not new.goes_on_from(head):
            message = f"{name} is a store already, and a move never overwrites. Name a new place."
            raise Refusal("file.exists", message)
    elif head.moved_to is not None and head.moving is None:
        raise failures.moved(source, name)
    else:
        with old.contents() as contents:
            if payload_store is not None:
                _hand_over_blobs(contents, payload_store)
            move_id = uuid4().hex
            new.build(contents, lambda: old.retire(name, move_id), with_blobs=payload_store is None)
    old.finish()


def _hand_over_blobs(contents: Contents, given: PayloadStore) -> None:
    """Some may be elsewhere: waiting for it, in a backup's folder, or where format 1 put them."""
    head, connection = contents.head, contents.connection
    own = own_part(given, head.store, head.backup_id)
    with refusing_outage():
        for tenant in payloads.tenants(connection):
            present = set(own.list(tenant))
            for refs in payloads.external_batches(connection, tenant):
                if absent := set(refs) - present:
                    own.put(tenant, contents.external.get(tenant, absent))


def _opened(
    place: Path | Address, payload_store: PayloadStore | None
) -> AbstractContextManager[Source]:
    if isinstance(place, Path):
        return LeavingFolder.at(place, payload_store)
    from affidavit.storage.postgres.leaving import LeavingSchema  # It needs the extra.

    return LeavingSchema.at(place, payload_store)


def _target(place: Path | Address) -> Target:
    if isinstance(place, Path):
        return NewFolder(place)
    from affidavit.storage.postgres.arriving import NewSchema

    return NewSchema(place)

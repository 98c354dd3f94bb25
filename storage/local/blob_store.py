"""A folder store's payloads: cut into blobs as they are written, joined and checked when read."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

from attrs import frozen

from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.refusals import Refusal
from affidavit.storage.blobs import Blob, Deduplicator, Form, with_parts
from affidavit.storage.local.folder import Folder
from affidavit.storage.local.journal import JournalCommit, JournalTail
from affidavit.storage.local.tables import erasures
from affidavit.storage.local.tables import payloads as payload_rows
from affidavit.storage.payload_reading import checked_payloads, with_contents
from affidavit.storage.protocols import PayloadStore
from affidavit.storage.sql import Connection

_QUICKLY_CUT_BYTES = 64 << 10


class BlobStore:
    """Blobs of up to `inline_bytes` are kept in the database, and larger ones in `external`."""

    def __init__(
        self, connection: Connection, tail: JournalTail, external: PayloadStore, inline_bytes: int
    ) -> None:
        self._tail = tail
        self._connection = connection
        self.finder = payload_rows.Finder(connection)
        self._external = external
        self._inline_bytes = inline_bytes
        self._deduplicator = Deduplicator()

    def prepare(self, payloads: Sequence[tuple[str, Payload]]) -> list[Blob]:
        """The blobs to commit for these payloads. Large ones are durable in `external` by then."""
        blobs = []
        leaving: dict[str, dict[Ref, bytes]] = {}
        for tenant, payload in payloads:
            for blob in self._deduplicator.new_blobs(tenant, payload):
                if blob.size > self._inline_bytes and blob.form is Form.INLINE:
                    leaving.setdefault(tenant, {})[blob.ref] = blob.content
                    blob = blob._replace(form=Form.EXTERNAL, content=b"")
                blobs.append(blob)
        for tenant, contents in leaving.items():
            self._external.put(tenant, contents)
        return blobs

    def inline_bytes_of(self, tenant: str, payload: Payload) -> int | None:
        """The most that `prepare` can make of it, or `None` unless that is quick and all inline."""
        if len(payload.data) <= self._inline_bytes:
            return len(payload.data)
        sizes = self._deduplicator.pieces_to_store(tenant, payload, _QUICKLY_CUT_BYTES)
        return sum(sizes) if sizes and max(sizes) <= self._inline_bytes else None

    def read(
        self, tenant: str, refs: Collection[Ref], *, missing_ok: bool, mark_erased: bool
    ) -> dict[Ref, bytes]:
        blobs, erased = self.gather(tenant, refs), partial(self._erased, tenant)
        return checked_payloads(refs, blobs, erased, missing_ok=missing_ok, mark_erased=mark_erased)

    def _erased(self, tenant: str, refs: Collection[Ref]) -> set[Ref]:
        """Those with a tombstone, less any that was stored again since and so is lost instead."""
        names = {(tenant, ref) for ref in erasures.tombstones(self._connection, tenant, refs)}
        names -= payload_rows.stored(self._connection, names)
        return {ref for _, ref in names} - {blob.ref for blob in self._tail.blobs(tenant, refs)}

    def gather(self, tenant: str, refs: Collection[Ref]) -> dict[Ref, Blob]:
        """These blobs and all their parts, unchecked, with at most one look-up for each level."""
        rows: dict[Ref, Blob] = {}

        def find(wanted: set[Ref]) -> dict[Ref, Blob]:
            if unread := wanted - rows.keys():
                rows.update(self.finder.find(tenant, unread))
            # A flush never replaces a row, so the row is what counts, even a damaged one.
            latest = self._tail.blobs(tenant, wanted - rows.keys())
            return self.fetched(tenant, [*(rows[ref] for ref in wanted & rows.keys()), *latest])

        return with_parts(refs, find)

    def fetched(self, tenant: str, blobs: Collection[Blob]) -> dict[Ref, Blob]:
        return with_contents(self._external, tenant, blobs)


@frozen
class WithOlderBlobs:
    """A `PayloadStore` for a store that has its older blobs in another place, `earlier`.

    A backup has them in its folder. A store of format 1 has them at the top of its
    `FolderPayloadStore`, where other stores may have theirs. So nothing is put in `earlier`, and
    only what is `owned` is deleted there.
    """

    part: PayloadStore
    earlier: PayloadStore
    owned: Callable[[str], Iterable[Ref]]

    def put(self, tenant: str, blobs: Mapping[Ref, bytes]) -> None:
        self.part.put(tenant, blobs)

    def get(self, tenant: str, refs: Collection[Ref]) -> dict[Ref, bytes]:
        found = self.part.get(tenant, refs)
        return {**found, **self.earlier.get(tenant, set(refs) - found.keys())}

    def delete(self, tenant: str, refs: Collection[Ref]) -> None:
        self.part.delete(tenant, refs)
        if owned := set(refs).intersection(self.owned(tenant)):
            self.earlier.delete(tenant, owned)

    def list(self, tenant: str) -> set[Ref]:
        earlier = set(self.earlier.list(tenant)).intersection(self.owned(tenant))
        return earlier.union(self.part.list(tenant))


def note_format_1(folder: Folder, connection: Connection, tail: Iterable[JournalCommit]) -> None:
    """As a store of format 1 is upgraded, write down which external blobs are its own."""
    tenants = payload_rows.tenants(connection)
    refs = {tenant: [*payload_rows.external(connection, tenant)] for tenant in tenants}
    for blob in (blob for commit in tail for blob in commit.blobs):
        if blob.form is Form.EXTERNAL:
            refs.setdefault(blob.tenant, []).append(blob.ref)
    if any(refs.values()):
        folder.disk.replace(folder.format_1_blobs, json.dumps(refs).encode())


def format_1_refs(folder: Folder, top: PayloadStore, tenant: str) -> set[Ref]:
    """The blobs at the top of the payload folder that are this store's."""
    if not folder.disk.exists(folder.format_1_blobs):
        return set()
    if folder.disk.exists(folder.format_1_alone):
        return set(top.list(tenant))
    return set(json.loads(folder.disk.read(folder.format_1_blobs)).get(tenant, ()))


def check_unshared(folder: Folder, top: PayloadStore, tenant: str, deleted: Iterable[Ref]) -> None:
    """Refuse to erase a blob of format 1 that another store in the payload folder may share."""
    owned = format_1_refs(folder, top, tenant)
    if owned and not owned.isdisjoint(deleted) and not owned.issuperset(top.list(tenant)):
        raise Refusal(
            "option.invalid",
            "Nothing was erased, because the payload folder has blobs of format 1 that this store "
            "doesn't know. If another store uses that folder, give this one a copy of it. Then, "
            f"or if a crash left them, create the empty file {folder.format_1_alone}.",
        )

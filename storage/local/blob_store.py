"""Takes payloads in as blobs, and puts them together again, checked.

A backup has them in its folder. A store of format 1 has them at the top of its
`FolderPayloadStore`, where other stores may have theirs, so its upgrade notes which are its own.
"""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from attrs import frozen

from affidavit.contracts.payloads import Payload, Ref, ref_of
from affidavit.contracts.refusals import Refusal
from affidavit.storage.blobs import Blob, Deduplicator, Form, assemble
from affidavit.storage.local.folder import Folder
from affidavit.storage.local.journal import Commit, JournalTail
from affidavit.storage.local.tables import erasures
from affidavit.storage.local.tables import payloads as payload_rows
from affidavit.storage.protocols import ERASED, PayloadStore
from affidavit.storage.sql import Connection


class BlobStore:
    def __init__(
        self, connection: Connection, tail: JournalTail, external: PayloadStore, inline_bytes: int
    ) -> None:
        self._tail = tail
        self._connection = connection
        self._external = external
        self._inline_bytes = inline_bytes
        self._deduplicator = Deduplicator()

    def take(self, payloads: Sequence[tuple[str, Payload]]) -> list[Blob]:
        """The blobs that the commit must carry. External ones are durable on return."""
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

    def read(
        self, tenant: str, refs: Collection[Ref], *, missing_ok: bool, mark_erased: bool
    ) -> dict[Ref, bytes]:
        blobs = self.gather(tenant, refs)
        absent = set(refs) - blobs.keys()
        erased = self._erased(tenant, absent) if mark_erased and absent else set()
        found = {}
        for ref in dict.fromkeys(refs):
            data = assemble(ref, blobs)
            if data is not None and ref_of(data) == ref:
                found[ref] = data
            elif ref in erased:
                found[ref] = ERASED
            elif not missing_ok:
                raise _refusal(ref, blobs)
        return found

    def _erased(self, tenant: str, refs: Collection[Ref]) -> set[Ref]:
        """One that has a row was stored again since, and is lost rather than erased."""
        names = {(tenant, ref) for ref in erasures.latest(self._connection, tenant, refs)}
        names -= payload_rows.stored(self._connection, names)
        return {ref for _, ref in names} - {blob.ref for blob in self._tail.blobs(tenant, refs)}

    def gather(self, tenant: str, refs: Collection[Ref]) -> dict[Ref, Blob]:
        """These blobs and all their parts, unchecked, with at most one look-up for each level."""
        blobs: dict[Ref, Blob] = {}
        rows: dict[Ref, Blob] = {}
        wanted = set(refs)
        while wanted:
            if unread := wanted - rows.keys():
                rows |= {b.ref: b for b in payload_rows.find(self._connection, tenant, unread)}
            # A fold keeps a row that is there already, so the row counts, even a damaged one.
            latest = self._tail.blobs(tenant, wanted - rows.keys())
            level = self.fetched(tenant, [*(rows[ref] for ref in wanted & rows.keys()), *latest])
            blobs.update(level)
            wanted = {part for blob in level.values() for part in blob.parts if part not in blobs}
        return blobs

    def fetched(self, tenant: str, blobs: Collection[Blob]) -> dict[Ref, Blob]:
        """With external ones made inline, or left out if the payload store lacks them."""
        away = [blob.ref for blob in blobs if blob.form is Form.EXTERNAL]
        contents = self._external.get(tenant, away) if away else {}
        found = {}
        for blob in blobs:
            if blob.form is not Form.EXTERNAL:
                found[blob.ref] = blob
            elif blob.ref in contents:
                found[blob.ref] = blob._replace(form=Form.INLINE, content=contents[blob.ref])
        return found


def _lacks_part(ref: Ref, blobs: Mapping[Ref, Blob]) -> bool:
    seen, level = {ref}, {ref}
    while level and level <= blobs.keys():
        level = {part for whole in level for part in blobs[whole].parts} - seen
        seen |= level
    return bool(level)


def _refusal(ref: Ref, blobs: Mapping[Ref, Blob]) -> Refusal:
    advice = "Audit the store, and restore it from a backup if it was damaged."
    if ref not in blobs:
        return Refusal("payload.missing", f"The store has no payload {ref}. {advice}")
    if _lacks_part(ref, blobs):
        return Refusal("payload.missing", f"A part of payload {ref} is missing. {advice}")
    return Refusal("payload.corrupt", f"Payload {ref} no longer matches its hash. {advice}")


@frozen
class WithOlderBlobs:
    """A `PayloadStore` that puts nothing in `earlier`, and deletes there only what is `owned`."""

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


def note_format_1(folder: Folder, connection: Connection, tail: Iterable[Commit]) -> None:
    tenants = connection.execute("SELECT DISTINCT tenant FROM payloads").fetchall()
    refs = {tenant: [*payload_rows.external(connection, tenant)] for (tenant,) in tenants}
    for blob in (blob for commit in tail for blob in commit.blobs):
        if blob.form is Form.EXTERNAL:
            refs.setdefault(blob.tenant, []).append(blob.ref)
    if any(refs.values()):
        folder.disk.replace(folder.format_1_blobs, json.dumps(refs).encode())


def of_format_1(folder: Folder, top: PayloadStore, tenant: str) -> set[Ref]:
    if not folder.disk.exists(folder.format_1_blobs):
        return set()
    if folder.disk.exists(folder.format_1_alone):
        return set(top.list(tenant))
    return set(json.loads(folder.disk.read(folder.format_1_blobs)).get(tenant, ()))


def check_unshared(folder: Folder, top: PayloadStore, tenant: str, doomed: Iterable[Ref]) -> None:
    """Format 1 kept equal bytes once, so another store there may need any blob of this one's."""
    owned = of_format_1(folder, top, tenant)
    if owned and not owned.isdisjoint(doomed) and not owned.issuperset(top.list(tenant)):
        raise Refusal(
            "option.invalid",
            "Nothing was erased, because the payload folder has blobs of format 1 that this store "
            "doesn't know. If another store uses that folder, give this one a copy of it. Then, "
            f"or if a crash left them, create the empty file {folder.format_1_alone}.",
        )

"""Blobs that a store had before it got a part of its own in the payload store.

A backup has them in its folder. A store of format 1 has them at the top of its
`FolderPayloadStore`, where other stores may have theirs, so its upgrade notes which are its own.
"""

import json
from collections.abc import Callable, Collection, Iterable, Mapping

from attrs import frozen

from affidavit.contracts.payloads import Ref
from affidavit.contracts.refusals import Refusal
from affidavit.storage.disk import Connection
from affidavit.storage.folder import Folder
from affidavit.storage.journal.frames import Commit
from affidavit.storage.payloads.blobs import Form
from affidavit.storage.payloads.protocol import PayloadStore
from affidavit.storage.tables import payload_rows


@frozen
class WithEarlier:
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


def note_format_1(folder: Folder, connection: Connection, unfolded: Iterable[Commit]) -> None:
    tenants = connection.execute("SELECT DISTINCT tenant FROM payloads").fetchall()
    refs = {tenant: [*payload_rows.external(connection, tenant)] for (tenant,) in tenants}
    for blob in (blob for commit in unfolded for blob in commit.blobs):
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

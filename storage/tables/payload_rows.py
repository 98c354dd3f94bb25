"""The table `payloads`.

An index on references would live in memory and grow for ever. Instead a look-up scans `key`, one
narrow column of integers, and then fetches rows by `position`, whose order lets DuckDB skip blocks.
"""

from collections.abc import Collection, Iterable
from hashlib import sha256
from typing import Any, NamedTuple, Self
from zlib import crc32

from affidavit.contracts.payloads import Ref
from affidavit.storage.disk import Connection
from affidavit.storage.payloads.blobs import Blob, Form


class PayloadRow(NamedTuple):
    position: int
    key: int
    checksum: int
    tenant: str
    ref: Ref
    size: int
    data: bytes | None
    parts: bytes | None

    @classmethod
    def of(cls, position: int, blob: Blob) -> Self:
        tenant, ref, size, form, content = blob
        checksum = crc32(f"{position}\n{tenant}\n{ref}\n{size}\n{form:d}".encode())
        data = content if form is Form.INLINE else None
        parts = content if form is Form.RECIPE else None
        return cls(position, key_of(tenant, ref), checksum, tenant, ref, size, data, parts)

    @property
    def blob(self) -> Blob:
        if self.data is not None:
            return Blob(self.tenant, self.ref, self.size, Form.INLINE, self.data)
        if self.parts is not None:
            return Blob(self.tenant, self.ref, self.size, Form.RECIPE, self.parts)
        return Blob(self.tenant, self.ref, self.size, Form.EXTERNAL, b"")


COLUMNS = ", ".join(PayloadRow._fields)


def key_of(tenant: str, ref: Ref) -> int:
    return int.from_bytes(sha256(f"{tenant}\n{ref}".encode()).digest()[:4])


def find(connection: Connection, tenant: str, refs: Collection[Ref]) -> list[Blob]:
    rows = _rows(connection, COLUMNS, {key_of(tenant, ref) for ref in refs})
    blobs = (PayloadRow(*row).blob for row in rows)
    return [blob for blob in blobs if blob.tenant == tenant and blob.ref in refs]


def unstored(connection: Connection, blobs: Iterable[Blob]) -> list[Blob]:
    """Those that have no row yet, once each and in order."""
    new: dict[tuple[str, Ref], Blob] = {}
    for blob in blobs:
        new.setdefault((blob.tenant, blob.ref), blob)
    present = stored(connection, new)
    return [blob for name, blob in new.items() if name not in present]


def stored(connection: Connection, names: Collection[tuple[str, Ref]]) -> set[tuple[str, Ref]]:
    """Those pairs of tenant and reference that have a row."""
    rows = _rows(connection, "tenant, ref", {key_of(*name) for name in names})
    return {(tenant, ref) for tenant, ref in rows if (tenant, ref) in names}


def external(connection: Connection, tenant: str) -> set[Ref]:
    """The tenant's blobs that belong in the payload store."""
    query = "SELECT ref FROM payloads WHERE tenant = ? AND data IS NULL AND parts IS NULL"
    return {ref for (ref,) in connection.execute(query, [tenant]).fetchall()}


def _rows(connection: Connection, columns: str, keys: Collection[int]) -> list[tuple[Any, ...]]:
    if not keys:
        return []
    found = connection.execute(f"SELECT position FROM payloads WHERE {_among('key', keys)}")
    positions = [position for (position,) in found.fetchall()]
    if not positions:
        return []
    query = f"SELECT {columns} FROM payloads WHERE {_among('position', positions)}"
    return connection.execute(query).fetchall()


def _among(column: str, numbers: Collection[int]) -> str:
    listed = ",".join(map(str, numbers))
    if len(numbers) == 1:
        return f"{column} = {listed}"
    kind = "UINTEGER" if column == "key" else "BIGINT"
    return f"{column} IN (SELECT unnest(string_split('{listed}', ','))::{kind})"

"""The table `payloads`.

An index on references would live in memory and grow for ever. Instead a look-up scans `key`, one
narrow column of integers, and then fetches rows by `position`, whose order lets DuckDB skip blocks.
Most of a run's payloads were stored with its events, and need no scan beyond those positions.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from hashlib import sha256
from typing import Any, NamedTuple, Self
from zlib import crc32

from affidavit.contracts.payloads import Ref
from affidavit.storage.blobs import SMALLEST_SHARED_BYTES, Blob, Form, in_batches
from affidavit.storage.sql import Connection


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
_EXTERNAL = "FROM payloads WHERE tenant = ? AND data IS NULL AND parts IS NULL"
_ROWS_BEFORE = 24
_MOST_GUESSES = 1000
_MOST_REMEMBERED = 4096


def key_of(tenant: str, name: str) -> int:
    return int.from_bytes(sha256(f"{tenant}\n{name}".encode()).digest()[:4])


class Finder:
    """Looks for payloads where they are likely to be, and only then everywhere."""

    def __init__(self, connection: Connection) -> None:
        self.likely = range(0)
        """The positions of the payloads that were stored with the runs that were read last."""
        self._connection = connection
        self._seen: OrderedDict[int, tuple[int, int]] = OrderedDict()
        """By key, the position and size of the rows that were read last. Many runs share some."""

    def find(self, tenant: str, refs: Collection[Ref]) -> dict[Ref, Blob]:
        """The blobs that have a row, and others of the tenant's that may be their parts."""
        keys = {ref: key_of(tenant, ref) for ref in refs}
        wanted = set(keys.values())
        hinted = {key: self._seen[key] for key in wanted if key in self._seen}
        if self.likely:
            near = _located(self._connection, wanted - hinted.keys(), self.likely)
            hinted |= {key: (position, size) for key, position, size in near}
        found = self._read(tenant, [*hinted.values(), *self._scan(wanted - hinted.keys())])
        # Two payloads may have one key, so a hint may have led to the other.
        misled = {key for ref, key in keys.items() if ref not in found and key in hinted}
        return found | self._read(tenant, self._scan(misled))

    def _scan(self, keys: Collection[int]) -> list[tuple[int, int]]:
        return [(position, size) for _, position, size in _located(self._connection, keys)]

    def _read(self, tenant: str, located: Iterable[tuple[int, int]]) -> dict[Ref, Blob]:
        """New parts are stored just before their recipe, and reading them now saves a look-up."""
        positions: set[int] = set()
        for position, size in located:
            more = len(positions) < _MOST_GUESSES and size >= SMALLEST_SHARED_BYTES
            positions.update(range(position - _ROWS_BEFORE * more, position + 1))
        rows = [PayloadRow(*row) for row in _rows(self._connection, COLUMNS, positions)]
        for row in rows:
            self._seen[row.key] = row.position, row.size
            self._seen.move_to_end(row.key)
        while len(self._seen) > _MOST_REMEMBERED:
            self._seen.popitem(last=False)
        return {row.ref: row.blob for row in rows if row.tenant == tenant}


def unstored(connection: Connection, blobs: Iterable[Blob]) -> list[Blob]:
    """Those that have no row yet, once each and in order."""
    new: dict[tuple[str, Ref], Blob] = {}
    for blob in blobs:
        new.setdefault((blob.tenant, blob.ref), blob)
    present = stored(connection, new)
    return [blob for name, blob in new.items() if name not in present]


def stored(connection: Connection, names: Collection[tuple[str, Ref]]) -> set[tuple[str, Ref]]:
    """Those pairs of tenant and reference that have a row."""
    located = _located(connection, {key_of(*name) for name in names})
    rows = _rows(connection, "tenant, ref", [position for _, position, _ in located])
    return {(tenant, ref) for tenant, ref in rows if (tenant, ref) in names}


def larger_than(
    connection: Connection, tenant: str, refs: Collection[Ref], size_bytes: int
) -> dict[Ref, int]:
    located = _located(connection, {key_of(tenant, ref) for ref in refs})
    large = [position for _, position, size in located if size > size_bytes]
    rows = _rows(connection, "tenant, ref, size", large)
    return {ref: size for owner, ref, size in rows if owner == tenant and ref in refs}


def external(connection: Connection, tenant: str) -> set[Ref]:
    """The tenant's blobs that belong in the payload store."""
    return {ref for (ref,) in connection.execute(f"SELECT ref {_EXTERNAL}", [tenant]).fetchall()}


def external_batches(connection: Connection, tenant: str) -> Iterator[list[Ref]]:
    """The same, for copying them. Each request to a payload store may be a round trip."""
    rows = connection.execute(f"SELECT ref, size {_EXTERNAL}", [tenant]).fetchall()
    for batch in in_batches(Blob(tenant, ref, size, Form.EXTERNAL, b"") for ref, size in rows):
        yield [blob.ref for blob in batch]


def tenants(connection: Connection) -> list[str]:
    rows = connection.execute("SELECT DISTINCT tenant FROM payloads").fetchall()
    return [tenant for (tenant,) in rows]


def _located(
    connection: Connection, keys: Collection[int], within: range | None = None
) -> list[tuple[int, int, int]]:
    """The key, position and size of each row that has one of the keys."""
    if not keys:
        return []
    query = f"SELECT key, position, size FROM payloads WHERE {among('key', keys)}"
    if within is not None:
        query += f" AND position BETWEEN {within.start} AND {within.stop - 1}"
    return connection.execute(query).fetchall()


def _rows(
    connection: Connection, columns: str, positions: Collection[int]
) -> list[tuple[Any, ...]]:
    if not positions:
        return []
    query = f"SELECT {columns} FROM payloads WHERE {among('position', positions)}"
    return connection.execute(query).fetchall()


def among(column: str, numbers: Collection[int]) -> str:
    listed = ",".join(map(str, numbers))
    if len(numbers) == 1:
        return f"{column} = {listed}"
    kind = "UINTEGER" if column == "key" else "BIGINT"
    return f"{column} IN (SELECT unnest(string_split('{listed}', ','))::{kind})"

"""A scratch copy of the store's record in a folder store's tables, for the code that reads those.

It is read in short statements, since a long snapshot would slow every commit. That is sound because
only an erasure changes rows of the record, and the copy starts again after one.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from attrs import evolve, frozen

from affidavit.contracts.names import REF_PATTERN
from affidavit.storage.archive.parquet import remove_abandoned, scratch_folder
from affidavit.storage.blobs import LARGEST_INLINE_BYTES, Blob, Form
from affidavit.storage.disk import Disk
from affidavit.storage.local.folder import Folder
from affidavit.storage.local.tables.commits import Tip
from affidavit.storage.local.tables.payloads import PayloadRow
from affidavit.storage.migrations import runner
from affidavit.storage.payload_stores import PayloadFiles
from affidavit.storage.postgres.link import Link, Rows
from affidavit.storage.sql import EVENT_COLUMNS, Connection, append_rows, scratch_database

ROWS_AT_ONCE = 4096
_BYTES_AT_ONCE = 16 << 20
_REF = re.compile(REF_PATTERN)
_LOWEST = -(2**63)
_OWN = "($1::text IS NULL OR tenant = $1)"


class _Table(NamedTuple):
    name: str
    order: str
    end: str
    """The column of `head` that has the last value of `order`."""
    columns: str
    condition: str = _OWN


_NUMBERED = (
    _Table("events", "position", "position", f"position, commit_number, {EVENT_COLUMNS}"),
    _Table("dropped", "position", "position", "position, commit_number, tenant, run_id, seq, hash"),
    _Table(
        "commits",
        "number",
        "number",
        "number, last_position, members, hash",
        "number <> 0 AND ($1::text IS NULL OR true)",
    ),
    _Table("payloads", "position", "payloads", "position, octet_length(content), form"),
)
# Rows past the head are forged. Only the head's own snapshot tells them from later commits.
_STRAYS = [
    f"ARRAY(SELECT {order} FROM affidavit.{name} WHERE {order} > head.{end} ORDER BY 1 LIMIT 100)"
    for name, order, end, *_ in _NUMBERED
]
_HEAD = f"SELECT to_jsonb(head), {', '.join(_STRAYS)} FROM affidavit.head"
_BLOBS = f"""
    SELECT position, tenant, ref, size, form,
        CASE WHEN $2 OR form = {Form.RECIPE:d} THEN content ELSE '' END
    FROM affidavit.payloads WHERE position = ANY($1::bigint[]) ORDER BY position
"""
_TOMBSTONES = f"""
    SELECT tenant, erasure, ref FROM affidavit.tombstones
    WHERE {_OWN} AND (tenant, ref, erasure) > ($2, $4, $3) ORDER BY tenant, ref, erasure LIMIT $5
"""


@frozen
class Mirror:
    connection: Connection
    """Its catalog is `store`, as in a folder. The tables that are derived from events are empty."""
    head: Mapping[str, Any]
    """The row of `head` that it is a copy as of."""
    scratch: Path
    """A private folder, which is removed with it."""

    @property
    def tip(self) -> Tip:
        head = self.head
        return Tip(head["number"], head["hash"], head["position"], head["payloads"])

    @property
    def folder(self) -> Folder:
        return Folder(self.scratch, Disk())

    @property
    def files(self) -> PayloadFiles:
        return PayloadFiles(self.folder.payloads, _ScratchDisk())


class _ScratchDisk(Disk):
    """Nothing on it need outlive a crash."""

    def fdatasync(self, file: int) -> None:
        pass

    def sync_folder(self, path: Path) -> None:
        pass


@contextmanager
def mirrored(
    link: Link,
    tenant: str | None = None,
    *,
    with_contents: bool = True,
    with_files: bool = False,
    with_head: Callable[[Connection], None] | None = None,
) -> Iterator[Mirror]:
    """With a tenant, only its rows, but every commit. It raises `failures.FAULTS` and refusals.

    Without contents, a blob that is kept in the database has empty `data`. Recipes are whole.
    `with_files` puts large blobs in `Mirror.files`, as a folder would. `with_head` is called in the
    snapshot that the head is read in, to copy what commits change. It may be called again.
    """
    remove_abandoned()  # The copy of a host that was killed may hold what has since been erased.
    while True:
        with scratch_folder() as scratch, _database(scratch) as connection:
            [(head, *strays)] = link.retrying(partial(_read_head, link, connection, with_head))
            mirror = Mirror(connection, head, scratch)
            files = mirror.files if with_files else None
            connection.execute("INSERT INTO store VALUES (?)", [head["store"]])
            for table, its_strays in zip(_NUMBERED, strays, strict=True):
                for rows in _pages(link, table, tenant, head[table.end], its_strays):
                    if table.name == "payloads":
                        _copy_blobs(link, connection, rows, files, with_contents=with_contents)
                    else:
                        append_rows(connection, table.name, rows)
            last: tuple[Any, ...] = "", _LOWEST, ""
            while rows := link.rows(_TOMBSTONES, tenant, *last, ROWS_AT_ONCE):
                append_rows(connection, "tombstones", rows)
                last = rows[-1]
            if not is_erased_since(link, head):
                yield mirror
                return


def caught_up(link: Link, mirror: Mirror, tenant: str) -> Mirror | None:
    """Adds the later commits' events and blobs, without contents. `None` after an erasure."""
    head = link.value("SELECT to_jsonb(head) FROM affidavit.head")
    events, *_, payloads = _NUMBERED
    for rows in _pages(link, events, tenant, head["position"], (), mirror.tip.events + 1):
        append_rows(mirror.connection, "events", rows)
    for rows in _pages(link, payloads, tenant, head["payloads"], (), mirror.tip.payloads + 1):
        _copy_blobs(link, mirror.connection, rows, None, with_contents=False)
    return None if is_erased_since(link, mirror.head) else evolve(mirror, head=head)


@contextmanager
def scratch_events() -> Iterator[Connection]:
    """A database with only an empty table `events`, which is much quicker to make than a mirror."""
    with scratch_folder() as folder, scratch_database(folder) as connection:
        connection.execute("""
            CREATE TABLE events (
                position BIGINT, commit_number BIGINT, tenant VARCHAR, run_id VARCHAR, seq BIGINT,
                at_us BIGINT, kind VARCHAR, body VARCHAR, hash VARCHAR
            )
        """)
        yield connection


def _read_head(
    link: Link, connection: Connection, with_head: Callable[[Connection], None] | None
) -> Rows:
    if with_head is None:
        return link.once(_HEAD)
    with link.connection.transaction():
        link.once("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        with_head(connection)
        return link.once(_HEAD)


def copy_events(link: Link, tenant: str, connection: Connection) -> None:
    """Only the tenant's events, into a table `events`."""
    query = "SELECT to_jsonb(head) FROM affidavit.head"
    while True:
        head = link.value(query)
        for rows in _pages(link, _NUMBERED[0], tenant, head["position"], ()):
            append_rows(connection, "events", rows)
        if not is_erased_since(link, head):
            return
        connection.execute("DELETE FROM events")


def is_erased_since(link: Link, head: Mapping[str, Any]) -> bool:
    return bool(link.value("SELECT erasures FROM affidavit.head") != head["erasures"])


@contextmanager
def _database(folder: Path) -> Iterator[Connection]:
    disk = _ScratchDisk()
    connection = disk.connect(folder / "store.duckdb")
    try:
        runner.migrate(disk, connection, runner.shipped(), 0)
        # With a folder store's threshold, rows would stay in memory until the end.
        connection.execute("SET checkpoint_threshold = '32MB'")
        yield connection
    finally:
        disk.disconnect(connection)


def _pages(
    link: Link,
    table: _Table,
    tenant: str | None,
    end: int,
    strays: Sequence[int],
    first: int = _LOWEST,
) -> Iterator[Rows]:
    order = table.order
    query = f"SELECT {table.columns} FROM affidavit.{table.name} WHERE {table.condition} AND"
    page = f"{query} {order} BETWEEN $2::bigint AND $3 ORDER BY {order} LIMIT $4"
    while rows := link.rows(page, tenant, first, end, ROWS_AT_ONCE):
        yield rows
        first = rows[-1][0] + 1
    if strays:
        yield link.rows(f"{query} {order} = ANY($2::bigint[]) ORDER BY {order}", tenant, strays)


def _copy_blobs(
    link: Link,
    connection: Connection,
    sizes: Rows,
    files: PayloadFiles | None,
    *,
    with_contents: bool,
) -> None:
    batches: list[list[int]] = [[]]
    total = 0
    for position, length, form in sizes:
        length *= with_contents or form == Form.RECIPE
        if (total := total + length) > _BYTES_AT_ONCE:
            batches.append([])
            total = length
        batches[-1].append(position)
    for positions in filter(None, batches):
        found = link.rows(_BLOBS, positions, with_contents)
        rows = [_payload_row(row, files, is_whole=with_contents) for row in found]
        append_rows(connection, "payloads", rows)


def _payload_row(
    stored: Sequence[Any], files: PayloadFiles | None, *, is_whole: bool
) -> PayloadRow:
    """A row that no commit could have made gets a wrong checksum, for an audit to find."""
    position, tenant, ref, size, form, content = stored
    is_known = form in tuple(Form)
    blob = Blob(tenant, ref, size, Form(form) if is_known else Form.INLINE, content)
    row = PayloadRow.of(position, blob)
    if not is_known or (is_whole and form == Form.INLINE and size != len(content)):
        return row._replace(checksum=row.checksum ^ 1)
    if files and form == Form.INLINE and size > LARGEST_INLINE_BYTES and _REF.fullmatch(ref):
        files.put(tenant, {ref: content})
        return PayloadRow.of(position, blob._replace(form=Form.EXTERNAL, content=b""))
    return row

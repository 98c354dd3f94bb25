"""A new store in PostgreSQL as the target of a move. It is made in one transaction."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from attrs import astuple, frozen

from affidavit.contracts.names import RunKey
from affidavit.contracts.once.table import Holder
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.refusals import Refusal
from affidavit.storage.addresses import Address
from affidavit.storage.blobs import Form
from affidavit.storage.local.folder import Head
from affidavit.storage.local.moving import Contents
from affidavit.storage.local.notices import saved_progress
from affidavit.storage.local.tables import payloads, quotas
from affidavit.storage.postgres import derived, schema
from affidavit.storage.postgres.folder_tables import APPEND_COLUMNS, KEY_COLUMNS
from affidavit.storage.postgres.keys import CARRIED, holder_text
from affidavit.storage.postgres.link import Link
from affidavit.storage.postgres.mirror import ROWS_AT_ONCE
from affidavit.storage.sql import EVENT_COLUMNS, Connection, streamed, windows

_BLOBS_AT_ONCE = 1024
_COPIED = {
    "events": f"position, commit_number, {EVENT_COLUMNS}",
    "dropped": "position, commit_number, tenant, run_id, seq, hash",
    "commits": "number, last_position, members, hash",
    "tombstones": "tenant, erasure, ref",
    "session_appends": APPEND_COLUMNS,
}
_HEAD = """
    UPDATE affidavit.head
    SET number = $1, hash = $2, payloads = $3, backup = $4, backup_id = $5,
        confirmed_by = $6::jsonb, position = (SELECT max(last_position) FROM affidavit.commits)
"""
# A dropped event keeps its place, since `derive` takes events whose positions have no gap.
_EVERY_POSITION = f"""(
    SELECT position, {EVENT_COLUMNS} FROM events
    UNION ALL SELECT position, tenant, run_id, seq, 0, '', '', hash FROM dropped
)"""
_CARRIED_KEYS = """
    SELECT version = max(version) OVER (PARTITION BY tenant, key), * EXCLUDE (prefix) FROM once_keys
    WHERE tenant IN (SELECT tenant FROM dropped)
"""


@frozen
class NewSchema:
    """A `moving.Target`."""

    address: Address

    def has_store(self) -> bool:
        return schema.exists(self.address)

    def goes_on_from(self, head: Head) -> bool:
        query = "SELECT 1 FROM affidavit.commits WHERE number = $1 AND hash = $2"
        with closing(Link(self.address)) as link:
            return bool(link.rows(query, head.commit, head.hash))

    def build(self, contents: Contents, retire: Callable[[], None], *, with_blobs: bool) -> None:
        def in_one_transaction() -> None:
            with link.connection.transaction():
                if schema.migrate(link, contents.head.store):
                    message = f"{self.address} has become a store meanwhile. Name a new schema."
                    raise Refusal("file.exists", message)
                _copy_record(link, contents, with_blobs=with_blobs)
                _derive(link, contents.connection)
                _copy_quotas(link, contents.connection)
                _copy_notices(link, contents)
                retire()

        with closing(Link(self.address)) as link:
            link.retrying(in_one_transaction)


def _copy(link: Link, table: str, columns: str, rows: Iterable[Sequence[Any]]) -> None:
    statement = link.sql(f"COPY affidavit.{table} ({columns}) FROM STDIN").encode()
    with link.connection.cursor() as cursor, cursor.copy(statement) as copy:
        for row in rows:
            copy.write_row(row)


def _copy_record(link: Link, contents: Contents, *, with_blobs: bool) -> None:
    connection, head = contents.connection, contents.head
    for table, columns in _COPIED.items():
        _copy(link, table, columns, streamed(connection, f"SELECT {columns} FROM {table}"))
    columns = "position, tenant, ref, size, form, content"
    _copy(link, "payloads", columns, _blob_rows(contents, with_blobs=with_blobs))
    backup = head.backup, head.backup_id, json.dumps(head.confirmed_by or {})
    link.once(_HEAD, head.commit, head.hash, head.payloads, *backup)


def _blob_rows(contents: Contents, *, with_blobs: bool) -> Iterator[tuple[Any, ...]]:
    connection = contents.connection
    for window in windows(connection, "payloads", payloads.COLUMNS, "position", _BLOBS_AT_ONCE):
        for row in map(payloads.PayloadRow._make, window):
            tenant, ref, size, form, content = row.blob
            if with_blobs and form is Form.EXTERNAL:
                form, content = Form.INLINE, contents.external.get(tenant, [ref])[ref]
            yield row.position, tenant, ref, size, int(form), content


def _add_rows(link: Link, made: Mapping[str, Sequence[Any]], base: int = 0) -> None:
    if text := derived.as_json(made):
        link.once("SELECT affidavit.add_rows($1::jsonb, $2)", text, base)


def _derive(link: Link, connection: Connection) -> None:
    """A dropped run's claims are gone, so the keys of its tenant are carried as they stand."""
    dropping = {row[0] for row in streamed(connection, "SELECT DISTINCT tenant FROM dropped")}
    known: dict[RunKey, derived.RunRows] = {}
    base = 0
    for window in windows(connection, _EVERY_POSITION, EVENT_COLUMNS, "position", ROWS_AT_ONCE):
        made, after = derived.derive(list(map(Entry._make, window)), known, None, None)
        made["key_events"] = [row for row in made["key_events"] if row["tenant"] not in dropping]
        made.pop("session_appends", None)
        _add_rows(link, made, base)
        for key, rows in after.items():
            if rows.run is None:
                known.pop(key, None)
            else:
                known[key] = rows.placed(base)
        base += len(window)
    # Format 1 has no event for a request that was withdrawn, and the folder has left those out.
    still_open = [row[0] for row in streamed(connection, "SELECT position FROM open_requests")]
    ended = "position NOT IN (SELECT unnest($1::bigint[]))"
    link.once(f"DELETE FROM affidavit.open_requests WHERE {ended}", still_open)
    carried = (
        (tenant, key, base if is_last else -version, "", CARRIED, "", holder_text(Holder(*holder)))
        for is_last, tenant, key, version, *holder in streamed(connection, _CARRIED_KEYS)
    )
    _copy(link, "key_events", KEY_COLUMNS, carried)


def _copy_quotas(link: Link, connection: Connection) -> None:
    standing = quotas.standing(connection)
    made: dict[str, list[Any]] = {
        "old_quotas": [tenant for tenant, _ in standing],
        "quotas": [derived.quota_row(*each) for each in standing],
        "quota_charges": list(map(derived.charge_row, quotas.charges(connection))),
    }
    _add_rows(link, made)
    query = """
        SELECT quota, value, calls, tokens, usd, at_us FROM quota_use
        WHERE quota IN (SELECT id FROM quotas)
    """
    use = (((quota, value, 0), counts) for quota, value, *counts in streamed(connection, query))
    while some := list(islice(use, ROWS_AT_ONCE)):
        _add_rows(link, {"quota_use": list(derived.use_rows(some))})


def _copy_notices(link: Link, contents: Contents) -> None:
    progress = saved_progress(contents.folder)
    _copy(link, "notice_positions", "tenant, position", progress.positions.items())
    columns = "position, tenant, run_id, seq, failures, retry_us"
    _copy(link, "failed_notices", columns, map(astuple, progress.failed.values()))

"""Fills a mirror's derived tables, which makes it a whole folder store.

What follows from the events is worked out by the folder's rules. What outlives a drop is copied.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from affidavit.contracts.once.table import Holder
from affidavit.contracts.quotas.rules import LENGTHS_US, period_around
from affidavit.contracts.record.indexes import OPEN_REQUESTS, OPEN_RUNS, SessionAppend
from affidavit.contracts.vocabulary import Period
from affidavit.storage.local import notices
from affidavit.storage.local.tables import indexes, keys, sessions, summaries
from affidavit.storage.local.tables.quotas import use_key
from affidavit.storage.notices import NoticeProgress, Owed
from affidavit.storage.postgres.keys import holder_after
from affidavit.storage.postgres.link import Link, Rows
from affidavit.storage.postgres.mirror import ROWS_AT_ONCE, Mirror
from affidavit.storage.postgres.quotas import CHARGE_COLUMNS
from affidavit.storage.sql import Connection, append_rows, streamed

APPEND_COLUMNS = ", ".join(SessionAppend._fields)
KEY_COLUMNS = "tenant, key, position, run_id, kind, body, holder"
_HASH = re.compile("[0-9a-f]{15}")
_LONGER = dict(zip(LENGTHS_US.values(), list(Period)[1:], strict=True))
_PLACES = """
    INSERT INTO run_places
    SELECT ('0x' || left(sha256(tenant || chr(10) || run_id), 8))::UINTEGER,
        min(position), max(position), 1, 0
    FROM events GROUP BY tenant, run_id
"""
_MERGE_USE = """
    CREATE TEMP TABLE merged_use AS
    SELECT key, quota, value, sum(calls) AS calls, sum(tokens) AS tokens, sum(usd) AS usd, at_us
    FROM quota_use GROUP BY ALL;
    DELETE FROM quota_use;
    INSERT INTO quota_use SELECT *, true FROM merged_use
    WHERE calls <> 0 OR tokens <> 0 OR usd <> 0 ORDER BY key;
    DROP TABLE merged_use
"""


def pages(link: Link, table: str, columns: str, key: str) -> Iterator[Rows]:
    """All of a table, in the order of its primary `key`, with no snapshot held in between."""
    places = [columns.split(", ").index(name) for name in key.split(", ")]
    query = f"SELECT {columns} FROM affidavit.{table} {{}} ORDER BY {key} LIMIT {ROWS_AT_ONCE}"
    after = f"WHERE ({key}) > ({', '.join(f'${n + 1}' for n in range(len(places)))})"
    rows = link.rows(query.format(""))
    while rows:
        yield rows
        rows = link.rows(query.format(after), *[rows[-1][place] for place in places])


def copy_quotas(link: Link, connection: Connection) -> None:
    """For the snapshot of the head, since commits change these rows."""
    connection.execute("DELETE FROM quotas; DELETE FROM quota_charges; DELETE FROM quota_use")
    append_rows(connection, "quotas", link.once("SELECT * FROM affidavit.quotas"))
    charges = link.once(f"SELECT {CHARGE_COLUMNS} FROM affidavit.quota_charges")
    append_rows(
        connection, "quota_charges", [(*r[:4], int(r[4]), int(r[5]), *r[6:]) for r in charges]
    )
    link.once("""
        DECLARE used NO SCROLL CURSOR FOR
        SELECT quota, value, start_us, end_us, calls, tokens, usd FROM affidavit.quota_use
        WHERE quota IN (SELECT id FROM affidavit.quotas)
    """)
    while rows := link.once(f"FETCH {ROWS_AT_ONCE} FROM used"):
        append_rows(connection, "quota_use", [part for row in rows for part in _use_rows(*row)])


def _use_rows(quota: str, value: str, start_us: int, end_us: int, *counts: Any) -> Rows:
    """A folder counts each use once, and this store in a period of every length.

    So a period's counts go at its start, and are taken from the start of the next longer one. What
    remains there is the use of the shorter periods that have been forgotten.
    """

    def row(sign: int, at_us: int) -> tuple[Any, ...]:
        return use_key(quota, value), quota, value, *[sign * int(n) for n in counts], at_us, False

    if (start_us, end_us) == period_around(None, 0):
        return [row(1, 0)]
    longer = _LONGER.get(end_us - start_us)
    return [row(1, start_us), row(-1, period_around(longer, start_us)[0] if longer else 0)]


def copy_keys(link: Link, connection: Connection) -> None:
    """Into `key_events`, with the rows of commits later than the mirror's."""
    connection.execute("""
        CREATE OR REPLACE TABLE key_events (
            tenant VARCHAR, key VARCHAR, position BIGINT, run_id VARCHAR, kind VARCHAR,
            body VARCHAR, holder VARCHAR
        )
    """)
    for rows in pages(link, "key_events", KEY_COLUMNS, "tenant, key, position"):
        append_rows(connection, "key_events", rows)


def rows_by_key(connection: Connection, end: int) -> Iterator[tuple[keys.Key, Iterator[Any]]]:
    query = f"FROM key_events WHERE position <= {end:d} ORDER BY tenant, key, position"
    return groupby(streamed(connection, query), itemgetter(0, 1))


def fill_keys(connection: Connection, end: int) -> None:
    """From `key_events`: a row for each key's last holder, and one for each write before."""
    new: Rows = []
    for key, rows in rows_by_key(connection, end):
        if not _HASH.match(key[1]):  # A folder passes over a malformed one too.
            continue
        holder, version = Holder(), 1
        for row in rows:
            before, holder = holder, holder_after(holder, *row[3:])
            if before.result is not None and _write_of(before) != _write_of(holder):
                new.append(keys.row_of(key, version, before))
                version += 1
        new.append(keys.row_of(key, version, holder))
        if len(new) >= ROWS_AT_ONCE:
            append_rows(connection, "once_keys", new)
            new = []
    append_rows(connection, "once_keys", new)


def _write_of(holder: Holder) -> Sequence[str | None]:
    return holder.writer, holder.result


def fill(link: Link, mirror: Mirror) -> None:
    """The mirror must have been made with `copy_quotas`."""
    connection, end = mirror.connection, mirror.tip.events
    connection.execute(_MERGE_USE)
    connection.execute(_PLACES)
    indexes.fill(connection, (OPEN_RUNS.table, OPEN_REQUESTS.table))
    summaries.fill(connection)
    connection.execute(f"INSERT INTO session_signals BY NAME {sessions.SIGNALS} ORDER BY position")
    for rows in pages(link, "session_appends", APPEND_COLUMNS, "position"):
        append_rows(connection, "session_appends", [row for row in rows if row[2] <= end])
    copy_keys(link, connection)
    fill_keys(connection, end)
    connection.execute("DROP TABLE key_events")


def copy_notices(link: Link, mirror: Mirror) -> None:
    """In one statement, since a notice that fails moves from one table to the other."""
    query = """
        SELECT
            (SELECT jsonb_object_agg(tenant, least(position, $1)) FROM affidavit.notice_positions),
            (SELECT jsonb_agg(failed) FROM affidavit.failed_notices AS failed WHERE position <= $1)
    """
    [(positions, failed)] = link.rows(query, mirror.tip.events)
    if positions or failed:
        owed = {row["position"]: Owed(**row) for row in failed or ()}
        notices.save_progress(mirror.folder, NoticeProgress(positions or {}, owed))

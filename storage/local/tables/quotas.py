"""The tables `quotas`, `quota_charges` and `quota_use`, which a `Tally` derives from events.

A flush changes them in the transaction that adds its events. Erasures and drops copy them whole.

`quota_use` has sums to be added up, so that a flush only appends. Now and then it is merged and
sorted by `key`, and DuckDB's zone maps then lead a look-up to one block, with no index in memory.
"""

from collections.abc import Collection, Mapping, Sequence
from hashlib import sha256
from typing import Any

from affidavit.contracts.names import RunKey
from affidavit.contracts.quotas.rules import (
    DIMENSIONS,
    LENGTHS_US,
    Standing,
    period_around,
    standing_from,
)
from affidavit.contracts.quotas.tally import KINDS, Charge, Meter, Tally
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.values.converter import unstructure
from affidavit.contracts.values.jsontext import dumps_text, loads
from affidavit.contracts.vocabulary import Period
from affidavit.storage.conditions import Conditions
from affidavit.storage.local.journal import JournalCommit
from affidavit.storage.local.tables.payloads import among, key_of
from affidavit.storage.sql import (
    EVENT_COLUMNS,
    Connection,
    append_rows,
)

LEAST_UNSORTED = 32_768
_UNSORTED_SHARE = 16
"""The table is sorted anew once so many rows, and more than one in so many, are out of order."""
_MOST_FILTER_LOG2 = 25
"""That is 4 MiB."""
_CHANGES = (e.QuotaSet.kind, e.QuotaRemoved.kind)


def standing(connection: Connection) -> list[tuple[str, Standing]]:
    """Each with its tenant."""
    rows = connection.execute("SELECT * FROM quotas ORDER BY tenant, first_us, id").fetchall()
    return [(tenant, standing_from(*rest)) for tenant, *rest in rows]


def charges(connection: Connection) -> list[Charge]:
    return list(map(charge_from, connection.execute("SELECT * FROM quota_charges").fetchall()))


def charge_from(row: Sequence[Any]) -> Charge:
    """From a row of `quota_charges` in either store."""
    drawn_on = tuple(map(tuple, loads(row[6])))
    return Charge._make(row)._replace(tokens=int(row[4]), usd=int(row[5]), drawn_on=drawn_on)


def keep(connection: Connection, commits: Sequence[JournalCommit]) -> None:
    """Bring the tables up to date with these commits, whose events `events` has already."""
    before = standing(connection)
    changed = {each.tenant for c in commits for each in c.entries if each.kind in _CHANGES}
    if not (tenants := changed | {tenant for tenant, _ in before}):
        return
    entries = [
        entry for c in commits for entry in c.entries if entry.kind in KINDS and entry[0] in tenants
    ]
    charged = charges(connection)
    tally = Tally(before, charged)
    calling = {entry[:2] for entry in entries if entry.kind == e.CallIntent.kind}
    earlier = calling - {entry[:2] for entry in entries if entry.seq == 1}
    for entry in (*starts(connection, earlier), *entries):
        tally.note(entry)
    if changed:
        _replace_quotas(connection, tally)
    still_charged = [charge for of_run in tally.charges.values() for charge in of_run.values()]
    if still_charged != charged:
        connection.execute("DELETE FROM quota_charges")
        rows = [
            (*each[:6], dumps_text(each.drawn_on), *each[7:])
            for each in still_charged
            if tally.meters_of(each)
        ]
        append_rows(connection, "quota_charges", rows)
    add_use(connection, tally.use)


def _replace_quotas(connection: Connection, tally: Tally) -> None:
    rows = [
        (tenant, *quota[:3], dumps_text(unstructure(quota.terms)))
        for tenant, of_tenant in tally.quotas.items()
        for quota in of_tenant.values()
    ]
    connection.execute("DELETE FROM quotas")
    append_rows(connection, "quotas", rows)


def starts(connection: Connection, runs: Collection[RunKey]) -> list[Entry]:
    """The first entry of each run. `run_places` says where to look first."""
    if not runs:
        return []
    keys = among("key", {key_of(*run) for run in runs})
    query = f"SELECT min(first_event) FROM run_places WHERE {keys} GROUP BY key"
    likely = [position for (position,) in connection.execute(query).fetchall()]
    found: dict[RunKey, Entry] = {}
    for place in (among("position", likely) if likely else "false", "true"):
        if missing := {run[1] for run in runs if run not in found}:
            query = f"""
                SELECT {EVENT_COLUMNS} FROM events WHERE {place} AND seq = 1
                    AND run_id IN (SELECT unnest(string_split(?, chr(10))))
            """
            rows = connection.execute(query, ["\n".join(missing)]).fetchall()
            found |= {row[:2]: Entry._make(row) for row in rows if row[:2] in runs}
    return list(found.values())


def use_key(quota_id: str, value: str) -> int:
    return int.from_bytes(sha256(f"{quota_id}\n{value}".encode()).digest()[:8], signed=True)


class KeyFilter:
    """A bit for each key of `quota_use`, which spares most new label values their look-up."""

    def __init__(self, connection: Connection) -> None:
        [(rows,)] = connection.execute("SELECT count(*) FROM quota_use").fetchall()
        self._mask = (1 << min(rows.bit_length() + 5, _MOST_FILTER_LOG2)) - 1
        query = f"SELECT bitstring_agg(key & {self._mask}, 0, {self._mask})::BLOB FROM quota_use"
        [(self._bits,)] = connection.execute(query).fetchall()

    def may_have(self, quota_id: str, value: str) -> bool:
        place, bit = divmod(use_key(quota_id, value) & self._mask, 8)
        return self._bits is not None and bool(self._bits[place] & 0x80 >> bit)


def add_use(connection: Connection, use: Mapping[Meter, Sequence[int]]) -> None:
    """Each meter comes with what to add to its counts, and the time of its latest intent."""
    rows = [(use_key(*meter[:2]), *meter[:2], *sums, False) for meter, sums in use.items()]
    if not rows:
        return
    append_rows(connection, "quota_use", rows)
    query = "SELECT count(*) FILTER (NOT sorted), count(*) FROM quota_use"
    [(unsorted, total)] = connection.execute(query).fetchall()
    if unsorted > max(LEAST_UNSORTED, total // _UNSORTED_SHARE):
        _sort(connection, min(sums[-1] for sums in use.values()))


def _sort(connection: Connection, now_us: int) -> None:
    """Older sums are merged into longer periods, which a quota may yet be changed to."""
    spans = []
    for shorter, longer in zip(LENGTHS_US.values(), list(Period)[1:], strict=True):
        # The period before this one too, for a host whose clock is behind.
        since_us = period_around(longer, period_around(longer, now_us)[0] - 1)[0]
        spans.append(f"WHEN at_us >= {since_us} THEN at_us - at_us % {shorter}")
    connection.execute(f"""
        CREATE TEMP TABLE merged_use AS
        SELECT key, quota, value, sum(calls), sum(tokens), sum(usd), max(at_us), true
        FROM quota_use WHERE quota IN (SELECT id FROM quotas)
        GROUP BY key, quota, value, CASE {" ".join(spans)} END;
        DELETE FROM quota_use;
        INSERT INTO quota_use FROM merged_use ORDER BY key;
        DROP TABLE merged_use
    """)


def used(
    connection: Connection, wanted: Sequence[tuple[str, str, int, int]]
) -> list[tuple[int, ...]]:
    """The counts of each quota's id and label value, from one time up to another."""
    rows: dict[tuple[str, str], list[tuple[int, ...]]] = {}
    for allowance in {each[:2] for each in wanted}:
        query = f"SELECT * FROM quota_use WHERE key = {use_key(*allowance)}"
        found = connection.execute(query).fetchall()
        rows[allowance] = [row[3:7] for row in found if row[1:3] == allowance]
    return [
        tuple(
            sum(row[column] for row in rows[quota_id, value] if start_us <= row[3] < end_us)
            for column in range(len(DIMENSIONS))
        )
        for quota_id, value, start_us, end_us in wanted
    ]


def use_in(where: Conditions, quota_id: str, period_us: tuple[int, int], value: str | None) -> str:
    where.add("quota = {}", quota_id)
    where.add("at_us >= {}", period_us[0])
    where.add("at_us < {}", period_us[1])
    if value is not None:
        where.add(f"key = {use_key(quota_id, value)} AND value = {{}}", value)
    sums = ", ".join(f"sum({dimension}) AS {dimension}" for dimension in DIMENSIONS)
    return f"SELECT value, {sums} FROM quota_use WHERE {where} GROUP BY value"

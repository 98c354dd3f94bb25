"""Checks the tables `runs` and `run_charges` against a mirror's events.

Commits go on meanwhile, so only the sums of runs that the mirror has as sealed are compared.
"""

from affidavit.contracts.summaries.charges import AMOUNTS
from affidavit.storage.local.tables.summaries import SUMS, Tables, differing, recorded
from affidavit.storage.postgres.folder_tables import pages
from affidavit.storage.postgres.link import Link
from affidavit.storage.postgres.mirror import Mirror
from affidavit.storage.sql import Connection, append_rows

_POSITIONS_AT_ONCE = 50_000
_AMOUNTS = ", ".join(AMOUNTS)
_TYPED_AMOUNTS = ", ".join(f"{amount} HUGEINT" for amount in AMOUNTS)
_RUN = f"tenant, position, run_id, at_us, mode, flow, session, labels, sealed, status, {_AMOUNTS}"
_START = "tenant, started, run_id, at_us, mode, flow, session"
_LABELS = "list_sort(list_zip(label_keys, label_values))"
_GROUP = "tenant, started, mode, flow, tool, model"
_ANY_AMOUNT = " OR ".join(f"{amount} <> 0" for amount in AMOUNTS)


def missummed(link: Link, mirror: Mirror) -> list[tuple[str, str]]:
    """Each tenant and table whose rows aren't those of its events."""
    connection = mirror.connection
    with recorded(connection) as right:
        _copy_runs(link, connection, right, mirror.tip.events)
        _copy_charges(link, connection, mirror.tip.events)
        starts = f"(SELECT {_START}, {_LABELS}, status FROM {{}})"
        runs = f"{right.starts} LEFT JOIN {right.seals} USING (started)"
        charges = f"({right.charges} JOIN {right.starts} USING (started))"

        def sums(table: str, group: str) -> str:
            sealed = f"{table} SEMI JOIN {right.seals} USING (started)"
            return f"(FROM (SELECT {group}, {SUMS} FROM {sealed} GROUP BY ALL) WHERE {_ANY_AMOUNT})"

        pairs = [
            ("runs", starts.format("copied_runs"), starts.format(runs)),
            ("runs", sums("copied_runs", "tenant, started"), sums(charges, "tenant, started")),
            ("run_charges", sums("copied_charges", _GROUP), sums(charges, _GROUP)),
        ]
        found: set[tuple[str, str]] = set()
        for table, kept, due in pairs:
            query = f"SELECT DISTINCT tenant, '{table}' FROM ({differing(kept, due)})"
            found.update(connection.execute(query).fetchall())
    connection.execute("DROP TABLE copied_runs; DROP TABLE copied_charges")
    return sorted(found)


def _copy_runs(link: Link, connection: Connection, right: Tables, end: int) -> None:
    amounts = ", ".join(f"0::HUGEINT AS {amount}" for amount in AMOUNTS)
    connection.execute(f"""
        CREATE OR REPLACE TABLE copied_runs AS
        SELECT {_START}, label_keys, label_values, '' AS status, {amounts}
        FROM {right.starts} LIMIT 0
    """)
    for page in pages(link, "runs", _RUN, "tenant, position"):
        rows = []
        for row in (row for row in page if row[1] <= end):
            labels, sealed, status, *sums = row[7:]
            labels = labels if isinstance(labels, dict) else {}
            later = [*labels], [*map(str, labels.values())], None if (sealed or 0) > end else status
            rows.append((*row[:7], *later, *(int(each or 0) for each in sums)))
        append_rows(connection, "copied_runs", rows)


def _copy_charges(link: Link, connection: Connection, end: int) -> None:
    connection.execute(f"""
        CREATE OR REPLACE TABLE copied_charges (
            tenant VARCHAR, started BIGINT, mode VARCHAR, flow VARCHAR, tool VARCHAR, model VARCHAR,
            {_TYPED_AMOUNTS}
        )
    """)
    query = f"""
        SELECT {_GROUP}, {_AMOUNTS} FROM affidavit.run_charges WHERE started > $1 AND started <= $2
    """
    for low in range(0, end, _POSITIONS_AT_ONCE):
        page = link.rows(query, low, low + _POSITIONS_AT_ONCE)
        rows = [(*row[:6], *(int(each or 0) for each in row[6:])) for row in page]
        append_rows(connection, "copied_charges", rows)

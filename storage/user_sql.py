"""A user's SQL, run in a DuckDB instance of its own that has only ever held one tenant's events."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import duckdb

from affidavit.contracts.refusals import Refusal
from affidavit.storage.maintenance import QueryResult
from affidavit.storage.migrations.runner import add_views
from affidavit.storage.sql import Connection, literal, scratch_database

EVENTS_FILE = "extract.duckdb"
_POLL_SECONDS = 0.02
_RESTRICTIONS = """
    SET TimeZone = 'UTC';
    SET max_temp_directory_size = '4GB';
    SET enable_external_access = false;
    SET lock_configuration = true;
"""


def run_query(
    scratch: Path, query: str, max_rows: int, timeout_seconds: float, poll: Callable[[], None]
) -> QueryResult:
    """Query the events that `copy_events` left in `scratch`. Whatever `poll` raises stops it."""
    try:
        with (
            scratch_database(scratch) as connection,
            ThreadPoolExecutor(1, "affidavit-sql") as thread,
        ):
            _check_statement(connection, query)
            _load(connection, scratch / EVENTS_FILE)
            result = thread.submit(_fetch, connection, query, max_rows)
            try:
                deadline = time.monotonic() + timeout_seconds
                while not wait([result], _POLL_SECONDS).done:
                    poll()
                    if time.monotonic() > deadline:
                        raise Refusal(
                            "sql.limit",
                            f"The query was stopped after {timeout_seconds:g} seconds. "
                            "Narrow it, or raise the time limit.",
                        )
                return result.result()
            finally:
                # An interrupt that comes before the query has begun is lost.
                while not result.done():
                    connection.interrupt()
                    wait([result], _POLL_SECONDS)
    except (duckdb.Error, ValueError, OverflowError) as error:
        raise Refusal("sql.invalid", f"The query failed. {error}") from None


def _check_statement(connection: Connection, query: str) -> None:
    kinds = [statement.type for statement in connection.extract_statements(query)]
    # DuckDB runs a PIVOT as several statements, and calls that MULTI.
    if len(kinds) != 1 or kinds[0].name not in ("SELECT", "EXPLAIN", "MULTI"):
        raise Refusal(
            "sql.invalid",
            f"{query!r:.80} is not one query. Give one SELECT: the record can't be changed.",
        )


def _load(connection: Connection, file: Path) -> None:
    """A query may read its own database's file, so it gets a database that has none."""
    connection.execute(f"""
        ATTACH {literal(file)} AS source (READ_ONLY);
        CREATE TABLE events AS FROM source.events;
        DETACH source;
    """)
    file.unlink()
    add_views(connection)
    connection.execute(_RESTRICTIONS)


def _fetch(connection: Connection, query: str, max_rows: int) -> QueryResult:
    connection.execute(query)
    columns = tuple(column[0] for column in connection.description)
    rows = connection.fetchmany(max_rows + 1)
    if len(rows) > max_rows:
        raise Refusal(
            "sql.limit",
            f"The query gives more than {max_rows:,} rows. Add a LIMIT, or raise the row limit.",
        )
    return QueryResult(columns, tuple(rows))

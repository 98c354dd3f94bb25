"""What all our uses of DuckDB share: settings, quoting, long scans and scratch databases."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import duckdb

from affidavit.contracts.labels import Labels
from affidavit.contracts.record.chain import Entry

Connection: TypeAlias = duckdb.DuckDBPyConnection

DUCKDB_SETTINGS: dict[str, str] = {
    "autoinstall_known_extensions": "false",
    "autoload_known_extensions": "false",
    "python_enable_replacements": "false",
    "storage_compatibility_version": "v1.4.0",
    # The default of 256 KiB leaves much of a small store as padding.
    "default_block_size": "65536",
    # The store checkpoints when it reuses its journal, which bounds the write-ahead log.
    "checkpoint_threshold": "1TB",
    # DuckDB is a guest in the host's process. Past this limit it spills to disk.
    "memory_limit": "256MB",
    "threads": "2",
    # It gives wrong rows for ORDER BY with LIMIT on a table from which rows were deleted.
    "disabled_optimizers": "row_group_pruner",
}

EVENT_COLUMNS = ", ".join(Entry._fields)
_ROWS_AT_ONCE = 512
"""The appender holds the interpreter's lock, which the event loop may be waiting for."""


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def one_of(column: str, texts: Collection[str] | None) -> str:
    """A condition. With `None`, every row meets it."""
    if texts is None:
        return "true"
    return f"{column} IN ({', '.join(map(literal, texts))})" if texts else "false"


def has_labels(labels: Labels, stored: str = "body -> 'labels'") -> str:
    """A condition: that `stored`, the JSON of a run's labels, has all of these."""
    pairs = ", ".join(f"[{literal(key)}, {literal(value)}]" for key, value in labels)
    return f"list_has_all(try(({stored})::JSON::VARCHAR[][]), [{pairs}])" if labels else "true"


def append_rows(connection: Connection, table: str, rows: Sequence[tuple[Any, ...]]) -> None:
    if rows:
        with connection.appender(table) as appender:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                appender.append_rows(rows[start : start + _ROWS_AT_ONCE])


def windows(
    connection: Connection, table: str, columns: str, order: str, width: int
) -> Iterator[list[tuple[Any, ...]]]:
    """The table's rows in lists, one for each range of `width` in the integer column `order`."""
    [(low,)] = connection.execute(f"SELECT min({order}) FROM {table}").fetchall()
    while low is not None:
        high = min(low + width - 1, 2**63 - 1)
        query = f"SELECT {columns} FROM {table} WHERE {order} BETWEEN ? AND ? ORDER BY {order}"
        yield connection.execute(query, [low, high]).fetchall()
        query = f"SELECT min({order}) FROM {table} WHERE {order} > ?"
        [(low,)] = connection.execute(query, [high]).fetchall()


def streamed(connection: Connection, query: str) -> Iterator[tuple[Any, ...]]:
    """The query's rows, from a cursor of its own so that other queries can run meanwhile."""
    with connection.cursor() as cursor:
        cursor.execute(query)
        while rows := cursor.fetchmany(2048):
            yield from rows


@contextmanager
def scratch_database(folder: Path) -> Iterator[Connection]:
    """A database in memory. What doesn't fit there spills into `folder`."""
    settings = {**DUCKDB_SETTINGS, "temp_directory": str(folder / "spill")}
    with closing(duckdb.connect(":memory:", config={**settings})) as connection:
        hide_progress(connection)
        yield connection


def hide_progress(connection: Connection) -> None:
    """In Jupyter without ipywidgets there is no progress bar, and even turning it off fails."""
    if connection.execute("SELECT current_setting('enable_progress_bar')").fetchall() == [(True,)]:
        connection.execute("SET enable_progress_bar = false")

"""Writes a new database from the open one, whose file must never be copied."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from affidavit.storage.disk import Connection
from affidavit.storage.tables.quoting import identifier, literal


@contextmanager
def attached(connection: Connection, path: Path) -> Iterator[None]:
    """A new database as the catalog `draft`. It is whole and durable if the block succeeds."""
    connection.execute(f"ATTACH {literal(path)} AS draft")
    try:
        yield
        connection.execute("CHECKPOINT draft")
    finally:
        connection.execute("DETACH draft")


def copy_database(connection: Connection, **conditions: str) -> None:
    """Into `draft`, with the user's own tables. `conditions` pick the rows of ours, by table."""
    connection.execute("COPY FROM DATABASE store TO draft (SCHEMA)")
    # In the order of their making, so that a foreign key finds its rows.
    tables = """
        SELECT schema_name, table_name FROM duckdb_tables()
        WHERE database_name = 'draft' ORDER BY table_oid
    """
    for names in connection.execute(tables).fetchall():
        table = ".".join(map(identifier, names))
        where = conditions.get(names[1], "true") if names[0] == "main" else "true"
        # In a store that is only read, the catalog in use adds the journal's rows to a table's.
        source = table if names[0] == "main" else f"store.{table}"
        connection.execute(f"INSERT INTO draft.{table} FROM {source} WHERE {where}")

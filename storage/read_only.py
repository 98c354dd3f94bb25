"""Reading a store whose disk takes no writes. What is only in its journal is folded in memory."""

from affidavit.storage.disk import Connection
from affidavit.storage.tables.quoting import identifier

UNFOLDED = "unfolded_"
"""How the names of the tables in memory begin."""
_GROWING = ("events", "commits", "payloads")


def overlay(connection: Connection) -> None:
    """From here on, each table's name means its stored rows and those in memory."""
    tables = "SELECT table_name FROM duckdb_tables() WHERE database_name = 'store'"
    names = connection.execute(f"{tables} AND schema_name = 'main'").fetchall()
    connection.execute("USE memory")
    for (name,) in names:
        rows = f"FROM store.{identifier(name)}"
        if name in _GROWING:
            connection.execute(f"CREATE TABLE {UNFOLDED}{name} AS {rows} LIMIT 0")
            rows += f" UNION ALL FROM {UNFOLDED}{name}"
        connection.execute(f"CREATE VIEW {identifier(name)} AS {rows}")

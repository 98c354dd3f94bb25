"""Ordered scans of a table, and scratch DuckDB instances."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import duckdb

from affidavit.storage.disk import DUCKDB_SETTINGS, Connection, hide_progress
from affidavit.storage.local.migrations import runner


def windows(
    connection: Connection, table: str, columns: str, order: str, width: int
) -> Iterator[list[tuple[Any, ...]]]:
    """Rows by ranges of the integer column `order`, skipping the ranges that are empty."""
    [(low,)] = connection.execute(f"SELECT min({order}) FROM {table}").fetchall()
    while low is not None:
        high = min(low + width - 1, 2**63 - 1)
        query = f"SELECT {columns} FROM {table} WHERE {order} BETWEEN ? AND ? ORDER BY {order}"
        yield connection.execute(query, [low, high]).fetchall()
        query = f"SELECT min({order}) FROM {table} WHERE {order} > ?"
        [(low,)] = connection.execute(query, [high]).fetchall()


def streamed(connection: Connection, query: str) -> Iterator[tuple[Any, ...]]:
    """On a cursor of its own, so that other queries can run meanwhile."""
    with connection.cursor() as cursor:
        cursor.execute(query)
        while rows := cursor.fetchmany(2048):
            yield from rows


_VIEW = re.compile(r"^CREATE (?:OR REPLACE )?VIEW .*?;$", re.MULTILINE | re.DOTALL)


@contextmanager
def scratch_database(folder: Path) -> Iterator[Connection]:
    """In memory. What doesn't fit there spills into `folder`."""
    settings = {**DUCKDB_SETTINGS, "temp_directory": str(folder / "spill")}
    with closing(duckdb.connect(":memory:", config={**settings})) as connection:
        hide_progress(connection)
        yield connection


def add_views(connection: Connection) -> None:
    """The store's, over a table `events`."""
    for migration in runner.shipped():
        for view in _VIEW.findall(migration):
            connection.execute(view)

"""Reads a table in order without sorting, or holding, all of it."""

from collections.abc import Iterator
from typing import Any

from affidavit.storage.disk import Connection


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

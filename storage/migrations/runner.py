"""Brings a database up to date, and checks that its schema is still the one we left."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

import duckdb

from affidavit.contracts.refusals import Refusal
from affidavit.storage import failures
from affidavit.storage.disk import Disk
from affidavit.storage.sql import Connection

_CREATED = re.compile(r"^CREATE (?:OR REPLACE )?(TABLE|VIEW) (\w+)", re.MULTILINE)
_VIEW = re.compile(r"^CREATE (?:OR REPLACE )?VIEW .*?;$", re.MULTILINE | re.DOTALL)


@cache
def shipped() -> tuple[str, ...]:
    """The SQL of each migration. Version n is the state after the first n."""
    found = (file for file in files(__package__).iterdir() if file.name.endswith(".sql"))
    return tuple(file.read_text("utf-8") for file in sorted(found, key=lambda file: file.name))


def migrate(
    disk: Disk,
    connection: Connection,
    migrations: Sequence[str],
    version: int,
    fill: Callable[[Connection, list[str]], None] | None = None,
) -> None:
    """`fill` is given the names of what each migration has created, in its transaction."""
    for number, sql in enumerate(migrations[version:], version + 1):
        connection.execute("BEGIN")
        connection.execute(sql)
        if fill:
            fill(connection, [name for _, name in _CREATED.findall(sql)])
        contract = json.dumps(_contract(connection, migrations[:number]))
        connection.execute(
            "INSERT INTO migrations VALUES (?, ?, ?)", [number, contract, _hash(contract)]
        )
        disk.commit(connection)
        # DuckDB can't always replay a change of schema together with the writes that follow it.
        disk.checkpoint(connection)


def checked_version(folder: Path, connection: Connection, migrations: Sequence[str]) -> int:
    recorded = _latest(connection)
    if recorded is None:
        raise failures.not_a_store(folder, "its store.duckdb is some other database")
    version, contract, contract_hash = recorded
    if version > len(migrations):
        raise failures.newer(folder, f"its schema is {version}, and ours {len(migrations)}")
    actual = _contract(connection, migrations[:version])
    if _hash(json.dumps(actual)) != contract_hash:
        expected = json.loads(contract) if _hash(contract) == contract_hash else actual
        changed = [name for name in expected | actual if expected.get(name) != actual.get(name)]
        raise Refusal(
            "store.schema",
            f"The schema of the store {folder} was changed: {', '.join(changed) or 'migrations'} "
            "is not as Affidavit left it. Undo the change, or restore the store from a backup.",
        )
    return version


def will_have(connection: Connection, table: str, pending: Sequence[str]) -> bool:
    """Whether the database has this table, or gets it from the migrations yet to be applied."""
    if any(name == table for sql in pending for _, name in _CREATED.findall(sql)):
        return True
    return _columns(connection, table) is not None


def _columns(connection: Connection, name: str) -> list[tuple[str, ...]] | None:
    try:
        return connection.execute(f"DESCRIBE {name}").fetchall()
    except (duckdb.CatalogException, duckdb.BinderException):
        return None


def _latest(connection: Connection) -> tuple[int, str, str] | None:
    query = "SELECT version::INTEGER, contract, contract_hash FROM migrations ORDER BY 1 DESC"
    try:
        rows = connection.execute(query).fetchall()
    except (duckdb.CatalogException, duckdb.BinderException):
        return None
    return rows[0] if rows else None


def _contract(connection: Connection, migrations: Sequence[str]) -> dict[str, str]:
    """The columns of each table and view that these migrations made."""
    kinds = {name: kind for sql in migrations for kind, name in _CREATED.findall(sql)}
    contract = {}
    for name in sorted(kinds):
        if (columns := _columns(connection, name)) is None:
            continue
        required = " NOT NULL" if kinds[name] == "TABLE" else ""
        contract[name] = ", ".join(
            f"{column} {kind}{required if nullable == 'NO' else ''}"
            for column, kind, nullable, *_ in columns
        )
    return contract


def _hash(contract: str) -> str:
    return sha256(contract.encode()).hexdigest()


def add_views(connection: Connection) -> None:
    """Create the store's views in a scratch database that has a table `events`."""
    for migration in shipped():
        for view in _VIEW.findall(migration):
            connection.execute(view)


def columns_of(table: str) -> str:
    """What follows the table's name in the statement that creates it."""
    [columns] = re.findall(rf"^CREATE TABLE {table} (\(.*?^\));$", "".join(shipped()), re.M | re.S)
    return str(columns)

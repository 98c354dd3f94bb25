"""Looking for a planted text everywhere in a store."""

import subprocess
from base64 import b64encode
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from affidavit.contracts.payloads import refs_in
from affidavit.storage.local.store import FolderStore
from tests.storage import either


def places_holding(store, text):
    """Which of "files", "tables" and "payloads" hold any 8 characters of `text` in a row."""
    pieces = [text[at : at + 8].encode() for at in range(len(text) - 7)]
    pieces += [b64encode(text[at : at + 9].encode()) for at in range(len(text) - 8)]
    contents = _of_folder(store) if isinstance(store, Path) else _of_schema(store)
    joined = {place: b"\n".join(parts) for place, parts in contents.items()}
    return {place for place, data in joined.items() if any(piece in data for piece in pieces)}


def _of_schema(url):
    """Its files are the server's."""
    rows = [row for table in either.tables_of(url) for row in either.sql(url, f"TABLE {table}")]
    cells = [cell if type(cell) is bytes else str(cell).encode() for row in rows for cell in row]
    refs = {ref for (body,) in either.sql(url, "SELECT body FROM events") for ref in refs_in(body)}
    with either.opened(url) as store:
        found = store.payloads("default", refs, missing_ok=False, mark_erased=True)
    return {"tables": cells, "payloads": list(found.values())}


def _of_folder(store):
    with TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")
        # In another process, since opening the database's file here would drop its lock.
        subprocess.run(["cp", "-r", store, copy], check=True)
        files = [path for path in copy.rglob("*") if path.is_file()]
        contents = {"files": [bytes(path) + path.read_bytes().rstrip(b"\0") for path in files]}
        FolderStore.open(copy).close()  # Flushes the journal into the tables.
        contents["tables"], refs = _cells(copy)
        contents["payloads"] = _payloads(copy, refs)
    return contents


def _cells(folder):
    """DuckDB compresses, so what its file doesn't show may still be in a table."""
    with duckdb.connect(folder / "store.duckdb", read_only=True) as database:
        tables = database.sql("SELECT table_name FROM duckdb_tables()").fetchall()
        rows = [row for (name,) in tables for row in database.table(name).fetchall()]
        bodies = database.sql("SELECT body FROM events").fetchall()
    cells = [cell if type(cell) is bytes else str(cell).encode() for row in rows for cell in row]
    return cells, {ref for (body,) in bodies for ref in refs_in(body)}


def _payloads(folder, refs):
    """Large payloads are kept in pieces, which only the store's reader joins."""
    store = FolderStore.open(folder)
    try:
        return list(store.payloads("default", refs).values())
    finally:
        store.close()

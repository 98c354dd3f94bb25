"""Every primitive by which a store touches its folder. A simulator overrides them."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import duckdb

from affidavit.storage import locks, rollback
from affidavit.storage.owners import Owners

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

_ZEROS = bytes(1 << 20)
_ROW_GROUP_ROWS = 122_880
_connected: dict[Connection, tuple[Path, int]] = {}
"""Each database's file stays open with its connection, since closing it drops DuckDB's lock."""


class Disk:
    """The real file system. Methods raise `OSError` or `duckdb.Error`; the store explains them."""

    blocking = True
    """Whether calls can wait on hardware, and so belong in a thread."""
    quick_appends = True
    """Whether a small write to allocated space never waits, and so may be made on the loop."""

    def exists(self, path: Path) -> bool:
        return path.exists()

    def writable(self, path: Path) -> bool:
        return os.access(path, os.W_OK)

    def read(self, path: Path) -> bytes:
        return path.read_bytes()

    def names(self, folder: Path) -> list[str]:
        return sorted(os.listdir(folder))

    def make_folder(self, path: Path) -> None:
        """Durably, with any missing parents. The folder itself is private."""
        missing = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in missing:
            self.sync_folder(folder.parent)

    def sync_folder(self, path: Path) -> None:
        file = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(file)
        finally:
            os.close(file)

    def create(self, path: Path) -> int:
        """An empty file, open for writing. Its name is durable once its folder is synced."""
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)

    def preallocate(self, file: int, start: int, end: int) -> None:
        """Real zeros: after `fallocate`, each later sync would still have metadata to write."""
        for offset in range(start, end, len(_ZEROS)):
            self.pwrite(file, _ZEROS[: end - offset], offset)

    def pwrite(self, file: int, data: bytes, offset: int) -> None:
        done = os.pwrite(file, data, offset)
        while done < len(data):
            done += os.pwrite(file, memoryview(data)[done:], offset + done)

    def fdatasync(self, file: int) -> None:
        getattr(os, "fdatasync", os.fsync)(file)  # macOS has only fsync

    def close(self, file: int) -> None:
        os.close(file)

    def rename(self, source: Path, target: Path) -> None:
        os.replace(source, target)
        self.sync_folder(target.parent)

    def replace(self, path: Path, data: bytes) -> None:
        """Durably, and so that a crash leaves the old content or the new."""
        draft = path.with_name(path.name + ".new")
        file = self.create(draft)
        try:
            self.pwrite(file, data, 0)
            self.fdatasync(file)
        except OSError:
            self.remove(draft)
            raise
        finally:
            self.close(file)
        self.rename(draft, path)

    def remove(self, path: Path) -> None:
        """A file that isn't there is no error. A crash may bring a removed file back."""
        path.unlink(missing_ok=True)

    def lock(self, folder: Path) -> Callable[[], None] | None:
        """What unlocks the folder, or `None` if someone else has it."""
        return locks.lock_folder(folder)

    def owners(self, folder: Path) -> Owners | None:
        """`None` where no other runtime can share the store."""
        return Owners(folder) if self.blocking else None

    def connect(self, path: Path) -> Connection:
        if self.exists(rollback.path_for(path)):
            self._roll_back(path)
        connection = duckdb.connect(path, config={**DUCKDB_SETTINGS})
        # Closing must leave a store that was refused, or has stopped, as it is.
        connection.execute("PRAGMA disable_checkpoint_on_shutdown; SET enable_progress_bar = false")
        _connected[connection] = path, os.open(path, os.O_RDONLY)
        return connection

    def _roll_back(self, database: Path) -> None:
        saved = rollback.path_for(database)
        file = os.open(database, os.O_RDWR)
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # As a DuckDB client would.
            for block, offset in rollback.blocks_to_restore(self.read(saved), file):
                self.pwrite(file, block, offset)
            self.fdatasync(file)
        finally:
            os.close(file)
        self.remove(saved)

    def read_last_rows(self, connection: Connection, table: str) -> None:
        """DuckDB checks a block only when it reads it, and a checkpoint reads these rows."""
        [(rows,)] = connection.execute(f"SELECT count(*) FROM {table}").fetchall()
        query = f"SELECT max(hash(COLUMNS(*))) FROM {table} WHERE rowid >= {rows - _ROW_GROUP_ROWS}"
        connection.execute(query).fetchall()

    def commit(self, connection: Connection) -> None:
        """Ends the transaction of a fold or a migration."""
        connection.execute("COMMIT")

    def checkpoint(self, connection: Connection) -> None:
        database, file = _connected[connection]
        saved = rollback.path_for(database)
        self.replace(saved, rollback.copy(connection, file))
        connection.execute("CHECKPOINT")
        self.remove(saved)

    def disconnect(self, connection: Connection) -> None:
        try:
            connection.close()
        finally:
            os.close(_connected.pop(connection)[1])

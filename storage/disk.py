"""Every call by which a store touches its folder. Tests override them to inject faults."""

import errno
import fcntl
import os
import shutil
import struct
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from uuid import uuid4

import duckdb

from affidavit.storage import locks, platform
from affidavit.storage.sql import DUCKDB_SETTINGS, Connection, hide_progress, literal

_HEADERS_BYTES = 3 * 4096
_OFFSET_AND_LENGTH = struct.Struct("<QQ")
_METADATA_BLOCKS = f"""
    SELECT {_HEADERS_BYTES} + block_id * block_size, block_size
    FROM pragma_metadata_info(), pragma_database_size()
    WHERE database_name = current_database()
"""
_ZEROS = bytes(16 << 10)
"""Linux caches a file in pieces as large as its first writes, and a sync walks a whole piece."""
_ROW_GROUP_ROWS = 122_880
_connected: dict[Connection, tuple[Path, locks.LockFile]] = {}
"""The database file of each open connection, and our lock on it."""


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
        platform.sync_folder(path)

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
        platform.sync(file, metadata=False)

    def close(self, file: int) -> None:
        os.close(file)

    def rename(self, source: Path, target: Path) -> None:
        os.replace(source, target)
        self.sync_folder(target.parent)

    def replace(self, path: Path, data: bytes, mark: str = "") -> None:
        """Durably, and so that a crash leaves the old content or the new.

        Writers that may replace it at once must each give a `mark` of their own.
        """
        draft = path.with_name(f"{path.name}{mark}.new")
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
        """Lock the folder and give what unlocks it, or `None` if it is locked already."""
        return locks.lock_folder(folder)

    def connect(self, path: Path) -> Connection:
        if self.exists(rollback_path(path)):
            self._roll_back(path)
        connection = duckdb.connect(path, config={**DUCKDB_SETTINGS})
        # Closing must leave a store that was refused, or has stopped, as it is.
        return _set_up(connection, "PRAGMA disable_checkpoint_on_shutdown", path, read_only=False)

    def connect_to_read(self, path: Path) -> Connection:
        """A database in memory, with this one attached and in use."""
        spill = os.path.join(gettempdir(), f"affidavit-{uuid4().hex}")
        with self._repaired(path) as whole:
            connection = duckdb.connect(config={**DUCKDB_SETTINGS, "temp_directory": spill})
            attach = f"ATTACH {literal(whole)} AS store (READ_ONLY); USE store"
            return _set_up(connection, attach, path, read_only=True)

    @contextmanager
    def second_connection(self, connection: Connection) -> Iterator[Connection]:
        """To the same database, for reading while another thread uses the first."""
        with connection.cursor() as second:
            hide_progress(second)
            yield second

    @contextmanager
    def _repaired(self, database: Path) -> Iterator[Path]:
        """The database, or a repaired copy if a checkpoint was cut short. Open it in the block."""
        saved = rollback_path(database)
        if not (self.exists(saved) and _needs_rollback(self.read(saved), database)):
            yield database
            return
        with TemporaryDirectory(prefix="affidavit-") as scratch:
            for part in (database, saved, Path(f"{database}.wal")):
                if self.exists(part):
                    shutil.copyfile(part, Path(scratch, part.name))
            self._roll_back(copy := Path(scratch, database.name))
            yield copy

    def _roll_back(self, database: Path) -> None:
        saved = rollback_path(database)
        with closing(_locked(database, read_only=False)) as file:
            for block, offset in _blocks_to_restore(self.read(saved), file.descriptor):
                self.pwrite(file.descriptor, block, offset)
            self.fdatasync(file.descriptor)
        self.remove(saved)

    def read_last_rows(self, connection: Connection, table: str) -> None:
        """DuckDB checks a block only when it reads it, and a checkpoint reads these rows."""
        [(rows,)] = connection.execute(f"SELECT count(*) FROM {table}").fetchall()
        query = f"SELECT max(hash(COLUMNS(*))) FROM {table} WHERE rowid >= {rows - _ROW_GROUP_ROWS}"
        connection.execute(query).fetchall()

    def commit(self, connection: Connection) -> None:
        """Ends the transaction of a journal's flush or a migration."""
        connection.execute("COMMIT")

    def checkpoint(self, connection: Connection) -> None:
        database, file = _connected[connection]
        saved = rollback_path(database)
        self.replace(saved, _rollback_data(connection, file.descriptor))
        connection.execute("CHECKPOINT")
        self.remove(saved)

    def disconnect(self, connection: Connection) -> None:
        try:
            connection.close()
        finally:
            _connected.pop(connection)[1].close()


def _set_up(connection: Connection, sql: str, path: Path, *, read_only: bool) -> Connection:
    try:
        connection.execute(sql)
        hide_progress(connection)
        _connected[connection] = path, _locked(path, read_only=read_only)
    except BaseException:
        connection.close()
        raise
    return connection


def _locked(database: Path, *, read_only: bool) -> locks.LockFile:
    """Locks it against DuckDB's other clients, in place of DuckDB's own POSIX lock."""
    file = locks.LockFile(database, os.O_RDONLY if read_only else os.O_RDWR)
    fcntl.lockf(file.descriptor, fcntl.LOCK_UN)
    if not file.try_lock(0, 0, fcntl.F_RDLCK if read_only else fcntl.F_WRLCK):
        file.close()
        raise BlockingIOError(errno.EAGAIN, "it is locked")
    return file


def rollback_path(database: Path) -> Path:
    """Where the database's metadata blocks are saved for the length of a checkpoint.

    DuckDB writes data to free blocks and then switches its header, but it rewrites its metadata
    blocks in place. A kill or a power cut can stop that write between two pages, and the database
    would then fail its checksum and never open again.
    """
    return database.with_name(database.name + ".rollback")


def _rollback_data(connection: Connection, file: int) -> bytes:
    """The file's headers, and then each metadata block after its offset and length."""
    parts = [os.pread(file, _HEADERS_BYTES, 0)]
    for offset, length in connection.execute(_METADATA_BLOCKS).fetchall():
        block = os.pread(file, length, offset)
        parts += _OFFSET_AND_LENGTH.pack(offset, len(block)), block
    return b"".join(parts)


def _blocks_to_restore(saved: bytes, file: int) -> Iterator[tuple[bytes, int]]:
    """Each with its offset. None if the header has changed, since then the checkpoint finished."""
    if os.pread(file, _HEADERS_BYTES, 0) != saved[:_HEADERS_BYTES]:
        return
    at = _HEADERS_BYTES
    while at + _OFFSET_AND_LENGTH.size <= len(saved):
        offset, length = _OFFSET_AND_LENGTH.unpack_from(saved, at)
        at += _OFFSET_AND_LENGTH.size + length
        yield saved[at - length : at], offset


def _needs_rollback(saved: bytes, database: Path) -> bool:
    """Whether a block was overwritten. A full disk mostly stops a checkpoint before that."""
    with database.open("rb") as file:
        blocks = _blocks_to_restore(saved, file.fileno())
        return any(os.pread(file.fileno(), len(block), at) != block for block, at in blocks)

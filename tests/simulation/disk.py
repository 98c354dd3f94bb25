"""A disk in memory that knows what is durable, and fails when its process tells it to."""

import errno
import os
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path

from affidavit.contracts.record.chain import Entry
from affidavit.storage.disk import Disk
from affidavit.storage.local.folder import Head
from affidavit.storage.local.journal import Damage, recover
from tests.simulation.database import STORE_ID

FOLDER = Path("/simulated/store")
_SECTOR_BYTES = 512
_recover = lru_cache(maxsize=4)(recover)


class File:
    def __init__(self):
        self.cached = bytearray()
        self.durable = bytearray()
        self.unsynced = []

    def write(self, data, offset):
        _put(self.cached, data, offset)
        self.unsynced.append((data, offset))

    def sync(self):
        for data, offset in self.unsynced:
            _put(self.durable, data, offset)
        self.unsynced.clear()

    def sync_in_part(self, random):
        """Any of the sectors arrive. As on Linux, no later sync tries the others again."""
        for data, offset in self.unsynced:
            share = random.choice((0, 0, 0.7, 1))
            for sector in range(offset - offset % _SECTOR_BYTES, offset + len(data), _SECTOR_BYTES):
                if random.random() < share:
                    start = max(sector, offset)
                    _put(
                        self.durable, data[start - offset : sector + _SECTOR_BYTES - offset], start
                    )
        self.unsynced.clear()


def _put(content, data, offset):
    content.extend(bytes(max(0, offset - len(content))))
    content[offset : offset + len(data)] = data


class FaultyDisk(Disk):
    """`process.at_disk(operation)` gives the number of the error that a change meets, or `None`."""

    blocking = False

    def __init__(self, database, random):
        self.process = None
        self._database = database
        self._random = random
        self._names = {FOLDER / "store.duckdb": File()}
        self._durable_names = dict(self._names)
        self._folders = set()
        database.empty()

    def lose_power(self):
        names, random = {}, self._random
        for path in sorted({*self._names, *self._durable_names}):
            if file := random.choice((self._names, self._durable_names)).get(path):
                file.sync_in_part(random)
                names[path] = File()
                names[path].write(bytes(file.durable), 0)
                names[path].sync()
        self._names, self._durable_names = names, dict(names)
        self._database.lose_power(random)

    def entries(self, *, durable):
        """What recovery would find now: after the worst power cut, or else after a kill."""
        names = self._durable_names if durable else self._names

        def content(name):
            file = names.get(FOLDER / name, File())
            return bytes(file.durable if durable else file.cached)

        found = [Entry(*row[2:]) for row in self._database.rows("events", durable=durable)]
        head = Head.decode(content("head"))
        if head is None or not head.journal:
            return found
        number, *_, last_hash = [(0, STORE_ID), *self._database.rows("commits", durable=durable)][
            -1
        ]
        commits = _recover(content("journal"), STORE_ID, number, last_hash)
        if isinstance(commits, Damage):
            return found
        return found + [entry for commit in commits for entry in commit.entries]

    def exists(self, path):
        return path in self._names or path in self._folders

    def writable(self, path):
        return True

    def read(self, path):
        if path not in self._names:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return bytes(self._names[path].cached)

    def names(self, folder):
        return sorted(path.name for path in self._names if path.parent == folder)

    def make_folder(self, path):
        self._folders.add(path)

    def sync_folder(self, path):
        def change():
            kept = {name: f for name, f in self._durable_names.items() if name.parent != path}
            self._durable_names = kept | {n: f for n, f in self._names.items() if n.parent == path}

        self._all_or_nothing("sync", change)

    def create(self, path):
        self._all_or_nothing("write", lambda: self._names.update({path: File()}))
        return self._names[path]

    def pwrite(self, file, data, offset):
        alive = self.process.alive
        if (code := self.process.at_disk("write")) is None:
            return file.write(bytes(data), offset)
        if alive:
            file.write(bytes(data[: self._random.randint(0, len(data))]), offset)
        raise _error(code)

    def fdatasync(self, file):
        alive = self.process.alive
        if (code := self.process.at_disk("sync")) is None:
            return file.sync()
        if alive and self.process.alive:
            file.sync_in_part(self._random)
        raise _error(code)

    def close(self, file):
        pass

    def rename(self, source, target):
        self._all_or_nothing("write", lambda: self._names.update({target: self._names.pop(source)}))
        self.sync_folder(target.parent)

    def remove(self, path):
        self._all_or_nothing("remove", lambda: self._names.pop(path, None))

    def lock(self, folder):
        return lambda: None

    def connect(self, path):
        return self._database

    def connect_to_read(self, path):
        raise _error(errno.EIO)

    def second_connection(self, connection):
        return nullcontext(connection)

    def read_last_rows(self, connection, table):
        pass  # The database is in memory, and has no blocks.

    def commit(self, connection):
        self._all_or_nothing("sync", connection.commit)

    def checkpoint(self, connection):
        self._all_or_nothing("sync", connection.checkpoint)

    def disconnect(self, connection):
        connection.roll_back()

    def _all_or_nothing(self, operation, change):
        """A change that reports an error may have been made all the same."""
        alive = self.process.alive
        code = self.process.at_disk(operation)
        if code is None or (alive and self._random.random() < 0.5):
            change()
        if code is not None:
            raise _error(code)


def _error(code):
    return OSError(code, os.strerror(code))

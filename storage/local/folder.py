"""The files in a store's folder: their names, the head file, and creating the database."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self
from uuid import uuid4

from attrs import asdict, field, frozen, validators

from affidavit.contracts.refusals import Refusal
from affidavit.storage import failures
from affidavit.storage.audits import Anchor
from affidavit.storage.disk import Disk, rollback_path
from affidavit.storage.failures import NewerFormat
from affidavit.storage.migrations.runner import migrate
from affidavit.storage.sql import Connection

FORMAT = 1
_MOVED_FORMAT = 2
"""Only that of a store that was moved, so that no release which knows nothing of moves opens it."""
_LOCK_POLL_SECONDS = 0.02


def _is_count(_head: object, _field: object, value: int) -> None:
    if type(value) is not int or not 0 <= value < 2**62:
        raise ValueError(f"{value!r} is not a count")


@frozen
class Head:
    """The file `head`. It names the last checkpoint, so a database that lost commits is noticed."""

    format: int = field(default=FORMAT, validator=validators.in_([FORMAT]), kw_only=True)
    store: str = field(validator=validators.instance_of(str))
    commit: int = field(validator=_is_count)
    hash: str = field(validator=validators.instance_of(str))
    """That commit's hash, or the store's id before the first."""
    payloads: int = field(validator=_is_count)
    """The position of the last row of `payloads`."""
    journal: bool = field(validator=validators.instance_of(bool))
    """Whether a journal may hold later commits."""
    backup: int | None = field(default=None, validator=validators.optional(_is_count))
    """In a backup, the position of the last event that it was made with."""
    confirmed_by: Mapping[str, str] | None = field(
        default=None, validator=validators.optional(validators.instance_of(dict))
    )
    """By tenant, who said that its runs did nothing after that. "" stands for all."""
    backup_id: str | None = field(
        default=None, validator=validators.optional(validators.matches_re("[0-9a-f]{32}"))
    )
    """Names a backup's part of a payload store, since its store id is that of the original."""
    moved_to: str | None = field(
        default=None, validator=validators.optional(validators.instance_of(str))
    )
    moving: str | None = field(
        default=None, validator=validators.optional(validators.instance_of(str))
    )
    """The id of the move that retired it, until that has made the new store."""

    @property
    def anchor(self) -> str:
        return str(Anchor(self.store, self.commit, self.hash))

    def is_in_doubt(self, tenant: str) -> bool:
        """Whether this is a backup whose restore no one has confirmed for the tenant."""
        return self.backup is not None and not {"", tenant} & (self.confirmed_by or {}).keys()

    def encode(self) -> bytes:
        fields = asdict(self, filter=lambda _, value: value is not None)
        if self.moved_to is not None:
            fields["format"] = _MOVED_FORMAT
        return json.dumps(fields).encode() + b"\n"

    @classmethod
    def decode(cls, data: bytes) -> Self | None:
        """`None` if it is unreadable. Raises `NewerFormat`."""
        try:
            match fields := json.loads(data):
                case {"format": found, "moved_to": str()} if found == _MOVED_FORMAT:
                    fields["format"] = FORMAT
                case {"format": int(found)} if found > FORMAT:
                    raise NewerFormat("head", found, FORMAT)
            return cls(**fields)
        except (ValueError, TypeError, RecursionError):
            return None


class FolderLocked(Refusal):
    """Another runtime has the folder's lock."""


@frozen
class Folder:
    path: Path
    disk: Disk

    @property
    def database(self) -> Path:
        return self.path / "store.duckdb"

    @property
    def write_ahead_log(self) -> Path:
        return self.path / "store.duckdb.wal"

    @property
    def spill(self) -> Path:
        """Where DuckDB puts what doesn't fit in its memory."""
        return self.path / "store.duckdb.tmp"

    @property
    def head(self) -> Path:
        return self.path / "head"

    @property
    def notices(self) -> Path:
        return self.path / "notices"

    @property
    def journal(self) -> Path:
        return self.path / "journal"

    @property
    def payloads(self) -> Path:
        return self.path / "payloads"

    @property
    def spool(self) -> Path:
        return self.path / "spool"

    @property
    def format_1_blobs(self) -> Path:
        return self.path / "format1-blobs"

    @property
    def format_1_alone(self) -> Path:
        """An operator makes it, to say that no other store of format 1 has the payload folder."""
        return self.path / "format1-alone"

    @property
    def draft(self) -> Path:
        """A database that is being built to become `database`."""
        return self.path / "store.duckdb.new"

    @property
    def erasing(self) -> Path:
        return self.path / "erasing"

    def remove_draft(self) -> None:
        # Its rollback file goes first, so that there is never one without its database.
        saved = rollback_path(self.draft)
        for leftover in (saved, self.draft, self.path / "store.duckdb.new.wal"):
            self.disk.remove(leftover)

    def has_store(self) -> bool:
        """True too for what is left of one, which a new database must not take for its own."""
        parts = self.database, self.head, self.journal, self.write_ahead_log
        return any(map(self.disk.exists, parts))

    def check_writable(self) -> None:
        for part in (self.path, self.database, self.write_ahead_log):
            if self.disk.exists(part) and not self.disk.writable(part):
                raise Refusal(
                    "store.io",
                    f"{part} is read-only, so the store can only be read. Make it writable, or "
                    "open a copy of the store.",
                )

    def saved_head(self) -> Head | None:
        """`None` if it is missing or unreadable. Raises `NewerFormat`."""
        return Head.decode(self.disk.read(self.head)) if self.disk.exists(self.head) else None

    def lock(self, wait_seconds: float) -> Callable[[], None]:
        try:
            self.disk.make_folder(self.path)
        except (FileExistsError, NotADirectoryError):
            raise failures.not_a_store(self.path, "it is a file, or lies under one") from None
        deadline = time.monotonic() + wait_seconds
        while (unlock := self.disk.lock(self.path)) is None:
            if time.monotonic() >= deadline:
                raise FolderLocked(
                    "store.locked",
                    f"The store {self.path} is open in another process or runtime, which can't be "
                    "joined. See whether that one is suspended or has its event loop blocked, "
                    "and let it go on or stop it.",
                )
            time.sleep(_LOCK_POLL_SECONDS)
        return unlock

    def connect(self, migrations: Sequence[str], *, to_read: bool) -> Connection:
        if not self.has_store():
            self._create(migrations)
        if not self.disk.exists(self.database):
            what = "it has a head, a journal or a write-ahead log, but store.duckdb is missing"
            raise failures.damaged(self.path, what)
        try:
            return (self.disk.connect_to_read if to_read else self.disk.connect)(self.database)
        except failures.FAULTS as error:
            has_head = self.saved_head() is not None
            raise failures.connect_refusal(self.path, error, has_head=has_head) from error

    def _create(self, migrations: Sequence[str]) -> None:
        """Under another name, so that a kill leaves a whole database or none."""
        self.remove_draft()
        connection = self.disk.connect(self.draft)
        try:
            migrate(self.disk, connection, migrations, 0)
            connection.execute("BEGIN")
            connection.execute("INSERT INTO store VALUES (?)", [uuid4().hex])
            self.disk.commit(connection)
            self.disk.checkpoint(connection)
        finally:
            self.disk.disconnect(connection)
        self.disk.rename(self.draft, self.database)

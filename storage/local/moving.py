"""What a move carries, and a folder as either end of one."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from attrs import evolve, frozen

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import AuditReport
from affidavit.storage.disk import Disk
from affidavit.storage.local import copies
from affidavit.storage.local.folder import Folder, FolderLocked, Head
from affidavit.storage.local.run_locks import FileRunLocks
from affidavit.storage.local.store import FolderStore
from affidavit.storage.protocols import PayloadStore
from affidavit.storage.sql import Connection


@frozen
class Contents:
    """A whole store in a folder's tables, every one of them filled."""

    folder: Folder
    """It has the file `notices`."""
    connection: Connection
    head: Head
    """That of a closed folder with these contents."""
    external: PayloadStore
    """It has every blob that has a row and no content."""


def busy(place: object, why: str) -> Refusal:
    return Refusal("store.locked", f"The store {place} was not moved, because {why}.")


def check_sound(place: object, report: AuditReport) -> None:
    """A copy would hide some kinds of damage."""
    if not report.ok:
        raise Refusal(
            "store.damaged",
            f"The store {place} was not moved, because it fails its audit: {report.problems[0]}. "
            "If it has a payload_store, give that one.",
        )


def unfinished_erasure(place: object) -> Refusal:
    why = "an erasure is unfinished. Give its payload_store, and erase again if need be"
    return busy(place, why)


class LeavingFolder(FolderStore):
    """A `moving.Source`."""

    @classmethod
    @contextmanager
    def at(cls, path: Path, payload_store: PayloadStore | None) -> Iterator["LeavingFolder"]:
        try:
            store = cls.open(path, lock_wait_seconds=0, payload_store=payload_store)
        except FolderLocked:
            raise busy(path, "a runtime has it open. Close every one first") from None
        with closing(store):
            yield store

    @property
    def head(self) -> Head:
        assert self._committer.head is not None
        return self._committer.head

    @contextmanager
    def contents(self) -> Iterator[Contents]:
        folder, connection = self._folder, self._connection
        if folder.disk.exists(folder.erasing):
            raise unfinished_erasure(folder.path)
        if (locks := FileRunLocks(folder.path)).in_use():
            started = "SELECT tenant, run_id FROM events WHERE kind = 'run.started'"
            for _, run_id in locks.locked_among(connection.execute(started).fetchall()):
                raise busy(folder.path, f"a runtime still owns run {run_id}. Let it end first")
        check_sound(folder.path, self.audit(None))
        yield Contents(
            folder, connection, evolve(self.head, moved_to=None, moving=None), self._external
        )

    def retire(self, target: str, move: str) -> None:
        """Opening it has left no journal."""
        self._put(evolve(self.head, moved_to=target, moving=move))

    def finish(self) -> None:
        self._put(evolve(self.head, moving=None))

    def _put(self, head: Head) -> None:
        self._change(partial(self._committer.put_head, head))


@frozen
class NewFolder:
    """A `moving.Target`."""

    path: Path

    def has_store(self) -> bool:
        return FolderStore.exists(self.path)

    def goes_on_from(self, head: Head) -> bool:
        found = Folder(self.path, Disk()).saved_head()
        return found is not None and found.store == head.store and found.commit >= head.commit

    def build(self, contents: Contents, retire: Callable[[], None], *, with_blobs: bool) -> None:
        folder, head, purpose = contents.folder, contents.head, f"move-{contents.head.store}"
        copies.check_place(folder, self.path, "a move")
        external = contents.external if with_blobs else None
        copy = copies.new_folder(folder, contents.connection, external, head, self.path, purpose)
        with copy as own:
            retire()
            # One that a crash left may have its head, and so be writable.
            for left in set(self.path.parent.glob(f".partial-{purpose}-*")) - {own}:
                shutil.rmtree(left)

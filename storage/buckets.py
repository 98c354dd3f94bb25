"""Buckets of named objects, for archives and payloads: the protocol, and one in a folder."""

import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol
from uuid import uuid4

from affidavit.storage import platform
from affidavit.storage.disk import Disk
from affidavit.storage.locks import lock_folder

_LOCK_POLL_SECONDS = 0.05
_FORMAT_1_DRAFTS = f".{'[0-9a-f]' * 32}.partial"
# A password can hold a slash, and a bucket's name can't hold a colon.
_CREDENTIALS = re.compile(r"(?<=://)([^/]*@|[^/]*:.*?@)")


class Bucket(Protocol):
    """An object appears whole and durable, or not at all. Calls block, and fail with `OSError`."""

    location: str

    def create(self, name: str, data: bytes) -> bool:
        """Add an object. False, and no change, if the name is taken."""

    def exchange(self, name: str, old: bytes, new: bytes) -> bool:
        """Replace an object. False, and no change, if it is no longer `old`."""

    def read(self, name: str) -> bytes | None: ...

    def names(self, folder: str) -> Iterable[str]:
        """The whole names of all objects under `folder`, at any depth."""


class MutableBucket(Bucket, Protocol):
    def replace(self, name: str, data: bytes) -> None: ...

    def delete(self, names: Collection[str]) -> None:
        """One that isn't there is no error."""


def without_credentials(location: str) -> str:
    """A URL without its user, password, query and fragment, none of which obstore reads."""
    if "://" not in location:
        return location
    return re.split("[?#]", _CREDENTIALS.sub("", location, count=1))[0]


class FolderBucket:
    """A `Bucket` in a folder, which other machines may share."""

    def __init__(self, root: Path) -> None:
        self.location = str(root)
        self._root = root
        self._disk = Disk()

    def create(self, name: str, data: bytes) -> bool:
        path = self._root / name
        self._make(path.parent)
        with self._drafted(path, data) as draft:
            try:
                os.link(draft, path)  # Unlike a rename, it never replaces.
                created = True
            except (FileExistsError, FileNotFoundError):  # Whoever was first removes the drafts.
                if not path.exists():
                    raise
                created = False
            _remove_drafts(path, but=draft)
        return created

    def exchange(self, name: str, old: bytes, new: bytes) -> bool:
        """A lock on one machine is enough, since a store exchanges only its own files."""
        path = self._root / name
        while (unlock := lock_folder(path.parent)) is None:
            time.sleep(_LOCK_POLL_SECONDS)
        try:
            if path.read_bytes() != old:
                return False
            with self._drafted(path, new) as draft:
                _remove_drafts(path, but=draft)
                for unnamed in path.parent.glob(_FORMAT_1_DRAFTS):
                    unnamed.unlink(missing_ok=True)
                os.replace(draft, path)
            return True
        finally:
            unlock()

    def read(self, name: str) -> bytes | None:
        try:
            return (self._root / name).read_bytes()
        except FileNotFoundError:
            return None

    def names(self, folder: str) -> Iterator[str]:
        for parent, _, files in os.walk(self._root / folder, onerror=_unless_absent):
            for file in files:
                if not file.startswith("."):
                    yield Path(parent, file).relative_to(self._root).as_posix()

    @contextmanager
    def _drafted(self, path: Path, data: bytes) -> Iterator[Path]:
        draft = path.with_name(f".{path.name}.{uuid4().hex}.partial")
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                platform.sync(file.fileno())
            yield draft
        finally:
            draft.unlink(missing_ok=True)
            self._disk.sync_folder(path.parent)

    def _make(self, folder: Path) -> None:
        """Other hosts and readers use the bucket too, so only its top folders are private."""
        if not folder.is_dir():
            self._make(folder.parent)
            folder.mkdir(0o770 if folder.parent == self._root else 0o777, exist_ok=True)
            self._disk.sync_folder(folder.parent)


def _remove_drafts(path: Path, *, but: Path) -> None:
    """A draft that a kill left behind may hold what has since been erased."""
    for name in os.listdir(path.parent):
        if name.startswith(f".{path.name}.") and name != but.name:
            path.with_name(name).unlink(missing_ok=True)


def _unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error

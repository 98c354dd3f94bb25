"""A bucket in a folder, which other machines may share."""

import os
from collections.abc import Iterator
from pathlib import Path
from uuid import uuid4

from affidavit.storage.disk import Disk


class FolderBucket:
    def __init__(self, root: Path) -> None:
        self.location = str(root)
        self._root = root
        self._disk = Disk()

    def create(self, name: str, data: bytes) -> bool:
        path = self._root / name
        self._make(path.parent)
        draft = path.with_name(f".{uuid4().hex}.partial")
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file)
            os.link(draft, path)  # Unlike a rename, it never replaces.
        except FileExistsError:
            return False
        finally:
            draft.unlink(missing_ok=True)
            self._disk.sync_folder(path.parent)
        return True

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

    def _make(self, folder: Path) -> None:
        """With the usual permissions, since other hosts and readers use it too."""
        if not folder.is_dir():
            self._make(folder.parent)
            folder.mkdir(exist_ok=True)
            self._disk.sync_folder(folder.parent)


def _unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error

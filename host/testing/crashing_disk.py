"""A real disk that puts each commit to a `Killer` before it reaches the journal."""

from functools import partial
from pathlib import Path

from affidavit.storage.disk import Disk
from affidavit.storage.folder import Folder
from affidavit.storage.journal.frames import PAGE_BYTES, decode_commit, intact_frames
from affidavit.testing.killing import Killer


class CrashingDisk(Disk):
    # A crash waits for the writes in flight, so it must not come on the event loop.
    quick_appends = False

    def __init__(self, killer: Killer) -> None:
        self._killer = killer
        self._journal: int | None = None

    def create(self, path: Path) -> int:
        file = super().create(path)
        if path == Folder(path.parent, self).journal:
            self._journal = file
        return file

    def close(self, file: int) -> None:
        if file == self._journal:
            self._journal = None
        super().close(file)

    def pwrite(self, file: int, data: bytes, offset: int) -> None:
        write = partial(super().pwrite, file, data, offset)
        appends = file == self._journal and offset >= PAGE_BYTES
        if appends and (frame := next(intact_frames(data), None)):
            self._killer.commit(decode_commit(frame).entries, write)
        else:
            write()

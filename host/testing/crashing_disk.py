"""A disk that shows each commit to a `CrashInjector`, which may crash the runtime there.

It has a module of its own because it loads DuckDB, and pytest imports this package at every start.
"""

from functools import partial
from pathlib import Path

from affidavit.storage.disk import Disk
from affidavit.storage.local.folder import Folder
from affidavit.storage.local.journal import PAGE_BYTES, decode_commit, intact_frames
from affidavit.testing.crash_injection import CrashInjector


class CrashingDisk(Disk):
    # A crash waits for the writes in flight, so it must not come on the event loop.
    quick_appends = False

    def __init__(self, injector: CrashInjector) -> None:
        self._injector = injector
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
            self._injector.commit(decode_commit(frame).entries, write)
        else:
            write()

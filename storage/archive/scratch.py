"""Temporary folders for a batch's files, which hold payloads and so must not outlast a kill."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from affidavit.storage.locks import lock_folder

_PREFIX = "affidavit-batch-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with ExitStack() as stack:
        name = stack.enter_context(TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True))
        if unlock := lock_folder(Path(name)):
            stack.callback(unlock)
        yield Path(name)


def remove_abandoned() -> None:
    """This user's that no process has locked. An empty one may be about to be."""
    for folder in Path(gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            own = folder.lstat().st_uid == os.getuid()
            if own and os.listdir(folder) and (unlock := lock_folder(folder)):
                shutil.rmtree(folder, ignore_errors=True)
                unlock()

"""The files that a user names: packets, keys and anchors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, TypeAlias

from affidavit.contracts.refusals import Refusal
from affidavit.storage import platform

FilePath: TypeAlias = str | os.PathLike[str]


def checked_path(given: object, what: str) -> Path:
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    if not (isinstance(text, str) and text and "\0" not in text):
        raise Refusal("option.invalid", f"{given!r:.80} is no path. Name the file of {what}.")
    return Path(os.path.expanduser(text)).absolute()


def cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and synced, or never."""
    try:
        with TemporaryDirectory(dir=path.parent, prefix=".affidavit-") as scratch:
            draft = Path(scratch, "draft")
            with draft.open("wb") as file:
                yield file
                file.flush()
                platform.sync(file.fileno())
            draft.replace(path)
        platform.sync_folder(path.parent)
    except OSError as error:
        raise Refusal(
            "file.io",
            f"{path} could not be written: {cause(error)}. Name a file in a folder that exists, "
            "is writable and has room.",
        ) from None

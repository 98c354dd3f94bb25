"""Turns what the operating system and DuckDB raise into refusals that say what to do."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import duckdb

from affidavit.contracts.refusals import Refusal

FAULTS = (OSError, duckdb.Error)
DISK_CODES = ("store.full", "store.io")
"""The codes that blame the disk, and so don't mean that the record is damaged."""
UNDAMAGED_CODES = (*DISK_CODES, "store.readonly", "store.denied")
"""Those, and a server's other reasons for taking no writes."""
RESTORE = "Restore the whole folder from a backup, or use a new store."

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_CORRUPT = ("corrupt", "could not read enough bytes", "replaying wal")


class NewerFormat(Exception):
    """A file is of a later format. `refusing` turns this into a refusal that names the store."""

    def __init__(self, file: str, found: int, ours: int) -> None:
        super().__init__(f"its {file} has format {found!s:.20}, and ours is {ours}")


def write_refusal(folder: Path, error: BaseException) -> Refusal:
    kept = "Nothing that was acknowledged is lost."
    if _is_full(error):
        return Refusal(
            "store.full",
            f"The disk that holds the store {folder} is full. {kept} "
            "Free some space, open the store again and resume its runs.",
        )
    if _says(error, *_CORRUPT):
        return _unreadable(folder, error)
    return Refusal(
        "store.io",
        f"The store {folder} could not be written: {_cause(error)}. {kept} "
        "Fix the cause, open the store again and resume its runs.",
    )


def read_refusal(folder: Path, error: BaseException) -> Refusal:
    if _is_full(error):
        return write_refusal(folder, error)
    if is_corrupt(error):
        return _unreadable(folder, error)
    return Refusal(
        "store.io",
        f"The store {folder} could not be read: {_cause(error)}. Fix the cause and try again.",
    )


def query_refusal(folder: Path, error: BaseException) -> Refusal:
    """A value that DuckDB won't take is the fault of whoever asked, and must not stop the store."""
    unusable = duckdb.InvalidInputException | duckdb.DataError | duckdb.BinderException
    if isinstance(error, unusable) and not is_corrupt(error):
        return Refusal("option.invalid", f"The store can't look that up: {_cause(error)}.")
    return read_refusal(folder, error)


def connect_refusal(folder: Path, error: BaseException, *, has_head: bool) -> Refusal:
    # DuckDB has one exception class for all of these, so only its words tell them apart.
    taken = isinstance(error, duckdb.ConnectionException | BlockingIOError)
    if taken or _says(error, "could not set lock"):
        return Refusal(
            "store.locked",
            f"A DuckDB client has the database of the store {folder} open. Close it and try again.",
        )
    if _says(error, "not a valid duckdb database", "sqlite_scanner"):
        explain = damaged if has_head else not_a_store
        return explain(folder, "its store.duckdb is not a DuckDB database")
    if _says(error, "newer version", "database file with version number"):
        return newer(folder, "this DuckDB can't read its file format")
    return read_refusal(folder, error)


def side_refusal(code: str, what: str, error: BaseException) -> Refusal:
    """For a backup, export or the like, whose failure leaves the store running."""
    return Refusal(
        code, f"{what}: {_cause(error)}. The store is as it was. Fix that and try again."
    )


@contextmanager
def refusing(folder: Path, explain: Callable[[Path, BaseException], Refusal]) -> Iterator[None]:
    try:
        yield
    except NewerFormat as error:
        raise newer(folder, str(error)) from None
    except FAULTS as error:
        raise explain(folder, error) from error


def side_work(code: str, what: str) -> AbstractContextManager[None]:
    """For work on other files, whose failure is refused with `code` and doesn't stop the store."""
    return refusing(Path(), lambda _, error: side_refusal(code, what, error))


def damaged(folder: Path, what: str) -> Refusal:
    return Refusal("store.damaged", f"The store {folder} is damaged: {what}. {RESTORE}")


def not_a_store(folder: Path, why: str) -> Refusal:
    return Refusal(
        "store.invalid",
        f"{folder} is not an Affidavit store: {why}. Name a store's folder, or a new one.",
    )


def newer(folder: Path, why: str) -> Refusal:
    return Refusal(
        "store.newer",
        f"The store {folder} was written by a newer version: {why}. Upgrade Affidavit.",
    )


def moved(place: object, target: str) -> Refusal:
    return Refusal("store.moved", f"The store {place} was moved to {target}. Open that one.")


def _unreadable(folder: Path, error: BaseException) -> Refusal:
    return damaged(folder, f"DuckDB can't read it ({_cause(error)})")


def _is_full(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in _NO_ROOM
    return _says(error, *(os.strerror(code).lower() for code in _NO_ROOM))


def is_corrupt(error: BaseException) -> bool:
    return isinstance(error, duckdb.SerializationException | duckdb.InternalException) or _says(
        error, *_CORRUPT
    )


def _says(error: BaseException, *phrases: str) -> bool:
    return any(phrase in str(error).lower() for phrase in phrases)


def _cause(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__

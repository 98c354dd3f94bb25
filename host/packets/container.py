"""A packet as a ZIP file. Members are read into memory, and never extracted."""

import os
import stat
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import BinaryIO, TypeAlias

from affidavit.contracts.refusals import Refusal
from affidavit.defaults import PACKET_BYTES
from affidavit.storage import platform
from affidavit.storage.addresses import path_of

FilePath: TypeAlias = str | os.PathLike[str]
INDEX = "packet.json"
ENTRIES = "entries.jsonl"
GROUPS = "groups.json"
ATTESTATION = "attestation.json"
PAYLOADS = "payloads/"
MAX_MEMBERS = 1_000_000
"""It grows in step with a `max_bytes` that is above `PACKET_BYTES`."""
_LISTED = b"PK\x01\x02"
"""What each member's place in a ZIP's listing starts with."""
_MOST_HEADER_BYTES = 512
"""Twice what the ZIP spends on one of our members, beside its content."""
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_FAULTS = (OSError, EOFError, ValueError, RuntimeError, OverflowError, zipfile.error, zlib.error)


def checked_path(given: object, what: str) -> Path:
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    if not (isinstance(text, str) and text and "\0" not in text):
        raise Refusal("option.invalid", f"{given!r:.80} is no path. Name the file of {what}.")
    return path_of(text)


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


def write_members(path: Path, members: Mapping[str, bytes]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def read_members(path: Path, max_bytes: int) -> dict[str, bytes]:
    """Everything that the listing can show to be wrong is refused before anything is unpacked."""
    if type(max_bytes) is not int or max_bytes < 1:
        raise Refusal("option.invalid", f"max_bytes={max_bytes!r} is not valid. Give one or more.")
    try:
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise unreadable(path, "it is not a regular file")
        _check_file(path, max_bytes)
        with zipfile.ZipFile(path) as archive:
            listing = archive.infolist()
            _check_size(path, listing, max_bytes)
            _check_names(path, listing)
            return {info.filename: _read(archive, info) for info in listing if not info.is_dir()}
    except _FAULTS as error:
        raise unreadable(path, cause(error)) from None


def unreadable(path: Path, why: str) -> Refusal:
    return Refusal(
        "packet.unreadable",
        f"{path} can't be read as a packet: {why}. Give the whole file that `export` wrote.",
    )


def _past_limit(path: Path, what: str, limit: int) -> Refusal:
    return Refusal(
        "packet.limit",
        f"{path} {what}, past the limit of {limit:,}. If you expect that, raise the limit with "
        "max_bytes= or --max-bytes.",
    )


def _check_file(path: Path, max_bytes: int) -> None:
    """Refuse a file with too many members before zipfile reads its listing.

    zipfile holds the whole listing at ten times its size, whatever count the file states.
    """
    most = max(MAX_MEMBERS, MAX_MEMBERS * max_bytes // PACKET_BYTES)
    if (size := path.stat().st_size) > max_bytes + most * _MOST_HEADER_BYTES:
        raise _past_limit(path, f"has {size:,} bytes", max_bytes)
    members, tail = 0, b""
    with path.open("rb") as file:
        for block in iter(partial(file.read, 1 << 20), b""):
            members += (tail + block).count(_LISTED)
            tail = block[1 - len(_LISTED) :]
    if members > most:
        raise _past_limit(path, f"has {members:,} members", most)


def _check_size(path: Path, listing: list[zipfile.ZipInfo], max_bytes: int) -> None:
    if (size := sum(info.file_size for info in listing)) > max_bytes:
        raise _past_limit(path, f"would unpack to {size:,} bytes", max_bytes)
    # Members that share their bytes could take any time to unpack to nothing.
    if sum(info.compress_size for info in listing) > path.stat().st_size:
        raise unreadable(path, "its members overlap, or run past its end")


def _check_names(path: Path, listing: list[zipfile.ZipInfo]) -> None:
    """We extract nothing, but whoever unzips a packet that we passed must get what we checked."""
    seen = set()
    for info in listing:
        if danger := _danger(info) or ("is there twice" if info.filename in seen else None):
            raise Refusal(
                "packet.unsafe",
                f"{path} was not read: its member {info.orig_filename!r:.200} {danger}. "
                "Don't unzip it, and ask for a new export.",
            )
        if info.compress_type not in _METHODS or info.flag_bits & 1:
            raise unreadable(path, f"{info.filename!r:.200} is encrypted, or not deflated")
        seen.add(info.filename)
    if INDEX not in seen:
        raise unreadable(path, f"it has no {INDEX}")


def _danger(info: zipfile.ZipInfo) -> str | None:
    name = PureWindowsPath(info.orig_filename)  # It knows both separators, and drives.
    if name.anchor or ".." in name.parts:
        return "would unpack outside its folder"
    if stat.S_ISLNK(info.external_attr >> 16):
        return "is a link, which could lead outside its folder"
    return "has two names" if info.orig_filename != info.filename else None


def _read(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    # With no count, zipfile inflates all that a member has before it cuts it to its stated size.
    with archive.open(info) as member:
        return member.read(info.file_size + 1)

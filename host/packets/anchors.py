"""Anchors: a store's head, kept in a file somewhere else."""

from pathlib import Path

from affidavit.contracts.refusals import Refusal
from affidavit.packets.container import cause, checked_path, replacing
from affidavit.storage.audits import ANCHOR

_LARGEST_CHARACTERS = 4096


def anchor_from(file_or_head: str) -> str:
    if ANCHOR.fullmatch(file_or_head.strip()):
        return file_or_head.strip()
    return read_anchor(checked_path(file_or_head, "the anchor"))


def read_anchor(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            head = file.read(_LARGEST_CHARACTERS).strip()
    except (OSError, UnicodeError) as error:
        raise _no_anchor(path, f"it can't be read ({cause(error)})") from None
    if not ANCHOR.fullmatch(head):
        raise _no_anchor(path, "it holds something else")
    return head


def write_anchor(path: Path, head: str) -> None:
    with replacing(path) as file:
        file.write(f"{head}\n".encode())


def _no_anchor(path: Path, why: str) -> Refusal:
    return Refusal(
        "option.invalid",
        f"{path} is not an anchor: {why}. An anchor is the whole head that an audit printed, "
        "STORE_ID:COMMIT_NUMBER:HASH, or a file that --write-anchor made.",
    )

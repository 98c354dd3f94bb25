"""Hashing datasets, and comparing them with what a flow declares. This blocks on the disk."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from affidavit.contracts.plans.admission import is_remote
from affidavit.contracts.plans.manifest import Dataset
from affidavit.contracts.refusals import Problem, Refusal


def dataset_hash(path: str | os.PathLike[str]) -> str:
    """The hash to declare for a file or folder, in hex.

    A file's is the SHA-256 of its bytes. A folder's covers the relative name and the bytes of
    every file under it.
    """
    try:
        return _hash(Path(path).expanduser())
    except (OSError, ValueError) as error:
        raise Refusal("dataset.missing", f"Can't hash {os.fspath(path)!r}: {error}.") from None


def dataset_problems(datasets: Iterable[Dataset], base: Path) -> list[Problem]:
    """`base` is the folder that relative locations start from."""
    problems = []
    for dataset in datasets:
        if is_remote(dataset):
            continue
        path = base / os.path.expanduser(dataset.location)
        try:
            actual = _hash(path)
        except (OSError, ValueError) as error:
            message = f"Dataset {dataset.id!r} can't be read: {error}. Check its location."
            problems.append(Problem("dataset.missing", message))
            continue
        if actual != dataset.hash:
            message = (
                f"Dataset {dataset.id!r} at {str(path)!r} has changed: its hash is {actual}, and "
                f"the flow declares {dataset.hash!r}. Restore the data, or declare the new hash."
            )
            problems.append(Problem("dataset.changed", message))
    return problems


def _hash(path: Path) -> str:
    if not path.is_dir():
        return _file_hash(path)
    listing = hashlib.sha256(b"folder\0")
    for name, file in sorted((os.fsencode(f.relative_to(path)), f) for f in _files(path, ())):
        listing.update(b"%s\0%s\0" % (name, _file_hash(file).encode()))
    return listing.hexdigest()


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    # Linked folders are followed, or their data could change unnoticed.
    if (real := folder.resolve()) in above:
        return
    for child in folder.iterdir():
        if child.is_dir():
            yield from _files(child, (*above, real))
        else:
            yield child


def _file_hash(path: Path) -> str:
    # Opening a pipe or reading a device might never end.
    if path.exists() and not path.is_file():
        raise OSError(f"{str(path)!r} is not a regular file")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""What payloads and archives need of a place."""

from collections.abc import Collection, Iterable
from typing import Protocol


class Bucket(Protocol):
    """An object appears whole and durable, or not at all. Calls block, and fail with `OSError`."""

    location: str

    def create(self, name: str, data: bytes) -> bool:
        """False, and no change, if the name is taken."""

    def exchange(self, name: str, old: bytes, new: bytes) -> bool:
        """False, and no change, if the object is no longer `old`."""

    def read(self, name: str) -> bytes | None: ...

    def names(self, folder: str) -> Iterable[str]:
        """The whole names of all objects under `folder`, at any depth."""


class MutableBucket(Bucket, Protocol):
    def replace(self, name: str, data: bytes) -> None: ...

    def delete(self, names: Collection[str]) -> None:
        """One that isn't there is no error."""

"""What payloads and archives need of a place."""

import re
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


# A password can hold a slash, and a bucket's name can't hold a colon.
_CREDENTIALS = re.compile(r"(?<=://)([^/]*@|[^/]*:.*?@)")


def without_credentials(location: str) -> str:
    """A URL without its user, password, query and fragment, none of which obstore reads."""
    if "://" not in location:
        return location
    return re.split("[?#]", _CREDENTIALS.sub("", location, count=1))[0]

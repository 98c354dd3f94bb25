"""A bucket on S3, through obstore."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from affidavit.contracts.refusals import Refusal

# obstore would try for three minutes, and the store's one thread waits for each request.
_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=10)}


class S3Bucket:
    def __init__(self, url: str, **options: Any) -> None:
        self.location = url.rstrip("/")
        try:
            self._objects = S3Store.from_url(self.location, **{"retry_config": _RETRIES, **options})
        except (BaseError, ValueError, TypeError) as error:
            message = f"{url!r:.200} can't be used as an S3 location: {_cause(error)}."
            raise Refusal("option.invalid", message) from None

    def create(self, name: str, data: bytes) -> bool:
        with self._as_os_errors():
            try:
                self._objects.put(name, data, mode="create")
            except AlreadyExistsError:
                return False
        return True

    def replace(self, name: str, data: bytes) -> None:
        with self._as_os_errors():
            self._objects.put(name, data)

    def read(self, name: str) -> bytes | None:
        with self._as_os_errors():
            try:
                return self._objects.get(name).bytes().to_bytes()
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error):
                    raise
                return None

    def names(self, folder: str) -> Iterator[str]:
        with self._as_os_errors():
            for page in self._objects.list(folder, chunk_size=1000):
                yield from (found["path"] for found in page)

    def delete(self, names: Collection[str]) -> None:
        with self._as_os_errors():
            self._objects.delete(list(names))

    @contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            raise OSError(f"{self.location}: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    return " ".join(str(error).partition("\n\nDebug source")[0].split())[:400].rstrip(".")

"""A bucket on S3, through obstore."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple
from uuid import uuid4

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store

from affidavit.contracts.refusals import Refusal
from affidavit.storage.buckets import without_credentials

# obstore would try for three minutes, and the store's one thread waits for each request.
_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=10)}
_PAUSES_SECONDS = (0, 0.1, 0.5, 2)
_PUT_ID = "affidavit-put"


class _Object(NamedTuple):
    data: bytes
    e_tag: str | None
    put_id: str | None


class S3Bucket:
    def __init__(self, url: str, **options: Any) -> None:
        self.location = without_credentials(url).rstrip("/")
        try:
            self._objects = S3Store.from_url(self.location, **{"retry_config": _RETRIES, **options})
        except (BaseError, ValueError, TypeError) as error:
            message = f"{self.location!r:.200} can't be used as an S3 location: {_cause(error)}."
            raise Refusal("option.invalid", message) from None

    def create(self, name: str, data: bytes) -> bool:
        return self._put_over(name, None, data, "create")

    def exchange(self, name: str, old: bytes, new: bytes) -> bool:
        found = self._get(name)
        if found is None or found.data != old:
            return False
        return self._put_over(name, old, new, {"e_tag": found.e_tag})

    def _put_over(self, name: str, old: bytes | None, new: bytes, condition: Any) -> bool:
        """obstore sends a put again after a server's error, and it may then meet its first try.

        S3 also turns one down while another put of that name is under way, which may yet fail.
        """
        put_id = uuid4().hex
        for pause_seconds in _PAUSES_SECONDS:
            time.sleep(pause_seconds)
            with self._as_os_errors(), suppress(AlreadyExistsError, PreconditionError):
                self._objects.put(name, new, mode=condition, attributes={_PUT_ID: put_id})
                return True
            if (found := self._get(name)) and found.data != old:
                # On a server that keeps no metadata, the bytes alone must tell.
                return found.data == new and found.put_id in (put_id, None)
        raise OSError(f"{self.location}: it keeps turning down a conditional put of {name}")

    def replace(self, name: str, data: bytes) -> None:
        with self._as_os_errors():
            self._objects.put(name, data)

    def read(self, name: str) -> bytes | None:
        return found.data if (found := self._get(name)) else None

    def _get(self, name: str) -> _Object | None:
        with self._as_os_errors():
            try:
                found = self._objects.get(name)
                e_tag, put_id = found.meta["e_tag"], found.attributes.get(_PUT_ID)
                return _Object(found.bytes().to_bytes(), e_tag, put_id)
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

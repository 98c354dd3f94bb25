"""The two `PayloadStore`s that we supply: a file for each blob, or an object in a bucket."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from hashlib import sha256
from pathlib import Path
from typing import Self, TypeVar

from affidavit.contracts.names import REF_PATTERN
from affidavit.contracts.payloads import Ref
from affidavit.storage.buckets.protocol import MutableBucket
from affidavit.storage.disk import Disk
from affidavit.storage.payloads.blobs import digest_of


class PayloadFiles:
    def __init__(self, root: Path, disk: Disk) -> None:
        self._root = root
        self._disk = disk

    def put(self, tenant: str, blobs: Mapping[Ref, bytes]) -> None:
        for folder in (self._root, self._folder(tenant)):
            self._disk.make_folder(folder)
        for ref, data in blobs.items():
            self._disk.replace(self._path(tenant, ref), data)
        # A process that was killed may have made the tenant's folder without syncing its name.
        self._disk.sync_folder(self._root)

    def get(self, tenant: str, refs: Collection[Ref]) -> dict[Ref, bytes]:
        found = {}
        for ref in refs:
            with suppress(FileNotFoundError):
                found[ref] = self._disk.read(self._path(tenant, ref))
        return found

    def delete(self, tenant: str, refs: Collection[Ref]) -> None:
        if self._disk.exists(self._folder(tenant)):
            for ref in refs:
                self._disk.remove(self._path(tenant, ref))
            for name in self._disk.names(self._folder(tenant)):
                if name.endswith(".new"):  # what a killed `put` left
                    self._disk.remove(self._folder(tenant) / name)
            self._disk.sync_folder(self._folder(tenant))

    def list(self, tenant: str) -> Iterator[Ref]:
        if self._disk.exists(self._folder(tenant)):
            refs = (f"sha256:{name}" for name in self._disk.names(self._folder(tenant)))
            yield from (ref for ref in refs if re.fullmatch(REF_PATTERN, ref))

    def _folder(self, tenant: str) -> Path:
        return self._root / sha256(tenant.encode()).hexdigest()

    def _path(self, tenant: str, ref: Ref) -> Path:
        return self._folder(tenant) / digest_of(ref).hex()


class FolderPayloadStore(PayloadFiles):
    """A `PayloadStore` that keeps each blob as a file under a folder of your choice."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__(Path(folder).expanduser().absolute(), Disk())

    def for_store(self, store_id: str) -> Self:
        """A shallow copy that uses a folder inside this one."""
        own = copy(self)
        own._root = self._root / store_id
        return own


T = TypeVar("T")

_REQUESTS_AT_ONCE = 16


class PayloadObjects:
    def __init__(self, bucket: MutableBucket) -> None:
        self._bucket = bucket
        self._prefix = ""

    def for_store(self, store_id: str) -> Self:
        own = copy(self)
        own._prefix = f"{store_id}/"
        return own

    def put(self, tenant: str, blobs: Mapping[Ref, bytes]) -> None:
        def put_one(ref: Ref) -> None:
            name, data = self._name(tenant, ref), blobs[ref]
            # What is there already may have been swapped, and these bytes are known to be right.
            if not self._bucket.create(name, data) and self._bucket.read(name) != data:
                self._bucket.replace(name, data)

        _each(put_one, blobs)

    def get(self, tenant: str, refs: Collection[Ref]) -> dict[Ref, bytes]:
        found = _each(lambda ref: self._bucket.read(self._name(tenant, ref)), refs)
        return {ref: data for ref, data in found.items() if data is not None}

    def delete(self, tenant: str, refs: Collection[Ref]) -> None:
        if refs:
            self._bucket.delete([self._name(tenant, ref) for ref in refs])

    def list(self, tenant: str) -> Iterator[Ref]:
        names = self._bucket.names(self._folder(tenant))
        refs = (f"sha256:{name.rpartition('/')[2]}" for name in names)
        return (ref for ref in refs if re.fullmatch(REF_PATTERN, ref))

    def _folder(self, tenant: str) -> str:
        return self._prefix + sha256(tenant.encode()).hexdigest()

    def _name(self, tenant: str, ref: Ref) -> str:
        return f"{self._folder(tenant)}/{digest_of(ref).hex()}"


def _each(request: Callable[[Ref], T], refs: Collection[Ref]) -> dict[Ref, T]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "affidavit-bucket") as threads:
        return dict(zip(refs, threads.map(request, refs), strict=True))

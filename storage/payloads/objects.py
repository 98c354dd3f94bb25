"""A `PayloadStore` that keeps each blob as an object in a bucket."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from hashlib import sha256
from typing import Self, TypeVar

from affidavit.contracts.payloads import REF_PATTERN, Ref
from affidavit.storage.buckets.protocol import MutableBucket
from affidavit.storage.payloads.blobs import digest_of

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

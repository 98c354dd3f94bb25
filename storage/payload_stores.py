"""The `PayloadStore`s that we supply, and the spool that carries any through an outage."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import copy
from hashlib import sha256
from pathlib import Path
from typing import Self, TypeVar

from affidavit.contracts.names import REF_PATTERN
from affidavit.contracts.payloads import Ref
from affidavit.contracts.refusals import Refusal
from affidavit.storage.blobs import digest_of
from affidavit.storage.buckets import MutableBucket
from affidavit.storage.disk import Disk
from affidavit.storage.protocols import PayloadStore

T = TypeVar("T")

_REQUESTS_AT_ONCE = 16
_DRAINED_AT_ONCE = 16


class PayloadFiles:
    """A `PayloadStore` with a folder for each tenant and a file for each blob."""

    def __init__(self, root: Path, disk: Disk) -> None:
        self._root = root
        self._disk = disk
        self._drafts: dict[Path, Collection[str]] = {}
        """By folder, what killed puts had left when it was last listed. The next `delete` removes
        that. A sweep deletes in many batches, so each can't read the whole folder again."""

    def put(self, tenant: str, blobs: Mapping[Ref, bytes]) -> None:
        for folder in (self._root, self._folder(tenant)):
            self._disk.make_folder(folder)
        for ref, data in blobs.items():
            self._disk.replace(self._path(tenant, ref), data, f".{os.urandom(8).hex()}")
        # A process that was killed may have made the tenant's folder without syncing its name.
        self._disk.sync_folder(self._root)

    def get(self, tenant: str, refs: Collection[Ref]) -> dict[Ref, bytes]:
        found = {}
        for ref in refs:
            with suppress(FileNotFoundError):
                found[ref] = self._disk.read(self._path(tenant, ref))
        return found

    def delete(self, tenant: str, refs: Collection[Ref]) -> None:
        if self._disk.exists(folder := self._folder(tenant)):
            for ref in refs:
                self._disk.remove(self._path(tenant, ref))
            for name in self._drafts.get(folder, ()):
                self._disk.remove(folder / name)
            self._disk.sync_folder(folder)
            self._drafts.pop(folder, None)

    def list(self, tenant: str) -> Iterator[Ref]:
        if self._disk.exists(folder := self._folder(tenant)):
            names = self._disk.names(folder)
            if drafts := [name for name in names if name.endswith(".new")]:
                self._drafts[folder] = drafts
            refs = (f"sha256:{name}" for name in names)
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


class BucketPayloadStore:
    """A `PayloadStore` with an object for each blob."""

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


class Spool:
    """Wraps a user's `PayloadStore`, which may be out of reach.

    A receipt must not be lost because its result can't be uploaded. So in an outage blobs wait in
    the store's own folder, commits go on, and only sealing waits.
    """

    def __init__(self, remote: PayloadStore, waiting: PayloadFiles, kind: str) -> None:
        self.kind = kind
        self._remote = remote
        self._waiting = waiting
        self._refs: dict[str, set[Ref]] = {}

    def put(self, tenant: str, blobs: Mapping[Ref, bytes]) -> None:
        # Once some are waiting, another try would only make each commit as slow as a timeout.
        if not self._waiting_refs(tenant):
            with suppress(OSError):
                return self._remote.put(tenant, blobs)
        self._waiting.put(tenant, blobs)
        self._waiting_refs(tenant).update(blobs)

    def get(self, tenant: str, refs: Collection[Ref]) -> dict[Ref, bytes]:
        found = self._waiting.get(tenant, self._waiting_refs(tenant).intersection(refs))
        if others := [ref for ref in refs if ref not in found]:
            with refusing_outage():
                found.update(self._remote.get(tenant, others))
        return found

    def delete(self, tenant: str, refs: Collection[Ref]) -> None:
        self._release(tenant, refs)
        with refusing_outage():
            self._remote.delete(tenant, refs)

    def list(self, tenant: str) -> set[Ref]:
        with refusing_outage():
            return self._waiting_refs(tenant).union(self._remote.list(tenant))

    def drain(self, tenant: str) -> None:
        """Returns once the payload store has all of the tenant's blobs."""
        waiting = [*self._waiting_refs(tenant)]
        for start in range(0, len(waiting), _DRAINED_AT_ONCE):
            blobs = self._waiting.get(tenant, waiting[start : start + _DRAINED_AT_ONCE])
            with refusing_outage():
                self._remote.put(tenant, blobs)
        if waiting:
            self._release(tenant, waiting)

    def _release(self, tenant: str, refs: Collection[Ref]) -> None:
        self._waiting.delete(tenant, self._waiting_refs(tenant).intersection(refs))
        self._waiting_refs(tenant).difference_update(refs)

    def _waiting_refs(self, tenant: str) -> set[Ref]:
        if tenant not in self._refs:
            self._refs[tenant] = set(self._waiting.list(tenant))
        return self._refs[tenant]


def own_part(given: PayloadStore, store_id: str, backup_id: str | None) -> PayloadStore:
    """What is one store's alone. A backup has its original's id, and so goes by its own."""
    return given.for_store(backup_id or store_id) if hasattr(given, "for_store") else given


def kind_of(external: PayloadStore) -> str:
    """Its class's name. An unfinished erasure has this on disk, so don't rename those classes."""
    return external.kind if isinstance(external, Spool) else type(external).__name__


@contextmanager
def refusing_outage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(
            "payload.unavailable",
            f"The payload store can't be reached ({error}). Nothing is lost. Try again, or resume "
            "the run, once it is back.",
        ) from error

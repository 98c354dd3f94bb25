"""The default `PayloadStore`: one file for each blob."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from copy import copy
from hashlib import sha256
from pathlib import Path
from typing import Self

from affidavit.contracts.payloads import REF_PATTERN, Ref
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

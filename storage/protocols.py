"""Where payload bytes are kept when they are not in DuckDB."""

from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

from affidavit.contracts.payloads import Ref
from affidavit.contracts.values.placeholders import withheld_bytes

ERASED = withheld_bytes("erased")
"""What a store gives in place of a payload that was erased."""


class PayloadStore(Protocol):
    """Blobs by tenant and reference. Calls block, come one at a time, and fail with `OSError`.

    A blob is a payload or a piece of one. The store checks the hash of all that it reads.
    One payload store serves one store: an erasure deletes the tenant's blobs that it doesn't know.
    To serve many, add `for_store(store_id)`, which gives the part that is that store's alone.
    """

    def put(self, tenant: str, blobs: Mapping[Ref, bytes]) -> None:
        """Returns once they are durable. Putting a blob again is no error."""

    def get(self, tenant: str, refs: Collection[Ref]) -> Mapping[Ref, bytes]:
        """Leaves out those that this tenant doesn't have."""

    def delete(self, tenant: str, refs: Collection[Ref]) -> None:
        """A blob that isn't there is no error."""

    def list(self, tenant: str) -> Iterable[Ref]:
        """Every blob that this tenant has."""

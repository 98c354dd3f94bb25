"""Standing between the store and a payload store of the user's, which may be out of reach.

A receipt must not be lost because its result can't be sent away. So in an outage blobs wait in the
store's own folder, commits go on, and only sealing waits.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from affidavit.contracts.payloads import Ref
from affidavit.contracts.refusals import Refusal
from affidavit.storage.payloads.protocol import PayloadStore
from affidavit.storage.payloads.stores import PayloadFiles

_DRAINED_AT_ONCE = 16


class Spool:
    def __init__(self, away: PayloadStore, waiting: PayloadFiles, kind: str) -> None:
        self.kind = kind
        self.away = away
        self._waiting = waiting
        self._refs: dict[str, set[Ref]] = {}

    def put(self, tenant: str, blobs: Mapping[Ref, bytes]) -> None:
        # Once some are waiting, another try would only make each commit as slow as a timeout.
        if not self._behind(tenant):
            with suppress(OSError):
                return self.away.put(tenant, blobs)
        self._waiting.put(tenant, blobs)
        self._behind(tenant).update(blobs)

    def get(self, tenant: str, refs: Collection[Ref]) -> dict[Ref, bytes]:
        found = self._waiting.get(tenant, self._behind(tenant).intersection(refs))
        if others := [ref for ref in refs if ref not in found]:
            with _reaching():
                found.update(self.away.get(tenant, others))
        return found

    def delete(self, tenant: str, refs: Collection[Ref]) -> None:
        self._release(tenant, refs)
        with _reaching():
            self.away.delete(tenant, refs)

    def list(self, tenant: str) -> set[Ref]:
        with _reaching():
            return self._behind(tenant).union(self.away.list(tenant))

    def drain(self, tenant: str) -> None:
        """Returns once the payload store has all of the tenant's blobs."""
        waiting = [*self._behind(tenant)]
        for start in range(0, len(waiting), _DRAINED_AT_ONCE):
            blobs = self._waiting.get(tenant, waiting[start : start + _DRAINED_AT_ONCE])
            with _reaching():
                self.away.put(tenant, blobs)
        if waiting:
            self._release(tenant, waiting)

    def _release(self, tenant: str, refs: Collection[Ref]) -> None:
        self._waiting.delete(tenant, self._behind(tenant).intersection(refs))
        self._behind(tenant).difference_update(refs)

    def _behind(self, tenant: str) -> set[Ref]:
        if tenant not in self._refs:
            self._refs[tenant] = set(self._waiting.list(tenant))
        return self._refs[tenant]


def kind_of(external: PayloadStore) -> str:
    return external.kind if isinstance(external, Spool) else type(external).__name__


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(
            "payload.unavailable",
            f"The payload store can't be reached ({error}). Nothing is lost. Try again, or resume "
            "the run, once it is back.",
        ) from error

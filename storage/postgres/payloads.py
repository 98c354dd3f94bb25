"""Reading payloads, and handing those that had to wait to the payload store."""

from abc import abstractmethod
from collections.abc import Collection
from functools import partial

from affidavit.contracts.payloads import Ref
from affidavit.storage.blobs import Blob, Form, with_parts
from affidavit.storage.payload_reading import checked_payloads, with_contents
from affidavit.storage.payload_stores import refusing_outage
from affidavit.storage.postgres.committer import Committer
from affidavit.storage.postgres.follower import Follower
from affidavit.storage.postgres.link import Link

_DELIVERED_AT_ONCE = 16
_WANTED = "tenant = $1 AND ref = ANY($2::text[])"
_ERASED = f"""
    SELECT ref FROM affidavit.tombstones WHERE {_WANTED}
    EXCEPT SELECT ref FROM affidavit.payloads WHERE {_WANTED}
"""
"""One that was stored again since is lost, and not erased."""
# An erasure that began after they were put there may have deleted them again.
_DELIVERED = f"""
    UPDATE affidavit.payloads SET form = {Form.EXTERNAL:d}, waiting = false, content = ''
    WHERE {_WANTED} AND waiting
        AND (SELECT erasures = $3 AND sweeping IS NULL FROM affidavit.head FOR SHARE)
    RETURNING 1
"""


def stored_blobs(link: Link, tenant: str, refs: Collection[Ref]) -> list[Blob]:
    query = f"SELECT ref, size, form, content FROM affidavit.payloads WHERE {_WANTED}"
    rows = link.rows(query, tenant, [*refs])
    return [Blob(tenant, ref, size, Form(form), content) for ref, size, form, content in rows]


class PayloadQueries:
    _link: Link
    _follower: Follower
    _committer: Committer

    def payloads(
        self, tenant: str, refs: Collection[Ref], *, missing_ok: bool, mark_erased: bool
    ) -> dict[Ref, bytes]:
        def find(wanted: set[Ref]) -> dict[Ref, Blob]:
            blobs = stored_blobs(self._link, tenant, wanted)
            with refusing_outage():
                return with_contents(self._committer.external, tenant, blobs)

        blobs, erased = with_parts(refs, find), partial(self._erased, tenant)
        return checked_payloads(refs, blobs, erased, missing_ok=missing_ok, mark_erased=mark_erased)

    def _erased(self, tenant: str, refs: Collection[Ref]) -> Collection[Ref]:
        return set(self._link.column(_ERASED, tenant, [*refs]))

    def larger_than(
        self, tenant: str, refs: tuple[Ref, ...], size_bytes: int
    ) -> tuple[tuple[Ref, int], ...]:
        query = f"SELECT ref, size FROM affidavit.payloads WHERE {_WANTED} AND size > $3"
        return tuple(self._link.rows(query, tenant, [*refs], size_bytes))

    @property
    def defers_payloads(self) -> bool:
        return self._committer.external is not None

    def deliver_payloads(self, tenant: str) -> None:
        """During an erasure they stay in the database, where they are safe, until a later call."""
        link, external, head = self._link, self._committer.external, self._follower.head
        query = "SELECT ref, content FROM affidavit.payloads WHERE tenant = $1 AND waiting LIMIT $2"
        while external is not None and head["sweeping"] is None:
            blobs: dict[Ref, bytes] = dict(link.rows(query, tenant, _DELIVERED_AT_ONCE))
            if not blobs:
                return self._committer.undelivered.discard(tenant)
            with refusing_outage():
                external.put(tenant, blobs)
            if not link.rows(_DELIVERED, tenant, [*blobs], head["erasures"]):
                return self._sweep_if_erased(tenant, blobs)
        return None

    @abstractmethod
    def _sweep_if_erased(self, tenant: str, refs: Collection[Ref]) -> None: ...

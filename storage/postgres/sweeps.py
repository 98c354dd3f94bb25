"""Deleting the blobs that have no row from a payload store that other hosts are adding to.

While a tenant has a sweep under way, its new blobs wait in the database. Beginning and ending one
fences every host, so no commit can count on a blob that was put before the end.
"""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from uuid import UUID, uuid4

from attrs import frozen

from affidavit.contracts.payloads import Ref
from affidavit.contracts.refusals import Refusal
from affidavit.storage.payload_stores import kind_of, refusing_outage
from affidavit.storage.postgres.lease import Lease
from affidavit.storage.postgres.link import Link
from affidavit.storage.protocols import PayloadStore

log = logging.getLogger("affidavit")

_LOOKED_UP_AT_ONCE, _DELETED_AT_ONCE = 4096, 256
_WITHOUT_ROWS = """
    SELECT name FROM unnest($2::text[]) AS name
    WHERE (SELECT 1 FROM affidavit.payloads WHERE tenant = $1 AND ref = name) IS NULL
"""
_INTERRUPTED = """
    SELECT DISTINCT tenant FROM affidavit.sweeps WHERE kind = $1
        AND NOT EXISTS (SELECT FROM affidavit.hosts WHERE id = host AND expires > clock_timestamp())
"""


@frozen
class Sweeper:
    _link: Link
    _lease: Lease
    _external: PayloadStore
    _catch_up: Callable[[], None]
    """Follows, and refuses if the store can't be written."""

    def finish_interrupted(self) -> None:
        """One that fails is left for the next erasure or open."""
        for tenant in self._link.column(_INTERRUPTED, kind_of(self._external)):
            try:
                self.sweep(tenant)
            except Refusal as refusal:
                log.warning("An erasure of tenant %r is unfinished. %s", tenant, refusal.message)

    def sweep(self, tenant: str) -> None:
        is_done = False
        while not is_done:
            sweep_id, kind = uuid4(), kind_of(self._external)
            while not self._lease.call(self._link, "begin_sweep", sweep_id, tenant, kind):
                self._catch_up()
            try:
                with refusing_outage():
                    is_done = self._delete(sweep_id, tenant)
            finally:
                self._link.rows("SELECT affidavit.end_sweep($1, $2)", sweep_id, is_done)
                with suppress(Refusal):
                    self._catch_up()

    def without_rows(self, tenant: str, refs: Iterable[Ref]) -> list[Ref]:
        listed, found = [*refs], list[Ref]()
        for start in range(0, len(listed), _LOOKED_UP_AT_ONCE):
            some = listed[start : start + _LOOKED_UP_AT_ONCE]
            found += self._link.column(_WITHOUT_ROWS, tenant, some)
        return found

    def _delete(self, sweep_id: UUID, tenant: str) -> bool:
        """False if another host has taken the sweep over, since blobs may be in use again."""
        strays = self.without_rows(tenant, self._external.list(tenant))
        # Deleting none still removes what a killed `put` left.
        for start in range(0, len(strays) or 1, _DELETED_AT_ONCE):
            batch = strays[start : start + _DELETED_AT_ONCE]
            if not self._link.retrying(lambda: self._is_ours(sweep_id)):
                return False
            self._external.delete(tenant, batch)
        return True

    def _is_ours(self, sweep_id: UUID) -> bool:
        """If so, it stays ours for the length of a lease."""
        self._lease.report_until_trusted(self._link)
        return bool(self._link.once("SELECT 1 FROM affidavit.sweeps WHERE id = $1", sweep_id))

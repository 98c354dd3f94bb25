"""A store in PostgreSQL as the source of a move.

Other hosts may have it open, so nothing is locked while it is copied. It is retired only if it has
not changed meanwhile.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from attrs import evolve

from affidavit.storage.addresses import Address
from affidavit.storage.local.folder import Head
from affidavit.storage.local.moving import Contents, busy, check_sound, unfinished_erasure
from affidavit.storage.postgres.follower import folder_head
from affidavit.storage.postgres.link import Rows
from affidavit.storage.postgres.mirror import Mirror
from affidavit.storage.postgres.store import PostgresStore
from affidavit.storage.protocols import PayloadStore

_LEASE_SECONDS = 30
_LEASES = """
    SELECT tenant, run_id, coalesce(NOT lapsed AND expires > clock_timestamp(), false)
    FROM affidavit.leases LEFT JOIN affidavit.hosts ON id = host
"""
_LOCK = """
    SELECT to_jsonb(head), home = tableoid AND server_started = pg_postmaster_start_time()
    FROM affidavit.head FOR NO KEY UPDATE
"""
_SWEEPS = "SELECT 1 FROM affidavit.sweeps"
_COMPARED = "hash", "behind", "moved_to", "moving", "confirmed_by"
_UNSETTLED_WRITE = """
    SELECT run_id FROM calls
    WHERE effect = 'write' AND status IN ('sent', 'unknown')
        AND tenant || chr(10) || run_id IN (SELECT unnest(?::VARCHAR[]))
        AND (tenant, run_id) NOT IN (SELECT (tenant, run_id) FROM events WHERE kind = 'run.sealed')
    LIMIT 1
"""


class LeavingSchema(PostgresStore):
    """A `moving.Source`."""

    _copied: Mapping[str, Any]
    """The row of `head` that `contents` was as of."""

    @classmethod
    @contextmanager
    def at(cls, address: Address, payload_store: PayloadStore | None) -> Iterator["LeavingSchema"]:
        store = cls(address, _LEASE_SECONDS, payload_store)
        try:
            store.open()
            store._link.is_patient = False
            yield store
        finally:
            store.locks.close()
            store.close()

    @property
    def head(self) -> Head:
        row = self._follower.head
        return evolve(folder_head(row), moved_to=row["moved_to"], moving=row["moving"])

    @contextmanager
    def contents(self) -> Iterator[Contents]:
        link = self._link
        if not self.unwritable:
            link.retrying(lambda: self._lease.report_until_trusted(link))
            self.follow()
            self._check_no_owner(link.rows(_LEASES))
            for tenant in link.column(
                "SELECT DISTINCT tenant FROM affidavit.payloads WHERE waiting"
            ):
                self.deliver_payloads(tenant)
        opened = self._follower.head
        with self._whole() as copy:
            if link.rows(_SWEEPS):
                raise unfinished_erasure(link.address)
            check_sound(link.address, self._audit(copy, None, None))
            self._check_no_lost_write(copy)
            self._copied = {**copy.head, **{key: opened[key] for key in ("moved_to", "moving")}}
            yield self._contents(copy)

    def _check_no_owner(self, leases: Rows) -> None:
        for _, run_id, is_held in leases:
            if is_held:
                why = f"a host is running run {run_id}. Stop it, or wait for its lease to lapse"
                raise busy(self._link.address, why)

    def _check_no_lost_write(self, copy: Mirror) -> None:
        """Only its lease tells the next owner that the last one may still be executing it."""
        if owned := [f"{tenant}\n{run_id}" for tenant, run_id, _ in self._link.rows(_LEASES)]:
            for (run_id,) in copy.connection.execute(_UNSETTLED_WRITE, [owned]).fetchall():
                why = f"the host of run {run_id} was lost in the middle of a write. Resume it first"
                raise busy(self._link.address, why)

    def retire(self, target: str, move: str) -> None:
        self._link.retrying(lambda: self._retire(target, move))
        self._follower.head |= {**self._copied, "moved_to": target, "moving": move}

    def _retire(self, target: str, move: str) -> None:
        link = self._link
        with link.connection.transaction():
            link.once("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            [(head, is_trusted)] = link.once(_LOCK)
            if head["moving"] == move:
                return
            is_doubted = head["moved_to"] is None and (head["doubted_since"] or not is_trusted)
            has_changed = any(head[column] != self._copied[column] for column in _COMPARED)
            if is_doubted or has_changed or link.once(_SWEEPS):
                why = "it changed while it was being copied. Stop its hosts, and try again"
                raise busy(link.address, why)
            if head["moved_to"] is None:
                self._check_no_owner(link.once(_LEASES))
            link.once("UPDATE affidavit.head SET moved_to = $1, moving = $2", target, move)
            link.once("SELECT affidavit.fence_all(), affidavit.be_durable()")

    def finish(self) -> None:
        self._link.rows("UPDATE affidavit.head SET moving = NULL RETURNING affidavit.be_durable()")
        self._follower.head["moving"] = None

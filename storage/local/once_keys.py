"""Looking up `once_per` keys, and the parked runs that wait for them. Neither flushes nor syncs."""

from collections.abc import Callable, Collection
from typing import Any

from affidavit.contracts.names import RunKey
from affidavit.contracts.once.table import Holder
from affidavit.contracts.record.indexes import OPEN_REQUESTS, OPEN_RUNS, Index
from affidavit.storage.local.journal import JournalTail
from affidavit.storage.local.tables.erasures import CHAIN, ERASED
from affidavit.storage.local.tables.keys import Key, TailKeys
from affidavit.storage.sql import Connection, literal, one_of

_ERASED_RUNS = f"""
    CREATE TEMP TABLE erased_writers AS
    SELECT tenant, unnest(try(body ->> '$.runs[*]')) AS run_id FROM events
    WHERE run_id = '{CHAIN}' AND kind = '{ERASED}';
    CREATE INDEX erased_writers_by_id ON erased_writers (run_id)
"""


class OnceKeys:
    """No flush may be under way during any of its calls."""

    def __init__(
        self, connection: Connection, tail: JournalTail, indexed: Callable[[Index[Any]], str]
    ) -> None:
        self._connection, self._tail, self._indexed = connection, tail, indexed
        self._keys = TailKeys(connection)
        self._has_erasures: bool | None = None

    def holders(self, keys: Collection[Key]) -> dict[Key, Holder]:
        return self._keys.holders(self._tail.commits, keys)

    def is_erased(self, tenant: str, run_id: str) -> bool:
        """Erasures' events are read once, since the next erasure makes a new database."""
        execute = self._connection.execute
        if self._has_erasures is None:
            execute(_ERASED_RUNS)
            self._has_erasures = bool(execute("FROM erased_writers LIMIT 1").fetchall())
        query = f"SELECT tenant FROM erased_writers WHERE run_id = {literal(run_id)}"
        return self._has_erasures and (tenant,) in execute(query).fetchall()

    def unblocked(self, tenants: Collection[str] | None, now_us: int) -> list[RunKey]:
        """Running ones too, since one step may be parked while another goes on."""
        query = f"""
            SELECT tenant, run_id, once_key FROM {self._indexed(OPEN_REQUESTS)}
            WHERE once_key IS NOT NULL AND {one_of("tenant", tenants)}
            ORDER BY position
        """
        waits = self._connection.execute(query).fetchall()
        holders = self.holders({(tenant, key) for tenant, _, key in waits})
        free = [(tenant, run) for tenant, run, key in waits if not holders[tenant, key].is_busy]
        if not free:
            return []
        query = f"""
            SELECT tenant, run_id FROM {self._indexed(OPEN_RUNS)}
            WHERE coalesce(due_us > {now_us:d}, true)
                AND {one_of("run_id", {run for _, run in free})}
        """
        not_due = set(self._connection.execute(query).fetchall())
        return [run for run in free if run in not_due]

"""Checks that the tombstones are exactly those that the erasures on record left."""

import json
from collections.abc import Collection
from typing import Any

from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.chain import Entry
from affidavit.storage.audit.problems import Problems
from affidavit.storage.disk import Connection
from affidavit.storage.tables import archives, tombstones
from affidavit.storage.tables.quoting import literal
from affidavit.storage.tables.scanning import streamed

_REMOVES_NOTHING: dict[str, Any] = {"rows": 0, "tombstones": tombstones.seal_of(())}
_UNACCOUNTED = f"""
    WITH runs AS (SELECT DISTINCT tenant, run_id FROM dropped)
    (
        FROM runs
        EXCEPT
        SELECT tenant, unnest(try(body ->> '$.runs[*]')) FROM events
        WHERE run_id = '{tombstones.CHAIN}' AND try(body ->> 'archive') IS NOT NULL
    )
    UNION
    SELECT tenant, run_id FROM events SEMI JOIN runs USING (tenant, run_id)
    ORDER BY ALL LIMIT 100
"""


class ErasureAudit:
    """Is shown each erasure as the events go by in order."""

    def __init__(self, connection: Connection, problems: Problems) -> None:
        self._connection = connection
        self._problems = problems
        self._passed: dict[str, int] = {}
        self.removed_rows = 0

    def follow(self, entry: Entry) -> None:
        self._passed[entry.tenant] = entry.seq
        query = f"""
            SELECT ref FROM tombstones
            WHERE tenant = {literal(entry.tenant)} AND erasure = {entry.seq} ORDER BY ref
        """
        seal = tombstones.seal_of(ref for (ref,) in streamed(self._connection, query))
        try:
            fields = _REMOVES_NOTHING if entry.kind == archives.KIND else json.loads(entry.body)
            self.removed_rows += fields["rows"]
            sound = fields["tombstones"] == seal
        except (ValueError, TypeError, KeyError):
            sound = False
        if not sound:
            self._problems.add(entry.tenant, f"the tombstones of erasure {entry.seq} were changed")

    def excused(self, tenant: str, absent: Collection[Ref], copied: Collection[Ref]) -> set[Ref]:
        """Those that an erasure still to come removed, and of `copied` those that any did.

        An event after an erasure had its bytes stored again, so the old tombstone won't do.
        """
        passed = self._passed.get(tenant, 0)
        found = tombstones.latest(self._connection, tenant, absent)
        return {ref for ref, erasure in found.items() if erasure > passed or ref in copied}

    def finish(self) -> None:
        for tenant, run_id in self._connection.execute(_UNACCOUNTED).fetchall():
            self._problems.add(tenant, f"run {run_id} was dropped in part, or not on record")
        query = "SELECT DISTINCT tenant, erasure FROM tombstones ORDER BY ALL"
        for tenant, erasure in self._connection.execute(query).fetchall():
            if not 1 <= erasure <= self._passed.get(tenant, 0):
                self._problems.add(
                    tenant, f"tombstones name erasure {erasure}, which is not on record"
                )

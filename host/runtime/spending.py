"""Asking the store what a tenant's calls cost."""

from attrs import evolve

from affidavit.actors.system import System
from affidavit.contracts.limits import checked_count
from affidavit.contracts.summaries.listings import Selection
from affidavit.contracts.summaries.spending import (
    Spending,
    SpendingSelection,
    checked_group,
    checked_grouping,
)
from affidavit.storage.protocols import Queries

_MOST_GROUPS = 2**60
"""More than any store has, and few enough for any database's LIMIT."""


async def spending(
    system: System,
    tenant: str,
    by: str,
    runs: Selection,
    within: tuple[str, str | None] | None,
    limit: int | None,
    offset: int,
) -> Spending:
    """The times of `runs` are taken to bound when a call was sent, and not when its run started."""
    wanted = SpendingSelection(
        by=checked_grouping(by),
        runs=evolve(runs, since_us=None, until_us=None),
        since_us=runs.since_us,
        until_us=runs.until_us,
        within=None if within is None else checked_group(within),
        limit=None if limit is None else min(checked_count("limit", limit, least=0), _MOST_GROUPS),
        offset=min(checked_count("offset", offset, least=0), _MOST_GROUPS),
    )
    return await system.query(Queries.spending, tenant, wanted)

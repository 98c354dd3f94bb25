"""Adding up what a tenant's calls cost, a stretch of the store at a time."""

from functools import partial

from attrs import evolve

from affidavit.actors.offload import offload
from affidavit.actors.system import System
from affidavit.contracts.limits import checked_count
from affidavit.contracts.summaries.listings import Selection
from affidavit.contracts.summaries.spending import (
    Spending,
    Stretch,
    Tally,
    checked_group,
    checked_grouping,
)
from affidavit.storage.protocols import Queries

_FEW_ENTRIES = 200


async def spending(
    system: System,
    tenant: str,
    by: str,
    wanted: Selection,
    within: tuple[str, str | None] | None = None,
    limit: int | None = None,
    offset: int = 0,
) -> Spending:
    """As of when it is asked. Commits go on between its queries."""
    start = checked_count("offset", offset, least=0)
    stop = None if limit is None else start + checked_count("limit", limit, least=0)
    tally = Tally(checked_grouping(by), wanted, None if within is None else checked_group(within))
    position, end = 0, await system.query(Queries.last_position)
    while position < end:
        period = (tally.since_us, tally.until_us) if tally.is_settled else None
        stretch: Stretch = await system.query(Queries.charges, tenant, position, end, period)
        if earlier := tally.unstarted(stretch.entries):
            tally.add(await system.query(Queries.starts, tenant, earlier))
        await offload(len(stretch.entries) > _FEW_ENTRIES, partial(tally.add, stretch.entries))
        position = stretch.last
    dropped = await system.query(Queries.dropped_since, tenant, tally.since_us)
    found = await offload(tally.size > _FEW_ENTRIES, partial(tally.spending, dropped))
    return evolve(found, groups=found.groups[start:stop])

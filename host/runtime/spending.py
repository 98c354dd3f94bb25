"""Adding up what a tenant's calls cost, a stretch of the store at a time."""

from functools import partial

from affidavit.actors.offload import offload
from affidavit.actors.system import System
from affidavit.contracts.summaries.listings import Selection
from affidavit.contracts.summaries.spending import Spending, Stretch, Tally, checked_grouping
from affidavit.storage.protocols import Queries

_FEW_ENTRIES = 200


async def spending(system: System, tenant: str, by: str, wanted: Selection) -> Spending:
    """As of when it is asked. Commits go on between its queries."""
    tally = Tally(checked_grouping(by), wanted)
    position, end = 0, await system.query(Queries.last_position)
    while position < end:
        period = (tally.since_us, tally.until_us) if tally.is_settled else None
        stretch: Stretch = await system.query(Queries.charges, tenant, position, end, period)
        if earlier := tally.unstarted(stretch.entries):
            tally.add(await system.query(Queries.starts, tenant, earlier))
        await offload(len(stretch.entries) > _FEW_ENTRIES, partial(tally.add, stretch.entries))
        position = stretch.last
    dropped = await system.query(Queries.dropped_since, tenant, tally.since_us)
    return await offload(tally.size > _FEW_ENTRIES, partial(tally.spending, dropped))

"""The requests that wait for a person, oldest first, and the runs that wait for a host."""

from affidavit.contracts.summaries.listings import PERSONS_KINDS
from affidavit.ui.turns import conversations_before
from affidavit.ui.visit import Visit

CARDS_ON_A_PAGE = 20
_STALLED = 5


async def inbox(visit: Visit) -> str:
    runtime, offset = visit.runtime, visit.number("offset")
    requests = await runtime.requests(kind=PERSONS_KINDS, limit=CARDS_ON_A_PAGE, offset=offset)
    return await visit.render(
        "inbox",
        requests=requests,
        conversations=await conversations_before(runtime, requests),
        offset=offset,
        cards=CARDS_ON_A_PAGE,
        interrupted=await runtime.runs(status="interrupted", limit=_STALLED + 1),
        due=await runtime.runs(status="waiting", due=True, limit=_STALLED + 1),
        most=_STALLED,
    )

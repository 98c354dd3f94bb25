"""Listing a tenant's open requests."""

from collections.abc import Mapping

from attrs import evolve

from affidavit.actors.system import System
from affidavit.contracts.labels import checked_labels
from affidavit.contracts.limits import checked_count, moment
from affidavit.contracts.names import checked_name
from affidavit.contracts.plans.manifest import chosen
from affidavit.contracts.results import Request
from affidavit.contracts.summaries.listings import RequestSelection
from affidavit.contracts.vocabulary import RequestKind
from affidavit.runtime.reader import Reader
from affidavit.storage.protocols import Queries

_PAGE = 500


async def open_requests(
    system: System,
    reader: Reader,
    kind: str | None,
    session: str | None,
    labels: Mapping[str, str] | None,
    limit: int | None,
) -> list[Request]:
    """The index says which runs to read, and each run says whether its request is still open."""
    most = None if limit is None else checked_count("limit", limit, least=0)
    wanted = RequestSelection(
        kind=None if kind is None else chosen("a kind of request", kind, RequestKind).value,
        session=None if session is None else checked_name("a session", session),
        labels=checked_labels(labels),
        limit=min(most or _PAGE, _PAGE),
    )
    found: list[Request] = []
    now = moment(system.settings.now_us())
    while most is None or len(found) < most:
        page = await system.query(Queries.open_requests, reader.tenant, wanted)
        runs = await reader.runs(list(dict.fromkeys(run_id for _, run_id, _ in page)))
        still_open = {
            (run.id, request.id): request
            for run in runs
            for request in run.waiting_on
            # Past its deadline it takes no answer, even if no host has woken its run yet.
            if not (
                request.kind.needs_a_person and request.expires_at and request.expires_at <= now
            )
        }
        found += [still_open[row[1:]] for row in page if row[1:] in still_open]
        if len(page) < wanted.limit:
            break
        wanted = evolve(wanted, after=page[-1][0], limit=min(2 * wanted.limit, _PAGE))
    return found[:most]

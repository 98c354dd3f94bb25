"""Listing and counting a tenant's open requests."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from attrs import evolve

from affidavit.actors.system import System
from affidavit.contracts.labels import checked_labels
from affidavit.contracts.limits import checked_count
from affidavit.contracts.names import checked_name
from affidavit.contracts.plans.manifest import chosen
from affidavit.contracts.results import Request
from affidavit.contracts.summaries.listings import RequestSelection
from affidavit.contracts.vocabulary import RequestKind
from affidavit.runtime.reader import Reader
from affidavit.storage.protocols import Queries

_PAGE = 500

Kinds: TypeAlias = RequestKind | str | Iterable[RequestKind | str] | None


def request_selection(
    system: System, kind: Kinds, session: str | None, labels: Mapping[str, str] | None
) -> RequestSelection:
    """Check the options that choose among requests."""
    several = kind if isinstance(kind, Iterable) and not isinstance(kind, str) else [kind]
    kinds = () if kind is None else several
    return RequestSelection(
        now_us=system.settings.now_us(),
        kinds=tuple(chosen("a kind of request", each, RequestKind).value for each in kinds),
        session=None if session is None else checked_name("a session", session),
        labels=checked_labels(labels),
    )


async def open_requests(
    system: System, reader: Reader, wanted: RequestSelection, limit: int | None, offset: int
) -> list[Request]:
    """The index says which runs to read, and each run says whether its request is still open."""
    most = None if limit is None else checked_count("limit", limit, least=0)
    offset, size = min(checked_count("offset", offset, least=0), 2**62), min(most or _PAGE, _PAGE)
    found: list[Request] = []
    while most is None or len(found) < most:
        page = await system.query(Queries.open_requests, reader.tenant, wanted, size, offset)
        runs = await reader.runs(list(dict.fromkeys(run_id for _, run_id, _ in page)))
        still_open = {(run.id, request.id): request for run in runs for request in run.waiting_on}
        found += [still_open[row[1:]] for row in page if row[1:] in still_open]
        if len(page) < size:
            break
        wanted, size, offset = evolve(wanted, after=page[-1][0]), min(2 * size, _PAGE), 0
    return found[:most]


async def request_count(system: System, tenant: str, wanted: RequestSelection) -> int:
    return await system.query(Queries.request_count, tenant, wanted)

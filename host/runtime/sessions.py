"""A session's list, as seen from outside its runs."""

from functools import partial
from typing import Any

from affidavit.actors.offload import are_large, offload
from affidavit.actors.system import System
from affidavit.contracts.names import checked_name
from affidavit.contracts.record.calls import ITEMS
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.sessions import (
    Append,
    Reading,
    checked_last,
    digest_of,
    rebuilt,
    refs_of,
    shown_items,
)
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.jsontext import loads
from affidavit.runtime.reader import Reader
from affidavit.storage.protocols import Queries


async def items(
    system: System, reader: Reader, session: str, annotation: Any, last: int | None
) -> list[Any]:
    wanted = reader.tenant, checked_name("a session", session), checked_last(last)
    appends = list(map(Append.of, await system.query(Queries.latest_appends, *wanted)))
    shown = shown_items(appends, await reader.payloads(refs_of(appends)))
    return await offload(are_large(shown), partial(rebuilt, shown, annotation))


async def check_still_there(system: System, reader: Reader, record: Record) -> None:
    """Refuse to fork a run unless its fork, which reads again what it read, can do so."""
    states = (*record.calls.values(), *(each.state for each in record.inherited.values()))
    results = {state.result for state in states if state.call.tool == ITEMS and state.result}
    session = record.started.session or ""
    for data in (await reader.payloads(results)).values():
        reading = structure(loads(data), Reading)
        found = await system.query(Queries.appends_at, reader.tenant, session, reading.spans)
        if digest_of(map(Append.of, found)) != reading.digest:
            raise Refusal(
                "payload.missing",
                f"Run {record.run_id} read items of session {session!r} that have been erased or "
                "dropped since, so it can't be forked. Start a new run in the session.",
            )

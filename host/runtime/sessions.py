"""A session from outside its runs: reading its list, and sending it signals."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.offload import are_large, offload
from affidavit.actors.redaction import public_name
from affidavit.actors.system import System
from affidavit.contracts.names import checked_name
from affidavit.contracts.record.calls import ITEMS
from affidavit.contracts.record.events import SessionRead, SessionSignalled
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
from affidavit.contracts.values.jsontext import digest, loads
from affidavit.runtime import reminders, signals
from affidavit.runtime.reader import Reader
from affidavit.storage.protocols import ERASED, Queries


async def items(
    system: System, reader: Reader, session: str, annotation: Any, last: int | None
) -> list[Any]:
    wanted = reader.tenant, checked_name("a session", session), checked_last(last)
    appends = list(map(Append.of, await system.query(Queries.latest_appends, *wanted, None)))
    shown = shown_items(appends, await reader.payloads(refs_of(appends)))
    return await offload(are_large(shown), partial(rebuilt, shown, annotation))


async def signal(
    system: System, reader: Reader, session: str, name: str, value: object, key: str | None
) -> None:
    session = public_name(system.redactor(), "a session", session)
    sent, payload = signals.packed(system, name, value, key)
    # With the session's name in its id, it can't be taken for a run's signal of the same key.
    event = SessionSignalled(
        session, "sig-" + digest([session, sent.id])[:32], sent.name, sent.value
    )
    now_us = system.settings.now_us()
    await system.ask_store(partial(sm.SignalSession, reader.tenant, event, payload, now_us))
    await reminders.remind(system, (reader.tenant,), session)


async def recorded_readings(reader: Reader, record: Record) -> list[Reading]:
    """What a fork of the run may read again."""
    states = (*record.calls.values(), *(each.state for each in record.inherited.values()))
    results = {state.result for state in states if state.call.tool == ITEMS and state.result}
    stored = [data for _, data in sorted((await reader.payloads(results)).items())]
    if ERASED in stored:
        raise unforkable(record)
    readings = (structure(loads(data), Reading) for data in stored)
    return [reading for reading in readings if reading.spans]


async def can_read_again(system: System, record: Record, readings: Iterable[Reading]) -> bool:
    session = record.started.session or ""
    for reading in readings:
        found = await system.query(Queries.appends_at, record.tenant, session, reading.spans)
        if digest_of(map(Append.of, found)) != reading.digest:
            return False
    return True


async def are_still_there(system: System, tenant: str, reads: Iterable[SessionRead]) -> bool:
    """If so, and an open run already has `reads` on record, they stay until it is sealed."""
    for read in reads:
        found = await system.query(Queries.appends_at, tenant, read.session, read.spans)
        if len(found) != sum(stop - start for start, stop in read.spans):
            return False
    return True


def unforkable(record: Record) -> Refusal:
    return Refusal(
        "payload.missing",
        f"Run {record.run_id} read items of session {record.started.session!r} that have been "
        "erased or dropped since, so it can't be forked. Start a new run in the session.",
    )

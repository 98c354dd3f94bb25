"""A session from outside its runs: reading its list, and sending it signals."""

from functools import partial
from typing import Any

from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.offload import are_large, offload
from affidavit.actors.redaction import public_name
from affidavit.actors.system import System
from affidavit.contracts.names import checked_name
from affidavit.contracts.record.calls import ITEMS
from affidavit.contracts.record.events import SessionSignalled
from affidavit.contracts.record.requests import Reminder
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
from affidavit.runtime import signals
from affidavit.runtime.reader import Reader
from affidavit.storage.protocols import Queries


async def items(
    system: System, reader: Reader, session: str, annotation: Any, last: int | None
) -> list[Any]:
    wanted = reader.tenant, checked_name("a session", session), checked_last(last)
    appends = list(map(Append.of, await system.query(Queries.latest_appends, *wanted)))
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
    await remind(system, (reader.tenant,), session)


async def remind(
    system: System, tenants: tuple[str, ...] | None, session: str | None = None
) -> dict[str, Refusal]:
    """Make due the parked runs that wait for a signal which their sessions have been sent.

    Gives those that refused, by id. Their signals are kept, for whoever looks next.
    """
    now_us, refused = system.settings.now_us(), {}
    for tenant, run_id in await system.query(Queries.awaiting_signals, tenants, session, now_us):
        try:
            await system.drive(
                m.Respond(tenant=tenant, run_id=run_id, reply=Reply(), order=Reminder())
            )
        except Refusal as refusal:
            refused[run_id] = refusal
    return refused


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

"""Making due the parked runs that wait on others: for a session's signal, a key or a quota."""

from collections.abc import Iterable
from functools import partial

from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.system import System
from affidavit.contracts.names import RunKey
from affidavit.contracts.record.requests import Reminder
from affidavit.contracts.refusals import Refusal
from affidavit.storage.protocols import Queries


async def remind(
    system: System, tenants: tuple[str, ...] | None, session: str | None = None
) -> dict[str, Refusal]:
    """Make due the parked runs that wait for a signal which their sessions have been sent.

    With no `session`, also those that other runs no longer block.
    Gives those that refused, by id. Their signals are kept, for whoever looks next.
    """
    now_us = system.settings.now_us()
    runs = await system.query(Queries.awaiting_signals, tenants, session, now_us)
    if session is None:
        runs += await system.query(Queries.unblocked_runs, tenants, now_us)
    return await _make_due(system, runs)


async def remind_of_room(
    system: System, tenants: tuple[str, ...] | None, flows: tuple[str, ...]
) -> tuple[dict[str, Refusal], int | None]:
    """As `remind`, for the runs that quotas have room for. It also says when to look again."""
    now_us = system.settings.now_us()
    runs, next_us = await system.ask_store(partial(sm.ShareRoom, tenants, flows, now_us))
    return await _make_due(system, runs), next_us


async def remind_all(system: System, tenant: str, flows: tuple[str, ...]) -> None:
    """For a caller who looks only once. The store chooses a long line's runs a page at a time."""
    await remind(system, (tenant,))
    ask, seen = partial(sm.ShareRoom, (tenant,), flows, system.settings.now_us()), set[RunKey]()
    while runs := [key for key in (await system.ask_store(ask))[0] if key not in seen]:
        seen.update(runs)
        await _make_due(system, runs)


async def _make_due(system: System, runs: Iterable[RunKey]) -> dict[str, Refusal]:
    refused = {}
    for tenant, run_id in runs:
        try:
            await system.drive(
                m.Respond(tenant=tenant, run_id=run_id, reply=Reply(), order=Reminder())
            )
        except Refusal as refusal:
            refused[run_id] = refusal
    return refused


async def remind_if_unblocked(system: System, key: RunKey, flows: tuple[str, ...]) -> None:
    """As `remind`, for a caller who waits for this one run."""
    now_us = system.settings.now_us()
    have_room, _ = await system.ask_store(partial(sm.ShareRoom, key[:1], flows, now_us))
    if key in have_room or key in await system.query(Queries.unblocked_runs, key[:1], now_us):
        await system.drive(m.Respond(tenant=key[0], run_id=key[1], reply=Reply(), order=Reminder()))

"""Calling a host's `notify` for the events of any process, until each call has succeeded."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import anyio
from attrs import evolve

from affidavit.actors.instruments import log
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.system import System
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.actors.usercode.containment import Containment, Error, Value
from affidavit.contracts.limits import NOTIFY_SECONDS
from affidavit.contracts.record.indexes import AT_ONCE, read_field
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Notice
from affidavit.contracts.vocabulary import Mode
from affidavit.runtime.alarm import Alarm
from affidavit.runtime.reader import Reader, folded
from affidavit.storage.notices import NOTICE_KINDS, Owed, OwedBatch, Tenants
from affidavit.storage.protocols import Notices

Notify: TypeAlias = Callable[[Notice], object]

_ANNOUNCED_MODES = (Mode.LIVE, Mode.UNSAFE, Mode.OBSERVE)
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10.0


class Notifier:
    def __init__(self, system: System, tenants: Tenants, notify: Notify) -> None:
        self._system = system
        self._tenants = tenants
        self._notify = notify
        self._containment = Containment(system.settings.max_threads)
        self._alarm = Alarm(system.settings.now_us)
        self._begun = anyio.Event()
        self._pause_seconds = _FIRST_PAUSE_SECONDS
        system.on_owing = partial(self._alarm.set, AT_ONCE)

    async def begin(self) -> None:
        """From here on, every event is owed its notice, whether or not a host is there to send."""
        if self._system.unwritable is None:
            await self._system.query(Notices.begin_notices, self._tenants)
            self._begun.set()

    async def serve(self) -> None:
        await self._begun.wait()
        while True:
            await self._alarm.wait()
            try:
                while (batch := await self._take()).owed:
                    await self._send(batch.owed)
                if batch.retry_us is not None:
                    self._alarm.set(batch.retry_us)
            except Refusal as refusal:
                if self._system.stopped is None:
                    log.warning("Could not look for notices: %s", refusal)
                await anyio.sleep(_LONGEST_PAUSE_SECONDS)
                self._alarm.set(AT_ONCE)

    async def _take(self) -> OwedBatch:
        now_us = self._system.settings.now_us()
        return await self._system.ask_store(partial(sm.TakeNotices, self._tenants, now_us))

    async def _send(self, batch: Sequence[Owed]) -> None:
        system = self._system
        for owed in batch:
            if (error := await self._deliver(owed)) is not None:
                what = "The notice of event %d of run %s was not delivered, and will be tried again"
                log.warning(what, owed.seq, owed.run_id, exc_info=error)
            failed_us = None if error is None else system.settings.now_us()
            await system.query(Notices.settle_notice, self._tenants, owed, failed_us)
            # While the receiver is down, notices had better stay in line than each fail.
            if error is not None and not owed.failures:
                await anyio.sleep(self._pause_seconds)
                self._pause_seconds = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)

    async def _deliver(self, owed: Owed) -> BaseException | None:
        """Gives why it failed, if it did."""
        try:
            notice = await _notice_of(Reader(self._system, owed.tenant), owed.run_id, owed.seq)
        except Refusal as refusal:
            return refusal
        if notice is None:
            return None
        outcome = await self._containment.run(
            partial(self._notify, notice),
            Canceller(anyio.current_time() + NOTIFY_SECONDS),
            is_async=inspect.iscoroutinefunction(self._notify),
        )
        if isinstance(outcome, Value):
            self._pause_seconds = _FIRST_PAUSE_SECONDS
            return None
        if isinstance(outcome, Error):
            return outcome.error
        return TimeoutError(f"notify took more than {NOTIFY_SECONDS:g} seconds")


async def _notice_of(reader: Reader, run_id: str, seq: int) -> Notice | None:
    """`None` if the event is no one's business, or was announced and its run dropped since."""
    [stored] = await reader.stored_runs([run_id])
    if len(stored.entries) < seq:
        return None
    found, entry = folded(stored), stored.entries[seq - 1]
    if found.record.started.mode not in _ANNOUNCED_MODES or entry.kind not in NOTICE_KINDS:
        return None
    request_id = read_field(entry, str, "id")
    asked = next((s for s in found.record.requests if s.request.id == request_id), None)
    if asked and not asked.request.request_kind.needs_a_person:
        return None
    run = await reader.summary(found)
    request = next((each for each in run.waiting_on if each.id == request_id), None)
    if asked and request is None:
        then = folded(evolve(stored, entries=stored.entries[: asked.opened])).record
        [request] = (await reader.current_run(evolve(then, pending=(asked.request,)))).waiting_on
    return Notice(f"ntc-{entry.hash[:24]}", NOTICE_KINDS[entry.kind], run, request)

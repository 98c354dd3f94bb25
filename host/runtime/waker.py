"""Resuming a host's parked runs when they are due, whichever process parked or answered them.

It keeps nothing for a run that it isn't waking. The store's index says which runs to look at, and
each run's own events say whether it is due. With `recover`, an abandoned run counts as due.
"""

import math
from collections.abc import Iterable

import anyio
from anyio.abc import TaskGroup
from attrs import evolve

from affidavit.actors.executors.call_site import callers_context
from affidavit.actors.instruments import log
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.resolution import resolve
from affidavit.actors.system import HANDOVER_SECONDS, System
from affidavit.contracts.names import RunKey
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record.crashes import crashes_of
from affidavit.contracts.record.events import Stop
from affidavit.contracts.record.indexes import UNWOKEN_MODES, open_run, was_blocked
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.summaries.listings import DueSelection
from affidavit.flows.flow import Flow
from affidavit.runtime import reminders
from affidavit.runtime.alarm import Alarm
from affidavit.runtime.reader import Reader
from affidavit.runtime.recovery import Recovery, was_warned
from affidavit.storage.protocols import Queries

_PAGE = 64
_PASSING_REFUSALS = ("run.busy", "payload.unavailable")
_MOST_STARTING = 4
"""Each start reads the store, which the runs in flight are waiting for too."""
_BETWEEN_RECOVERIES_SECONDS = 0.25
"""Each look for abandoned runs lists those in flight, and a busy store says `Due` all the time."""
_FIRST_RETRY_SECONDS = 0.02
_LONGEST_RETRY_SECONDS = 10.0


class Waker:
    def __init__(
        self,
        system: System,
        tenants: tuple[str, ...] | None,
        flows: Iterable[Flow],
        *,
        recover: bool,
    ) -> None:
        """`tenants` are those that it serves, or `None` for all."""
        self._system = system
        self._tenants = tenants
        self._by_plan = {flow.program().plan.fingerprint: flow for flow in flows}
        self._by_name = {flow.name: flow for flow in reversed(self._by_plan.values())}
        self._context = callers_context()
        self._recovers = recover
        self._alarms = [Alarm(system.settings.now_us) for _ in range(3 if recover else 2)]
        self._waking: dict[RunKey, anyio.Event] = {}
        self._retrying: set[RunKey] = set()
        system.on_due = self._on_due
        system.wake = self._wake_for_caller

    async def serve(self) -> None:
        if self._system.unwritable is not None:
            return
        ours = DueSelection(
            tenants=self._tenants, flows=tuple(self._by_name), plans=tuple(self._by_plan)
        )
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch, tasks, ours, self._alarms[0], _MOST_STARTING)
            # These only get a warning. A deploy can leave any number, so they queue apart.
            changed = evolve(ours, other_plans=True)
            tasks.start_soon(self._watch, tasks, changed, self._alarms[1], 1)
            if self._recovers:
                tasks.start_soon(self._recover, tasks, ours, self._alarms[2])

    def _on_due(self, at_us: int) -> None:
        for alarm in self._alarms:
            alarm.set(at_us)

    async def _watch(self, tasks: TaskGroup, wanted: DueSelection, alarm: Alarm, most: int) -> None:
        """Try each run once when it comes due, and again only if its record changes."""
        starting = anyio.Semaphore(most)
        while True:
            await alarm.wait()
            try:
                wanted = await self._sweep(tasks, wanted, alarm, starting)
            except Refusal as refusal:
                self._warn("Could not look for runs that are due", refusal)
                self._look_again_later(alarm)

    async def _recover(self, tasks: TaskGroup, wanted: DueSelection, alarm: Alarm) -> None:
        recovery = Recovery(self._system, wanted, self._take_over, tasks, _MOST_STARTING)
        while True:
            await alarm.wait()
            try:
                await recovery.sweep()
            except Refusal as refusal:
                self._warn("Could not look for runs to recover", refusal)
                self._look_again_later(alarm)
            await anyio.sleep(_BETWEEN_RECOVERIES_SECONDS)

    async def _take_over(self, key: RunKey, starting: anyio.Semaphore) -> bool:
        async with starting:
            goes_on = await self._attempt(key)
        return await self._retry(key, math.inf) if goes_on is None else goes_on

    def _look_again_later(self, alarm: Alarm) -> None:
        alarm.set(self._system.settings.now_us() + int(_LONGEST_RETRY_SECONDS * 10**6))

    async def _sweep(
        self, tasks: TaskGroup, wanted: DueSelection, alarm: Alarm, starting: anyio.Semaphore
    ) -> DueSelection:
        """Wake what is due now, set the alarm for the next, and give what is left to look for."""
        now_us = self._system.settings.now_us()
        # The clock may have gone back.
        wanted = evolve(wanted, seen_us=min(wanted.seen_us, now_us))
        if not wanted.other_plans:  # In case a signal's sender died before it could.
            self._note_refused(await reminders.remind(self._system, self._tenants), alarm)
        end, page = await self._system.query(Queries.due_runs, wanted, (-1, 0), _PAGE)
        while page:
            for due_us, _, tenant, run_id in page:
                if due_us > now_us:
                    alarm.set(due_us)
                    break
                await starting.acquire()
                tasks.start_soon(self._start, (tenant, run_id), starting)
            if len(page) < _PAGE or page[-1][0] > now_us:
                break
            _, page = await self._system.query(Queries.due_runs, wanted, page[-1][:2], _PAGE)
        if not wanted.other_plans:  # Last, so that no more are made due than get started.
            flows = tuple(self._by_name)
            refused, next_us = await reminders.remind_of_room(self._system, self._tenants, flows)
            self._note_refused(refused, alarm)
            if next_us is not None:
                alarm.set(next_us)
        return evolve(wanted, seen_position=end, seen_us=now_us)

    def _note_refused(self, refused: dict[str, Refusal], alarm: Alarm) -> None:
        for run_id, refusal in refused.items():
            if self._is_passing(run_id, refusal):
                self._look_again_later(alarm)

    async def _start(self, key: RunKey, starting: anyio.Semaphore) -> None:
        try:
            must_retry = await self._attempt(key) is None
        finally:
            starting.release()
        if must_retry and key not in self._retrying:
            self._retrying.add(key)
            await self._retry(key, math.inf)
            self._retrying.remove(key)

    async def _wake_for_caller(self, key: RunKey) -> bool:
        if self._system.unwritable or not (self._tenants is None or key[0] in self._tenants):
            return False
        goes_on = await self._attempt(key)
        return await self._retry(key, HANDOVER_SECONDS) if goes_on is None else goes_on

    async def _retry(self, key: RunKey, patience_seconds: float) -> bool:
        """No event says when another runtime lets go of a run, or a payload store is back."""
        seconds = _FIRST_RETRY_SECONDS
        while seconds < patience_seconds:
            await anyio.sleep(seconds)
            if (goes_on := await self._attempt(key)) is not None:
                return goes_on
            seconds = min(2 * seconds, _LONGEST_RETRY_SECONDS)
        return False

    async def _attempt(self, key: RunKey) -> bool | None:
        """Whether the run is running, once woken if it is due. `None` means to try again."""
        while key in self._waking:
            await self._waking[key].wait()
        self._waking[key] = anyio.Event()
        try:
            return await self._wake(key)
        except Refusal as refusal:
            return None if self._is_passing(key[1], refusal) else False
        finally:
            self._waking.pop(key).set()

    async def _wake(self, key: RunKey, *, reminded: bool = False) -> bool:
        settings, (tenant, run_id) = self._system.settings, key
        [stored] = await Reader(self._system, tenant).stored_runs([run_id])
        if (stored.live and not self._recovers) or (run := open_run(stored.entries)) is None:
            return stored.live
        is_abandoned = self._recovers and run.runnable
        if stored.live and run.paused and is_abandoned:
            raise Refusal("run.busy", f"Run {run_id} is changing hands.")
        if stored.live:
            return True
        flow = self._by_plan.get(run.fingerprint or "") or self._by_name.get(run.flow or "")
        is_due = run.due_us is not None and run.due_us <= settings.now_us()
        if flow is None or run.mode in UNWOKEN_MODES:
            return False
        if not (is_due or is_abandoned):
            is_blocked = was_blocked(stored.entries)
            if reminded or not (run.session or is_blocked):
                return False
            if is_blocked:
                await reminders.remind_if_unblocked(self._system, key, tuple(self._by_name))
            # It may have parked just as its session was signalled, and a sweep has yet to see that.
            if run.session is not None:
                await reminders.remind(self._system, (tenant,), run.session)
            return await self._wake(key, reminded=True)
        program = await resolve(flow, tenant, None, limits=settings.limits)
        if is_abandoned and was_warned(stored.entries, run.fingerprint, program.plan):
            return False
        give_up = crashes_of(stored.entries).stop if is_abandoned else None
        await self._resume(key, program, stored.entries[-1].seq, give_up)
        if give_up:
            log.warning("Run %s is left interrupted: %s.", run_id, give_up.summary)
        return give_up is None

    async def _resume(
        self, key: RunKey, program: Program, seen_seq: int, give_up: Stop | None
    ) -> None:
        system, admission = self._system, self._system.admission
        ended: Reply[Record] = Reply()

        def request(reply: Reply[Record]) -> m.Resume:
            return m.Resume(
                tenant=key[0],
                run_id=key[1],
                reply=reply,
                program=program,
                context=self._context,
                wait=False,
                unasked=True,
                seen_seq=seen_seq,
                counted=self._recovers,
                give_up=give_up,
                ended=ended,
            )

        if admission.is_full:
            await admission.wait(key)
        else:
            admission.take(key)
        try:
            await system.ask(system.inboxes.planner, request)
            system.keep_place(key, ended)
        finally:
            admission.give_back(key)

    def _is_passing(self, run_id: str, refusal: Refusal) -> bool:
        """Whether to try a due run again. It warns, unless another runtime just has the run."""
        if refusal.code != "run.busy":
            self._warn(f"Run {run_id} is due, but was not resumed", refusal)
        return refusal.code in _PASSING_REFUSALS

    def _warn(self, what: str, refusal: Refusal) -> None:
        if refusal.code != "runtime.closed":
            log.warning("%s: %s", what, refusal)

"""The planner's loop: admits new runs, loads stored ones, and routes each run's messages."""

import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_args

from attrs import define

from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.planner.log import Outbox, RunLog
from affidavit.actors.planner.run import OwnedRun
from affidavit.actors.planner.scheduler import Scheduler
from affidavit.actors.planner.sessions import use_session
from affidavit.actors.planner.sleepers import Sleepers, is_sleep
from affidavit.actors.planner.state import StepSlots
from affidavit.actors.planner.trials import Trial
from affidavit.actors.planner.turns import Turns
from affidavit.actors.settings import Settings
from affidavit.actors.store_access import StoreAccess
from affidavit.contracts.names import RunKey
from affidavit.contracts.plans.authority import authority_problems
from affidavit.contracts.plans.plan import Plan, read_plan
from affidavit.contracts.record.chain import fold_run, read_events
from affidavit.contracts.record.events import Event, FlowUpgraded, RunStarted, Warned
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.refusals import Refusal, closed_runtime, unknown_run
from affidavit.contracts.vocabulary import Mode
from affidavit.storage.protocols import ERASED


@define
class _Loading:
    """A stored run that is being claimed and read, and the requests that wait for that."""

    requests: list[m.HostRequest]
    stored: sm.Stored = sm.Stored((), live=False)  # noqa: RUF009 (it is frozen)
    events: tuple[tuple[Event, int], ...] = ()
    plan: Plan | None = None
    refusal: Refusal | None = None


class Planner:
    """Handles a batch of messages without awaiting, and then sends all that it has decided."""

    _tasks: loop.TaskGroup

    def __init__(
        self, inboxes: m.Inboxes, settings: Settings, count_sleepers: Callable[[int], None]
    ) -> None:
        self._inboxes = inboxes
        self._settings = settings
        self._outbox = Outbox(
            inboxes, settings.instruments, is_leased=settings.lease_seconds is not None
        )
        self._store = StoreAccess(inboxes.planner, cache_bytes=2**20)
        self._slots = StepSlots(settings.max_steps)
        self._check_ids = itertools.count()
        self._runs: dict[RunKey, OwnedRun] = {}
        self._loading: dict[RunKey, _Loading] = {}
        self._admission_queue: deque[m.Start | m.Resume] = deque()
        self._closing = False
        self._closed: Reply[None] | None = None
        self._changed: dict[RunKey, OwnedRun] = {}
        self._turns = Turns(self._outbox, inboxes.planner.send, self._start_soon)
        self._sleepers = Sleepers(self._handle, self._count_roomless)
        self._count_sleepers, self._queued = count_sleepers, 0

    async def serve(self) -> None:
        inbox, outbox, slots = self._inboxes.planner, self._outbox, self._slots
        async with loop.open_task_group() as self._tasks:
            while True:
                for message in await (
                    self._until_timer() if slots.timers else inbox.receive_batch()
                ):
                    _HANDLERS[type(message)](self, message)
                if slots.timers:
                    slots.run_due_timers(loop.now())
                self._follow_up()
                if outbox.stalls.needs_watching():
                    self._tasks.start_soon(outbox.stalls.watch, self._tell_of_stall)
                await outbox.flush(self._tasks, self._stall_all)

    def _start_soon(self, work: Callable[..., Any], *arguments: object) -> None:
        self._tasks.start_soon(work, *arguments)

    async def _tell_of_stall(self, stalled: tuple[RunKey, ...], seconds: float) -> None:
        await self._inboxes.planner.send(m.StoreStalled(stalled, seconds))

    async def _until_timer(self) -> list[m.ToPlanner]:
        with loop.cancel_scope(self._slots.next_timer):
            return await self._inboxes.planner.receive_batch()
        return []

    def _from_pass(self, sent: m.FromPass) -> None:
        key = sent.token.key
        if sent.payloads and (run := self._runs.get(key)):
            run.log.outbox.offer(key, sent.payloads)
            if run.scheduler and (by := run.scheduler.run.passes.get(sent.token)):
                by.keep_for_guards(sent.payloads)
        if sent.events:
            self._record_events(sent)
        if (message := sent.message) is None:
            return
        is_watched = key in self._sleepers.watched or (is_sleep(message) and key in self._runs)
        if not (is_watched and self._sleepers.holds(self._changing(key), sent.token, message)):
            _HANDLERS[type(message)](self, message)

    def _record_events(self, sent: m.FromPass) -> None:
        """Once its pass has ended, only the warnings about a late outcome still count."""
        scheduler = self._scheduler(sent.token.key)
        if scheduler and (by := scheduler.run.passes.get(sent.token)):
            scheduler.steps.record_events(by, sent.events)
        elif isinstance(sent.message, m.CallEnded):
            warnings = (event for event in sent.events if isinstance(event, Warned))
            self._runs[sent.token.key].log.note(warnings)

    def _handle(self, message: m.ToPlanner) -> None:
        _HANDLERS[type(message)](self, message)

    def _from_step(self, message: m.FromStep) -> None:
        if scheduler := self._scheduler(message.token.key):
            _STEP_HANDLERS[type(message)](scheduler, message)
        elif isinstance(message, m.AwaitUndos):
            message.reply.send(False)
        elif not isinstance(message, m.PassEnded | m.CallStuck | m.Revoke):
            message.reply.send(m.Parked())

    def _call_ended(self, message: m.CallEnded) -> None:
        self._changing(message.key).record_outcome(message)

    def _take_back(self, message: m.TakeBack) -> None:
        self._changing(message.proposal.token.key).take_back(message)

    def _will_reconcile(self, message: m.WillReconcile) -> None:
        self._changing(message.key).will_reconcile(message.call)

    def _tool_exited(self, message: m.ToolExited) -> None:
        self._changing(message.key).exited(message.call)

    def _check_ended(self, message: m.CheckEnded) -> None:
        if scheduler := self._scheduler(message.key):
            scheduler.checks.checked(message)

    def _guards_ended(self, message: m.GuardsEnded) -> None:
        if scheduler := self._scheduler(message.key):
            scheduler.gate.guarded(message)

    def _decided(self, message: m.Decided) -> None:
        self._changing(message.key).decided(message)

    def _cannot_verify(self, message: m.CannotVerify) -> None:
        if message.key in self._runs:
            self._changing(message.key).cannot_verify(message)

    def _offer_payloads(self, message: m.OfferPayloads) -> None:
        if run := self._runs.get(message.key):
            run.log.outbox.offer(message.key, message.payloads)

    def _ask_store(self, message: m.AskStore) -> None:
        request, run = message.request, self._runs.get(message.key)
        if isinstance(run, Trial) and isinstance(request, sm.Fetch):
            request = run.fetch(request, self._tasks)
        self._outbox.recorder.append(request)
        self._outbox.stalls.note(message.key, request.reply)

    def _try_upgrade(self, message: m.TryUpgrade) -> None:
        if self._closing:
            return message.reply.fail(closed_runtime())
        trial = self._runs[message.key] = Trial(
            message, self._outbox, self._settings, self._slots, self._check_ids, self._changing
        )
        self._changing(message.key)
        trial.start()

    def _pass_on(self, message: m.PassOn) -> None:
        self._outbox.recorder.append(message.request)

    def _send_held(self, _: m.SendHeld) -> None:
        self._outbox.stop_holding()

    def _wait_due(self, message: m.WaitDue) -> None:
        if scheduler := self._scheduler(message.key):
            scheduler.wake_due()

    def _have_quotas(self, message: m.HaveQuotas) -> None:
        self._outbox.quota_tenants = message.tenants

    def _run_lost(self, message: m.RunLost) -> None:
        if message.key in self._runs:
            self._changing(message.key).lose()

    def _room_news(self, message: m.RoomNews) -> None:
        if (scheduler := self._scheduler(message.asked.key)) and scheduler.gate.quota_waits:
            scheduler.gate.quota_waits.heard(message.asked.reply)

    def _store_stalled(self, message: m.StoreStalled) -> None:
        for key in message.keys:
            if key in self._runs:
                self._runs[key].stalled(message.seconds)

    def _stall_all(self, seconds: float) -> None:
        for run in self._runs.values():
            run.stalled(seconds)

    def _turn_news(self, message: m.TurnNews) -> None:
        if message.key in self._runs:
            self._turns.answered(self._changing(message.key), message)

    async def _once_written(self, message: m.ResumeWritten, written: Reply[None]) -> None:
        with suppress(Refusal):  # Another runtime has the run, so the store grants it no call.
            await written.wait()
        await self._inboxes.planner.send(message)

    def _resume_written(self, message: m.ResumeWritten) -> None:
        run = self._runs.get(message.key)
        if run and run.queued and run.queued.seq == message.seq:
            self._changing(message.key).take_turn()

    def _scheduler(self, key: RunKey) -> Scheduler | None:
        """That of a run which executes here. The run is noted as by `_changing`."""
        return self._changing(key).scheduler if key in self._runs else None

    def _changing(self, key: RunKey) -> OwnedRun:
        """The run, noted so that `_follow_up` looks at it after this batch."""
        run = self._changed[key] = self._runs[key]
        return run

    def _follow_up(self) -> None:
        """Fill free slots, release idle runs, and admit waiting ones in their place."""
        while True:
            for run in list(self._changed.values()):
                if run.fold.seq > self._settings.limits.max_run_events:
                    run.stop_at_limit(self._settings.limits)
            self._slots.fill()
            while self._sleepers.watched and self._sleepers.follow(self._changed.values()):
                self._slots.fill()
            for key, run in self._changed.items():
                if run.fold.started.session:
                    self._turns.follow(run)
                if run.idle:
                    self._runs.pop(key).release()
                    if not isinstance(run, Trial):
                        self._outbox.recorder.append(m.CloseChain(key))
                        self._outbox.recorder.append(sm.Release(key))
            self._changed.clear()
            while self._has_room() and (
                due := self._turns.start_next() or self._sleepers.start_next()
            ):
                self._changing(due)
            if not (self._changed or (self._admission_queue and self._has_room())):
                break
            while self._admission_queue and self._has_room():
                self._route(self._admission_queue.popleft())
        if self._queued != len(self._turns.without_room):
            self._count_roomless(len(self._sleepers.without_room))
        if self._closed and not self._loading and not any(r.active for r in self._runs.values()):
            self._outbox.recorder.append(sm.Ack(sm.Durability.SYNCED, self._closed, None))
            self._closed = None

    def _count_roomless(self, asleep: int) -> None:
        """The host gives out a place for each queued run too, as it does for each that sleeps."""
        self._queued = len(self._turns.without_room)
        self._count_sleepers(asleep + self._queued)

    def _has_room(self) -> bool:
        taken = len(self._runs) + len(self._loading) - len(self._turns.without_room)
        return taken - len(self._sleepers.without_room) < self._settings.max_runs

    def _from_host(self, request: m.HostRequest) -> None:
        if isinstance(request, m.Start | m.Resume):
            known = _key(request) in self._runs or _key(request) in self._loading
            if not known and (self._admission_queue or not self._has_room()):
                return self._admission_queue.append(request)
        self._route(request)

    def _route(self, request: m.HostRequest) -> None:
        """Serve a request, first claiming its run from the store actor if it isn't owned here."""
        key = _key(request)
        if key in self._loading:
            self._loading[key].requests.append(request)
        elif key in self._runs:
            self._serve(request)
        elif isinstance(request, m.AppendRecord) or (
            isinstance(request, m.Start) and request.fresh_id
        ):
            self._outbox.recorder.append(sm.ClaimNew(key))
            self._serve(request)
            self._release_unless_owned(key)
        else:
            self._loading[key] = _Loading([request])
            stored: Reply[sm.Stored] = Reply()
            self._outbox.recorder.append(sm.Claim(key, stored))
            self._tasks.start_soon(self._load, key, stored)

    def _release_unless_owned(self, key: RunKey) -> None:
        if key not in self._runs:
            self._outbox.recorder.append(sm.Release(key))

    def _serve(self, request: m.HostRequest) -> None:
        """Act on a request whose run is owned here, or is known not to exist."""
        run = self._changing(_key(request)) if _key(request) in self._runs else None
        try:
            if self._closing:
                raise closed_runtime()
            if run is not None and run.is_lost:
                raise sm.taken_run(run.fold.key)
            match request:
                case m.AppendRecord():
                    self._append(request)
                case m.Start() if run is None:
                    self._authorise(request, request.started.mode)
                    self._begin(request)
                case _ if run is None:
                    raise unknown_run(request.run_id, request.tenant)
                case m.Start():
                    self._authorise(request, request.started.mode)
                    run.resume(request)
                case m.Resume():
                    self._authorise(request, run.fold.started.mode)
                    self._resume(run, request)
                case m.Wait():
                    run.wait(request.reply)
                case m.Respond():
                    run.respond(request)
                case m.Upgrade():
                    run.upgrade(request)
                case m.Cancel():
                    run.cancel(request, self._settings.grace_seconds)
        except Refusal as refusal:
            return _refuse(request, refusal)
        if isinstance(request, m.Start | m.Resume) and request.ended:
            self._runs[_key(request)].wait(request.ended)

    def _resume(self, run: OwnedRun, request: m.Resume) -> None:
        run.resume(request)
        if run.queued and not run.fold.started.session:  # A turn follows the write anyway.
            written: Reply[None] = Reply()
            run.log.acknowledge(written, None, sm.Durability.WRITTEN)
            message = m.ResumeWritten(run.fold.key, run.queued.seq)
            self._tasks.start_soon(self._once_written, message, written)

    def _authorise(self, request: m.Start | m.Resume, mode: Mode) -> None:
        """The authority gate: refuse a plan that this runtime's grant doesn't cover."""
        grant = self._settings.grant
        if problems := authority_problems(
            request.program, tenant=request.tenant, mode=mode, grant=grant
        ):
            raise Refusal.of(problems)

    def _begin(self, request: m.Start) -> None:
        began_us = request.observed[0][1] if request.observed else None
        self._open(request, request.program.plan, began_us).begin(request)

    def _append(self, request: m.AppendRecord) -> None:
        run = self._open(request, None, None)
        for event in request.events:
            run.log.emit(event)
        run.report(request.reply)

    def _open(
        self, request: m.Start | m.AppendRecord, plan: Plan | None, began_us: int | None
    ) -> OwnedRun:
        now_us = self._settings.now_us()
        fold = Fold(request.tenant, request.run_id, request.started, began_us or now_us)
        self._outbox.offer(fold.key, request.payloads)
        self._outbox.happened(fold, fold.started, fold.at_us)
        return self._own(fold, plan, now_us)

    def _own(self, fold: Fold, plan: Plan | None, now_us: int, backed_up: int = 0) -> OwnedRun:
        log = RunLog(fold, self._outbox, now_us, backed_up)
        self._runs[fold.key] = OwnedRun(
            log,
            self._slots,
            self._check_ids,
            plan,
            self._changing,
            self._settings.divergence_seconds,
        )
        return self._changing(fold.key)

    async def _load(self, key: RunKey, reply: Reply[sm.Stored]) -> None:
        loading = self._loading[key]
        try:
            loading.stored = await reply.wait()
            events = loading.events = read_events(loading.stored.entries)
            if events and isinstance(first := events[0][0], RunStarted):
                later = (u for u, _ in events if isinstance(u, FlowUpgraded) and not u.flow)
                ref = [first.flow, *(upgrade.admission for upgrade in later)][-1].plan
                data = (await self._store.fetch(key, [ref]))[ref]
                loading.plan = None if data == ERASED else read_plan(data)
        except Refusal as refusal:
            loading.refusal = refusal
        await self._inboxes.planner.send(m.RunLoaded(key))

    def _take_over(self, message: m.RunLoaded) -> None:
        key = message.key
        loaded = self._loading.pop(key)
        stored, refusal = loaded.stored, loaded.refusal
        if stored.entries and refusal is None:
            try:
                fold = fold_run(*key, loaded.events)
                self._outbox.recorder.append(m.ResumeChain(stored.entries[-1], loaded.events))
                run = self._own(fold, loaded.plan, self._settings.now_us(), stored.backed_up)
                run.withheld = stored.withheld
                if stored.was_taken:
                    run.take_from_last_owner()
            except Refusal as illegal:
                refusal = illegal
        for request in loaded.requests:
            if refusal is None:
                self._serve(request)
            else:
                _refuse(request, refusal)
        self._release_unless_owned(key)

    def _shut_down(self, message: m.Shutdown) -> None:
        self._closing, self._closed = True, message.reply
        while self._admission_queue:
            self._admission_queue.popleft().reply.fail(closed_runtime())
        for key in list(self._runs):
            self._changing(key).interrupt(self._settings.grace_seconds)


_STEP_HANDLERS: dict[type, Callable[[Scheduler, Any], None]] = {
    **dict.fromkeys(
        get_args(m.Proposal), lambda to, sent: to.gate.propose(to.run.passes.get(sent.token), sent)
    ),
    m.KeyFound: lambda to, sent: to.gate.key_found(to.run.passes.get(sent.token), sent),
    m.PassEnded: lambda to, sent: to.steps.ended(sent),
    m.AtRest: lambda to, sent: to.gate.at_rest(to.run.passes.get(sent.token), sent),
    m.RecordProduct: lambda to, sent: to.steps.record_product(sent),
    m.FindArtifact: lambda to, sent: to.steps.find_artifact(sent),
    m.UseSession: use_session,
    m.AwaitUndos: lambda to, sent: to.undos().wait(sent),
    m.RunChild: lambda to, sent: to.children.start(sent),
    m.CallStuck: lambda to, sent: to.gate.stuck(to.run.passes.get(sent.token), sent.path),
    m.Revoke: Scheduler.revoke,
}
"""What a run's scheduler does with each of `m.FromStep`."""

_HANDLERS: dict[type, Callable[[Planner, Any], None]] = {
    **dict.fromkeys(get_args(m.HostRequest), Planner._from_host),
    **dict.fromkeys(_STEP_HANDLERS, Planner._from_step),
    m.FromPass: Planner._from_pass,
    m.CallEnded: Planner._call_ended,
    m.TakeBack: Planner._take_back,
    m.WillReconcile: Planner._will_reconcile,
    m.ToolExited: Planner._tool_exited,
    m.CheckEnded: Planner._check_ended,
    m.GuardsEnded: Planner._guards_ended,
    m.Decided: Planner._decided,
    m.CannotVerify: Planner._cannot_verify,
    m.OfferPayloads: Planner._offer_payloads,
    m.AskStore: Planner._ask_store,
    m.PassOn: Planner._pass_on,
    m.SendHeld: Planner._send_held,
    m.WaitDue: Planner._wait_due,
    m.HaveQuotas: Planner._have_quotas,
    m.RunLost: Planner._run_lost,
    m.RoomNews: Planner._room_news,
    m.StoreStalled: Planner._store_stalled,
    m.RunLoaded: Planner._take_over,
    m.TryUpgrade: Planner._try_upgrade,
    m.TurnNews: Planner._turn_news,
    m.ResumeWritten: Planner._resume_written,
    m.Shutdown: Planner._shut_down,
}
"""What the planner does with each of `m.ToPlanner`."""


def _refuse(request: m.HostRequest, refusal: Refusal) -> None:
    request.reply.fail(refusal)
    if isinstance(request, m.Start | m.Resume) and request.ended:
        request.ended.fail(refusal)


def _key(request: m.HostRequest) -> RunKey:
    return request.tenant, request.run_id

"""A run that this planner owns: its life from start or resume to pause or seal."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextvars import Context
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from attrs import evolve

from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply, Snapshot
from affidavit.actors.planner import late_receipts
from affidavit.actors.planner.call_gate import has_consequences
from affidavit.actors.planner.checks import arbitrate, record_decision
from affidavit.actors.planner.conflicts import (
    changed_plan_warnings,
    check_same_run,
    check_simulators,
)
from affidavit.actors.planner.log import RunLog
from affidavit.actors.planner.scheduler import Scheduler
from affidavit.actors.planner.signals import make_due, record_signal, warn_of_unreceived
from affidavit.actors.planner.state import ActiveRun, StepSlots
from affidavit.contracts.experiments.comparison import UNANSWERED
from affidavit.contracts.limits import Limits
from affidavit.contracts.names import ROOT, RunKey, within
from affidavit.contracts.payloads import Ref
from affidavit.contracts.plans.changes import environment_changes, plan_changes
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import enclosing_calls, lease_left_seconds
from affidavit.contracts.record.chain import Entry, read_event
from affidavit.contracts.record.ledger import Shortfall
from affidavit.contracts.record.requests import LateReceipt, Reminder, Signal, addressed, answer_to
from affidavit.contracts.record.state import Record
from affidavit.contracts.record.undos import FORKED, is_undoing, undoes_all, write_of
from affidavit.contracts.refusals import Refusal, running_run
from affidavit.contracts.sessions import takes_turns
from affidavit.contracts.summaries.runs import refs_of_run
from affidavit.contracts.vocabulary import (
    CallStatus,
    Cut,
    Mode,
    RequestKind,
    Status,
    Withdrawal,
)

_EVENTS_TO_FINISH = 1000
"""How far past the limit tools in flight may go with calls of their own, before they are cut."""
_ROOM_TO_UNDO = 5
"""A run that is undoing all its writes may have so many times the limit. An undo can loop too."""


class Queued(NamedTuple):
    """A run that waits for its turn in its session, or for a `counted` resume to be written."""

    seq: int
    """Of its last event then, which in a session is `session.queued`."""
    execute: Callable[[], None]


class OwnedRun:
    """Takes the host's requests and calls' outcomes. While it executes, it has a `Scheduler`."""

    __slots__ = (
        "_cancels", "_check_ids", "_closing", "_deciding", "_divergence_seconds", "_executing",
        "_idle_schedulers", "_kept_late", "_on_pause", "_plan", "_shown", "_slots", "_waiters",
        "fold", "is_lost", "log", "queued", "scheduler", "withheld",
    )  # fmt: skip

    def __init__(
        self,
        log: RunLog,
        slots: StepSlots,
        check_ids: Iterator[int],
        plan: Plan | None,
        on_pause: Callable[[RunKey], object],
        divergence_seconds: float,
    ) -> None:
        self.log = log
        self.fold = log.fold
        self.scheduler: Scheduler | None = None
        self.queued: Queued | None = None
        self.is_lost = False
        """Another host has taken it. It stays here only until its calls in flight have ended."""
        self.withheld: tuple[Entry, ...] = ()
        """The refusals of intents that its last owner didn't live to take back."""
        self._idle_schedulers: tuple[Scheduler, ...] = ()
        self._slots = slots
        self._check_ids = check_ids
        self._plan = plan
        self._on_pause = on_pause
        self._divergence_seconds = divergence_seconds
        self._executing: dict[str, e.Call] = {}
        """Writes that were given up on, and whose code is still running."""
        self._waiters: list[Reply[Record]] = []
        self._shown: Reply[Mapping[Ref, bytes]] | None = None
        self._cancels: tuple[tuple[m.Cancel, float], ...] = ()
        self._kept_late: tuple[str, ...] = ()
        """The writes whose receipts came from a host that had lost the run."""
        self._deciding = False
        self._closing = False

    @property
    def active(self) -> bool:
        return self.scheduler is not None or self._deciding or self.queued is not None

    @property
    def idle(self) -> bool:
        return not (self.active or self._executing)

    def release(self) -> None:
        """The planner no longer owns it."""
        for scheduler in self._idle_schedulers:
            scheduler.take_apart()
        self._idle_schedulers = ()

    def begin(self, message: m.Start) -> None:
        self._shown = message.shown
        for event in message.preamble:
            self.log.emit(event, self.fold.at_us)
        if message.paused:
            self.log.emit(e.RunPaused(Status.INTERRUPTED, held=True))
            return self.report(message.reply)
        if message.observed:
            for event, at_us in message.observed:
                self.log.emit(event, at_us)
            # The time since the work was done is no part of it.
            self.log.emit(e.RunPaused(Status.INTERRUPTED, held=True))
            self.log.emit(e.RunResumed())
        self._run(message, message.source, message.drift)

    def resume(self, message: m.Start | m.Resume) -> None:
        """Go on with a stored run, or join it if it executes. `run` with its id comes here too."""
        fold = self.fold
        if isinstance(message, m.Resume) and message.seen_seq not in (None, fold.seq):
            raise Refusal("run.busy", f"Run {fold.run_id} has changed since it was found due.")
        if isinstance(message, m.Resume) and message.unasked and not fold.status.sealed:
            if not self.active:  # Or a warning would charge it for the time since a crash.
                self._recover()
            self.log.note(
                changed_plan_warnings(fold.started.flow.fingerprint, message.program.plan)
            )
        if isinstance(message, m.Start) or not fold.status.sealed:
            check_same_run(fold, message, self._plan)
        if fold.status.sealed:
            return self.report(message.reply)
        if fold.started.mode is Mode.REPLAY:
            raise Refusal("run.conflict", f"Run {fold.run_id} is a replay. Start another instead.")
        if fold.started.mode is Mode.EXPERIMENT and not isinstance(message, m.Start):
            raise Refusal(
                "run.conflict", f"Run {fold.run_id} is a sample. Go on with its experiment."
            )
        if self.active:
            return self._reply(message.reply, wait=message.wait)
        check_simulators(fold.started, message)
        self._recover()
        if isinstance(message, m.Resume) and message.give_up:
            self.log.emit(e.Warned(message.give_up.code, f"{message.give_up.summary}."))
            self._pause(message.give_up)
            return self.report(message.reply)
        backend = loop.backend()
        self.log.emit(e.RunResumed(None if backend == fold.started.backend else backend))
        for request in fold.pending():
            if request.request_kind.waits_for_store:  # Its call will ask the store again.
                self.log.withdraw(request.id, Withdrawal.MET)
        if self._plan is not None:
            plan = message.program.plan
            drift = plan_changes(self._plan, plan) + environment_changes(self._plan, plan)
            self.log.note(e.Warned("resume.drift", f"Resumed with drift: {line}") for line in drift)
        self._run(message, None, ())

    def take_turn(self) -> None:
        assert self.queued is not None
        queued, self.queued = self.queued, None
        queued.execute()

    def wait(self, reply: Reply[Record]) -> None:
        if self.active:
            self._waiters.append(reply)
        else:
            self.report(reply)

    def report(self, reply: Reply[Record]) -> None:
        """Reply with the run's record, once that is synced."""
        record = self.fold.freeze()
        if record.status is Status.RUNNING and not self.active:
            record = evolve(record, status=Status.INTERRUPTED)
        self.log.report(reply, record)

    def respond(self, message: m.Respond) -> None:
        """Record an answer, or what else has come for the run, and wake what waited for it."""
        response, fold = message.order, self.fold
        if isinstance(response, Reminder):
            make_due(self.log)
            for request in fold.pending():
                if request.request_kind is RequestKind.ONCE and self.scheduler is not None:
                    self.log.withdraw(request.id, Withdrawal.MET)
                    self.scheduler.wake(request.step)
            return self.report(message.reply)
        if isinstance(response, Signal):
            return self._signal(message, response)
        if isinstance(response, LateReceipt):
            return self._keep_late(message, response.receipt)
        if not (self.active or fold.status.sealed):
            self._recover()
            if RequestKind.UNKNOWN_OUTCOME in response.kinds:
                self.log.ask_about_unknown_writes()
        record, now_us = fold.freeze(), self.log.now_us()
        request = addressed(record, response, now_us)
        if self._deciding or fold.status.sealed:
            raise Refusal("run.sealed", f"Run {fold.run_id} has ended, and takes no answers.")
        if request.request_kind is RequestKind.UNKNOWN_OUTCOME:
            self._refuse_while_executing(request)
        answer = answer_to(record, request, response)
        self.log.outbox.offer(fold.key, message.payloads)
        self.log.emit(answer, now_us)
        self.log.note(response.warnings)
        if request.request_kind is RequestKind.BUDGET and not response.granted:
            shortfall = Shortfall(request.account or ROOT, request.dimension or "")
            self._stop(*self.log.budget_stop(shortfall, request.why), response.by, None)
        if request.request_kind is RequestKind.ESCALATION and not response.granted:
            summary = f"{response.by!r} decided against {request.rule!r} when it was escalated"
            stop = e.Stop(Status.REJECTED, "escalation.denied", summary, detail=response.value)
            self._stop(request.account or ROOT, stop, response.by, None)
        if request.request_kind is RequestKind.UNDO and fold.undos and not response.granted:
            write = fold.undos.writes[write_of(request.step or ROOT)].call
            summary = f"The write with {write.tool} ({write.id[:8]}) was not undone"
            self.log.note([e.Warned("undo.denied", f"{summary}, as {response.by!r} decided.")])
        if self.scheduler is not None:
            self.scheduler.wake(None if request.call is None else request.step)
        self._seal_if_stopped()
        self._reply(message.reply, wait=self._deciding)

    def _signal(self, message: m.Respond, signal: Signal) -> None:
        if signal.id not in self.fold.signals:
            if not (self.active or self.fold.status.sealed):
                self._recover()
            record_signal(self.log, signal, message.payloads, is_ending=self._deciding)
            if self.scheduler is not None:
                self.scheduler.wake_due()
        self.report(message.reply)

    def _keep_late(self, message: m.Respond, receipt: e.CallReceipt) -> None:
        fold = self.fold
        if fold.status.sealed or self._deciding:
            raise Refusal("run.sealed", f"Run {fold.run_id} has ended.")
        if not self.active:
            self._recover()
        if late_receipts.admit(self.log, receipt, message.payloads):
            is_awaited = receipt.id in self._executing
            self._executing[receipt.id] = fold.calls[receipt.id].call
            self.record_outcome(m.CallEnded(fold.key, receipt, is_awaited, Reply()))
            self._kept_late += (receipt.id,)
        self.report(message.reply)

    def upgrade(self, message: m.Upgrade) -> None:
        """Record what a trial found, unless the run has changed since."""
        if not self.idle:
            raise running_run(self.fold.run_id)
        if self.fold.seq != message.after:
            raise m.Outdated("run.busy", f"Run {self.fold.run_id} has changed since its trial.")
        self.log.outbox.offer(self.fold.key, message.payloads)
        self.log.emit_at_once(message.events)
        self._plan = None  # It is read again with the run.
        self.report(message.reply)

    def cancel(self, message: m.Cancel, grace_seconds: float) -> None:
        fold = self.fold
        if self._deciding:
            # Arbitration may yet leave the run waiting, and then this must still stop it.
            self._cancels += ((message, grace_seconds),)
            return None
        if fold.status.sealed:
            return self.report(message.reply)
        if message.order.fork is None:
            self.queued = None
        if not self.active:
            self._recover()
            self.log.ask_about_unknown_writes()
            if fold.unknown_writes and fold.status is not Status.WAITING:
                self.log.emit(e.RunPaused(Status.WAITING))
        if message.order.fork is None:
            stop = e.Stop(Status.CANCELLED, "run.cancelled", "The run was cancelled")
        elif self.active:
            raise Refusal(
                "run.busy", f"Run {fold.run_id} is running. Cancel it or wait, then fork."
            )
        elif fold.unknown_writes:
            raise Refusal(
                "run.unresolved",
                f"Run {fold.run_id} has a write of unknown outcome. Resolve it, then fork.",
            )
        else:
            stop = e.Stop(Status.CANCELLED, FORKED, f"The run goes on as {message.order.fork}")
            if fold.flows[ROOT].stop is not None and fold.undos and not fold.undos.handed_over:
                self.log.emit(e.FlowStopped(ROOT, stop))  # The fork takes over what still stands.
        self._stop(ROOT, stop, message.order.by, grace_seconds)
        self._seal_if_stopped()
        self.wait(message.reply)
        if not self.active:
            self._release_waiters()

    def stalled(self, seconds: float) -> None:
        """The store has kept it waiting for so long, which isn't charged to it."""
        if self.scheduler is not None:
            self.scheduler.extend_deadlines(seconds)
        elif self.active and not self.fold.idle:
            self.log.extend_deadlines(seconds)

    def take_from_last_owner(self) -> None:
        if not self.fold.status.sealed:
            self._recover()
            self.log.emit(e.RunTaken())

    def lose(self) -> None:
        """Its callers turn to the new owner. A write in flight goes on, for its late receipt."""
        self.is_lost = True
        for reply in self._waiters:
            reply.fail(sm.taken_run(self.fold.key))
        self._waiters.clear()
        self.interrupt(None)

    def interrupt(self, grace_seconds: float | None) -> None:
        """The runtime is closing, or has lost the run."""
        self._closing = True
        self.log.awaiting_reconcile.clear()
        if self.queued is not None:
            self.queued = None
            self._pause(None)
        if self.scheduler is not None:
            self.scheduler.leave(grace_seconds)

    def stop_at_limit(self, limits: Limits) -> None:
        """Interrupt a run with too many events. It stays open, in case the limit is raised."""
        fold, most = self.fold, limits.max_run_events
        if fold.undos is not None and undoes_all(fold.flows[ROOT].stop):
            most *= _ROOM_TO_UNDO
        if self.scheduler is None or fold.seq <= most:
            return
        if self.scheduler.interruption is None:
            self.scheduler.interrupt(
                e.Stop(Status.INTERRUPTED, "run.limit", limits.past_events()[:-1])
            )
        elif fold.seq > most + _EVENTS_TO_FINISH:
            self.scheduler.leave(0.0)

    def record_outcome(self, message: m.CallEnded) -> None:
        """Record a call's outcome. A write's or a paid call's is confirmed once it is written."""
        outcome, fold = message.outcome, self.fold
        before = fold.calls[outcome.id]
        if outcome.id not in self._kept_late:  # Or `reconcile` has come second.
            self.log.emit(outcome)
        state = fold.calls[outcome.id]
        call = state.call
        is_dearer = state.cost is not before.cost and state.cost.exceeds(before.cost)
        if is_dearer and before.status is not CallStatus.VOID:
            summary = f"A call to {call.tool} cost more than its reserve."
            self.log.note([e.Warned("cost.above_reserve", summary)])
        overrun = fold.accounts[call.step].shortfall({})
        recorded = m.Recorded(state, overrun is not None)
        if has_consequences(call.effect, state.cost):
            self.log.acknowledge(message.reply, recorded, sm.Durability.WRITTEN)
            self.log.last_outcome = message.reply
        else:
            message.reply.send(recorded)
        if overrun is not None and self.scheduler is not None:
            self.scheduler.exhaust(overrun)
        if self.scheduler is not None:
            self.scheduler.gate.settled(call.id)
        if message.executing:
            self._executing[call.id] = call
        else:
            self.exited(call.id)

    def take_back(self, message: m.TakeBack) -> None:
        proposal = message.proposal
        self.log.emit(e.CallWithheld(proposal.call.id, message.reason))
        if self.scheduler is None:
            proposal.reply.send(m.Parked())
        else:
            self.scheduler.gate.withheld(self.scheduler.run.passes.get(proposal.token), message)

    def will_reconcile(self, call: e.Call) -> None:
        self._executing[call.id] = call
        if not self._closing:
            self.log.awaiting_reconcile[call.id] = None

    def exited(self, call_id: str) -> None:
        """The call's code is no longer running, so a step that waited for that can go on."""
        if call := self._executing.pop(call_id, None):
            waits = call_id in self.log.awaiting_reconcile and any(
                _would_cut(request, call) for request in self.fold.pending()
            )
            self.log.awaiting_reconcile.pop(call_id, None)
            if self.fold.idle:
                self.log.emit(e.RunIdle())  # Deadlines are counted from the last event.
            if self.scheduler is not None and not waits:
                self.scheduler.wake(call.step)
            if self.scheduler is not None:
                self.scheduler.close_if_idle(self.scheduler.run.frames[ROOT])
            self._seal_if_stopped()

    def decided(self, message: m.Decided) -> None:
        """Arbitration has ended: seal the run, unless it must wait for a person."""
        if message.flow != ROOT:
            assert self.scheduler is not None
            return self.scheduler.children.decided(message)
        decision, policy = message.decision, self.fold.started.flow.policy
        self._deciding = False
        if record_decision(self.log, message):
            self._pause(None)
        elif decision.stop is not None and self.fold.owes_undos(ROOT, decision.stop):
            self._undo_first(decision.stop)
        else:
            for request in list(self.fold.unclosed):
                self.log.withdraw(request, Withdrawal.ENDED)
            warn_of_unreceived(self.log)
            self.log.emit(e.RunFinalized(message.problems))
            verdict = message.verdict, message.report
            self.log.emit(
                e.RunSealed(decision.status, policy, decision.stop, *verdict, self.fold.totals())
            )
            self._release_waiters()
        self._retry_cancels()

    def _undo_first(self, stop: e.Stop) -> None:
        """Arbitration has found against a run with writes to undo. It is decided again after."""
        self._stop(ROOT, stop, None, None)
        if self._closing:
            return self._pause(None)
        run = self._idle_schedulers[-1].run
        root = run.frames.pop(ROOT)
        self.scheduler = Scheduler(run, self._on_idle)
        self.scheduler.open(ROOT, root.program, root.context)

    def cannot_verify(self, message: m.CannotVerify) -> None:
        if message.flow == ROOT:
            self._deciding = False
            self._pause(message.stop)
            self._retry_cancels()
        elif self.scheduler is not None:
            self.scheduler.cannot_verify(message)

    def _retry_cancels(self) -> None:
        cancels, self._cancels = self._cancels, ()
        for message, grace_seconds in cancels:
            try:
                self.cancel(message, grace_seconds)
            except Refusal as refusal:
                message.reply.fail(refusal)

    def _run(
        self, message: m.Start | m.Resume, source: Record | None, drift: tuple[str, ...]
    ) -> None:
        program: Program = message.program
        context = message.context.copy()
        fold = self.fold
        context.run(
            self.log.outbox.instruments.tell,
            "began",
            fold.tenant,
            fold.run_id,
            fold.started,
            fold.at_us,
        )

        simulators = message.simulators if isinstance(message, m.Start) else MappingProxyType({})
        run = ActiveRun(
            log=self.log,
            fold=fold,
            slots=self._slots,
            check_ids=self._check_ids,
            executing=self._executing,
            source=source,
            drift=drift,
            simulators=simulators,
            sampling=message.sampling if isinstance(message, m.Start) else None,
            divergence_seconds=self._divergence_seconds,
        )
        if fold.started.session and takes_turns(fold.started):
            self.log.emit(e.SessionQueued(fold.started.session))
        elif fold.started.session or not (isinstance(message, m.Resume) and message.counted):
            return self._execute(run, program, context, message)
        self.queued = Queued(fold.seq, partial(self._execute, run, program, context))
        self._reply(message.reply, wait=message.wait)

    def _execute(
        self,
        run: ActiveRun,
        program: Program,
        context: Context,
        asked: m.Start | m.Resume | None = None,
    ) -> None:
        self.scheduler = Scheduler(run, self._on_idle)
        if asked is not None:
            self._reply(asked.reply, wait=asked.wait)
        self.scheduler.open(ROOT, program, Snapshot(context, Context.copy))

    def _on_idle(self, decidable: bool) -> None:
        assert self.scheduler is not None
        self._idle_schedulers += (self.scheduler,)
        if (waits := self.scheduler.gate.waits) is not None:
            waits.stop_alarm()
        if self.scheduler.gate.quota_waits is not None:
            self.scheduler.gate.quota_waits.close()
        run, interruption, self.scheduler = self.scheduler.run, self.scheduler.interruption, None
        if run.sampling and not (decidable or self._closing or interruption):
            decidable = self._end_sample()
        if decidable and not (run.source and (self._closing or interruption)):
            self._deciding = True
            arbitrate(self.log, ROOT, run.frames[ROOT].program, run.source, run.drift)
        else:
            self._pause(interruption, waits.due_us() if waits else None)

    def _end_sample(self) -> bool:
        """Nothing will come of waiting. Says whether it can be decided."""
        summary = "The record of its run can take it no further"
        self._stop(ROOT, e.Stop(Status.NON_CERTIFIABLE, UNANSWERED, summary), None, None)
        return not self.fold.owes_undos(ROOT, self.fold.flows[ROOT].stop)

    def _reply(self, reply: Reply[Record], *, wait: bool) -> None:
        if wait:
            self.wait(reply)
        else:
            self.report(reply)

    def _pause(self, interruption: e.Stop | None, due_us: int | None = None) -> None:
        fold = self.fold
        if fold.started.mode is not Mode.REPLAY:
            self.log.ask_about_unknown_writes()
        stopped = fold.flows[ROOT].stop is not None
        waits = fold.pending() and (stopped or not (interruption or self._closing))
        status = Status.WAITING if waits else Status.INTERRUPTED
        is_over = stopped and not fold.owes_undos(ROOT, fold.flows[ROOT].stop)
        due_us = None if interruption or is_over else due_us
        blocked = any(request.request_kind.waits_for_store for request in fold.pending())
        held = not (waits or interruption or self._closing)  # Another pass would end as this did.
        self.log.emit(e.RunPaused(status, interruption, due_us, blocked, held=held))
        self._release_waiters()
        self._on_pause(fold.key)

    def _recover(self) -> None:
        """If the last owner died, record that, and make its calls in flight unknown."""
        if self.fold.status is Status.RUNNING:
            self.log.emit(e.RunPaused(Status.INTERRUPTED, crashed=True))
        if self.log.backed_up:
            summary = (
                "This run went on from a backup, and may have done more in the original store."
            )
            self.log.note([e.Warned("store.restored", summary)])
        refusals, self.withheld = self.withheld, ()
        for refusal in map(read_event, refusals):
            assert isinstance(refusal, e.IntentWithheld)
            self.log.emit(e.CallWithheld(refusal.call, refusal.reason))
        started = self.fold.started
        for state in list(self.fold.calls.values()):
            if state.status is not CallStatus.SENT or state.source is not None:
                continue
            if started.mode is Mode.EXPERIMENT and state.call.tool not in started.fresh:
                self.log.emit(e.CallVoid(state.call.id, "runtime"))
            else:
                cut = state.cut or Cut.CRASH
                self.log.emit(e.CallUnknown(state.call.id, cut, lease_us=state.lease_us))

    def _stop(self, flow: str, stop: e.Stop, by: str | None, grace_seconds: float | None) -> None:
        if self.fold.flows[flow].stop is None:
            self.log.emit(e.FlowStopped(flow, stop, by))
        if self.scheduler is not None:
            self.scheduler.halt(flow, grace_seconds)

    def _seal_if_stopped(self) -> None:
        """Send a stopped run to be decided, once its writes' outcomes are known."""
        fold = self.fold
        ready = self.idle and not (fold.unknown_writes or fold.status.sealed)
        if not ready or (stop := fold.flows[ROOT].stop) is None:
            return
        if not fold.owes_undos(ROOT, stop):
            self._deciding = True
            arbitrate(self.log, ROOT, None, None, ())
        elif not any(is_undoing(request.step) for request in fold.pending()):
            # Only its flow has the undos, so it is due wherever that is.
            self.log.emit(e.RunPaused(Status.WAITING, due_us=self.log.now_us()))

    def _release_waiters(self) -> None:
        record = self.fold.freeze()
        for reply in self._waiters:
            self.log.report(reply, record)
        self._waiters.clear()
        if self._shown and (refs := frozenset(refs_of_run(record))):
            fetch = sm.Fetch(record.tenant, refs, self._shown, cached_only=True)
            self.log.outbox.recorder.append(fetch)
        self._shown = None

    def _refuse_while_executing(self, request: e.RequestOpened) -> None:
        assert request.call is not None
        call = request.call
        if seconds := lease_left_seconds(self.fold.calls[call.id], self.log.now_us()):
            raise Refusal(
                "run.busy",
                f"A worker may still be executing the call to {call.tool}. Its lease ends in "
                f"{math.ceil(seconds)} s. Look at the outcome after that, and try again.",
            )
        if call.id in self._executing or (
            self.scheduler and self.scheduler.run.is_running(call.step)
        ):
            raise Refusal(
                "run.busy",
                f"The call to {call.tool} is still executing or being reconciled, so its outcome "
                "may yet change. Try again once it has ended.",
            )


def _would_cut(request: e.RequestOpened, call: e.Call) -> bool:
    """Whether the call's tool would be cut again, if its step were woken with this request open."""
    if request.request_kind.is_a_wait and request.call is not None:
        return call.id in enclosing_calls(request.call.path)  # One beside it lets it end.
    top, step = call.step.partition("/")[0], request.step or ROOT
    return within(top, step) or within(step, top)

"""One stretch of running, from a start or resume until nothing is in flight."""

import itertools
from collections.abc import Callable
from contextvars import Context
from functools import lru_cache, partial

import anyio

from affidavit.actors import messages as m
from affidavit.actors.planner.children import child_problems
from affidavit.actors.planner.frames import Authority, Frame, Pass
from affidavit.actors.planner.gate import CallGate, Escalation, sent_calls
from affidavit.actors.planner.loans import Loans
from affidavit.actors.planner.log import Deadline, RunLog
from affidavit.actors.planner.pool import Pool
from affidavit.contracts.judging.arbitration import stop_for
from affidavit.contracts.judging.builtin import BUILTIN, SCHEMA, builtin_findings
from affidavit.contracts.judging.comparison import was_cut
from affidavit.contracts.names import ROOT, join, within
from affidavit.contracts.payloads import Ref
from affidavit.contracts.plans.program import Function, Program, Role
from affidavit.contracts.plans.schedule import CheckWork, Graph, Schedule, StepWork, Work, graph_of
from affidavit.contracts.record import events as e
from affidavit.contracts.record.fold import ATTEMPT, NEW_STEP
from affidavit.contracts.record.ledger import Shortfall
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import RequestKind, Result, Status, StepStatus

_FIRST_ATTEMPT = {**NEW_STEP, **ATTEMPT}


@lru_cache(maxsize=64)
def _graph(program: Program, gated: bool) -> Graph:
    return graph_of(program.plan, gated=gated)


class Session:
    """Starts what is ready, and hears how it ended. With a `source`, it replays that record."""

    def __init__(
        self,
        log: RunLog,
        pool: Pool,
        tickets: "itertools.count[int]",
        executing: dict[str, e.Call],
        source: Record | None,
        on_quiet: Callable[[bool], None],
    ) -> None:
        self._log = log
        self._fold = log.fold
        self._pool = pool
        self._tickets = tickets
        self._executing = executing
        self._source = source
        self._on_quiet = on_quiet
        self._loans = Loans(log.fold, source)
        self._frames: dict[str, Frame] = {}
        self._passes: dict[m.Token, Pass] = {}
        self._checks: dict[int, Frame] = {}
        self.divergence: e.Stop | None = None
        escalation = Escalation(self.exhaust, self._guard_out_of_time, self._objected)
        self.gate = CallGate(log, self._loans, tickets, escalation)

    # Flows

    def open(
        self, path: str, program: Program, context: Context, child: m.RunChild | None = None
    ) -> None:
        caller = self._passes[child.token] if child else None
        schedule = Schedule(_graph(program, self._source is None))
        frame = self._frames[path] = Frame(path, program, context, schedule, caller, child)
        if caller is not None:
            caller.children[frame] = None
        frame.halted = self._fold.flows[path].stop is not None
        self._advance(frame, schedule.first())

    def _advance(self, frame: Frame, ready: list[Work]) -> None:
        """Start what is ready, passing over what the record already holds."""
        fold = self._fold
        for work in ready:
            if frame.halted:
                break
            if isinstance(work, StepWork):
                path = join(frame.path, work.spec.id)
                state = fold.steps.get(path)
                if state and state.output:
                    ready += frame.schedule.after(work)
                elif not self._never_started(frame, path):
                    self._submit(frame, work)
            elif any(
                (found.engine, found.rule) == ("check", work.spec.name)
                for found in fold.findings.get(frame.path, ())
            ):
                ready += frame.schedule.after(work)
            else:
                self._start_check(frame, work)
        self._close_if_quiet(frame)

    def _never_started(self, frame: Frame, step: str) -> bool:
        """In a replay, whether a stop kept the recorded run from reaching this step."""
        source = self._source
        if source is None or step in source.steps or frame.path not in source.flows:
            return False
        flow = source.flows[frame.path]
        return flow.stop is not None or flow.status is None

    def stop(self, flow: str, stop: e.Stop, grace_seconds: float | None = None) -> None:
        """Record why a flow ends, and halt it. A replay goes as far as its record did instead."""
        if self._source is not None:
            return
        if self._fold.flows[flow].stop is None:
            self._log.emit(e.FlowStopped(flow, stop))
        self.halt(flow, grace_seconds)

    def halt(self, flow: str, grace_seconds: float | None) -> None:
        frame = self._frames.get(flow)
        if frame is None:
            return
        frame.halted = True
        frame.queued.clear()
        if grace_seconds is not None:
            for ticket in frame.checks:
                self._log.outbox.verifier.append(m.Drop(self._fold.run_id, ticket))
                del self._checks[ticket]
            frame.checks.clear()
        for running in list(frame.passes.values()):
            self._log.outbox.executors.append(m.Unwind(running.token, grace_seconds))
            self.revoke(m.Revoke(running.token, grace_seconds))
        self._close_if_quiet(frame)

    def revoke(self, message: m.Revoke) -> None:
        if revoked := self._passes.get(message.token):
            left = Authority.FINISHING if message.grace_seconds is None else Authority.NOTHING
            revoked.authority = min(revoked.authority, left)
            for child in list(revoked.children):
                self.halt(child.path, message.grace_seconds)
            self.gate.withdraw()

    def exhaust(self, shortfall: Shortfall) -> None:
        if self._log.waits_for(shortfall):
            self._log.ask(RequestKind.BUDGET, shortfall.account or None, shortfall=shortfall)
        else:
            self.stop(*self._log.budget_stop(shortfall))

    def nudge(self, step: str | None) -> None:
        """Enter again what may have waited on something under `step`, or with `None`, anything."""
        for running in self._passes.values():
            running.nudged |= step is None or within(step, running.token.step)
        for frame in list(self._frames.values()):
            woken = [
                work
                for work in frame.suspended
                if step is None
                or (isinstance(work, StepWork) and within(step, join(frame.path, work.spec.id)))
            ]
            for work in woken:
                del frame.suspended[work]
            if woken:
                self._advance(frame, woken)

    def is_running(self, step: str) -> bool:
        return any(running.token.step == step for running in self._passes.values())

    def _close_if_quiet(self, frame: Frame) -> None:
        if frame.busy or frame.closed:
            return
        frame.closed = True
        fold = self._fold
        if self._source is not None:
            decidable = self._follow_recorded_end(frame, self._source)
        else:
            stopped = fold.flows[frame.path].stop is not None
            done = stopped or not (frame.halted or frame.suspended)
            decidable = done and not fold.unknown_writes_under(frame.path)
        if frame.request is None:
            self._on_quiet(decidable)
        elif decidable:
            arbitrate(self._log, frame.path, frame.program, None, ())
        else:
            self._leave_child(frame, m.Parked(answerable=not frame.halted))

    def _follow_recorded_end(self, frame: Frame, source: Record) -> bool:
        """A replayed flow takes its stop from the record. Says whether it can be decided."""
        recorded = source.flows.get(frame.path)
        if recorded is not None and recorded.stop is not None:
            self._log.emit(e.FlowStopped(frame.path, recorded.stop))
            return True
        ended = recorded is None or recorded.status is not None
        return frame.request is None or (ended and not (frame.suspended or frame.halted))

    # Child flows

    def run_child(self, message: m.RunChild) -> None:
        caller, fold = self._passes.get(message.token), self._fold
        if caller is None or caller.authority is not Authority.FULL:
            message.reply.send(m.Parked())
            return
        recorded = fold.flows.get(message.path)
        if problems := child_problems(fold, caller, message.program):
            message.reply.fail(Refusal.of(problems))
        elif recorded and recorded.admission.fingerprint != message.admission.fingerprint:
            message.reply.send(m.Unrecorded())
        elif (
            recorded
            and recorded.status
            and not (
                recorded.stop
                and recorded.stop.code == "step.failed"
                and recorded.attempt < caller.token.attempt
            )
        ):
            message.reply.send(fold.freeze(message.path))
        else:
            self._log.emit(e.ChildStarted(message.path, caller.token.step, message.admission))
            self._release_slot(caller)
            self.open(message.path, message.program, message.context, message)

    def child_decided(self, message: m.Decided) -> None:
        self._log.emit(e.ChildEnded(message.flow, message.decision.status, message.decision.stop))
        self._leave_child(self._frames[message.flow], self._fold.freeze(message.flow))

    def _leave_child(self, frame: Frame, outcome: Record | m.Parked) -> None:
        caller, request = frame.caller, frame.request
        assert caller is not None and request is not None
        del self._frames[frame.path], caller.children[frame]

        def hand_back() -> bool:
            request.reply.send(outcome)
            if caller.holds_slot or caller.children or caller.token not in self._passes:
                return False
            caller.holds_slot = True
            return True

        if isinstance(outcome, m.Parked) or caller.children:
            request.reply.send(outcome)
        else:
            self._pool.submit(hand_back, first=True)

    def _release_slot(self, running: Pass) -> None:
        if running.holds_slot:
            running.holds_slot = False
            self._pool.release()

    # Steps

    def _submit(self, frame: Frame, work: StepWork, delay_seconds: float = 0.0) -> None:
        frame.queued[work] = None
        self._pool.submit(partial(self._start_step, frame, work, delay_seconds))

    def _start_step(self, frame: Frame, work: StepWork, delay_seconds: float) -> bool:
        if work not in frame.queued:
            return False
        fold, spec = self._fold, work.spec
        path = join(frame.path, spec.id)
        state = fold.steps.get(path)
        shortfall = self._shortfall(frame, path)
        if shortfall or any(within(call.step, path) for call in self._executing.values()):
            frame.suspended[work] = None
            if shortfall:
                self.exhaust(shortfall)
            frame.queued.pop(work, None)
            self._close_if_quiet(frame)
            return False
        del frame.queued[work]
        attempt = state.started.attempt + (state.status is StepStatus.RETRYING) if state else 1
        self._log.emit(e.StepStarted(path, attempt, work.sources, spec.kind, spec.budget))
        deadline = self._deadline(path)
        tools = frozenset(frame.program.tools[spec.id])
        token = m.Token(fold.tenant, fold.run_id, fold.started, path, attempt, tools, deadline.at)
        frame.passes[token] = self._passes[token] = Pass(token, frame, work, deadline)
        borrowed, orphans = self._loans.offered(path, tools, self._frames)
        function = frame.program.steps[spec.id]
        self._log.outbox.executors.append(
            m.RunStep(
                token=token,
                program=frame.program,
                spec=spec,
                values=self._values(frame, function, work.sources if function.takes_rest else ()),
                context=frame.context.copy(),
                delay_seconds=delay_seconds,
                recorded=tuple(fold.calls_under(path)) if state else (),
                borrowed=borrowed,
                orphans=orphans,
                draws=self._loans.draws(path),
                cut=self._source is not None and was_cut(self._source.steps.get(path)),
            )
        )
        return True

    def _deadline(self, path: str) -> Deadline:
        return self._log.deadline(path) if self._source is None else Deadline()

    def _shortfall(self, frame: Frame, step: str) -> Shortfall | None:
        """The budget that has no room for another pass through `step`."""
        if self._source is not None:
            return None
        state = self._fold.steps.get(step)
        path = step if state else frame.path
        need = ATTEMPT if state and state.status is StepStatus.RETRYING else {}
        deadline = self._log.deadline(path)
        if deadline.budget is not None and deadline.at <= anyio.current_time():
            return Shortfall(deadline.account, "seconds")
        return self._fold.accounts[path].shortfall(need if state else _FIRST_ATTEMPT)

    def _values(
        self, frame: Frame, function: Function, rest: tuple[str, ...] = ()
    ) -> tuple[tuple[str, Ref], ...]:
        """References to the outputs and inputs that a function takes."""
        fold = self._fold
        inputs = {given.name: given.value for given in fold.flows[frame.path].admission.inputs}
        names = [p.name for p in function.parameters if p.role is Role.VALUE]
        values = []
        for name in dict.fromkeys((*names, *rest)):
            step = fold.steps.get(join(frame.path, name))
            if ref := (step.output if step else inputs.get(name)):
                values.append((name, ref))
        return tuple(values)

    def propose(self, message: m.Propose | m.Reuse) -> None:
        self.gate.propose(self._passes.get(message.token), message)

    def note(self, message: m.Note) -> None:
        if message.token in self._passes:
            for event in message.events:
                self._log.emit(event)

    def ended(self, message: m.Ended) -> None:
        ended = self._passes[message.token]
        frame, work, step = ended.frame, ended.work, message.token.step
        ended.authority = Authority.NOTHING
        self._release_slot(ended)
        ready: list[Work] = []
        match message.ending:
            case m.Returned() as returned:
                ready = self._finish(ended, returned)
            case m.Raised(stop, retryable):
                self._fail(ended, stop, retryable)
            case m.Suspended(stray, again):
                ended.nudged |= again and not self._fold.unknown_writes_under(step)
                self._suspend(ended, stray)
            case m.OutOfTime():
                ended.nudged |= not self._out_of_time(ended.deadline)
                self._suspend(ended)
            case m.Diverged(detail):
                summary = "The run no longer follows its record, so nothing new was sent"
                stop = e.Stop(Status.INTERRUPTED, "resume.diverged", summary, step, detail)
                self.divergence = self.divergence or stop
                self._suspend(ended)
                self.halt(ROOT, None)
        del self._passes[message.token], frame.passes[message.token]
        if ended.nudged and work in frame.suspended:
            del frame.suspended[work]
            ready = [work]
        self._advance(frame, ready)

    def _finish(self, ended: Pass, returned: m.Returned) -> list[Work]:
        step, frame = ended.token.step, ended.frame
        overrun = self._fold.accounts[step].shortfall({}) if self._source is None else None
        if overrun is not None:
            self.exhaust(overrun)
            self._suspend(ended)
            return []
        self._log.emit(e.StepFinished(step, returned.output, returned.skipped))
        if returned.mismatch is not None:
            targets, reason = (ended.work.spec.id,), returned.mismatch
            misfit = e.Found(
                frame.path, SCHEMA, targets, Result.FAILED, engine=BUILTIN, reason=reason
            )
            self._log.emit(misfit)
            self._objected(misfit)
        return frame.schedule.after(ended.work)

    def _fail(self, ended: Pass, stop: e.Stop, retryable: bool) -> None:
        retry, attempt = ended.work.spec.retry, ended.token.attempt
        assert stop.detail is not None
        if retryable and self._source is None and retry and attempt < retry.attempts:
            self._log.emit(e.StepFailed(ended.token.step, stop.detail, final=False))
            if not ended.frame.halted:
                self._submit(ended.frame, ended.work, retry.pause_after(attempt))
        else:
            self._log.emit(e.StepFailed(ended.token.step, stop.detail))
            self.stop(ended.frame.path, stop)

    def _suspend(self, ended: Pass, stray: e.Call | None = None) -> None:
        self._log.emit(e.StepSuspended(ended.token.step, stray))
        if self._source is None:
            self._log.ask_about_unknown_writes(ended.token.step)
        ended.frame.suspended[ended.work] = None

    def _out_of_time(self, deadline: Deadline) -> bool:
        """Exhaust the budget that set `deadline`, unless it has been raised since."""
        if self._fold.accounts[deadline.account].budget is not deadline.budget:
            return False
        self.exhaust(Shortfall(deadline.account, "seconds"))
        return True

    # Checks

    def _start_check(self, frame: Frame, work: CheckWork) -> None:
        function = frame.program.checks[work.spec.name]
        ticket, deadline = next(self._tickets), self._deadline(frame.path)
        frame.checks[ticket], self._checks[ticket] = (work, deadline), frame
        self._log.outbox.verifier.append(
            m.RunCheck(
                tenant=self._fold.tenant,
                run_id=self._fold.run_id,
                ticket=ticket,
                flow=frame.path,
                program=frame.program,
                spec=work.spec,
                values=self._values(frame, function),
                calls=tuple(
                    (p.name, tuple(sent_calls(self._log, join(frame.path, p.name))))
                    for p in function.parameters
                    if p.role is Role.CALLS
                ),
                context=frame.context.copy(),
                deadline=deadline.at,
            )
        )

    def checked(self, message: m.Checked) -> None:
        frame = self._checks.get(message.ticket)
        if frame is None:
            return
        (work, deadline), finding = frame.checks[message.ticket], message.finding
        ready: list[Work] = []
        if finding is not None:
            self._log.emit(finding)
            if finding.blocking and finding.result is not Result.PASSED:
                self._objected(finding)
            ready = frame.schedule.after(work)
        elif self._out_of_time(deadline):
            frame.suspended[work] = None
        else:
            ready = [work]
        del frame.checks[message.ticket], self._checks[message.ticket]
        self._advance(frame, ready)

    def _objected(self, finding: e.Found) -> None:
        self.stop(finding.flow, stop_for(finding))

    def _guard_out_of_time(self, guarded: Pass) -> None:
        guarded.nudged |= not self._out_of_time(guarded.deadline)


def arbitrate(
    log: RunLog, flow: str, program: Program | None, source: Record | None, drift: tuple[str, ...]
) -> None:
    """Add the built-in findings, and send the flow on to be finalized and decided."""
    for finding in builtin_findings(log.fold.steps_of(flow), log.fold.findings.get(flow, ()), flow):
        log.emit(finding)
    plan = program.plan if program else None
    record = log.fold.freeze(flow)
    log.outbox.recorder.append(
        m.Arbitrate(record=record, flow=flow, plan=plan, source=source, drift=drift)
    )

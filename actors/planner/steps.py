"""Starting a pass through a step with a fresh token, and recording how it ended."""

from functools import lru_cache, partial

import anyio
from attrs import evolve

from affidavit.actors.mail import messages as m
from affidavit.actors.planner.checks import Checks
from affidavit.actors.planner.inherited_calls import InheritedCalls
from affidavit.actors.planner.state import ActivePass, ActiveRun, Authority, FlowControl, FlowFrame
from affidavit.contracts.artifacts.records import artifact_at
from affidavit.contracts.budgets import Retry, retry_after_worker_loss
from affidavit.contracts.matching.history import MatchPolicy
from affidavit.contracts.names import join, within
from affidavit.contracts.plans.schedule import StepWork, Work
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import (
    SESSION_CALLS,
    UNDO,
    arguments_of,
    call_id,
    may_have_written,
)
from affidavit.contracts.record.fold import ATTEMPT, NEW_STEP, need_of
from affidavit.contracts.record.ledger import Amounts, Shortfall
from affidavit.contracts.record.undos import is_undoing
from affidavit.contracts.verdicts.arbitration import ASKING_MODES
from affidavit.contracts.verdicts.builtin_checks import BUILTIN, OWNERS, SCHEMA
from affidavit.contracts.verdicts.comparison.pair import was_cut
from affidavit.contracts.vocabulary import (
    CallStatus,
    Cut,
    Effect,
    RequestKind,
    Result,
    Status,
    StepKind,
    StepStatus,
    Visibility,
)

_FIRST_ATTEMPT = {**NEW_STEP, **ATTEMPT}
_NOT_DONE = (CallStatus.FAILED, CallStatus.DENIED)


@lru_cache(maxsize=16)
def _sending(attempt: int, repeats: tuple[tuple[str, str], ...]) -> MatchPolicy:
    return MatchPolicy(attempt=attempt, repeats=frozenset(dict(repeats)))


@lru_cache(maxsize=256)
def _shared_set(*names: str) -> frozenset[str]:
    return frozenset(names)


class Steps:
    __slots__ = ("_checks", "_control", "_fold", "_inherited", "_log", "_paced", "_resent", "_run")

    def __init__(
        self, run: ActiveRun, control: FlowControl, inherited: InheritedCalls, checks: Checks
    ) -> None:
        self._run = run
        self._control = control
        self._inherited = inherited
        self._checks = checks
        self._log = run.log
        self._fold = run.fold
        self._paced: tuple[str, ...] = ()
        self._resent: dict[str, int] = {}
        """How often each write had been sent when its step was last entered to resend it."""

    def submit(self, frame: FlowFrame, work: StepWork, delay_seconds: float = 0.0) -> None:
        """Queue a pass, which starts when a slot is free."""
        frame.queued[work] = None
        slots, start = self._run.slots, partial(self._start_step, frame, work, delay_seconds)
        if frame.takes_slots:
            slots.submit(start)
            slots.if_queued(partial(self._watch_clock, frame, work))
        else:
            slots.submit_unbounded(start)

    def _watch_clock(self, frame: FlowFrame, work: StepWork) -> None:
        """A step that waits for a slot must not keep its flow going past the deadline."""

        def on_due() -> None:
            if work not in frame.queued:
                return
            if self._run.deadline(frame.path).at <= anyio.current_time():
                self._start_step(frame, work, 0.0)
            else:
                self._watch_clock(frame, work)

        if work in frame.queued:
            self._run.slots.set_timer(self._run.deadline(frame.path).at, on_due)

    def _start_step(self, frame: FlowFrame, work: StepWork, delay_seconds: float) -> bool:
        """Record `step.started` and send the executors `RunStep`. False if no pass was started."""
        if work not in frame.queued:
            return False
        fold, spec = self._fold, work.spec
        path = join(frame.path, spec.id)
        state, executing = fold.steps.get(path), self._run.executing
        shortfall = self._shortfall(frame, path, ATTEMPT if work.judge else _FIRST_ATTEMPT)
        if shortfall or (executing and any(within(call.step, path) for call in executing.values())):
            frame.suspended[work] = None
            if shortfall:
                self._control.exhaust(shortfall)
            frame.queued.pop(work, None)
            self._control.close_if_idle(frame)
            return False
        del frame.queued[work]
        if not frame.queued:
            frame.queued.clear()  # This frees its table, which `del` doesn't.
        attempt = state.started.attempt + (state.status is StepStatus.RETRYING) if state else 1
        judge = work.judge
        visibility, of_calls, calls = spec.visibility, [], m.NO_CALLS
        if judge is not None:
            of_calls = [port.name for port in spec.takes if port.type == "af.Calls"]
            calls = self._checks.calls(frame, of_calls)
            visibility = self._run.visibility(frame, work.sources, calls)
        if state is not None:  # An upgrade can't bring into view the calls that it has made.
            visibility = Visibility.narrowest(visibility, state.started.visibility)
        if frame.caller is not None:
            visibility = Visibility.narrowest(visibility, frame.caller.token.visibility)
        self._log.emit(
            e.StepStarted(
                path,
                attempt,
                work.sources,
                spec.kind,
                self._run.budget(spec.budget),
                spec.role,
                visibility,
                bool(judge),
                frame.undoing.write.call.id if frame.undoing else "",
            )
        )
        deadline = self._run.deadline(path)
        tools = _shared_set(*frame.program.tools[spec.id])
        tools = tools | SESSION_CALLS if fold.started.session else tools
        token = m.Token(fold.key, fold.started, path, attempt, tools, visibility, deadline.at)
        frame.passes[token] = self._run.passes[token] = ActivePass(
            token, frame, work, deadline, holds_slot=frame.takes_slots
        )
        other_steps_writes, unowned_writes = self._inherited.other_steps_writes(
            path, tools, self._run.frames
        )
        names, verdict = [port.name for port in spec.takes], None
        if judge is not None:
            verdict = e.Found(
                frame.path,
                judge.name,
                tuple(names),
                Result.ERROR,
                judge.blocking,
                judge.deterministic,
                visibility=visibility,
            )
            names = [name for name in names if name not in of_calls]
        elif frame.undoing is None and frame.program.steps[spec.id].takes_rest:
            names = list(work.sources)
        history, last = self._inherited.history(path, is_new=not state), self._log.last_outcome
        sampling = self._run.sampling
        self._log.outbox.executors.append(
            m.RunStep(
                token=token,
                program=frame.program,
                spec=spec,
                values=self._run.values(frame, names),
                context=frame.context,
                delay_seconds=delay_seconds,
                policy=self._policy(path, attempt),
                history=history,
                recorded=self._inherited.payloads(path, history),
                is_unwritten=bool(history.calls and last and not last.answered),
                other_steps_writes=other_steps_writes,
                secrets=tuple(fold.secrets),
                simulators=self._run.simulators,
                verdict=verdict,
                calls=calls,
                unowned_writes=unowned_writes,
                draws=(
                    *self._inherited.draws(path),
                    *(sampling.script.draws.get(path, ()) if sampling else ()),
                ),
                sampling=sampling,
                undoing=frame.undoing,
            )
        )
        return True

    def _policy(self, step: str, attempt: int) -> MatchPolicy:
        """How the executors are to match the pass's calls against the record."""
        source = self._run.source
        if source is None:
            policy, pairs = _sending(attempt, self._fold.started.repeats), self._fold.upgrades.pairs
            return evolve(policy, pairs=pairs) if pairs else policy
        recorded = source.steps.get(step)
        products = source.products.items() if was_cut(recorded) else ()
        return MatchPolicy(
            artifact_paths=frozenset(
                path for path, made in products if made.is_made_again_by(step)
            ),
            attempt=recorded.started.attempt if recorded else 1,
            sends=False,
            pairs=source.upgrades.pairs,
            fresh=frozenset(self._fold.started.fresh),
            was_cut=was_cut(recorded),
            paced=step in self._paced,
            may_pace_us=round(self._run.divergence_seconds * 10**6),
        )

    def _shortfall(self, frame: FlowFrame, step: str, first: Amounts) -> Shortfall | None:
        """The budget that has no room for another pass through `step`."""
        if self._run.source is not None or is_undoing(step):
            return None
        state = self._fold.steps.get(step)
        path = step if state else frame.path
        need = ATTEMPT if state and state.status is StepStatus.RETRYING else {}
        deadline = self._log.deadline(path)
        if deadline.budget is not None and deadline.at <= self._log.outbox.clock():
            return Shortfall(deadline.account, "seconds")
        return self._fold.accounts[path].shortfall(need if state else first)

    def ended(self, message: m.PassEnded) -> None:
        """Record how a pass ended, and start what that makes ready."""
        ended = self._run.passes[message.token]
        frame, work, step = ended.frame, ended.work, message.token.step
        ended.authority = Authority.NOTHING
        self._run.release_slot(ended)
        ready: list[Work] = []
        match message.ending:
            case m.Returned() as returned:
                ready = self._finish(ended, returned)
            case m.Raised(stop) if frame.undoing is not None:
                if self._ask_about_undo(frame.undoing.write, step, stop):
                    self._suspend(ended)
            case m.Raised() as raised:
                self._fail(ended, raised)
            case m.Suspended(unmatched, again, paced, doubt, lost):
                resends = again and self._may_resend(frame, step)
                ended.reenter |= paced or resends
                self._paced += (step,) * paced
                self._suspend(ended, unmatched, doubt, asks=not resends)
                for child in () if frame.halted else lost:
                    ended.reenter |= self._cancel_loser(child)
            case m.OutOfTime():
                ended.reenter |= not self._control.out_of_time(ended.deadline)
                self._suspend(ended)
            case m.Diverged(detail, code, summary, unmatched):
                visibility = message.token.visibility
                self._suspend(ended, unmatched)
                self._control.interrupt(
                    e.Stop(Status.INTERRUPTED, code, summary, step, detail, visibility=visibility)
                )
        ended.reenter |= self._control.park_waits(ended)
        del self._run.passes[message.token], frame.passes[message.token]
        if ended.reenter and work in frame.suspended:
            del frame.suspended[work]
            ready = [work]
        self._control.advance(frame, ready)

    def record_events(self, by: ActivePass, events: tuple[m.StepEvent | m.WaitClosed, ...]) -> None:
        for event in events:
            if isinstance(event, m.WaitClosed):
                self._control.close_wait(by, event)
            else:
                self._log.note([event])
        self._control.allows_entropy(by, None)

    def find_artifact(self, message: m.FindArtifact) -> None:
        """A replay answers from its source, so that a step sees the same times and positions."""
        own = artifact_at(self._fold, message.path)
        recorded = artifact_at(self._run.source, message.path) if own and self._run.source else None
        if own and recorded:
            own = evolve(own, position=recorded.position, created_at=recorded.created_at)
        message.reply.send(own)

    def record_product(self, message: m.RecordProduct) -> None:
        """Record an artifact or evidence, unless an earlier pass has."""
        fold, event, by = self._fold, message.event, self._run.passes.get(message.token)
        if by is None or by.authority is Authority.NOTHING:
            return message.reply.send(m.Parked())
        if event.path not in fold.products:
            shortfall = fold.accounts[event.step].shortfall(need_of(event))
            if shortfall is not None and self._run.source is None:
                message.reply.send(m.Parked())
                return self._control.exhaust(shortfall)
            self._log.emit(event)
            if isinstance(event, e.EvidenceGiven) and not event.passed:
                failure = e.Found(
                    by.frame.path,
                    event.evidence_kind,
                    (by.work.spec.id,),
                    Result.FAILED,
                    message.blocking,
                    event.deterministic,
                    "evidence",
                    event.detail,
                    OWNERS[by.work.spec.kind],
                    message.token.visibility,
                )
                self._log.emit(failure)
                if message.blocking and self._run.source is None:
                    message.reply.send(m.Parked())
                    return self._control.stop_for_finding(failure)
        recorded = self._run.source.products.get(event.path) if self._run.source else None
        message.reply.send(recorded or fold.products[event.path])

    def _finish(self, ended: ActivePass, returned: m.Returned) -> list[Work]:
        step, frame = ended.token.step, ended.frame
        need = {} if returned.finding else need_of(returned.finished)
        overrun = self._fold.accounts[step].shortfall(need)
        if overrun is not None and self._run.source is None:
            self._control.exhaust(overrun)
            self._suspend(ended)
            return []
        self._log.emit(returned.finished)
        if frame.undoing is not None:
            return []
        if returned.finding is not None:
            return self._checks.record(frame, ended.work, [returned.finding])
        if returned.mismatch is not None:
            # Evidence of the wrong shape is malformed, which is not the same as false.
            result = Result.FAILED if ended.work.spec.kind is StepKind.STEP else Result.ERROR
            targets, reason = (ended.work.spec.id,), returned.mismatch
            mismatch = e.Found(
                frame.path,
                SCHEMA,
                targets,
                result,
                engine=BUILTIN,
                reason=reason,
                owner=OWNERS[ended.work.spec.kind],
                visibility=ended.token.visibility,
            )
            self._log.emit(mismatch)
            self._control.stop_for_finding(mismatch)
        return frame.schedule.after(ended.work)

    def _fail(self, ended: ActivePass, raised: m.Raised) -> None:
        stop, retryable = raised.stop, raised.retryable
        retry, attempt = ended.work.spec.retry, ended.token.attempt
        retry = retry_after_worker_loss(retry) if raised.lost else retry
        assert stop.detail is not None
        retryable &= not self._ends_on_an_undo(ended.token.step)
        if retryable and self._run.source is None and retry and attempt < retry.attempts:
            self._log.emit(e.StepFailed(ended.token.step, stop.detail, final=False))
            if not ended.frame.halted:
                self.submit(ended.frame, ended.work, retry.pause_after(attempt))
        else:
            self._log.emit(e.StepFailed(ended.token.step, stop.detail, timed_out=raised.timed_out))
            self._control.stop(ended.frame.path, stop)

    def _ends_on_an_undo(self, step: str) -> bool:
        """If so, a retry would be given the results of undone writes, and could not go on."""
        undos = self._fold.undos
        writes = filter(may_have_written, self._fold.calls_under(step)) if undos else ()
        last = max(writes, key=lambda state: state.opened, default=None)
        return last is not None and (last.call.tool, last.call.step) == (UNDO, step)

    def _ask_about_undo(self, write: e.CallState, step: str, stop: e.Stop) -> bool:
        """Its step has raised. False where no person is asked, and the write is left as it is."""
        fold, log, name = self._fold, self._log, write.call.undo
        assert stop.detail is not None
        if fold.started.mode not in ASKING_MODES:
            if self._run.source is None:
                log.note([e.Warned("undo.failed", f"A live run would wait, since {name} failed.")])
            log.emit(e.StepFailed(step, stop.detail))
            return False
        made = (s for s in fold.calls_under(step) if s.call.undoes and s.status in _NOT_DONE)
        if (state := max(made, key=lambda each: each.closed, default=None)) is None:
            # It failed before it had arguments of its own, so the person is shown the write's.
            call = e.Call(
                call_id(step, name, "", 0), step, step, name, Effect.WRITE, "", arguments_of(write)
            )
        why = "it was denied" if state and state.status is CallStatus.DENIED else "it failed"
        log.ask(
            RequestKind.UNDO, step, state.call if state else call, why=why, objection=stop.detail
        )
        return True

    def _cancel_loser(self, child: str) -> bool:
        """Says whether it did. The step's next pass then sees the child flow to its end."""
        flow = self._fold.flows.get(child)
        if flow is None or flow.status is not None or flow.stop is not None:
            return False
        summary = "It lost a race with a wait, and the code that ran it has ended"
        self._control.stop(child, e.Stop(Status.CANCELLED, "run.cancelled", summary))
        return True

    def _may_resend(self, frame: FlowFrame, step: str) -> bool:
        """Whether another pass can settle all the step's unknown writes, if it has any."""
        for state in self._fold.unknown_writes_under(step):
            call = state.call
            tools = frame.program.tools.get(step.rpartition("/")[2], {})
            if call.step != step or call.tool not in tools or call.id in self._run.executing:
                return False
            spec = tools[call.tool].tool.spec
            has_tries = state.tries - state.stops < (spec.retry or Retry()).attempts
            # A pass that didn't get as far as the resend would be entered for ever.
            was_sent = self._resent.get(call.id) != state.tries
            if not (spec.idempotent and state.cut is Cut.ABANDONED and has_tries and was_sent):
                return False
            self._resent[call.id] = state.tries
        return True

    def _suspend(
        self,
        ended: ActivePass,
        unmatched: e.Call | None = None,
        doubt: str | None = None,
        *,
        asks: bool = True,
    ) -> None:
        self._log.emit(e.StepSuspended(ended.token.step, unmatched, doubt or ended.doubt))
        if asks and self._run.source is None:
            self._log.ask_about_unknown_writes(ended.token.step)
        ended.frame.suspended[ended.work] = None

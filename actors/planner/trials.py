"""The trial of an upgrade: a run's open steps under new code, on a copy of the run's state.

It goes by a key of its own and holds no lock, so the run can be answered or resumed meanwhile.
Its events are only collected. They become the run's if `OwnedRun` is later sent them in `Upgrade`.
"""

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import TypeVar

from attrs import evolve

from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.planner.call_gate import CallGate, _Proposal
from affidavit.actors.planner.children import Children
from affidavit.actors.planner.inherited_calls import InheritedCalls
from affidavit.actors.planner.log import Deadline, Outbox, RunLog
from affidavit.actors.planner.run import OwnedRun
from affidavit.actors.planner.scheduler import Scheduler
from affidavit.actors.planner.state import ActivePass, ActiveRun, FlowFrame, StepSlots
from affidavit.actors.planner.steps import Steps
from affidavit.actors.settings import Settings
from affidavit.contracts.budgets import NO_COST
from affidavit.contracts.limits import TRIAL_SECONDS
from affidavit.contracts.matching.history import MatchPolicy, is_paid_for
from affidavit.contracts.names import CHILD_MARK, ROOT, RunKey, join, lineage, step_name, within
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.plans.changes import plan_changes
from affidavit.contracts.plans.plan import read_plan
from affidavit.contracts.plans.program import Program
from affidavit.contracts.plans.schedule import Graph, StepWork, Work, graph_of
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import enclosing_calls
from affidavit.contracts.record.chain import fold_run
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.record.ledger import Shortfall
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.upgrades.old_writes import has_new_old_writes
from affidavit.contracts.upgrades.owed_calls import first_unused, is_open, owed_calls
from affidavit.contracts.upgrades.plan_change import PlanChange
from affidavit.contracts.vocabulary import Effect, Guarantee, RequestKind, Status, Withdrawal

E = TypeVar("E")


class _Draft(Outbox):
    """Keeps events and payloads to itself, and passes all else on to the planner's outbox."""

    def __init__(self, outbox: Outbox) -> None:
        vars(self).update(vars(outbox))
        self.quota_tenants = frozenset()  # The store is shown no intent that it could withhold.
        self.is_leased = False
        self.events: list[e.Event] = []
        self.payloads: dict[Ref, Payload] = {}

    def offer(self, key: RunKey, payloads: tuple[Payload, ...]) -> None:
        self.payloads.update((payload.ref, payload) for payload in payloads)

    def happened(self, fold: Fold, event: e.Event, at_us: int) -> None:
        self.events.append(event)

    def of(self, kind: type[E]) -> Iterator[E]:
        return (event for event in self.events if isinstance(event, kind))


class Trial(OwnedRun):
    def __init__(
        self,
        message: m.TryUpgrade,
        outbox: Outbox,
        settings: Settings,
        slots: StepSlots,
        check_ids: Iterator[int],
        on_pause: Callable[[RunKey], object],
    ) -> None:
        tenant, own_id = message.key
        fold = fold_run(tenant, own_id.partition(CHILD_MARK)[0], message.events)
        fold.key = message.key
        self.draft = _Draft(outbox)
        log = RunLog(fold, self.draft, settings.now_us())
        super().__init__(log, slots, check_ids, None, on_pause, settings.divergence_seconds)
        self.message, self.withheld = message, message.withheld
        self.has_quotas = tenant in outbox.quota_tenants
        self.unpaid: e.Call | None = None
        """A paid read that wasn't sent, since the store sees no intent of a trial in time."""
        self.owed: list[e.CallState] = []
        self.children_asked: dict[str, Program] = {}
        self.objection: e.Stop | None = None
        """Why a step's pass ended as it did, which may explain a call that was left out."""
        self._changes_something = False

    def start(self) -> None:
        message, fold = self.message, self.fold
        self.draft.offer(fold.key, message.payloads)
        self._recover()
        self._status, self._due_us = fold.status, fold.due_us
        self.owed = owed_calls(fold)
        self._changes_something = any(  # An open judge is freed of its recorded replies.
            is_paid_for(state) and state.opened > fold.upgrades.at
            for path, step in fold.steps.items()
            if step.started.judge and not step.finished
            for state in fold.calls_under(path)
        )
        self._changes_something |= has_new_old_writes(fold)
        # Code that was rolled back changes nothing, but the run that it stopped can go on.
        self._changes_something |= bool(
            fold.divergence and fold.divergence.code == "resume.diverged"
        )
        if refusal := self.take_plan(ROOT, message.admission):
            return message.reply.send(m.Tried(refusal))
        backend = loop.backend()
        self.log.emit(e.RunResumed(None if backend == fold.started.backend else backend))
        run = ActiveRun(
            log=self.log,
            fold=fold,
            slots=self._slots,
            check_ids=self._check_ids,
            executing={},
            source=None,
            drift=(),
            simulators=MappingProxyType({}),
            divergence_seconds=self._divergence_seconds,
            # The code's own timeouts fire again, so it may need as long as the run did.
            trial_deadline=Deadline(self.draft.clock() + TRIAL_SECONDS + fold.active_us / 10**6),
        )
        self.scheduler = _TrialScheduler(run, self._on_idle, self)
        self.scheduler.open(ROOT, message.program, message.context)

    def take_plan(self, path: str, admission: e.Admission) -> e.Stop | None:
        """Move the flow at `path` to the plan of `admission`, or say why it can't be."""
        fold, message = self.fold, self.message
        had = fold.admission_of(path)
        old, new = (read_plan(self.draft.payloads[each.plan].data) for each in (had, admission))
        differs = had.fingerprint != admission.fingerprint or bool(plan_changes(old, new))
        if not differs and path != ROOT:
            return None
        self._changes_something |= differs
        budget = None if Guarantee.BUDGETS in fold.started.drops else admission.budget
        admission = evolve(
            admission, inputs=had.inputs, inputs_digest=had.inputs_digest, budget=budget
        )
        event = e.FlowUpgraded(path, admission, message.by, None if path else message.origin)
        if fold.flows[path].status is None:
            change = PlanChange(fold, path, old.manifest, new.manifest)
            if problem := next(change.problems(), None):
                return _refusal(problem)
            event = evolve(
                event,
                rechecks=change.rechecks(),
                budgets=tuple(change.budgets()),
                moved=tuple(change.moved()),
                gained=tuple(change.gained()),
            )
        else:
            ended_under = read_plan(self.draft.payloads[fold.flows[path].admission.plan].data)
            change = PlanChange(fold, path, ended_under.manifest, new.manifest)
            if problem := next(change.problems_once_ended(), None):
                return _refusal(problem)
        self.log.emit(event)
        return None

    def fetch(self, request: sm.Fetch, tasks: loop.TaskGroup) -> sm.Fetch:
        """What to ask the store for in its place, since it lacks the trial's own payloads."""
        drafted = self.draft.payloads
        own = {ref: drafted[ref].data for ref in request.refs if ref in drafted}
        rest: Reply[Mapping[Ref, bytes]] = Reply()

        async def answer() -> None:
            try:
                request.reply.send(MappingProxyType({**await rest.wait(), **own}))
            except Refusal as refusal:
                request.reply.fail(refusal)

        tasks.start_soon(answer)
        return evolve(request, refs=request.refs.difference(own), reply=rest)

    def _on_idle(self, decidable: bool) -> None:
        assert self.scheduler is not None
        self._idle_schedulers += (self.scheduler,)
        stop, self.scheduler = self.scheduler.interruption, None
        if self._closing:
            stop = e.Stop(Status.INTERRUPTED, "runtime.closed", "The runtime closed meanwhile")
        tried = m.Tried(stop) if stop else self._verdict()
        payloads, children = tuple(self.draft.payloads.values()), tuple(self.children_asked.items())
        self.message.reply.send(evolve(tried, payloads=payloads, children=children))
        self._on_pause(self.fold.key)

    def _verdict(self) -> m.Tried:
        fold, matched = self.fold, list(self.draft.of(e.CallsMatched))
        asked = {*self.children_asked, *(key for event in matched for key in event.asked)}
        if unused := first_unused(fold, self.owed, asked):
            call, why = unused.call, self.objection
            summary = (
                f"In step {step_name(call.step)!r}, the new code doesn't get to the recorded call "
                f"to {call.tool} ({call.id[:8]})"
            )
            if self.unpaid is not None:
                summary += (
                    f" without a paid call to {self.unpaid.tool}, which no quota could stop or "
                    "count in a trial"
                )
            if why is not None and within(call.step, why.step or ROOT):
                return m.Tried(evolve(why, code="upgrade.refused", summary=summary))
            return m.Tried(_refusal(summary))
        outdated = [request for request in fold.pending() if self._is_outdated(request, asked)]
        if not (self._changes_something or outdated or any(event.pairs for event in matched)):
            return m.Tried(None)
        for request in outdated:
            self.log.withdraw(request.id, Withdrawal.GIVEN_UP)
        is_ready = outdated or self._status is Status.INTERRUPTED or not fold.pending()
        due_us = self.log.now_us() if is_ready else self._due_us
        self.log.emit(e.RunPaused(self._status, due_us=due_us))
        return m.Tried(None, tuple(self.draft.events))

    def _is_outdated(self, request: e.RequestOpened, asked: set[str]) -> bool:
        """Whether it asks what the new code or plan no longer does."""
        if request.call is not None:
            is_wait = request.call.effect is Effect.WAIT and is_open(self.fold, request.call.step)
            around = (self.fold.calls[outer].call for outer in enclosing_calls(request.call.path))
            was_tried = all(call.effect is Effect.READ for call in around)
            return is_wait and was_tried and request.call.id not in asked
        if request.request_kind is RequestKind.BUDGET:
            return any(request.account in dict(u.budgets) for u in self.draft.of(e.FlowUpgraded))
        upgrades = self.draft.of(e.FlowUpgraded)
        return any(u.flow == request.account and request.rule in u.rechecks for u in upgrades)


def _refusal(summary: str) -> e.Stop:
    return e.Stop(Status.INTERRUPTED, "upgrade.refused", summary)


class _TrialScheduler(Scheduler):
    """Runs the open steps once, and any that they now depend on. Checks are left to a resume."""

    def __init__(self, run: ActiveRun, on_idle: Callable[[bool], None], trial: Trial) -> None:
        super().__init__(run, on_idle)
        inherited = InheritedCalls(run.fold, None)
        self.trial = trial
        self.needed: set[str] = set()
        """The steps whose outputs others wait for. Only these are let finish."""
        self.gate = _TrialGate(run, self, inherited)
        self.steps = _TrialSteps(run, self, inherited, self.checks)

    @property
    def children(self) -> Children:
        return _TrialChildren(self.run, self)

    def graph_for(self, path: str, program: Program) -> Graph:
        graph, steps = graph_of(program.plan, gated=False, checked=False), self.fold.steps
        wanted = set()
        for node in reversed(program.plan.order):
            own = join(path, node.id)
            is_finished = own in steps and steps[own].finished is not None
            if not is_finished and (own in steps or own in self.needed):
                wanted.add(node.id)
                self.needed.update(join(path, name) for name in node.parents)
        works = {w.spec.id: w for w in graph.prerequisites if isinstance(w, StepWork)}
        needs: dict[Work, list[Work]] = {
            works[node.id]: [works[name] for name in node.parents if name in wanted]
            for node in program.plan.order
            if node.id in wanted
        }
        return Graph.of(needs)

    def stop(self, flow: str, stop: e.Stop) -> None:
        summary = f"The new code would stop the run: {stop.summary}"
        self.interrupt(evolve(stop, code="upgrade.refused", summary=summary))

    def exhaust(self, shortfall: Shortfall) -> None:
        """What doesn't fit isn't sent. A resume finds that again, and acts on it."""

    def close_wait(self, by: ActivePass, closed: m.WaitClosed) -> None:
        """No wait is decided in a trial."""

    def out_of_time(self, deadline: Deadline) -> bool:
        return True

    def close_if_idle(self, frame: FlowFrame) -> None:
        if frame.busy or frame.closed:
            return
        frame.closed = True
        if frame.caller is None:
            self._on_idle(False)
        else:
            self.children.leave(frame, m.Parked())


class _TrialGate(CallGate):
    _control: _TrialScheduler

    def propose(self, by: ActivePass | None, message: m.Proposal) -> None:
        """The executors hold back all but reads. A read that needs a person is held here."""
        if isinstance(message, m.RefuseCall) or (
            isinstance(message, m.ProposeCall)
            and (message.needs or message.call.effect is not Effect.READ)
        ):
            by = None
        super().propose(by, message)

    def _reserve(self, proposal: _Proposal, message: m.ProposeCall) -> None:
        trial = self._control.trial
        is_paid = message.reserve != NO_COST or self._tool(proposal).spec.is_paid
        if trial.has_quotas and is_paid:
            trial.unpaid = message.call
            return message.reply.send(m.Parked())
        return super()._reserve(proposal, message)


class _TrialSteps(Steps):
    _control: _TrialScheduler

    def _policy(self, step: str, attempt: int) -> MatchPolicy:
        scheduler, fold = self._control, self._fold
        calls = [state.call for state in scheduler.trial.owed]
        calls += (request.call for request in fold.pending() if request.call)
        keys = {
            key
            for call in calls
            if within(call.step, step)
            for key in (call.id, *enclosing_calls(call.path), *lineage(call.step))
        }
        owed = None if step in scheduler.needed else frozenset(keys)
        return evolve(super()._policy(step, attempt), trial=True, owed=owed)

    def _shortfall(self, frame: FlowFrame, step: str, first: Mapping[str, int]) -> Shortfall | None:
        return None if step in self._fold.steps else super()._shortfall(frame, step, first)

    def ended(self, message: m.PassEnded) -> None:
        ending, step = message.ending, message.token.step
        if isinstance(ending, m.Raised):
            self._control.trial.objection = ending.stop
        finishes = isinstance(ending, m.Returned) and step in self._control.needed
        if not (finishes or isinstance(ending, m.Diverged)):
            ending = m.Suspended()
        super().ended(m.PassEnded(message.token, ending))

    def _suspend(
        self,
        ended: ActivePass,
        unmatched: e.Call | None = None,
        doubt: str | None = None,
        *,
        asks: bool = True,
    ) -> None:
        super()._suspend(ended, asks=False)


class _TrialChildren(Children):
    _control: _TrialScheduler

    def start(self, message: m.RunChild) -> None:
        """Only a child that is on record is gone into, since a new one has nothing to match."""
        trial, recorded = self._control.trial, self._fold.flows.get(message.path)
        caller = self._run.passes.get(message.token)
        if recorded is None or caller is None:
            return message.reply.send(m.Parked())
        trial.children_asked[message.path] = message.program
        if refusal := trial.take_plan(message.path, message.admission):
            self._control.interrupt(refusal)
        if refusal or (recorded.status and self._is_retried(message.path, recorded, caller)):
            return message.reply.send(m.Parked())
        super().start(message)

"""The one fold over a run's events. Live runs, resume, replay and readers all use it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

from attrs import evolve

from affidavit.contracts.budgets import NO_COST
from affidavit.contracts.names import (
    CALL_SEGMENT,
    JUDGE_SEGMENT,
    RECONCILE_SEGMENT,
    ROOT,
    join,
    last_segment,
    lineage,
    parent,
    within,
)
from affidavit.contracts.plans.determinism import PREFIX
from affidavit.contracts.record import calls, transitions
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import NO_ORDER, GrowingOrder, Order
from affidavit.contracts.record.events import CallState
from affidavit.contracts.record.ledger import Account, amounts_of, dollars
from affidavit.contracts.record.state import (
    Claim,
    FlowState,
    Product,
    Record,
    RequestState,
    StepState,
    is_unknown_write,
)
from affidavit.contracts.record.transitions import IllegalEvent
from affidavit.contracts.record.undos import (
    FORKED,
    NO_UNDOS,
    Undos,
    is_undoing,
    undoes_all,
    write_of,
)
from affidavit.contracts.record.upgrades import NO_UPGRADES
from affidavit.contracts.vocabulary import (
    CallStatus,
    KeyState,
    Mode,
    RequestKind,
    Status,
    StepStatus,
    TurnKind,
    Visibility,
    Withdrawal,
)

T = TypeVar("T")

# A start is charged for the event that will end it too, so that an end can always be recorded.
NEW_STEP = {"steps": 1}
ATTEMPT = {"events": 2}
DISPATCH = {"calls": 1, "events": 2}
WAIT = {"events": 2}
_ESTIMATE = {"estimates": 1}
_EMPTY: Any = MappingProxyType({})
"""Stands for each dict that most runs never add to, until the rule that does makes one."""
# Python 3.11 is slow to find an enum's member, and these are needed for nearly every event.
_RUNNING, _SENT = Status.RUNNING, CallStatus.SENT
_STEP_RUNNING, _STEP_FINISHED = StepStatus.RUNNING, StepStatus.FINISHED


def need_of(event: e.StepFinished | e.ArtifactMade | e.EvidenceGiven) -> dict[str, int]:
    """What a step's output, an artifact or a piece of evidence counts for in a budget."""
    match event:
        case e.StepFinished():
            return {"artifacts": 1, "artifact_bytes": event.size}
        case e.ArtifactMade():
            return {"artifacts": 1, "artifact_bytes": event.size, "events": 1}
    return {"evidence": 1, "events": 1}


class Fold:
    """A run's state so far. `apply` takes the next event, and `freeze` gives a `Record` of it."""

    __slots__ = (
        "_about",
        "_asked",
        "_calls_of",
        "_changed_under",
        "_draw_counts",
        "_entered",
        "_first_asked",
        "_inner",
        "_inside",
        "_orders",
        "_overtaken",
        "_products_of",
        "_requests_of",
        "_undecided",
        "_waits",
        "_workers_of",
        "accounts",
        "active_us",
        "at_us",
        "calls",
        "claims",
        "divergence",
        "draws",
        "due_us",
        "experiment",
        "failed_items",
        "finalized",
        "findings",
        "flows",
        "idle",
        "inherited",
        "judged",
        "key",
        "let_go",
        "noted",
        "products",
        "requests",
        "reusers",
        "run_id",
        "sealed",
        "secrets",
        "seq",
        "signals",
        "started",
        "status",
        "steps",
        "tenant",
        "unclosed",
        "undos",
        "unknown_writes",
        "unreceived",
        "upgrades",
        "warnings",
    )  # fmt: skip

    def __init__(self, tenant: str, run_id: str, started: e.RunStarted, at_us: int) -> None:
        self.tenant = tenant
        self.run_id = run_id
        self.key = tenant, run_id
        self.started = started
        self.status: Status = _RUNNING
        self.seq = 1
        self.at_us = at_us
        self.active_us = 0
        self.finalized: e.RunFinalized | None = None
        self.sealed: e.RunSealed | None = None
        self.divergence: e.Stop | None = None
        self.flows = {ROOT: FlowState(started.flow, at_us)}
        self.steps: dict[str, StepState] = {}
        self.calls: dict[str, CallState] = {}
        self.unknown_writes: dict[str, CallState] = {}
        self.inherited: dict[str, e.CallInherited] = {}
        self.draws: dict[str, list[e.Drawn]] = _EMPTY
        self.findings: dict[str, list[e.Found]] = {}
        self._about: dict[tuple[str, str], list[e.Found]] = {}
        self.products: dict[str, Product] = _EMPTY
        self.noted: dict[e.Event, None] = {}
        self.warnings: list[e.Warned] = []
        self.experiment: str | None = None
        self.secrets: list[str] = []
        self.judged: e.Judged | None = None
        self.upgrades = NO_UPGRADES
        self.undos: Undos | None = None
        self._draw_counts: dict[tuple[str, str], int] = _EMPTY
        self.requests: dict[str, RequestState] = _EMPTY
        self.accounts = {ROOT: Account(ROOT, None, started.flow.budget)}
        self.accounts[ROOT].active_since = 0
        self._inner: dict[str, list[Account]] = {}
        """By an account's path, those directly under it."""
        self.idle = False
        """Its last event says that it only waits for a write to settle."""
        self.failed_items: dict[str, int] = _EMPTY
        self._orders: dict[str, GrowingOrder] = _EMPTY
        self._entered: dict[str, int] = {}
        self._first_asked: dict[str, int] = _EMPTY
        self._inside: dict[str, list[str]] = _EMPTY
        """By a call's id, the ids of the calls and the paths of the child flows under it."""
        self._calls_of: dict[str, list[str]] = {}
        self._products_of: dict[str, dict[str, None]] = _EMPTY
        self._requests_of: dict[str, list[str]] = _EMPTY
        self._workers_of: dict[str, list[e.WorkerUsed]] = _EMPTY
        """These four go by account, so that freezing a child flow reads only what is its own."""
        self._changed_under: dict[str, set[str]] = _EMPTY
        self._asked: dict[tuple[RequestKind, str], str] = _EMPTY
        self._waits: dict[str, str] = _EMPTY
        """By a call's id, that of the latest request for which it waits within its pass."""
        self._overtaken: dict[str, str] = _EMPTY
        self.unclosed: dict[str, int] = _EMPTY
        """When each request was opened that no event has answered or withdrawn."""
        self.signals: dict[str, e.SignalSent] = _EMPTY
        self.unreceived: dict[str, dict[str, e.SignalSent]] = _EMPTY
        """By name and then by id, in the order sent."""
        self.due_us: int | None = None
        self.claims: dict[str, dict[str, Claim]] = _EMPTY
        """By a call's id, and then by key."""
        self.let_go: dict[str, dict[str, e.KeyClaimed]] = _EMPTY
        """Likewise, the claims that ended because their write was said not to have happened."""
        self.reusers: dict[str, set[str]] = _EMPTY
        """By key, the steps that were given its write's result."""
        self._undecided: dict[str, CallState] = _EMPTY
        """Each call whose last event is an intent that wasn't its first, as it was before that."""

    def apply(self, event: e.Event, at_us: int) -> None:
        transitions.check_run(self.status, event)
        # A pause may be written long after a crash, and that downtime is free.
        kind = type(event)
        if self.status is _RUNNING and kind is not e.RunPaused and not self.idle:
            passed_us = at_us - self.at_us - (event.waited_us if type(event) is e.RunStalled else 0)
            if passed_us > 0:
                self.active_us += passed_us
        self.at_us, self.idle = at_us, kind is e.RunIdle
        self.seq += 1
        _RULES.get(kind, Fold._apply_other)(self, event)

    def _apply_other(self, event: e.Event) -> None:
        match event:
            case e.CallDenied():
                before = self.calls.get(event.call.id)
                transitions.check_call(before.status if before else None, event)
                before = before or self._unsent(event.call)
                self._put(calls.denied(before, event.guard, event.reason, self.seq, self.at_us))
            case e.CallRefused():
                before = self.calls.get(event.call.id)
                transitions.check_call(before.status if before else None, event)
                before, step = before or self._unsent(event.call), self.steps[event.call.step]
                self._put(
                    calls.refused(before, event.error, step.started.attempt, self.seq, self.at_us)
                )
            case e.KeyClaimed():
                self.claims = self.claims or {}
                key_state = KeyState.ASKED if event.needs_approval else KeyState.HELD
                claims = self.claims.setdefault(event.call, {})
                claims[event.key] = Claim(event, self.seq, key_state)
            case e.KeyChanged():
                self._change_key(event)
            case e.CallWithheld():
                self._take_back(event)
            case e.RunTaken():
                for state in self.unknown_writes_under(ROOT):
                    if calls.may_yet_land(state):
                        self._put(evolve(state, taken_us=self.at_us))
            case e.CallsOrdered():
                self._orders = self._orders or {}
                self._first_asked = self._first_asked or {}
                self._orders.setdefault(event.path, GrowingOrder()).apply(event)
                for turn in event.turns:
                    if turn.kind is TurnKind.ASK and turn.key not in self.calls:
                        self._first_asked.setdefault(turn.key, self.seq)
                    elif turn.key in self._waits and turn.kind is TurnKind.ANSWER:
                        self._put(evolve(self.calls[turn.key], held=False))
            case e.MapFailed():
                self.failed_items = self.failed_items or {}
                for item in event.items:
                    self.failed_items.setdefault(item, self.seq)
            case e.CallGivenUp() if event.id in self.calls:
                self._put(evolve(self.calls[event.id], given_up=True))
            case e.CallLeft():
                unsent = evolve(self._unsent(event.call), status=CallStatus.VOID)
                before = self.calls.get(event.call.id, unsent)
                self._put(evolve(before, left=True, waited_us=event.waited_us))
            case e.CallReused():
                self._reuse(event)
            case e.CallInherited():
                self.inherited[event.state.call.id] = event
                if event.state.to_undo is not None:
                    self.undos = self.undos or Undos(self.started.mode)
                    self.undos.inherit(event.state)
            case e.Drawn():
                self._draw(event)
            case e.ArtifactMade() | e.EvidenceGiven():
                self.products, self._products_of = self.products or {}, self._products_of or {}
                self._products_of.setdefault(event.step, {})[event.path] = None
                self.products[event.path] = Product(event, self.seq, self.at_us)
                self.accounts[event.step].charge(need_of(event))
            case (
                e.Warned()
                | e.Unread()
                | e.Cited()
                | e.SecretUsed()
                | e.WorkerUsed()
                | e.SessionRead()
                | e.CallPaired()
                | e.Samples()
                | e.ExperimentDefined()
                | e.CallUnanswered()
            ) if event not in self.noted:
                self._note(event)
            case e.Judged():
                self.judged = event
            case e.RequestOpened():
                self._open_request(event)
            case e.RequestAnswered():
                self._answer(event)
            case e.RequestWithdrawn():
                self._withdraw(event)
            case e.SignalSent():
                self._keep_signal(event)
            case e.FlowUpgraded():
                self._upgrade(event)
            case e.CallsMatched() if event.pairs:
                self.upgrades = self.upgrades.with_pairs(event)
            case e.ChildStarted():
                self._start_child(event)
            case e.ChildEnded():
                self._end_flow(event.flow, event.status, event.stop)
            case e.FlowStopped():
                if (flow := self.flows[event.flow]).stop is None:
                    self.flows[event.flow] = evolve(flow, stop=event.stop, stopped_by=event.by)
                if self.undos is not None and event.stop.code == FORKED:
                    self.undos.handed_over = True
            case e.RunPaused():
                self._pause(event)
            case e.RunResumed():
                self.status, self.divergence, self.due_us = Status.RUNNING, None, None
                self.accounts[ROOT].active_since = self.active_us

    def _note(self, event: e.Event) -> None:
        """For an event that adds nothing if it comes again."""
        self.noted[event] = None
        match event:
            case e.Warned():
                self.warnings.append(event)
            case e.SecretUsed():
                self.secrets.append(event.name)
            case e.WorkerUsed():
                self._workers_of = self._workers_of or {}
                self._workers_of.setdefault(event.step, []).append(event)
            case e.Samples():
                self.experiment = event.experiment
            case e.CallUnanswered() if event.call.id not in self.calls:
                self._put(evolve(self._unsent(event.call), status=CallStatus.VOID))

    def accounts_under(self, path: str) -> list[Account]:
        """That of a step or flow, and all beneath it, each ahead of its own."""
        accounts = [self.accounts[path]]
        for inner in self._inner.get(path, ()):
            if inner.path in self._inner:
                accounts += self.accounts_under(inner.path)
            else:
                accounts.append(inner)
        return accounts

    def calls_under(self, path: str) -> Iterator[CallState]:
        """The calls of a step or flow, with those of all the child flows beneath it."""
        for account in self.accounts_under(path):
            for call_id in self._calls_of.get(account.path, ()):
                yield self.calls[call_id]

    def findings_about(self, flow: str, subject: str) -> Sequence[e.Found]:
        """A check's findings go by its name, and any others by their first target."""
        return self._about.get((flow, subject), ())

    def take_changed_calls(self, step: str) -> set[str]:
        """The ids of the calls under a step that have changed since this was last asked of it."""
        changed = self._changed_under.get(step, set())
        self._changed_under = self._changed_under or {}
        self._changed_under[step] = set()
        return changed

    def inside(self, call: str) -> tuple[list[CallState], list[tuple[str, int]]]:
        """The calls that a call's tool made, and its child flows with the `seq` of their starts."""
        keys = self._inside.get(call, ())
        children = [(path, self.flows[path].opened) for path in keys if path in self.flows]
        return [self.calls[key] for key in keys if key in self.calls], children

    def order(self, path: str) -> Order:
        return self._orders[path].freeze() if path in self._orders else NO_ORDER

    def children_under(self, step: str) -> tuple[tuple[str, int], ...]:
        """The child flows beneath a step, each with the sequence number of its start."""
        paths = (account.path for account in self.accounts_under(step))
        return tuple((path, self.flows[path].opened) for path in paths if path in self.flows)

    def admission_of(self, flow: str) -> e.Admission:
        """The plan that a flow's code must have. A child may have ended under an older one."""
        upgrades = self.upgrades.of(flow)
        return upgrades[-1].admission if upgrades else self.flows[flow].admission

    def visibility_of(self, states: Iterable[CallState]) -> Visibility:
        """That of the most hidden step among those that made the calls."""
        steps = {state.call.step for state in states}
        return Visibility.narrowest(*(self.steps[step].started.visibility for step in steps))

    def steps_of(self, flow: str) -> dict[str, StepState]:
        """A flow's own steps, by id."""
        steps = (self.steps[account.path] for account in self._inner.get(flow, ()))
        return {last_segment(s.started.step): s for s in steps if s.started.gives_output}

    def pending(self) -> tuple[e.RequestOpened, ...]:
        return self.pending_among(self.unclosed)

    def pending_among(self, unclosed: Collection[str]) -> tuple[e.RequestOpened, ...]:
        """Those whose answers still matter. An unknown outcome or an undo outlives a stop."""
        if not unclosed:
            return ()
        return tuple(
            state.request
            for state in map(self.requests.__getitem__, unclosed)
            if state.withdrawn is None
            and (
                state.request.request_kind is RequestKind.UNKNOWN_OUTCOME
                or not any(map(self.is_over, _owners(state.request.step or ROOT)))
            )
        )

    def unclosed_under(self, path: str) -> list[str]:
        """The ids of the unclosed requests of a step or flow, and of all beneath it."""
        accounts = (account.path for account in self.accounts_under(path))
        return [i for i in self._requests_under(path, accounts) if i in self.unclosed]

    def is_over(self, path: str) -> bool:
        """Whether it is a flow that was stopped or has ended, or a step that has its outcome."""
        if flow := self.flows.get(path):
            return flow.stop is not None or flow.status is not None
        step = self.steps.get(path)
        return step is not None and step.status in (_STEP_FINISHED, StepStatus.FAILED)

    def overtaken_by(self, call: str) -> list[str]:
        """The unclosed requests about a call that has got on without their answers."""
        ids = [self._overtaken.get(call)]
        if self.calls[call].status is not CallStatus.REQUESTED:
            ids.append(self._waits.get(call))
        return [request for request in ids if request and request in self.unclosed]

    def request_for(self, call: str) -> RequestState | None:
        """The approval, question, signal or time that a call waits for, or last did."""
        return self.requests[self._waits[call]] if call in self._waits else None

    def is_asked(self, kind: RequestKind, subject: str) -> bool:
        """Whether such a request is unanswered. Its subject is a call's id, or a budget."""
        return (kind, subject) in self._asked

    def unknown_writes_under(self, path: str) -> list[CallState]:
        return [state for state in self.unknown_writes.values() if within(state.call.step, path)]

    def totals(self) -> e.Totals:
        spent, started = self.accounts[ROOT].spent, self.started
        usd = dollars(spent.get("usd", 0))
        return e.Totals(started.flow.name, started.mode, spent.get("tokens", 0), usd)

    def freeze(self, flow: str = ROOT) -> Record:
        accounts = {account.path: account for account in self.accounts_under(flow)}
        draws, products, requests = self.draws, self.products, self._requests_under(flow, accounts)
        if flow and products:
            products = {p: products[p] for p in _listed_under(self._products_of, accounts)}
        opened_us = {i: self.unclosed[i] for i in requests if i in self.unclosed}
        return Record(
            tenant=self.tenant,
            run_id=self.run_id,
            started=self.started,
            status=self.status,
            sealed=self.sealed,
            divergence=self.divergence,
            warnings=tuple(self.warnings),
            workers=tuple(_listed_under(self._workers_of, accounts)),
            problems=self.finalized.problems if self.finalized else (),
            judged=self.judged,
            upgrades=self.upgrades,
            at_us=self.at_us,
            experiment=self.experiment,
            undos=NO_UNDOS if flow or self.undos is None else self.undos.freeze(),
            secrets=tuple(self.secrets),
            flows=MappingProxyType({p: self.flows[p] for p in accounts if p in self.flows}),
            steps=MappingProxyType({p: self.steps[p] for p in accounts if p in self.steps}),
            calls=MappingProxyType(
                {i: self.calls[i] for p in accounts for i in self._calls_of.get(p, ())}
            ),
            inherited=MappingProxyType({} if flow else dict(self.inherited)),
            orders=MappingProxyType({} if flow else {p: self.order(p) for p in self._orders}),
            failed_items=MappingProxyType({} if flow else dict(self.failed_items)),
            draws=MappingProxyType(
                {p: tuple(draws[p]) for p in (accounts if flow else draws) if p in draws}
            ),
            findings=MappingProxyType(
                {p: tuple(self.findings[p]) for p in accounts if p in self.findings}
            ),
            products=MappingProxyType(dict(products)),
            requests=tuple(requests.values()),
            opened_us=MappingProxyType(opened_us),
            signals=() if flow else tuple(self.signals.values()),
            due_us=None if flow or self.sealed else self.due_us,
            pending=self.pending_among(opened_us),
            spent=MappingProxyType(
                {p: account.statement(self.active_us) for p, account in accounts.items()}
            ),
            budgets=MappingProxyType({p: account.budget for p, account in accounts.items()}),
        )

    def _requests_under(self, path: str, accounts: Iterable[str]) -> dict[str, RequestState]:
        """In the order in which they were opened."""
        if not (path and self.requests):
            return self.requests
        ids = _listed_under(self._requests_of, accounts)
        return {i: self.requests[i] for i in sorted(ids, key=lambda i: self.requests[i].opened)}

    def _open_account(self, path: str, under: str, event: e.StepStarted | e.Admission) -> Account:
        account = self.accounts[path] = Account(path, self.accounts[under], event.budget)
        self._inner.setdefault(under, []).append(account)
        return account

    def _stop_clocks(self, path: str) -> None:
        for account in self.accounts_under(path):
            account.stop_clock(self.active_us)

    def _start_step(self, event: e.StepStarted) -> None:
        path, before = event.step, self.steps.get(event.step)
        transitions.check_step(before.status if before else None, event)
        self._entered[path] = self.seq
        flow = self.accounts[parent(path)]
        if before is None:
            account = self._open_account(path, flow.path, event)
            if event.undoes and self.undos is not None:
                self.undos.begin(event.undoes)
            elif event.gives_output:
                flow.charge(NEW_STEP)
            self.steps[path] = StepState(event, _STEP_RUNNING, self.at_us, self.seq)
        else:
            account = self.accounts[path]
            opened = self.seq if self._has_new_source(event, before) else before.opened
            self.steps[path] = before._replace(started=event, status=_STEP_RUNNING, opened=opened)
            if before.stray and not self.started.mode.reruns:  # It may now follow its record.
                self.steps[path] = self.steps[path]._replace(stray=None)
            if event.attempt > before.started.attempt:
                for call_id in self._calls_of.get(path, ()):
                    self.calls[call_id] = calls.for_next_attempt(self.calls[call_id])
        if before is None or before.status is StepStatus.RETRYING:
            account.charge(ATTEMPT)
        account.active_since = self.active_us
        if flow.active_since is None:
            flow.active_since = self.active_us

    def _has_new_source(self, event: e.StepStarted, before: StepState) -> bool:
        """Whether an upgrade has made it depend on a step that finished after it first began."""
        sources = (self.steps.get(join(parent(event.step), name)) for name in event.sources)
        was_upgraded = self.upgrades.at > before.opened
        return was_upgraded and any(step and step.closed > before.opened for step in sources)

    def _end_step(self, event: e.StepFinished | e.StepFailed | e.StepSuspended) -> StepState:
        """Stop the step's clocks, and give its state as it was."""
        before = self.steps.get(event.step)
        transitions.check_step(before.status if before else None, event)
        assert before is not None
        self._stop_clocks(event.step)
        return before

    def _finish_step(self, event: e.StepFinished) -> None:
        before = self._end_step(event)
        self.steps[event.step] = StepState(
            before.started,
            _STEP_FINISHED,
            before.started_us,
            before.opened,
            self.seq,
            self.at_us,
            event,
            before.error,
        )
        if before.started.gives_output:
            self.accounts[event.step].charge(need_of(event))

    def _fail_step(self, event: e.StepFailed) -> None:
        status = StepStatus.FAILED if event.final else StepStatus.RETRYING
        self.steps[event.step] = self._end_step(event)._replace(
            status=status, error=event.error, closed=self.seq, timed_out=event.timed_out
        )
        if self.undos is not None and self.steps[event.step].started.undoes:
            self.undos.release(write_of(event.step))

    def _suspend_step(self, event: e.StepSuspended) -> None:
        self.steps[event.step] = self._end_step(event)._replace(
            status=StepStatus.SUSPENDED, stray=event.stray, doubt=event.doubt
        )
        # A child flow that waits is not active, even while the step that ran it goes on.
        flow = parent(event.step)
        if flow != ROOT and all(step.active_since is None for step in self._inner[flow]):
            self._stop_clocks(flow)

    def _draw(self, event: e.Drawn) -> None:
        self.draws = self.draws or {}
        self._draw_counts = self._draw_counts or {}
        self.draws.setdefault(event.step, []).append(event)
        source, uses = "clock", 1
        if event.value is None:
            key = event.path, event.source
            source, uses = "random", event.index + 1 - self._draw_counts.get(key, 0)
            self._draw_counts[key] = event.index + 1
        if account := self.accounts.get(event.step):
            account.charge({"events": 1, PREFIX + source: uses})

    def _put(self, state: CallState) -> None:
        call = state.call
        if call.id not in self.calls:
            self._calls_of.setdefault(call.step, []).append(call.id)
            self._note_inside(call.path, call.id)
            if call.id in self._first_asked:
                state = evolve(state, asked=self._first_asked.pop(call.id))
            if source := calls.entropy_source(call):
                self.accounts[call.step].charge({PREFIX + source: 1})
        if (call.undo or self.undos) and state.status is CallStatus.RETURNED:
            self._note_for_undos(state)
        self.calls[call.id] = state
        if self._changed_under:
            account: Account | None = self.accounts[call.step]
            while account is not None:
                if account.path in self._changed_under:
                    self._changed_under[account.path].add(call.id)
                account = account.parent
        if is_unknown_write(state) and self.started.mode is not Mode.OBSERVE:
            self.unknown_writes[call.id] = state
        elif self.unknown_writes.pop(call.id, None) and self.is_asked(
            RequestKind.UNKNOWN_OUTCOME, call.id
        ):
            asked = self._asked.pop((RequestKind.UNKNOWN_OUTCOME, call.id))
            self.requests[asked] = evolve(self.requests[asked], withdrawn=Withdrawal.OVERTAKEN)
            self._overtaken = self._overtaken or {}
            self._overtaken[call.id] = asked

    def _note_for_undos(self, state: CallState) -> None:
        before, undos = self.calls.get(state.call.id), self.undos or Undos(self.started.mode)
        if before is None or before.status is not CallStatus.RETURNED:
            self.undos = undos
            if state.call.tool in calls.MARKS:
                undos.mark(state.call, self.calls, self.is_ending)
            undos.returned(state, self.seq)
            self.inherited.pop(state.call.undoes, None)

    def is_ending(self, path: str) -> bool:
        return path in self.flows and undoes_all(self.flows[path].stop)

    def was_ordered(self, undo: e.Call) -> bool:
        """Whether a person has approved an `undo` request about this very call."""
        return self.undos is not None and undo.id in self.undos.ordered

    def owes_undos(self, flow: str, stop: e.Stop | None) -> bool:
        """Whether it has writes to undo before it can end so. A replay only follows its record."""
        if self.undos is None or self.started.mode is Mode.REPLAY:
            return False
        return self.undos.next_owed(flow, stop) is not None

    def _note_inside(self, path: str, key: str) -> None:
        if CALL_SEGMENT in path and RECONCILE_SEGMENT not in path:
            self._inside = self._inside or {}
            for outer in calls.enclosing_calls(path):
                self._inside.setdefault(outer, []).append(key)

    def _unsent(self, call: e.Call) -> CallState:
        attempt = self.steps[call.step].started.attempt
        return CallState(call, CallStatus.REQUESTED, attempt, self.seq, self.at_us)

    def _send(self, event: e.CallIntent) -> None:
        call, before = event.call, self.calls.get(event.call.id)
        transitions.check_call(before.status if before else None, event)
        if before is not None:
            self._undecided = self._undecided or {}
            self._undecided[call.id] = before
        attempt = self.steps[call.step].started.attempt
        format, entered = self.started.format, self._entered.get(call.step, 0)
        self._put(
            calls.after_intent(
                before, event, attempt, self.seq, self.at_us, format=format, entered=entered
            )
        )
        account = self.accounts[call.step]
        account.charge(DISPATCH if calls.is_tool_call(call) else WAIT)
        account.reserve(amounts_of(event.reserve))

    def _change_key(self, event: e.KeyChanged) -> None:
        claims = self.claims[event.call]
        claim = claims.pop(event.key)
        if event.state not in (KeyState.FREE, KeyState.HAPPENED):
            claims[event.key] = claim._replace(state=event.state)
        elif not claims:
            del self.claims[event.call]
        if (state := self.calls.get(event.call)) and state.status is CallStatus.VOID:
            self.let_go = self.let_go or {}
            self.let_go.setdefault(event.call, {})[event.key] = claim.event
        if event.result is not None:
            self.calls[event.call] = evolve(self.calls[event.call], once_key=event.key)

    def _take_back(self, event: e.CallWithheld) -> None:
        sent = self.calls.get(event.id)
        transitions.check_call(sent.status if sent else None, event)
        assert sent is not None
        before = self._undecided.pop(event.id, None) if self._undecided else None
        self._put(before or evolve(sent, status=CallStatus.VOID, tries=0, cost=NO_COST, lease_us=0))
        account = self.accounts[sent.call.step]
        account.charge(DISPATCH if calls.is_tool_call(sent.call) else WAIT, -1)
        account.reserve(amounts_of(sent.cost), -1)

    def _end_call(self, event: e.CallReceipt | e.CallFailed | e.CallUnknown | e.CallVoid) -> None:
        before = self.calls.get(event.id)
        transitions.check_call(before.status if before else None, event)
        assert before is not None
        if not before.tries and before.status is CallStatus.VOID:
            raise IllegalEvent(f"{event.kind} can't happen to a call that was never sent")
        if self._undecided:
            self._undecided.pop(event.id, None)
        after = calls.after_outcome(before, event, self.seq, self.at_us)
        if self.signals and isinstance(event, e.CallReceipt) and event.signal is not None:
            if not self._use_signal(event.signal):
                raise IllegalEvent(f"signal {event.signal} is not there to be received")
            after = evolve(after, signal=event.signal)
        self._settle(before, after)

    def _keep_signal(self, event: e.SignalSent) -> None:
        if event.id in self.signals:
            raise IllegalEvent(f"signal {event.id} was already sent")
        self.signals, self.unreceived = self.signals or {}, self.unreceived or {}
        self.signals[event.id] = self.unreceived.setdefault(event.name, {})[event.id] = event

    def _use_signal(self, signal: str | None) -> bool:
        sent = self.signals.get(signal or "")
        return sent is not None and self.unreceived[sent.name].pop(sent.id, None) is not None

    def _settle(self, before: CallState, after: CallState) -> None:
        """Put an outcome's cost in place of the reserve, or of the estimate that it corrects."""
        self._put(after)
        account = self.accounts[after.call.step]
        if before.status is _SENT:
            account.reserve(amounts_of(before.cost), -1)
        else:
            _charge(account, before, -1)
        _charge(account, after, 1)

    def _reuse(self, event: e.CallReused) -> None:
        before = self.calls.get(event.state.call.id)
        transitions.check_call(before.status if before else None, event)
        self.inherited.pop(event.state.source or "", None)
        self._use_signal(event.state.signal)
        if event.state.reused_from:
            self.reusers = self.reusers or {}
            self.reusers.setdefault(event.state.once_key, set()).add(event.state.call.step)
        attempt = self.steps[event.state.call.step].started.attempt
        self._put(
            evolve(
                event.state,
                attempt=attempt,
                opened=self.seq,
                closed=self.seq,
                resent=0,
                failed_again=0,
                asked=0,
                cost=NO_COST,
                estimated=False,
            )
        )

    def _open_request(self, event: e.RequestOpened) -> None:
        self.requests = self.requests or {}
        self._asked = self._asked or {}
        self.requests[event.id] = RequestState(event, self.seq)
        self._requests_of = self._requests_of or {}
        self._requests_of.setdefault(event.step or ROOT, []).append(event.id)
        self.unclosed = self.unclosed or {}
        self.unclosed[event.id] = self.at_us
        self._asked[_request_key(event)] = event.id
        if event.call is not None:
            before = self.calls.get(event.call.id)
            if before is None or not (calls.covers(before, event.call) or is_unknown_write(before)):
                unsent = self._unsent(event.call)
                asks_no_one = event.request_kind.waits_for_store
                self._put(evolve(unsent, status=CallStatus.VOID) if asks_no_one else unsent)
            elif before.edited and not (before.tries or event.request_kind.waits_for_store):
                # The edit was refused.
                self._put(evolve(before, approved=False, edited=None))
            if event.repeats is not None:
                self._put(evolve(self.calls[event.call.id], repeats=event.repeats))
            if event.request_kind.is_a_wait:
                self._waits = self._waits or {}
                self._waits[event.call.id] = event.id

    def _withdraw(self, event: e.RequestWithdrawn) -> None:
        if event.id not in self.unclosed:
            raise IllegalEvent(f"request {event.id} is not open")
        del self.unclosed[event.id]
        state = self.requests[event.id]
        self.requests[event.id] = evolve(state, withdrawn=event.why)
        if self._asked.get(key := _request_key(state.request)) == event.id:
            del self._asked[key]
        if event.why is Withdrawal.OVERTAKEN:
            self._come_due()

    def _come_due(self) -> None:
        """The index of open runs must do likewise, at the same events."""
        if self.status is not _RUNNING:
            self.due_us = min(self.at_us, self.due_us or self.at_us)

    def _may_be_raced(self, call: e.Call) -> bool:
        """Whether the step or tool that made it has had calls side by side."""
        roots = (p for p in lineage(call.path) if p == call.step or _is_a_tools(p))
        return next(roots, None) in self._orders and RECONCILE_SEGMENT not in call.path

    def _answer(self, event: e.RequestAnswered) -> None:
        state = self.requests[event.id]
        if state.answer is not None or state.withdrawn is not None:
            raise IllegalEvent(f"request {event.id} was already answered")
        self.requests[event.id] = evolve(state, answer=event, answered_us=self.at_us)
        request = state.request
        del self._asked[_request_key(request)], self.unclosed[event.id]
        self._come_due()
        if request.request_kind is RequestKind.UNDO and self.undos and request.call:
            self.undos.answered(request.call, granted=event.granted)
        if request.call is not None:
            before = self.calls[request.call.id]
            after = calls.after_answer(before, request.request_kind, event, self.seq, self.at_us)
            if request.repeats is not None and not event.granted:
                first = self.calls[request.repeats]
                self._put(calls.denied_repeat(before, first, event.by, self.seq, self.at_us))
            elif request.request_kind is RequestKind.UNKNOWN_OUTCOME:
                self._settle(before, after)
            else:
                # To deny an `undo` request leaves the outcome that its step has already had.
                is_new = after is not before and after.status is not CallStatus.REQUESTED
                is_held = is_new and self._may_be_raced(request.call)
                self._put(evolve(after, held=True) if is_held else after)
        elif event.budget is not None:
            self.accounts[request.account or ROOT].set_budget(event.budget)

    def _start_child(self, event: e.ChildStarted) -> None:
        path, before = event.flow, self.flows.get(event.flow)
        attempt = self.steps[event.step].started.attempt
        if before is None:
            self._open_account(path, event.step, event.admission)
            self._note_inside(path, path)
        if before is None or before.status is not None:
            self.flows[path] = FlowState(
                event.admission, self.at_us, event.step, attempt, opened=self.seq
            )
            for account in self._inner.get(path, ()):
                step = self.steps[account.path]
                if step.status is StepStatus.FAILED:
                    self.steps[account.path] = step._replace(status=StepStatus.RETRYING)
        self.accounts[path].active_since = self.active_us

    def _upgrade(self, event: e.FlowUpgraded) -> None:
        path, flow = event.flow, self.flows[event.flow]
        self.upgrades = self.upgrades.with_event(event, flow.admission, self.seq, self.at_us)
        if flow.status is not None:
            return
        self.flows[path] = evolve(flow, admission=event.admission)
        if path == ROOT:
            self.started = evolve(self.started, flow=event.admission, origin=event.origin)
        for owner, budget in event.budgets:
            self.accounts[owner].set_budget(budget)
        void = {
            found
            for rule in event.rechecks
            for found in self.findings_about(path, rule)
            if found.engine == "check"
        }
        if void:
            self.findings[path] = [found for found in self.findings[path] if found not in void]
            for about in {(path, found.rule) for found in void}:
                self._about[about] = [found for found in self._about[about] if found not in void]
        for key, state in self.requests.items():
            if state.request.account == path and state.request.rule in event.rechecks:
                self.requests[key] = evolve(state, superseded=True)
        # A judge begins a new attempt, unless it has given a finding that still holds.
        rejudged = {join(path, JUDGE_SEGMENT + rule) for rule in event.rechecks}
        for account in self._inner.get(path, ()):
            step = self.steps[account.path]
            if step.started.judge and (account.path in rejudged or not step.finished):
                self.steps[account.path] = step._replace(status=StepStatus.RETRYING, finished=None)

    def _end_flow(self, path: str, status: Status, stop: e.Stop | None) -> None:
        was = self.flows[path]
        self.flows[path] = FlowState(
            was.admission,
            was.started_us,
            was.step,
            was.attempt,
            stop,
            status,
            self.at_us,
            was.opened,
            was.stopped_by,
        )
        self._stop_clocks(path)

    def _pause(self, event: e.RunPaused) -> None:
        if event.status not in (Status.WAITING, Status.INTERRUPTED):
            raise IllegalEvent(f"a run can't pause as {event.status}")
        self.status, self.divergence, self.due_us = event.status, event.stop, event.due_us
        self._stop_clocks(ROOT)
        for path, step in self.steps.items():
            if step.status is StepStatus.RUNNING:
                self.steps[path] = step._replace(status=StepStatus.SUSPENDED)

    def _find(self, event: e.Found) -> None:
        self.findings.setdefault(event.flow, []).append(event)
        subject = event.rule if event.engine == "check" or not event.targets else event.targets[0]
        self._about.setdefault((event.flow, subject), []).append(event)

    def _finalize(self, event: e.RunFinalized) -> None:
        self.finalized = event

    def _seal(self, event: e.RunSealed) -> None:
        if self.finalized is None or not event.status.sealed:
            raise IllegalEvent("a run is sealed only after finalization, with a final status")
        if self.unknown_writes:
            raise IllegalEvent("no run is sealed over a write of unknown outcome")
        if event.totals not in (None, self.totals()):
            raise IllegalEvent("the totals of a sealed run are not those of its events")
        live = self.started.mode is Mode.LIVE
        if event.status is Status.ACCEPTED and (
            not live or self.flows[ROOT].stop or self.finalized.problems
        ):
            raise IllegalEvent("a run that was stopped, incomplete or not live can't be accepted")
        self.status, self.sealed, self.divergence = event.status, event, None
        self._end_flow(ROOT, event.status, event.stop)


_RULES: dict[type, Callable[[Fold, Any], None]] = {
    e.StepStarted: Fold._start_step,
    e.StepFinished: Fold._finish_step,
    e.StepFailed: Fold._fail_step,
    e.StepSuspended: Fold._suspend_step,
    e.CallIntent: Fold._send,
    **dict.fromkeys((e.CallReceipt, e.CallFailed, e.CallUnknown, e.CallVoid), Fold._end_call),
    e.Found: Fold._find,
    e.RunFinalized: Fold._finalize,
    e.RunSealed: Fold._seal,
}
"""For the events of which most runs are made, since `match` tries its cases one by one."""


def _listed_under(index: Mapping[str, Iterable[T]], accounts: Iterable[str]) -> list[T]:
    return [item for path in accounts for item in index.get(path, ())] if index else []


def _owners(step: str) -> Iterable[str]:
    return filter(None, lineage(step)) if is_undoing(step) else lineage(step)


def _request_key(request: e.RequestOpened) -> tuple[RequestKind, str]:
    subject = (
        request.call.id
        if request.call
        else f"{request.account}\n{request.dimension or request.rule}"
    )
    return request.request_kind, subject


def _is_a_tools(path: str) -> bool:
    return last_segment(path).startswith(CALL_SEGMENT)


def _charge(account: Account, state: CallState, sign: int) -> None:
    if state.cost is not NO_COST:
        account.charge(amounts_of(state.cost), sign)
    if state.estimated:
        account.charge(_ESTIMATE, sign)


def fold_events(tenant: str, run_id: str, events: Iterable[tuple[e.Event, int]]) -> Fold:
    """Fold a whole run from its events and their times."""
    remaining = iter(events)
    first, at_us = next(remaining)
    if not isinstance(first, e.RunStarted):
        raise IllegalEvent(f"a run can't begin with {first.kind}")
    fold = Fold(tenant, run_id, first, at_us)
    for event, at_us in remaining:
        fold.apply(event, at_us)
    return fold

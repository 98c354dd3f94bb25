"""A run's state at one moment: what its events fold into."""

from collections.abc import Mapping
from typing import NamedTuple

from attrs import frozen

from affidavit.contracts.budgets import Budget
from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.calls import Order
from affidavit.contracts.record.events import (
    Admission,
    ArtifactMade,
    Call,
    CallInherited,
    CallState,
    Drawn,
    EvidenceGiven,
    Found,
    Judged,
    KeyClaimed,
    RequestAnswered,
    RequestOpened,
    RunSealed,
    RunStarted,
    SignalSent,
    StepFinished,
    StepStarted,
    Stop,
    Warned,
    WorkerUsed,
)
from affidavit.contracts.record.ledger import Amounts
from affidavit.contracts.record.undos import NO_UNDOS, UndoRecord
from affidavit.contracts.record.upgrades import Upgrades
from affidavit.contracts.vocabulary import (
    CallStatus,
    Effect,
    KeyState,
    Scope,
    Status,
    StepStatus,
    Withdrawal,
)

_UNKNOWN = CallStatus.UNKNOWN


@frozen
class FlowState:
    """The root flow or a child."""

    admission: Admission
    started_us: int
    step: str | None = None
    """For a child, the step that runs it."""
    attempt: int = 1
    """The attempt of that step in which it last started."""
    stop: Stop | None = None
    status: Status | None = None
    """Set once it has ended."""
    ended_us: int | None = None
    opened: int = 1
    stopped_by: str | None = None
    """The person who cancelled it."""


class StepState(NamedTuple):
    started: StepStarted
    status: StepStatus
    started_us: int
    opened: int
    """The sequence number of its first start."""
    closed: int = 0
    ended_us: int = 0
    finished: StepFinished | None = None
    error: Ref | None = None
    """Of its latest failed attempt, which a later success doesn't erase."""
    stray: Call | None = None
    timed_out: bool = False
    doubt: str | None = None

    @property
    def output(self) -> Ref | None:
        return self.finished.output if self.finished else None


@frozen
class Product:
    """An artifact or a piece of evidence, with its place in the trace."""

    event: ArtifactMade | EvidenceGiven
    seq: int
    at_us: int

    def is_made_again_by(self, step: str) -> bool:
        """In a replay. A session's items aren't, since their append is answered from the record."""
        is_item = isinstance(self.event, ArtifactMade) and self.event.scope is Scope.SESSION
        return self.event.step == step and not is_item


@frozen
class RequestState:
    request: RequestOpened
    opened: int
    answer: RequestAnswered | None = None
    answered_us: int = 0
    withdrawn: Withdrawal | None = None
    superseded: bool = False
    """An upgrade has changed the rule that was escalated, so the answer clears nothing."""


@frozen(kw_only=True)
class Record:
    """A run, or one child flow of it with all that lies beneath. Its mappings are read-only."""

    tenant: str
    run_id: str
    started: RunStarted
    status: Status
    sealed: RunSealed | None
    problems: tuple[str, ...]
    """What finalization found wrong with the trace."""
    judged: Judged | None
    secrets: tuple[str, ...]
    divergence: Stop | None
    warnings: tuple[Warned, ...]
    workers: tuple[WorkerUsed, ...]
    flows: Mapping[str, FlowState]
    steps: Mapping[str, StepState]
    calls: Mapping[str, CallState]
    inherited: Mapping[str, CallInherited]
    """Receipts from a fork's parent that no call has claimed yet."""
    orders: Mapping[str, Order]
    """By the path of a step or tool call."""
    failed_items: Mapping[str, int]
    """For each map item that raised, the sequence number at which its map did."""
    draws: Mapping[str, tuple[Drawn, ...]]
    findings: Mapping[str, tuple[Found, ...]]
    products: Mapping[str, Product]
    requests: tuple[RequestState, ...]
    pending: tuple[RequestOpened, ...]
    spent: Mapping[str, Amounts]
    budgets: Mapping[str, Budget | None]
    """As they stand now, after any raise."""
    opened_us: Mapping[str, int]
    """When each request that may be `pending` was opened."""
    signals: tuple[SignalSent, ...] = ()
    """Received or not, in the order sent."""
    due_us: int | None = None
    """If it is paused, when it can go on with no one's help."""
    undos: UndoRecord = NO_UNDOS
    upgrades: Upgrades
    """After one, `started` has the new plan and origin."""
    at_us: int
    """The time of its latest event."""
    experiment: str | None
    """For a sample, the id of its experiment."""

    @property
    def plans(self) -> set[Ref]:
        """All that its flows have, or have had."""
        had = (*self.upgrades.replaced, *(event.admission for event in self.upgrades.events))
        return {each.plan for each in (*had, *(flow.admission for flow in self.flows.values()))}

    @property
    def key(self) -> RunKey:
        return self.tenant, self.run_id


class Claim(NamedTuple):
    """A call's latest claim of a `once_per` key, until it has happened or given that up."""

    event: KeyClaimed
    seq: int
    state: KeyState


def is_unknown_write(state: CallState) -> bool:
    return state.status is _UNKNOWN and state.call.effect is Effect.WRITE


def denied_by_guards(record: Record) -> set[str]:
    guards = {f.rule for found in record.findings.values() for f in found if f.engine == "guard"}
    states = record.calls.values()
    return {s.call.id for s in states if s.status is CallStatus.DENIED and s.by in guards}

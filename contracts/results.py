"""What the runtime hands back to a host."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

from attrs import field, frozen

from affidavit.contracts.added_fields import ADDED
from affidavit.contracts.budgets import NO_COST, Budget, Cost
from affidavit.contracts.calls import Call
from affidavit.contracts.lazy_fields import LazyFields
from affidavit.contracts.plans.determinism import Entropy
from affidavit.contracts.plans.plan import Environment
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import (
    CallStatus,
    Category,
    Effect,
    Mode,
    Owner,
    RequestKind,
    Result,
    Status,
    StepKind,
    StepStatus,
    Verdict,
)


def _call_ids(calls: Call | str | Iterable[Call | str]) -> tuple[str, ...]:
    given = calls if isinstance(calls, Iterable) and not isinstance(calls, str) else [calls]
    ids = [call.id if isinstance(call, Call) else call for call in given]
    for each in ids:
        if not isinstance(each, str):
            message = f"A finding's calls must be af.Calls or their ids, not {type(each).__name__}."
            raise Refusal("option.invalid", message)
    return tuple(dict.fromkeys(ids))


@frozen
class Finding:
    """What a check found. A check returns `Finding(passed, reason)`; the runtime adds the rest."""

    passed: bool
    reason: str | None = None
    escalate: bool = field(default=False, kw_only=True)
    """With `passed=False`: leave it to a person."""
    calls: tuple[str, ...] = field(default=(), converter=_call_ids, kw_only=True, metadata=ADDED)
    """The ids of the calls that it is about. A rule can name any that it was given."""
    rule: str = field(default="", kw_only=True)
    targets: tuple[str, ...] = field(default=(), kw_only=True)
    result: Result = field(kw_only=True)
    blocking: bool = field(default=True, kw_only=True)
    deterministic: bool = field(default=True, kw_only=True)
    engine: str = field(default="check", kw_only=True)
    owner: Owner = field(default=Owner.RUNTIME, kw_only=True)
    classification: Category = field(default=Category.SEMANTIC, kw_only=True)
    cost: Cost = field(default=NO_COST, kw_only=True)
    """What a judge's calls cost."""

    @result.default
    def _result(self) -> Result:
        if self.escalate:
            return Result.ESCALATED
        return Result.PASSED if self.passed else Result.FAILED

    def __bool__(self) -> bool:
        return bool(self.passed)


@frozen(kw_only=True)
class Failure:
    code: str
    owner: Owner
    message: str
    step: str | None = None
    traceback: str | None = None
    """Of the user's own code, when an exception caused the failure."""
    quota: str | None = field(default=None, metadata=ADDED)
    """For `quota.exhausted`, the quota's name."""


@frozen(kw_only=True)
class Spent:
    seconds: float = 0.0
    steps: int = 0
    calls: int = 0
    tokens: int = 0
    usd: Decimal = Decimal(0)
    artifacts: int = 0
    artifact_bytes: int = 0
    evidence: int = 0
    events: int = 0
    estimated: bool = False
    """Some call's cost was unknown and counts at its reserve."""


@frozen(kw_only=True)
class Editable:
    """An argument that an approver may change. `hint` and `options` are as in a `Request`."""

    name: str
    hint: str | None
    options: tuple[str, ...]


@frozen(kw_only=True)
class Request:
    """Something that a run waits for: a person, a signal or a time.

    A question's `arguments` are `question` and `choices`, its `type` if it has one, and an
    `objection` if that type's own code refused the last answer. A budget's are `dimension`,
    `limit` and `spent`, and its `step` is the budget's owner, or `None` for the run's own. An
    escalation's are the `rule` and the `reason` that it gave. A signal's is its `name`, and a
    timer's is `when`. A quota's are `quota`, its label's `value`, `dimension`, `limit` and `used`.
    """

    id: str
    kind: RequestKind
    step: str | None
    tool: str | None
    arguments: Mapping[str, Any]
    type: str | None = field(default=None, metadata=ADDED)
    """The type that an answer, a signal or the result of a write of unknown outcome must fit."""
    hint: str | None = field(default=None, metadata=ADDED)
    """What to enter, in words."""
    options: tuple[str, ...] = field(default=(), metadata=ADDED)
    """If the answers are a fixed set, a distinct label for each, in order."""
    objection: str | None = field(default=None, metadata=ADDED)
    """Why it is asked: how the last edit was refused, or what didn't fit a budget."""
    editable: tuple[Editable, ...] = field(default=(), metadata=ADDED)
    run_id: str = field(default="", metadata=ADDED)
    flow: str = field(default="", metadata=ADDED)
    mode: Mode = field(default=Mode.LIVE, metadata=ADDED)
    session: str | None = field(default=None, metadata=ADDED)
    labels: Mapping[str, str] = field(factory=dict, metadata=ADDED)
    """These five are its run's."""
    created_at: datetime | None = field(default=None, metadata=ADDED)
    expires_at: datetime | None = field(default=None, metadata=ADDED)
    """Its deadline, which for a timer is its time."""


@frozen(kw_only=True)
class Coverage:
    """Which finished steps a check of the flow's own has judged."""

    checked: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()


@frozen(kw_only=True)
class Run(LazyFields):
    id: str
    flow: str
    tenant: str
    mode: Mode
    status: Status
    reason: str
    """Why it has this status, in a sentence."""
    outputs: Mapping[str, Any]
    findings: tuple[Finding, ...]
    coverage: Coverage
    warnings: tuple[str, ...]
    failure: Failure | None
    spent: Spent
    entropy: Entropy
    budget: Budget | None
    waiting_on: tuple[Request, ...]
    fingerprint: str
    parent: str | None
    """The run that it forks, replays or is a child of."""
    session: str | None = field(default=None, metadata=ADDED)
    labels: Mapping[str, str] = field(factory=dict, metadata=ADDED)
    started_at: datetime
    ended_at: datetime | None
    due_at: datetime | None = field(default=None, metadata=ADDED)
    """If it is parked, when it can go on with no one's help. That may have passed."""
    verdict: Verdict | None = field(default=None, metadata=ADDED)
    """Only a replay has one, once it has ended. Its `status` is never `accepted`."""


@frozen
class Notice:
    """What `notify` is called with."""

    id: str
    """The same each time that this notice is sent."""
    kind: str
    """`request.opened`, `request.closed` or `run.sealed`."""
    run: Run
    """As it is when the notice is sent, which may be later than the event."""
    request: Request | None


@frozen(kw_only=True)
class CallTrace:
    id: str
    path: str
    tool: str
    effect: Effect
    status: CallStatus
    arguments: Mapping[str, Any]
    result: Any
    error: str | None
    cost: Cost
    estimated: bool
    tries: int
    by: str | None
    reused: bool
    """Its outcome came from the run that this one forks or replays, or from `reused_from`."""
    started_at: datetime
    seconds: float
    requested_arguments: Mapping[str, Any] | None = field(default=None, metadata=ADDED)
    """What the step asked for, if a person approved other `arguments`."""
    source_run: str | None = field(default=None, metadata=ADDED)
    """If it is `reused`, the run whose call it took its outcome from, which may be its own."""
    source_call: str | None = field(default=None, metadata=ADDED)
    """That call's id. The record doesn't keep it for a `once_per` key."""
    reused_from: str | None = field(default=None, metadata=ADDED)
    """The run that made the first write with its `once_per` key, if it got that one's result."""
    undoes: str | None = field(default=None, metadata=ADDED)
    """For an undo, the id of its write."""
    undone: bool = field(default=False, metadata=ADDED)
    """It was undone, by its own undo or that of a call around it."""


@frozen(kw_only=True)
class StepTrace:
    id: str
    """Its path: for a step of a child flow, that starts with the step that ran the child."""
    kind: StepKind
    status: StepStatus
    sources: tuple[str, ...]
    attempts: int
    started_at: datetime
    spent: Spent
    error: str | None
    calls: tuple[CallTrace, ...]
    workers: tuple[Environment, ...]
    """Where it, its tools or its map items ran, other than on the host."""


@frozen(kw_only=True)
class Answer:
    """A person's answer to a request."""

    request: str
    kind: RequestKind
    by: str
    granted: bool
    at: datetime
    edited: bool = field(default=False, metadata=ADDED)
    """It approved the call with other arguments than those asked for."""
    step: str | None = field(default=None, metadata=ADDED)
    tool: str | None = field(default=None, metadata=ADDED)
    """As its request had them."""
    call: str | None = field(default=None, metadata=ADDED)
    """The id of the call that it was about."""
    reason: str | None = field(default=None, metadata=ADDED)
    """What the person said for a no, if anything."""


@frozen(kw_only=True)
class ChildTrace:
    """A flow that a step ran. Its steps are in the same `Trace`, with ids that start at `path`."""

    id: str
    """`Runtime.trace` takes it, as it does a run's."""
    flow: str
    path: str
    step: str
    """The id of the step that ran it."""
    status: Status
    reason: str
    failure: Failure | None
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    findings: tuple[Finding, ...]
    spent: Spent
    started_at: datetime


@frozen(kw_only=True)
class Upgrade:
    """A run, or a child flow in it, was moved to new code."""

    flow: str
    by: str
    at: datetime
    old_fingerprint: str
    new_fingerprint: str
    old_version: str | None
    new_version: str | None
    changes: str | None
    """How the plans differ, in words."""


@frozen(kw_only=True)
class Trace:
    """A run with everything that happened in it."""

    run: Run
    inputs: Mapping[str, Any]
    steps: tuple[StepTrace, ...]
    answers: tuple[Answer, ...]
    origin: str | None
    """Where its flow was declared, as the CLI's FLOW argument would name it."""
    path: str = field(default="", metadata=ADDED)
    """For a child flow, what the ids of its steps start with."""
    children: tuple[ChildTrace, ...] = field(default=(), metadata=ADDED)
    """At any depth, in the order in which they started."""
    upgrades: tuple[Upgrade, ...] = field(default=(), metadata=ADDED)
    experiment: str | None = field(default=None, metadata=ADDED)
    """For a sample, the id of its experiment."""
    updated_at: datetime | None = field(default=None, metadata=ADDED)
    """The time of its latest event, which is as far as `spent` counts."""


@frozen(kw_only=True)
class RunEvent:
    """One durable event, as `Runtime.follow` gives it."""

    seq: int
    at: datetime
    kind: str
    step: str | None
    tool: str | None
    body: Mapping[str, Any]


@frozen(kw_only=True)
class Judgment:
    """What a stored run's findings earn under another policy."""

    id: str
    """Of the judgment's own record."""
    run_id: str
    policy: str
    """The policy's fingerprint."""
    recorded_status: Status
    status: Status
    """`waiting` if the policy would put `escalations` to a person."""
    failure: Failure | None
    escalations: tuple[str, ...]


@frozen(kw_only=True)
class AuditReport:
    ok: bool
    anchored: bool
    problems: tuple[str, ...]
    head: str
    """`STORE_ID:COMMIT_NUMBER:HASH`. Kept elsewhere, it is an anchor for later audits."""
    runs: int
    events: int
    payloads: int

"""Everything that can happen in a run. Events hold references, never users' values.

`step` is always a step's whole path, and `flow` the path of the root flow or of a child. A field
at its default is left out of the stored body, so a default is part of the format.
"""

from decimal import Decimal
from typing import ClassVar, TypeAlias, get_args

from attrs import frozen

from affidavit.contracts.budgets import NO_COST, Budget, Cost, Exhaustion
from affidavit.contracts.labels import Labels
from affidavit.contracts.payloads import Ref
from affidavit.contracts.plans.plan import Environment
from affidavit.contracts.vocabulary import (
    CallStatus,
    Cut,
    Effect,
    Guarantee,
    KeyState,
    Lack,
    Mode,
    Owner,
    Period,
    RequestKind,
    Result,
    Scope,
    Status,
    StepKind,
    TurnKind,
    Verdict,
    Visibility,
    Withdrawal,
)

FORMAT = 2


@frozen
class Input:
    name: str
    value: Ref
    size: int = 0
    schema: str = ""
    schema_version: int = 1
    visibility: str = Visibility.OPERATOR
    source: str | None = None
    """The id of the artifact that it was read from."""


@frozen
class Admission:
    """A flow as it was admitted."""

    name: str
    fingerprint: str
    plan: Ref
    inputs: tuple[Input, ...]
    inputs_digest: str
    policy: str
    """The policy's fingerprint."""
    budget: Budget | None = None


@frozen
class Stop:
    """Why a flow did not go on, and the status that it earns."""

    status: Status
    code: str
    summary: str
    """The runtime's own words, which quote no value."""
    step: str | None = None
    detail: Ref | None = None
    """An object with `message`, and for an exception `type` and `traceback`."""
    owner: Owner = Owner.RUNTIME
    visibility: str = Visibility.OPERATOR
    """Of `detail`."""
    quota: str | None = None
    """The name of the quota that had no room."""


@frozen
class Shortage:
    """The limit of a quota that a call didn't fit."""

    quota: str
    revision: str
    """The id of the change that had last set the quota."""
    dimension: str
    lack: Lack
    limit: Decimal
    used: Decimal
    needed: Decimal
    value: str | None = None
    """Of the quota's label `per`."""
    until_us: int | None = None
    """When the next period brings room, if one does."""
    id: str = ""
    """Of the change that first set the quota."""


@frozen
class Call:
    """A call's identity and arguments."""

    id: str
    """A digest of `path`, `tool`, `digest` and `occurrence`."""
    step: str
    path: str
    tool: str
    effect: Effect
    digest: str
    arguments: Ref
    occurrence: int = 0
    bound: Ref | None = None
    """The values that a `partial` has bound, by name."""
    receiver: str = ""
    """For a method, the label of the object that it is called on."""
    returns: str = ""
    """For a write or a question, what a person's answer must fit: the name of a plain type, or a
    reference to the shape of any other. Format 1 doesn't say."""
    unrecorded_tools: tuple[str, ...] = ()
    """For a model call, the tools whose results it carries although no call gave them."""
    undo: str = ""
    """For a write that can be undone, the name of the tool that does so."""
    undoes: str = ""
    """For an undo, the id of its write."""
    undo_guarded_in: tuple[str, ...] = ()
    """For a write that was sent, the child flows around it that have a guard on its undo."""


@frozen
class Turn:
    """One thing that a step's or tool's code did about a call: asked, got the answer, or left."""

    kind: TurnKind
    key: str
    """The id of a call, or the path of a child flow or map."""
    lane: int = 0
    """For an asking, the number of the task or thread. The step's or tool's own is 1."""
    waited_us: int = 0
    """How long a timeout of the code's own may take to lead to this turn. For an answer, how
    long its call took, if the step's own task went on by itself meanwhile."""
    count: int = 0
    """How many items a map had started, or how many chunks a stream had given. For the asking
    of a map, a checksum of the order of its items, and of a method, its object's number."""


@frozen
class CallState:
    """What the record says of a call. Forks and replays copy it whole."""

    call: Call
    status: CallStatus
    attempt: int
    """The attempt of its step in which it was last sent or requested."""
    opened: int
    """The sequence number of its first event."""
    started_us: int
    closed: int = 0
    """The sequence number of the first outcome that its step saw, which orders its answer."""
    resent: int = 0
    """The sequence number of its latest intent, unless that was its first event."""
    failed_again: int = 0
    """The sequence number of its latest failure, if its step had seen an outcome before that."""
    ended_us: int = 0
    tries: int = 0
    """How often it was sent in `attempt`."""
    stops: int = 0
    """How many of those the runtime or a crash cut, which use up none of its retries."""
    failures: int = 0
    """How many of its tries failed, with the tool's own retries to follow."""
    left: bool = False
    """In format 1, its step's own code stopped waiting for it, and so saw no outcome."""
    waited_us: int = 0
    """How long that code had waited."""
    result: Ref | None = None
    error: Ref | None = None
    final: bool = True
    """False for a failure that the tool's own retries have yet to follow."""
    cut: Cut | None = None
    approved: bool = False
    by: str | None = None
    """The person, guard or `reconcile` that gave its outcome."""
    cost: Cost = NO_COST
    """Reserved while it is sent; afterwards what its latest dispatch was charged."""
    estimated: bool = False
    source: str | None = None
    """The id of the call in another run whose outcome it took. It was not sent in this one."""
    lease_us: int = 0
    """How long after its outcome became unknown a worker could still be executing it."""
    asked: int = 0
    """The sequence number by which it had been asked for, if that is before `opened`."""
    sent_us: int = 0
    """When it was last sent anew, if that is not `started_us`. Format 1 doesn't keep it."""
    repeats: str | None = None
    """The id of the identical write that it may be a retry of."""
    given_up: bool = False
    """Its caller cancelled this write after it was sent."""
    edited: Ref | None = None
    """The arguments that a person approved in place of the call's own, and that every send has."""
    signal: str | None = None
    """The id of the signal that it received."""
    held: bool = False
    """A person gave its outcome while it may have been in a race. Its code has yet to get it."""
    once_key: str = ""
    """For a write that happened, the hash of the `once_per` key that it took or reused."""
    reused_from: str = ""
    """The run whose write with the same `once_per` key gave it its result."""
    to_undo: Call | None = None
    """For a write that a fork took from an open parent and may undo, the call as it was sent."""
    taken_us: int = 0
    """When its run was last taken from a host that may still have been executing this write."""


@frozen
class RunStarted:
    kind: ClassVar = "run.started"
    flow: Admission
    mode: Mode
    seed: str
    origin: Ref | None = None
    parent: str | None = None
    """The run that this one forks or replays."""
    first_run: str | None = None
    """For a fork, its earliest ancestor, whose idempotency keys it keeps."""
    repeats: tuple[tuple[str, str], ...] = ()
    """Writes that a fork was told to repeat, each with that fork's id, which renews its key."""
    children: tuple[str, ...] = ()
    """For a fork, the child flows that its ancestors started, whether or not they made a call."""
    fresh: tuple[str, ...] = ()
    """In a replay or a sample, the read and model tools that are executed."""
    drops: tuple[Guarantee, ...] = ()
    """What an unsafe run does without."""
    format: int = 1
    """That of the release which began the run."""
    backend: str | None = None
    """The event loop that it began on, `trio` or `asyncio`. Format 1 doesn't say."""
    simulators: tuple[tuple[str, str], ...] = ()
    """Those that a dry run was given, each by name, with a digest if it is a plain result."""
    redaction: int = 1
    """The edition of the default redaction rules. A fork or a replay has its source's."""
    session: str | None = None
    """The conversation that it is a turn of. A fork or a replay has its source's."""
    edited: tuple[tuple[str, str], ...] = ()
    """For a fork, the tool and digest of each call that a person edited in its ancestors."""
    ancestors: tuple[str, ...] = ()
    """For a fork in a session, the runs before it in its line, whose items count as its own."""
    labels: Labels = ()
    """A fork, a replay or a judgment has its source's."""


@frozen
class RunResumed:
    kind: ClassVar = "run.resumed"
    backend: str | None = None
    """The event loop, if it isn't the one that the run began on."""


@frozen
class RunTaken:
    """Its owner's lease had lapsed. That host may be alive, and still executing its writes."""

    kind: ClassVar = "run.taken"


@frozen
class RunIdle:
    """The run only waits: for a cut write to settle, or for its turn in its session.

    No budget counts the time to its next event.
    """

    kind: ClassVar = "run.idle"


@frozen
class RunStalled:
    """So much of the time since the last event was a wait for the store, which no budget counts."""

    kind: ClassVar = "run.stalled"
    waited_us: int


@frozen
class RunPaused:
    kind: ClassVar = "run.paused"
    status: Status
    stop: Stop | None = None
    """The divergence that paused it, if one did."""
    due_us: int | None = None
    """When it can next go on with no one's help. It is recorded again if a signal changes that."""
    blocked: bool = False
    """It waits for something that other runs can change. `Queries.unblocked_runs` finds it then."""
    crashed: bool = False
    """Its owner died, and a later one has recorded that. Format 1 doesn't say."""
    held: bool = False
    """It has no `stop`, and yet no crash or close interrupted it. So no host recovers it."""


@frozen
class RunFinalized:
    kind: ClassVar = "run.finalized"
    problems: tuple[str, ...] = ()


@frozen
class Totals:
    """Repeats what earlier events say, so that runs can be counted from their last event alone."""

    flow: str
    mode: Mode
    tokens: int = 0
    usd: Decimal = Decimal(0)


@frozen
class RunSealed:
    kind: ClassVar = "run.sealed"
    status: Status
    policy: str
    """The fingerprint of the policy that decided."""
    stop: Stop | None = None
    verdict: Verdict | None = None
    report: Ref | None = None
    """Only a replay has a verdict and a report."""
    totals: Totals | None = None


@frozen
class Warned:
    kind: ClassVar = "run.warned"
    code: str
    summary: str
    detail: Ref | None = None


@frozen
class Unread:
    """Observed work has a call that wasn't read whole, so no rule that it concerns can pass."""

    kind: ClassVar = "run.unread"
    reason: Ref
    """An object like a stop's `detail`, which says where."""
    call: str = ""
    """The id of the call, if only its arguments are unknown. Otherwise it could be any call."""


@frozen
class FlowStopped:
    """Nothing more starts in this flow. It ends once what is in flight has."""

    kind: ClassVar = "flow.stopped"
    flow: str
    stop: Stop
    by: str | None = None


@frozen
class FlowUpgraded:
    """The flow goes on under another plan. A child that has ended keeps its result and its plan."""

    kind: ClassVar = "flow.upgraded"
    flow: str
    admission: Admission
    by: str
    origin: Ref | None = None
    changes: Ref | None = None
    """An object like a stop's `detail`, which says how the plans differ."""
    rechecks: tuple[str, ...] = ()
    """The rules that are new, changed or gone. What was found or decided on them is void."""
    budgets: tuple[tuple[str, Budget | None], ...] = ()
    """Those that change, by their owner's path."""
    moved: tuple[tuple[str, str], ...] = ()
    """Steps, each with the id of another step's write which it must not repeat."""
    gained: tuple[tuple[str, str], ...] = ()
    """Those of `moved` whose step lacked the tool, so that any call of it may be that write."""


@frozen
class CallsMatched:
    """How the new code of an upgrade met the recorded calls of a step or tool."""

    kind: ClassVar = "calls.matched"
    asked: tuple[str, ...] = ()
    pairs: tuple[tuple[str, str], ...] = ()
    """Model calls that have changed, each with the id of the one whose reply it takes."""


@frozen
class ChildStarted:
    kind: ClassVar = "child.started"
    flow: str
    step: str
    admission: Admission


@frozen
class ChildEnded:
    kind: ClassVar = "child.ended"
    flow: str
    status: Status
    stop: Stop | None = None


@frozen
class StepStarted:
    kind: ClassVar = "step.started"
    step: str
    attempt: int = 1
    sources: tuple[str, ...] = ()
    """The ids, within its flow, of the steps and inputs that it depends on."""
    step_kind: StepKind = StepKind.STEP
    budget: Budget | None = None
    role: str | None = None
    visibility: str = Visibility.OPERATOR
    """Of its output, errors and calls. A child's steps are no more visible than their parent."""
    judge: bool = False
    """It is a check with tools. It gives a finding, and no output."""
    undoes: str = ""
    """It is the runtime's own step, which undoes the write with this id."""

    @property
    def gives_output(self) -> bool:
        return not (self.judge or self.undoes)


@frozen
class StepFinished:
    kind: ClassVar = "step.finished"
    step: str
    output: Ref
    skipped: tuple[str, ...] = ()
    """Recorded calls that the finishing pass through the step did not make again."""
    size: int = 0
    schema: str = ""
    schema_version: int = 1
    cites: tuple[str, ...] = ()
    """The ids of the artifacts that it read or made, besides its declared sources."""


@frozen
class StepFailed:
    kind: ClassVar = "step.failed"
    step: str
    error: Ref
    final: bool = True
    timed_out: bool = False


@frozen
class StepSuspended:
    kind: ClassVar = "step.suspended"
    step: str
    stray: Call | None = None
    """The call at which it left its record, in a replay or any other pass. It was not sent."""
    doubt: str | None = None
    """In a replay, why the record can't show what the step would do."""


@frozen
class CallIntent:
    kind: ClassVar = "call.intent"
    call: Call
    reserve: Cost = NO_COST
    streams: bool = False
    lease_us: int = 0
    """For a write that goes to a worker: how long that may go on without word from the host."""
    edited: Ref | None = None
    """The arguments that are sent, if a person changed those of `call`."""
    gated: bool = False
    """It is free and changes nothing, but its grant waits for the store's decision anyway."""
    paid: bool = False
    """Its tool has a `cost` function. This is said only where there are quotas."""
    doubted: bool = False
    """It isn't sent: the store is a backup, and the original may have made this write."""
    simulated: bool = False
    """In an experiment, its tool isn't run. It counts in its run's budgets, and nowhere else."""


@frozen
class IntentWithheld:
    """The store's refusal of a run's intent, in the same commit. It is no run's event."""

    kind: ClassVar = "intent.withheld"
    run: str
    seq: int
    call: str
    reason: Shortage


@frozen
class CallWithheld:
    """Takes back the call's last intent, which the store withheld. It uses no try or budget."""

    kind: ClassVar = "call.withheld"
    id: str
    reason: Shortage


@frozen
class KeyClaimed:
    """The call takes this `once_per` key, if it is free at this place in the store's order."""

    kind: ClassVar = "key.claimed"
    key: str
    """A hash of the tenant, the tool's name and the key."""
    call: str
    step: str
    arguments: str = ""
    """A hash of those that it would be sent with."""
    needs_approval: bool = False
    visibility: str = Visibility.OPERATOR
    undoing: bool = False
    """The call undoes the key's write. It takes the key unless another run has reused that."""
    ordered: bool = False
    """A person has said to undo it even so."""
    partly: bool = False
    """What it undoes is only a write inside the key's."""


@frozen
class KeyChanged:
    """It is in the commit of the event that it follows from, and counts if the call has the key."""

    kind: ClassVar = "key.changed"
    key: str
    call: str
    state: KeyState
    result: Ref | None = None
    by: str | None = None
    partial: bool = False
    """Only a part of the write stands. The key stays used, and has no result to give."""


@frozen
class CallChunks:
    """Part of a stream under way, for those who follow the run. Its outcome holds the whole."""

    kind: ClassVar = "call.chunks"
    id: str
    position: int
    chunks: Ref


@frozen
class CallReceipt:
    kind: ClassVar = "call.receipt"
    id: str
    result: Ref
    cost: Cost = NO_COST
    estimated: bool = False
    by: str | None = None
    signal: str | None = None
    """The id of the signal that this uses up."""


@frozen
class CallFailed:
    kind: ClassVar = "call.failed"
    id: str
    error: Ref
    cost: Cost = NO_COST
    estimated: bool = False
    final: bool = True
    chunks: Ref | None = None
    """What a stream gave before it failed."""


@frozen
class CallUnknown:
    """No outcome came back. The call is charged at its reserve."""

    kind: ClassVar = "call.unknown"
    id: str
    cut: Cut
    error: Ref | None = None
    chunks: Ref | None = None
    lease_us: int = 0


@frozen
class CallLeft:
    """How format 1 says that the step stopped waiting, as by its own timeout."""

    kind: ClassVar = "call.left"
    call: Call
    waited_us: int = 0


@frozen
class CallGivenUp:
    """A write's caller cancelled it after it was sent. A later pass is given its outcome anyway."""

    kind: ClassVar = "call.given_up"
    id: str


@frozen
class CallsOrdered:
    """The order of the calls at `path`, where they overlap and their own events don't show it."""

    kind: ClassVar = "calls.ordered"
    path: str
    attempt: int = 0
    """Zero for a tool's turns, and for those that a fork inherits."""
    start: int = 0
    """How many of the turns on record these follow. Any others become an earlier pass's."""
    turns: tuple[Turn, ...] = ()


@frozen
class MapFailed:
    """A map has just raised these items' errors, for the first time, in the code that ran it."""

    kind: ClassVar = "map.failed"
    items: tuple[str, ...]


@frozen
class CallRefused:
    """It failed before it was sent, as when its `reserve` function raised."""

    kind: ClassVar = "call.refused"
    call: Call
    error: Ref


@frozen
class CallVoid:
    kind: ClassVar = "call.void"
    id: str
    by: str


@frozen
class CallDenied:
    kind: ClassVar = "call.denied"
    call: Call
    guard: str
    reason: Ref | None = None


@frozen
class CallInherited:
    """A receipt that a fork takes over from its parent, to answer the same call with."""

    kind: ClassVar = "call.inherited"
    state: CallState
    adopt: bool = False
    """It also answers a write that differs."""
    set_aside: bool = False
    """New writes don't wait for it to be matched."""
    owed: bool = False
    """Its step never finished, so it may undo an earlier write. The step can't end without it."""


@frozen
class CallReused:
    kind: ClassVar = "call.reused"
    state: CallState


@frozen
class Drawn:
    """A use of entropy. Random draws follow from the run's seed, so only their count is kept."""

    kind: ClassVar = "entropy.drawn"
    step: str
    path: str
    source: str
    index: int
    """Its number among the draws of this path and source. For `random`, that of the latest."""
    value: int | None = None
    """For the clock, microseconds since the epoch."""


@frozen
class RequestOpened:
    kind: ClassVar = "request.opened"
    id: str
    request_kind: RequestKind
    step: str | None
    call: Call | None = None
    account: str | None = None
    dimension: str | None = None
    """For a budget, the path of its owner and what ran out."""
    rule: str | None = None
    """For an escalation, what is to be decided, in the flow that `account` names."""
    repeats: str | None = None
    """For a repeat, the id of the write that has happened."""
    why: str | None = None
    """For a budget or a refused edit, what didn't fit, in the runtime's own words."""
    expires_us: int | None = None
    """Its deadline, which for a timer is its time."""
    editable: Ref | None = None
    """For an approval or a repeat, the shape of each argument that a person may change."""
    objection: Ref | None = None
    """If it is asked again because an edit was refused, the reason, like a stop's `detail`."""
    signal: str | None = None
    """The name of the signal that it waits for."""
    shortage: Shortage | None = None
    """For a quota, what the call didn't fit."""
    once_key: str | None = None
    """The hash of the key that it waits for, or for a quota, of the one that its call has."""


@frozen
class SignalSent:
    kind: ClassVar = "signal.sent"
    id: str
    name: str
    value: Ref
    sent_us: int
    """The store's time when it came, which a fork keeps."""


@frozen
class RequestWithdrawn:
    """An open request has ended without an answer. Format 1 doesn't say."""

    kind: ClassVar = "request.withdrawn"
    id: str
    why: Withdrawal


@frozen
class RequestAnswered:
    kind: ClassVar = "request.answered"
    id: str
    by: str
    granted: bool
    """Approved, answered, raised, or for an unknown outcome, that it happened."""
    value: Ref | None = None
    """The answer, the result, the reason for a denial, or the error of a write that failed."""
    budget: Budget | None = None
    edited: Ref | None = None
    """For an approval that changes the call's arguments, all of them as approved."""


@frozen
class Found:
    """What a check, a guard or one of the runtime's own rules found."""

    kind: ClassVar = "check.found"
    flow: str
    rule: str
    targets: tuple[str, ...]
    result: Result
    blocking: bool = True
    deterministic: bool = True
    engine: str = "check"
    """`check` and `guard` are the flow's own, `builtin` the runtime's, and `evidence` a step's."""
    reason: Ref | None = None
    """An object like a stop's `detail`."""
    owner: Owner = Owner.RUNTIME
    visibility: str = Visibility.OPERATOR
    calls: tuple[str, ...] = ()
    """The ids of the calls that it is about. Format 1 doesn't say."""


@frozen
class ArtifactMade:
    """An artifact besides a step's output. Its id is the run's, `~`, and `path`."""

    kind: ClassVar = "artifact.made"
    path: str
    step: str
    value: Ref
    size: int
    schema: str
    schema_version: int = 1
    scope: Scope = Scope.WORKING
    name: str | None = None
    sources: tuple[str, ...] = ()
    """Artifact ids, besides those of its step's declared sources."""
    revises: str | None = None
    role: str | None = None
    visibility: str = Visibility.OPERATOR
    narrative: Ref | None = None


@frozen
class EvidenceGiven:
    kind: ClassVar = "evidence.given"
    path: str
    step: str
    evidence_kind: str
    passed: bool
    deterministic: bool = True
    artifacts: tuple[str, ...] = ()
    detail: Ref | None = None


@frozen
class SessionQueued:
    """The run executes once all that queued before it in its session have stopped running."""

    kind: ClassVar = "session.queued"
    session: str


@frozen
class SessionAppended:
    """It is stored in one commit with its items' `artifact.made`, and its call's events."""

    kind: ClassVar = "session.appended"
    session: str
    step: str
    number: int
    """How many appends the session had before it."""
    items: tuple[Ref, ...]
    replace: bool = False
    visibility: str = Visibility.OPERATOR
    private: bool = False
    """It is a dry run's, and no part of the session. Its `number` orders it within that run."""


@frozen
class SessionRead:
    """While this run is open, no erasure or drop takes these appends."""

    kind: ClassVar = "session.read"
    session: str
    spans: tuple[tuple[int, int], ...]
    """Their numbers, as pairs of the first and the one after the last."""


@frozen
class SessionSignalled:
    """A signal for whichever run of the session first receives it. It is no run's event."""

    kind: ClassVar = "session.signalled"
    session: str
    id: str
    name: str
    value: Ref


@frozen
class SessionReceived:
    """This run has taken a session's signal. Its `signal.sent` and receipt are in this commit."""

    kind: ClassVar = "session.received"
    id: str


@frozen
class QuotaSet:
    """It is no run's event. If a quota of that name is in force, its use carries over."""

    kind: ClassVar = "quota.set"
    name: str
    by: str
    calls: int | None = None
    tokens: int | None = None
    usd: Decimal | None = None
    period: Period | None = None
    per: str | None = None
    where: Labels = ()
    on_exhaustion: Exhaustion = Exhaustion.FAIL


@frozen
class QuotaRemoved:
    kind: ClassVar = "quota.removed"
    name: str
    by: str


@frozen
class SecretUsed:
    """A tool was given this secret. A later pass redacts it too, even if the tool doesn't run."""

    kind: ClassVar = "secret.used"
    name: str


@frozen
class WorkerUsed:
    """The step, or one of its tools or map items, ran on a worker with this environment."""

    kind: ClassVar = "worker.used"
    step: str
    environment: Environment


@frozen
class Judged:
    """The whole of a judgment's record: what its parent's findings earn under another policy."""

    kind: ClassVar = "run.judged"
    status: Status
    policy: Ref
    stop: Stop | None = None
    by: str | None = None


@frozen
class Cited:
    """This run uses another run's artifact. It lets that artifact's consumers be found."""

    kind: ClassVar = "artifact.cited"
    source: str


@frozen
class Replays:
    """This run is a replay. It lets a run's replays be found without reading every start."""

    kind: ClassVar = "run.replays"
    source: str


@frozen
class ExperimentDefined:
    """The whole of an experiment's own record. Each of its samples is a record too."""

    kind: ClassVar = "experiment.defined"
    definition: Ref


@frozen
class Samples:
    """This run is one of an experiment's tries of its parent."""

    kind: ClassVar = "run.samples"
    experiment: str
    fitted: Ref | None = None
    """By call, an observed parent's arguments as this flow's tools would have been given them."""


@frozen
class CallPaired:
    """A sample's call is the same as this one of its parent's."""

    kind: ClassVar = "call.paired"
    id: str
    source: str


@frozen
class CallUnanswered:
    """A sample's step stops at this call, for which nothing can stand in."""

    kind: ClassVar = "call.unanswered"
    call: Call


Event: TypeAlias = (
    RunStarted
    | RunResumed
    | RunTaken
    | RunIdle
    | RunStalled
    | RunPaused
    | RunFinalized
    | RunSealed
    | Warned
    | Unread
    | FlowStopped
    | FlowUpgraded
    | CallsMatched
    | ChildStarted
    | ChildEnded
    | StepStarted
    | StepFinished
    | StepFailed
    | StepSuspended
    | CallIntent
    | IntentWithheld
    | CallWithheld
    | KeyClaimed
    | KeyChanged
    | CallChunks
    | CallReceipt
    | CallFailed
    | CallUnknown
    | CallLeft
    | CallsOrdered
    | CallGivenUp
    | MapFailed
    | CallRefused
    | CallVoid
    | CallDenied
    | CallInherited
    | CallReused
    | Drawn
    | RequestOpened
    | RequestAnswered
    | RequestWithdrawn
    | SignalSent
    | Found
    | ArtifactMade
    | EvidenceGiven
    | Cited
    | SessionQueued
    | SessionAppended
    | SessionRead
    | SessionSignalled
    | SessionReceived
    | QuotaSet
    | QuotaRemoved
    | SecretUsed
    | WorkerUsed
    | Judged
    | Replays
    | ExperimentDefined
    | Samples
    | CallPaired
    | CallUnanswered
)

EVENT_CLASSES: dict[str, type[Event]] = {cls.kind: cls for cls in get_args(Event)}

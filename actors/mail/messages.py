"""The messages between the actors, grouped by who receives them. The store's have a module.

All are deeply immutable. What is mutable by nature travels as a `Snapshot`, a request carries the
`Reply` for its answer, and a sample the `Purse` that its calls wait for.
"""

from collections.abc import Callable, Mapping
from contextvars import Context
from types import MappingProxyType
from typing import Any, TypeAlias

from attrs import field, frozen

from affidavit.actors.mail.channels import Inbox, Reply, Snapshot
from affidavit.actors.mail.purse import Purse
from affidavit.actors.mail.store_messages import (
    Ack,
    AwaitRoom,
    CheckLease,
    Claim,
    ClaimNew,
    Fetch,
    Leased,
    Query,
    Read,
    Release,
    Request,
    ToStore,
    Withheld,
)
from affidavit.contracts.artifacts.records import ArtifactRecord
from affidavit.contracts.budgets import Cost
from affidavit.contracts.experiments.script import Script
from affidavit.contracts.matching.history import NO_HISTORY, History, MatchPolicy
from affidavit.contracts.names import CHILD_MARK, RunKey
from affidavit.contracts.once.table import Lookup
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.plans.manifest import StepSpec
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.plans.program import Function, Program
from affidavit.contracts.plans.schedule import CheckWork
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.requests import (
    Cancellation,
    LateReceipt,
    Reminder,
    Response,
    Signal,
)
from affidavit.contracts.record.state import Product, Record
from affidavit.contracts.record.waits import NO_TERMS, Terms
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.locations import Trail
from affidavit.contracts.verdicts.arbitration import Decision
from affidavit.contracts.vocabulary import RequestKind, Verdict, Visibility
from affidavit.storage.protocols import ForwardedRequest

# What messages carry

Simulators: TypeAlias = Mapping[str, Callable[..., Any] | Snapshot[Any]]
"""In a dry run, the function or the result that stands in for each tool."""


@frozen
class Sampling:
    """What a sample of an experiment runs on."""

    script: Script
    purse: Purse


@frozen(eq=False)
class Token:
    """Authority for one pass through one step. The planner revokes it when that pass ends."""

    key: RunKey
    run: e.RunStarted
    """The run's first event, which has its mode."""
    step: str
    attempt: int
    tools: frozenset[str]
    visibility: Visibility
    deadline: float
    """When the nearest `seconds` budget runs out, on the event loop's clock."""

    @property
    def tenant(self) -> str:
        return self.key[0]

    @property
    def run_id(self) -> str:
        """The key of an upgrade's trial has more after it."""
        return self.key[1].partition(CHILD_MARK)[0]


@frozen
class Undoing:
    """What an undo's step is for."""

    write: e.CallState
    lender: str | None
    """The step whose tools it has, unless the flow no longer has the write's tool."""
    flow: str
    """The path of the flow that undoes it."""
    lacks_guards: bool
    """A child flow that guards the undo hasn't been entered since the run was resumed."""


@frozen
class Granted:
    """The call's intent is on record, as durably as its effect requires. It may be sent once."""

    state: e.CallState
    now_us: int
    inside: History = NO_HISTORY
    """The calls that its tool made itself, if it was sent before."""
    is_raced: bool = False
    """For a sleep: a tool or child flow beside it, or the code around it, waits for a request."""


@frozen
class Claimed:
    """The call has claimed a key. Bring the store's answer back in `KeyFound`, or propose anew."""

    claim: e.KeyClaimed
    seq: int
    found: Reply[Lookup | None]


@frozen
class Parked:
    """The call or child can't go on now, and its step must be unwound."""

    in_doubt: bool = False
    """The child is stuck at a write of unknown outcome, so no wait beside it may win a race."""


@frozen
class Unrecorded:
    """There is no recorded outcome to give, and the call may not be sent."""


@frozen
class Recorded:
    """The call has this outcome on record."""

    state: e.CallState
    overrun: bool = False
    """Its cost has taken a budget past its limit."""


@frozen
class Edited:
    """The proposal doesn't have the edit that is on record. Propose the call again, with that."""

    state: e.CallState


@frozen
class Edit:
    """A person's edit of a call's arguments, as a pass would send it."""

    approved: Ref
    """The `edited` of the call's state, from which this was made."""
    arguments: Payload
    """All of them, with the changed ones fitted to the tool's types."""
    changes: bytes
    """Only the changed ones."""
    objection: Ref | None = None
    """Why it doesn't fit, if it doesn't. The person is then asked again."""


@frozen
class Waiting:
    """The call waits for a request. It stays open until its code is `AtRest`."""


Ruling: TypeAlias = (
    Claimed | Withheld | Leased | Granted | Recorded | Parked | Unrecorded | Edited | Waiting
)


@frozen
class Released:
    """Of the waits of code that is at rest, this one was met first."""

    call: str
    signal: e.SignalSent | None
    """It is only offered. `WaitClosed` says whether it was handed over."""
    by_deadline: bool


@frozen
class WaitClosed:
    """It travels among a pass's events, so that it is recorded with the turn that it belongs to."""

    call: str
    outcome: e.CallReceipt | e.CallFailed | None
    """What the code was handed, or `None` if it stopped waiting."""


@frozen
class Returned:
    """The step's function returned."""

    finished: e.StepFinished
    mismatch: Ref | None
    """Why the output doesn't fit its annotation, if it doesn't."""
    finding: e.Found | None = None
    """What a judge found."""


@frozen
class Raised:
    """The step's function raised."""

    stop: e.Stop
    retryable: bool
    timed_out: bool = False
    lost: bool = False
    """Its worker was lost, which earns a retry even if the step declares none."""


@frozen
class Suspended:
    """The pass was unwound, and the step is to be entered again later."""

    unmatched: e.Call | None = None
    """In a replay, a call that the record doesn't have."""
    again: bool = False
    """Enter it again at once, unless it has left a write of unknown outcome."""
    paced: bool = False
    """Replay it again, at the pace of the run."""
    doubt: str | None = None
    """In a replay, why the record can't tell whether a call matches."""
    lost: tuple[str, ...] = ()
    """The parked child flows that lost a race with a wait, and are to be cancelled."""


@frozen
class Diverged:
    """The step can't go on as things are, and the run is left interrupted."""

    detail: Ref
    code: str = "resume.diverged"
    summary: str = "The run no longer follows its record, so nothing new was sent"
    unmatched: e.Call | None = None


@frozen
class OutOfTime:
    """The pass was cut at its token's deadline."""


StepEvent: TypeAlias = (
    e.Drawn
    | e.CallsOrdered
    | e.CallsMatched
    | e.CallGivenUp
    | e.MapFailed
    | e.CallChunks
    | e.Warned
    | e.Cited
    | e.SessionRead
    | e.SecretUsed
    | e.WorkerUsed
)
CallsByStep: TypeAlias = tuple[tuple[str, tuple[e.CallState, ...]], ...]
NO_CALLS: CallsByStep = ()
Ending: TypeAlias = Returned | Raised | Suspended | Diverged | OutOfTime


# To the planner, from the host. Each reply is the run's record, once that is durable.


@frozen(kw_only=True)
class Start:
    tenant: str
    run_id: str
    reply: Reply[Record]
    program: Program
    context: Snapshot[Context]
    wait: bool
    """Reply when the run has paused or is sealed, and not as soon as it is running."""
    started: e.RunStarted
    payloads: tuple[Payload, ...]
    preamble: tuple[e.Event, ...]
    """Recorded in the same commit as `started`."""
    fresh_id: bool
    """The id was just made up, so the store need not be asked about it."""
    paused: bool = False
    """Only put it on record, as `interrupted`, for a `Resume` to start."""
    source: Record | None = None
    """For a replay, the record to follow."""
    drift: tuple[str, ...] = ()
    """For a replay, how the plan has changed since the run."""
    observed: tuple[tuple[e.Event, int], ...] = ()
    """Work that was done elsewhere, with its own times."""
    simulators: Simulators = MappingProxyType({})
    sampling: Sampling | None = None
    ended: Reply[Record] | None = None
    """For a caller who doesn't `wait`: answered once the run isn't executing here."""
    shown: Reply[Mapping[Ref, bytes]] | None = None
    """For one who does: it may be sent the payloads of the `Run`, to save a trip to the store."""


@frozen(kw_only=True)
class Resume:
    tenant: str
    run_id: str
    reply: Reply[Record]
    program: Program
    context: Snapshot[Context]
    wait: bool
    unasked: bool = False
    """The runtime is resuming by itself, so a changed plan is also noted on the run."""
    seen_seq: int | None = None
    """If so, the event by which it judged the run to be due. After a later one, it is refused."""
    counted: bool = False
    """None of its code runs until `run.resumed` is written, so that a crash can be counted."""
    give_up: e.Stop | None = None
    """If given, the run isn't resumed. It is left `interrupted`, with this stop and a warning."""
    ended: Reply[Record] | None = None
    """As in `Start`."""


@frozen(kw_only=True)
class Wait:
    tenant: str
    run_id: str
    reply: Reply[Record]


@frozen(kw_only=True)
class Respond:
    """A person's answer to an open request, a signal, a reminder or another host's late receipt."""

    tenant: str
    run_id: str
    reply: Reply[Record]
    order: Response | Signal | Reminder | LateReceipt
    payloads: tuple[Payload, ...] = ()


@frozen(kw_only=True)
class Cancel:
    tenant: str
    run_id: str
    reply: Reply[Record]
    order: Cancellation


@frozen(kw_only=True)
class Upgrade:
    """Record the events of a trial, in one commit."""

    tenant: str
    run_id: str
    reply: Reply[Record]
    after: int
    """How many events the run had when it was tried. With more, the reply is `Outdated`."""
    events: tuple[e.Event, ...]
    payloads: tuple[Payload, ...]


class Outdated(Refusal):
    """The run has changed since its trial."""


@frozen
class Tried:
    refusal: e.Stop | None
    events: tuple[e.Event, ...] = ()
    """What to record. There are none if the run needs no upgrade."""
    payloads: tuple[Payload, ...] = ()
    children: tuple[tuple[str, Program], ...] = ()
    """The recorded child flows that the new code asked for, by path, as it declares them."""


@frozen
class TryUpgrade:
    """Try a run's open steps under new code, with only reads sent and nothing recorded."""

    reply: Reply[Tried]
    key: RunKey
    """The trial's own: the run's id, `CHILD_MARK`, and something unique."""
    events: tuple[tuple[e.Event, int], ...]
    program: Program
    admission: e.Admission
    origin: Ref | None
    payloads: tuple[Payload, ...]
    """The new plan and origin, and every plan that the run has had."""
    by: str
    context: Snapshot[Context]
    withheld: tuple[Entry, ...]
    """As in `Stored`."""


def forwarded(forwarded: ForwardedRequest, reply: Reply[Record]) -> Respond | Cancel:
    """The planner's form of an answer or a cancellation that came from another runtime."""
    tenant, run_id, order = forwarded.tenant, forwarded.run_id, forwarded.order
    if not isinstance(order, Cancellation):
        return Respond(
            tenant=tenant, run_id=run_id, reply=reply, order=order, payloads=forwarded.payloads
        )
    return Cancel(tenant=tenant, run_id=run_id, reply=reply, order=order)


@frozen
class AppendRecord:
    """A whole linked record that runs no code, such as a judgment."""

    tenant: str
    run_id: str
    started: e.RunStarted
    events: tuple[e.Event, ...]
    payloads: tuple[Payload, ...]
    reply: Reply[Record]


@frozen
class PassOn:
    """The host's request for the store actor, which is to see all events so far."""

    request: Request | Claim | Release


@frozen
class Shutdown:
    reply: Reply[None]


HostRequest: TypeAlias = Start | Resume | Wait | Respond | Cancel | Upgrade | AppendRecord


# To the planner, from the other actors and its own tasks


@frozen
class OfferPayloads:
    """Payloads that the run's next events may name. Each is stored with the first that does."""

    key: RunKey
    payloads: tuple[Payload, ...]


StoreRequest: TypeAlias = Fetch | Read | Query | Ack | CheckLease


@frozen
class AskStore:
    """A request for the store actor, passed on behind all the run's events so far."""

    key: RunKey
    request: StoreRequest


@frozen
class OnceKey:
    """The hashes of a call's `once_per` key, and of the arguments that it would be sent with."""

    key: str
    arguments: str


@frozen
class ProposeCall:
    """Asks whether a call may be sent."""

    token: Token
    call: e.Call
    arguments: bytes
    reserve: Cost
    needs: RequestKind | None
    """What a person must give before the call can have an outcome."""
    reply: Reply[Ruling]
    lease_us: int = 0
    """For a remote call, how long its worker may go on after the host has lost touch."""
    repeats: str | None = None
    """The id of an identical write that has happened, if this one may be a retry of it."""
    editable: Ref | None = None
    """For the request, if it `needs` one."""
    edit: Edit | None = None
    terms: Terms = NO_TERMS
    once: OnceKey | None = None
    won: tuple[int, ...] = ()
    """The sequence numbers of its claims that have taken their keys."""
    key_in_doubt: bool = False
    """It took its key in a backup, and another run may have used that in the original."""
    defaulted: frozenset[Trail] = frozenset()
    """In a sample, the places in its arguments that a framework may have filled in."""


@frozen
class KeyFound:
    """The store's answer to a `Claimed`. The proposal has a new `reply`."""

    token: Token
    proposal: ProposeCall
    claim: e.KeyClaimed
    seq: int
    found: Lookup
    result: Payload | None
    """The first write's, if the call is to reuse it."""

    @property
    def reply(self) -> Reply[Ruling]:
        return self.proposal.reply


@frozen
class TakeBack:
    """The store withheld this proposal's intent. The proposal has a new `reply`."""

    proposal: ProposeCall
    reason: e.Shortage


@frozen
class OpenWait:
    token: Token
    call: str
    may_end: bool
    """False if its pass is stopping. It then only holds back those that were met after it."""


@frozen
class AtRest:
    """A step's or a tool's code only waits, and so does the code around it."""

    token: Token
    waits: tuple[OpenWait, ...]
    """From the outermost code inwards, and each one's in the order asked."""
    reply: Reply[Released | Parked]
    is_busy: bool = False
    """In a fork that inherits signals: a task is outside any call, and may yet ask for one."""


@frozen
class RefuseCall:
    """The call failed with this error before it could be proposed."""

    token: Token
    call: e.Call
    error: Ref
    reply: Reply[Ruling]


@frozen
class ReuseCall:
    """Answer `call` with the outcome of the call `source` in the run being forked or replayed."""

    token: Token
    call: e.Call
    arguments: bytes
    source: str
    reply: Reply[Ruling]


@frozen
class CallEnded:
    """A call's outcome. It needs no token, so that a late receipt is kept too."""

    key: RunKey
    outcome: e.CallReceipt | e.CallFailed | e.CallUnknown | e.CallVoid
    executing: bool
    """The tool's code is still running, and `ToolExited` or another outcome will follow."""
    reply: Reply[Recorded]


@frozen
class WillReconcile:
    """A write that was cut will be reconciled again. `ToolExited` or its outcome will follow."""

    key: RunKey
    call: e.Call


@frozen
class ToolExited:
    """The code of a call that was given up on has stopped running."""

    key: RunKey
    call: str


@frozen
class RecordProduct:
    """An artifact or a piece of evidence."""

    token: Token
    event: e.ArtifactMade | e.EvidenceGiven
    blocking: bool
    """Evidence that didn't pass stops the flow."""
    reply: Reply[Product | Parked]


@frozen
class Appending:
    items: tuple[e.ArtifactMade, ...]
    replace: bool
    length: int
    """How many appends the session had when the store was asked."""


@frozen
class UseSession:
    """Record a call to the run's session, `ctx.undo` or `ctx.keep`, together with its result."""

    token: Token
    call: e.Call
    result: Ref
    appending: Appending | None
    reply: Reply[Ruling]


@frozen
class AwaitUndos:
    """After `ctx.undo`. The reply says whether they are done. If not, the step must be unwound."""

    token: Token
    reply: Reply[bool]


@frozen
class FindArtifact:
    """Asks for the artifact at a path of this run."""

    token: Token
    path: str
    reply: Reply[ArtifactRecord | Parked | None]


@frozen
class RunChild:
    token: Token
    path: str
    program: Program
    admission: e.Admission
    context: Snapshot[Context]
    reply: Reply[Record | Parked | Unrecorded]


@frozen
class Revoke:
    """The step is being unwound: grant it nothing more, and halt its children."""

    token: Token
    grace_seconds: float | None


@frozen
class CallStuck:
    """A call at `path` won't return in this pass, so nor will the tools that enclose it."""

    token: Token
    path: str


@frozen
class PassEnded:
    token: Token
    ending: Ending


@frozen
class CheckEnded:
    key: RunKey
    check_id: int
    findings: tuple[e.Found, ...]
    """Empty if time ran out first."""
    warnings: tuple[e.Warned, ...] = ()


@frozen
class GuardsEnded:
    key: RunKey
    check_id: int
    objection: e.Found | None
    """The finding of the first guard that did not pass."""
    out_of_time: bool = False
    warnings: tuple[e.Warned, ...] = ()


@frozen
class Decided:
    """The verifier's answer to `Arbitrate`."""

    key: RunKey
    flow: str
    problems: tuple[str, ...]
    decision: Decision
    verdict: Verdict | None = None
    report: Ref | None = None
    findings: tuple[e.Found, ...] = ()
    """Built-in findings that took a read of the store."""


@frozen
class CannotVerify:
    """A check, a guard or the decision on `flow` can't be had for now. A resume asks again."""

    key: RunKey
    stop: e.Stop
    check_id: int | None = None
    flow: str | None = None


@frozen
class RunLoaded:
    """From a task of the planner's own: the run that it claimed has been read, or can't be."""

    key: RunKey


@frozen
class TurnNews:
    """From a task of the planner's own: the store's answer about a run's turn in its session."""

    key: RunKey
    seq: int
    """Of the event with which the run queued."""
    news: bool | tuple[Entry, ...] | e.Warned
    """The answer to `AwaitTurn` or `AwaitSignal`, the unreceived signals, or why there are none."""


@frozen
class ResumeWritten:
    """From a task of the planner's own: a `counted` resume is on record, up to this event."""

    key: RunKey
    seq: int


@frozen
class StoreStalled:
    """The store has kept these runs waiting for so long."""

    keys: tuple[RunKey, ...]
    seconds: float


@frozen
class SendHeld:
    """From a timer of the planner's own: send the recorder the events that were held back."""


@frozen
class HaveQuotas:
    """The store must decide on every call of these tenants."""

    tenants: frozenset[str]


@frozen
class RunLost:
    """Another host has taken the run. The store drops all that this one still records of it."""

    key: RunKey


@frozen
class RoomNews:
    """An `AwaitRoom` has been answered, or its period has ended."""

    asked: AwaitRoom


@frozen
class WaitDue:
    """From a timer of the planner's own: a parked step is due, while its run goes on."""

    key: RunKey


Proposal: TypeAlias = ProposeCall | ReuseCall | RefuseCall
FromStep: TypeAlias = (
    KeyFound
    | Proposal
    | AtRest
    | RecordProduct
    | FindArtifact
    | UseSession
    | AwaitUndos
    | RunChild
    | Revoke
    | CallStuck
    | PassEnded
)
FromVerifier: TypeAlias = CheckEnded | GuardsEnded | Decided | CannotVerify
AboutStore: TypeAlias = (
    OfferPayloads
    | AskStore
    | PassOn
    | SendHeld
    | StoreStalled
    | RunLoaded
    | TurnNews
    | ResumeWritten
)
AboutCalls: TypeAlias = CallEnded | WillReconcile | ToolExited


@frozen
class FromPass:
    """A message from a pass, behind the payloads and events that it has queued since its last."""

    token: Token
    payloads: tuple[Payload, ...]
    """As in `OfferPayloads`."""
    events: tuple[StepEvent | WaitClosed, ...]
    message: FromStep | AboutCalls | None


ToPlanner: TypeAlias = (
    HostRequest
    | WaitDue
    | TryUpgrade
    | Shutdown
    | AboutStore
    | FromPass
    | FromStep
    | AboutCalls
    | TakeBack
    | HaveQuotas
    | RunLost
    | RoomNews
    | FromVerifier
)


# To the executors


@frozen(kw_only=True)
class RunStep:
    """Execute one pass through a step, and answer with `PassEnded`."""

    token: Token
    program: Program
    spec: StepSpec
    values: tuple[tuple[str, Ref], ...]
    """The step's arguments, as references to outputs and inputs."""
    context: Snapshot[Context]
    delay_seconds: float
    policy: MatchPolicy
    history: History
    other_steps_writes: tuple[e.CallInherited, ...]
    """In a fork, the writes of other steps that this one could repeat."""
    unowned_writes: frozenset[str]
    """The ids of those that their own steps will not ask for."""
    secrets: tuple[str, ...]
    """The names of the secrets that the run has used."""
    simulators: Simulators
    verdict: e.Found | None
    """For a judge, its finding but for the result."""
    calls: CallsByStep
    draws: tuple[e.Drawn, ...]
    recorded: frozenset[Ref] = frozenset()
    """The inputs of its recorded child flows, and in a replay all else that the step gave."""
    is_unwritten: bool = False
    """`history` may hold an outcome that is not yet in the journal, so wait until it is."""
    undoing: Undoing | None = None
    sampling: Sampling | None = None

    @property
    def is_async(self) -> bool:
        return self.undoing is not None or self.function.is_async

    @property
    def function(self) -> Function:
        program = self.program
        return program.checks[self.verdict.rule] if self.verdict else program.steps[self.spec.id]


@frozen
class Unwind:
    """Stop a pass, once its calls in flight have ended.

    With `grace_seconds`, writes get that long, and other calls are cut at once.
    """

    token: Token
    grace_seconds: float | None


@frozen
class ExtendDeadline:
    """The run has waited this long for the store, so the step's deadlines move."""

    token: Token
    seconds: float


@frozen
class LearnSecrets:
    """From the host: the store has used secrets of these names, so their values must be masked."""

    names: tuple[str, ...]
    reply: Reply[None]


ToExecutors: TypeAlias = RunStep | Unwind | ExtendDeadline | LearnSecrets


# To the verifier


@frozen(kw_only=True)
class RunCheck:
    key: RunKey
    check_id: int
    flow: str
    program: Program
    work: CheckWork
    visibility: Visibility
    values: tuple[tuple[str, Ref], ...]
    calls: CallsByStep
    context: Snapshot[Context]
    deadline: float


@frozen
class EarlierCalls:
    """How a step's sent calls differ from those in the last message about the same pass."""

    token: Token
    changed: tuple[e.CallState, ...]
    removed: tuple[str, ...]
    as_of: int | None = None
    """If set, these are the calls of the run being replayed, which are kept apart from the
    replay's own. The guard sees them as they stood at this sequence number."""


@frozen
class GuardScope:
    """The guards that one flow sets on a call, with the earlier calls of the step in that flow."""

    flow: str
    step: str
    program: Program
    guards: tuple[str, ...]
    earlier: EarlierCalls
    payloads: tuple[Payload, ...]
    """Some that the step's calls have made since the last message. The store has all the others."""


@frozen(kw_only=True)
class RunGuards:
    key: RunKey
    check_id: int
    call: e.Call
    arguments: bytes
    edited: bytes | Ref | None
    """The arguments that a person approved in their place."""
    visibility: Visibility
    scopes: tuple[GuardScope, ...]
    context: Snapshot[Context]
    deadline: float


@frozen
class CancelCheck:
    """The answer to this check or guard is no longer wanted."""

    check_id: int


@frozen(kw_only=True)
class Arbitrate:
    """Goes by way of the recorder, which finalizes a root flow's trace and adds `problems`."""

    record: Record
    flow: str
    plan: Plan | None
    source: Record | None
    drift: tuple[str, ...]
    outputs: Reply[Mapping[Ref, bytes]]
    """The store's answer to a `Fetch` of the flow's outputs, which travels beside this."""
    problems: tuple[str, ...] = ()


ToVerifier: TypeAlias = RunCheck | RunGuards | CancelCheck | Arbitrate


# To the recorder


@frozen
class NewEvent:
    key: RunKey
    event: e.Event
    at_us: int


@frozen
class ResumeChain:
    """Go on with a stored run's hash chain from where it ends."""

    head: Entry
    events: tuple[tuple[e.Event, int], ...]


@frozen
class CloseChain:
    """The run is no longer owned here."""

    key: RunKey


Recordable: TypeAlias = (
    NewEvent
    | OfferPayloads
    | Ack
    | ResumeChain
    | CloseChain
    | Claim
    | ClaimNew
    | Release
    | Request
    | Arbitrate
)


@frozen
class Batch:
    """All that the planner decided on one batch of its inbox. The events form one commit."""

    items: tuple[Recordable, ...]


@frozen
class Inboxes:
    """The actors' addresses, which are all that they know of each other."""

    planner: Inbox[ToPlanner] = field(factory=Inbox)
    executors: Inbox[ToExecutors] = field(factory=Inbox)
    recorder: Inbox[Batch] = field(factory=Inbox)
    verifier: Inbox[ToVerifier] = field(factory=Inbox)
    store: Inbox[ToStore] = field(factory=Inbox)

    def close(self) -> None:
        for inbox in (self.planner, self.executors, self.recorder, self.verifier, self.store):
            inbox.close()

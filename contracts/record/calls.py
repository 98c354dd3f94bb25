"""A call's identity, and how its events change its state."""

from collections.abc import Iterable
from hashlib import sha256
from operator import attrgetter

from attrs import define, evolve, field, frozen

from affidavit.contracts.budgets import NO_COST
from affidavit.contracts.names import CALL_SEGMENT, join
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record import events as e
from affidavit.contracts.record.events import CallsOrdered, CallState, RunStarted, Turn
from affidavit.contracts.vocabulary import CallStatus, Cut, Effect, RequestKind

ASK = "ctx.ask"
RECEIVE = "ctx.receive"
SLEEP = "ctx.sleep"
SLEEP_UNTIL = "ctx.sleep_until"
ITEMS = "ctx.session.items"
APPEND = "ctx.session.append"
SESSION_CALLS = frozenset({ITEMS, APPEND})
UNDO = "ctx.undo"
KEEP = "ctx.keep"
MARKS = frozenset({UNDO, KEEP})
OWN_CALLS = SESSION_CALLS | MARKS
_SOURCES = {Effect.READ: "data", Effect.MODEL: "model"}
_WAITS_SOURCES = {ASK: "human", RECEIVE: "data"}
_UNSENT = (CallStatus.REQUESTED, CallStatus.DENIED, CallStatus.VOID)
_NOT_THE_TOOLS_DOING = (Cut.STOPPED, Cut.CRASH, Cut.RESTORED)
_WAIT = Effect.WAIT
_OPENED = attrgetter("opened")


def _hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()


def call_id(path: str, tool: str, digest: str, occurrence: int) -> str:
    return _hash(f"{path}\n{tool}\n{digest}\n{occurrence}")[:32]


def enclosing_calls(path: str) -> list[str]:
    """The ids of the calls whose tools made what lies at `path`."""
    parts = path.split("/")[1:]
    return [part.removeprefix(CALL_SEGMENT) for part in parts if part.startswith(CALL_SEGMENT)]


def moved_inside(states: Iterable[CallState], source: str, call: e.Call) -> list[CallState]:
    """The calls made inside another run's call `source`, as if `call` had made them.

    An adopted call has a new id, by which its undo must find the writes inside it.
    """

    def moved(inside: e.Call) -> e.Call:
        rest = inside.path.partition(CALL_SEGMENT + source)[2]
        return evolve(inside, step=call.step, path=join(call.path, CALL_SEGMENT + call.id) + rest)

    return [evolve(state, call=moved(state.call), source=state.call.id) for state in states]


def is_tool_call(call: e.Call) -> bool:
    """False for the calls that the runtime answers itself."""
    return call.effect is not _WAIT and call.tool not in OWN_CALLS


def entropy_source(call: e.Call) -> str | None:
    if call.effect is _WAIT:
        return _WAITS_SOURCES.get(call.tool)
    return _SOURCES.get(call.effect)


def idempotency_key(tenant: str, run_id: str, started: RunStarted, call: str) -> str:
    """The same for every resend of a call, in forks too, unless a fork was told to repeat it."""
    owner = dict(started.repeats).get(call) or started.first_run or run_id
    return _hash(f"{tenant}\n{owner}\n{call}")


def covers(state: CallState, call: e.Call) -> bool:
    """Whether what was approved or sent under the id of `call` was that very call."""
    return state.call.arguments == call.arguments and same_bound(state.call, call)


def arguments_of(state: CallState) -> Ref:
    """Those that it was sent with, or is to be."""
    return state.edited or state.call.arguments


def same_bound(recorded: e.Call, call: e.Call) -> bool:
    """Format 1 didn't record what a `partial` had bound, so its calls match any values."""
    return recorded.bound in (None, call.bound)


def after_intent(
    before: CallState | None,
    event: e.CallIntent,
    attempt: int,
    seq: int,
    at_us: int,
    *,
    format: int,
    entered: int,
) -> CallState:
    """`entered` is the sequence number at which its step's present pass began."""
    cut = Cut.RESTORED if event.doubted else None
    if before is None:
        return CallState(
            event.call,
            CallStatus.SENT,
            attempt,
            seq,
            at_us,
            tries=1,
            cut=cut,
            cost=event.reserve,
            lease_us=event.lease_us,
        )
    is_own_retry = before.status is CallStatus.FAILED and not before.final
    is_own_retry &= max(before.opened, before.resent) > entered
    is_unknown = before.status is CallStatus.UNKNOWN
    same_round = is_unknown or (before.attempt == attempt and not (before.error and before.final))
    return CallState(
        event.call,
        CallStatus.SENT,
        attempt,
        before.opened,
        before.started_us if before.tries else at_us,
        closed=before.closed,
        resent=seq,
        tries=before.tries + 1 if same_round else 1,
        stops=before.stops if same_round else 0,
        failures=before.failures
        if before.attempt == attempt and not (before.status is CallStatus.FAILED and before.final)
        else 0,
        left=before.left and not before.tries,
        waited_us=before.waited_us,
        cut=cut,
        approved=before.approved and covers(before, event.call),
        cost=event.reserve,
        lease_us=event.lease_us,
        asked=before.asked,
        sent_us=before.sent_us if is_own_retry or format == 1 else at_us,
        repeats=before.repeats,
        given_up=before.given_up and is_unknown,
        edited=event.edited,
    )


def after_outcome(
    before: CallState,
    event: e.CallReceipt | e.CallFailed | e.CallUnknown | e.CallVoid,
    seq: int,
    at_us: int,
) -> CallState:
    closed, final = before.closed or seq, True
    result, error, cut, by = None, None, None, None
    match event:
        case e.CallReceipt():
            status, cost, estimated = CallStatus.RETURNED, event.cost, event.estimated
            result, by = event.result, event.by
        case e.CallFailed():
            status, cost, estimated = CallStatus.FAILED, event.cost, event.estimated
            result, error, final = event.chunks, event.error, event.final
            closed = closed if final else before.closed
        case e.CallUnknown():
            status, cost, estimated = CallStatus.UNKNOWN, before.cost, before.cost != NO_COST
            result, error, cut = event.chunks, event.error, event.cut
            seen = cut is Cut.ABANDONED and before.call.effect is not Effect.WRITE
            closed = closed if seen else before.closed
        case e.CallVoid():
            status, cost, estimated = CallStatus.VOID, NO_COST, False
            by, closed = event.by, before.closed
    failed_again = seq if before.closed and status is CallStatus.FAILED else 0
    stops = before.stops + (cut in _NOT_THE_TOOLS_DOING)
    failures = before.failures + (not final)
    left = before.left and (status is CallStatus.VOID or before.call.effect is not Effect.WRITE)
    lease_us = event.lease_us if isinstance(event, e.CallUnknown) else 0
    ended_us, source = at_us, None
    # So many keywords would take as long as all the rest.
    return CallState(
        before.call,
        status,
        before.attempt,
        before.opened,
        before.started_us,
        closed,
        before.resent,
        failed_again,
        ended_us,
        before.tries,
        stops,
        failures,
        left,
        before.waited_us,
        result,
        error,
        final,
        cut,
        before.approved,
        by,
        cost,
        estimated,
        source,
        lease_us,
        before.asked,
        before.sent_us,
        before.repeats,
        before.given_up,
        before.edited,
    )


def after_answer(
    before: CallState, kind: RequestKind, answer: e.RequestAnswered, seq: int, at_us: int
) -> CallState:
    if kind is RequestKind.UNKNOWN_OUTCOME and not answer.granted:
        call = before.call.id
        outcome = e.CallFailed(call, answer.value) if answer.value else e.CallVoid(call, answer.by)
        return evolve(after_outcome(before, outcome, seq, at_us), by=answer.by)
    if kind is RequestKind.UNDO:
        unsent = CallState(before.call, CallStatus.REQUESTED, before.attempt, seq, at_us)
        return evolve(unsent, approved=True, edited=before.edited) if answer.granted else before
    if not answer.granted:
        return denied(before, answer.by, answer.value, seq, at_us)
    if kind in (RequestKind.APPROVAL, RequestKind.REPEAT):
        return evolve(before, approved=True, edited=answer.edited)
    assert answer.value is not None
    receipt = e.CallReceipt(before.call.id, answer.value, before.cost, before.estimated, answer.by)
    return after_outcome(before, receipt, seq, at_us)


def denied_repeat(second: CallState, first: CallState, by: str, seq: int, at_us: int) -> CallState:
    """A repeat that a person denied has the result of the write that it would have repeated."""
    return evolve(
        second,
        status=CallStatus.RETURNED,
        result=first.result,
        error=None,
        by=by,
        source=first.call.id,
        edited=first.edited,
        closed=seq,
        ended_us=at_us,
    )


def refused(before: CallState, error: str, attempt: int, seq: int, at_us: int) -> CallState:
    failed = after_outcome(before, e.CallFailed(before.call.id, error), seq, at_us)
    return evolve(failed, attempt=attempt, sent_us=at_us)


def denied(before: CallState, by: str, reason: str | None, seq: int, at_us: int) -> CallState:
    return evolve(
        before,
        status=CallStatus.DENIED,
        by=by,
        result=None,
        error=reason,
        closed=before.closed or seq,
        ended_us=at_us,
    )


def for_next_attempt(before: CallState) -> CallState:
    """Clears `left` on an answered call, so that a step's retry gets the answer that it missed."""
    answered = before.status in (CallStatus.RETURNED, CallStatus.DENIED)
    return evolve(before, left=False) if before.left and answered else before


def sent_calls(states: Iterable[CallState]) -> list[CallState]:
    """What `af.Calls` holds: the tool calls that were sent, in the order first sent."""
    made = (s for s in states if s.tries or s.reused_from)
    sent = [s for s in made if s.status not in _UNSENT and is_tool_call(s.call)]
    return sorted(sent, key=_OPENED)


def lease_left_seconds(state: CallState, now_us: int) -> float:
    """How much longer a worker could still be executing a write whose outcome is unknown."""
    return min(state.lease_us, max(0, state.ended_us + state.lease_us - now_us)) / 10**6


def may_yet_land(state: CallState) -> bool:
    """Whether a write of unknown outcome was cut while its request or thread was under way."""
    return state.cut not in (Cut.ERROR, Cut.RESTORED)


def settle_left_seconds(
    state: CallState, settle_seconds: float, timeout_seconds: float | None, now_us: int
) -> float | None:
    """How much longer an interrupted write could still take effect, or `None` if no one knows.

    On a host that has lost its lease, only the tool's timeout ends it.
    """
    if not may_yet_land(state):
        return 0.0
    if state.taken_us:
        if timeout_seconds is None:
            return None
        settle_seconds += timeout_seconds
    passed_seconds = (now_us - max(state.ended_us, state.taken_us)) / 10**6
    return min(settle_seconds, max(0.0, settle_seconds - passed_seconds))


def is_unreleased(state: CallState) -> bool:
    """Whether it waits for a request, or for its turn once that is answered."""
    return state.held or state.status is CallStatus.REQUESTED


def was_withheld(state: CallState) -> bool:
    """Whether the store took back its only intent."""
    return state.status is CallStatus.VOID and not (state.tries or state.left)


def may_have_written(state: CallState) -> bool:
    sent = (CallStatus.RETURNED, CallStatus.UNKNOWN)
    return state.call.effect is Effect.WRITE and state.status in sent


@frozen
class Order:
    """The order in which one step's or tool's code asked for its calls and got their answers."""

    attempt: int = 0
    turns: tuple[Turn, ...] = ()
    """Those of the latest pass."""
    earlier: tuple[Turn, ...] = ()
    """Those of earlier passes that it didn't follow, the newest pass first."""

    @property
    def is_known(self) -> bool:
        return bool(self.turns or self.earlier or self.attempt)


NO_ORDER = Order()


@define
class GrowingOrder:
    """An `Order` while the fold is still adding `calls.ordered` events to it."""

    attempt: int = 0
    turns: list[Turn] = field(factory=list)
    earlier: tuple[Turn, ...] = ()

    def apply(self, event: CallsOrdered) -> None:
        if event.start < len(self.turns):
            self.earlier = (*self.turns[event.start :], *self.earlier)
            del self.turns[event.start :]
        self.attempt = event.attempt
        self.turns += event.turns

    def freeze(self) -> Order:
        return Order(self.attempt, tuple(self.turns), self.earlier)

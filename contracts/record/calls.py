"""A call's identity, and how its events change its state."""

from hashlib import sha256

from attrs import evolve

from affidavit.contracts.budgets import NO_COST
from affidavit.contracts.record import events as e
from affidavit.contracts.record.events import CallState, RunStarted
from affidavit.contracts.vocabulary import CallStatus, Cut, Effect, RequestKind

MAP_SEGMENT = "map:"
CALL_SEGMENT = "call:"
CHILD_SEGMENT = "flow:"


def _hash(*parts: object) -> str:
    return sha256("\n".join(map(str, parts)).encode()).hexdigest()


def call_id(path: str, tool: str, digest: str, occurrence: int) -> str:
    return _hash(path, tool, digest, occurrence)[:32]


def idempotency_key(tenant: str, run_id: str, started: RunStarted, call: str) -> str:
    """The same for every resend of a call, in forks too, unless a fork was told to repeat it."""
    owner = dict(started.repeats).get(call) or started.first_run or run_id
    return _hash(tenant, owner, call)


def after_intent(
    before: CallState | None, event: e.CallIntent, attempt: int, seq: int, at_us: int
) -> CallState:
    if before is None:
        return CallState(
            event.call, CallStatus.SENT, attempt, seq, at_us, tries=1, cost=event.reserve
        )
    same_round = before.attempt == attempt and not (before.error and before.final)
    return CallState(
        event.call,
        CallStatus.SENT,
        attempt,
        before.opened,
        before.started_us if before.tries else at_us,
        closed=before.closed,
        tries=before.tries + 1 if same_round or before.status is CallStatus.UNKNOWN else 1,
        approved=before.approved,
        cost=event.reserve,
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
    return CallState(
        before.call,
        status,
        before.attempt,
        before.opened,
        before.started_us,
        closed=closed,
        ended_us=at_us,
        tries=before.tries,
        result=result,
        error=error,
        final=final,
        cut=cut,
        approved=before.approved,
        by=by,
        cost=cost,
        estimated=estimated,
    )


def after_answer(
    before: CallState, kind: RequestKind, answer: e.RequestAnswered, seq: int, at_us: int
) -> CallState:
    if kind is RequestKind.UNKNOWN_OUTCOME and not answer.granted:
        return after_outcome(before, e.CallVoid(before.call.id, answer.by), seq, at_us)
    if not answer.granted:
        return denied(before, answer.by, answer.value, seq, at_us)
    if kind is RequestKind.APPROVAL:
        return evolve(before, approved=True)
    assert answer.value is not None
    receipt = e.CallReceipt(before.call.id, answer.value, before.cost, before.estimated, answer.by)
    return after_outcome(before, receipt, seq, at_us)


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

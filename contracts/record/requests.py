"""Binding a person's answer to exactly one request."""

from hashlib import sha256
from typing import Any

from attrs import evolve, frozen

from affidavit.contracts.budgets import DIMENSIONS, Budget
from affidavit.contracts.limits import moment
from affidavit.contracts.payloads import Ref
from affidavit.contracts.phrases import answer_words
from affidavit.contracts.record.events import (
    Call,
    CallReceipt,
    RequestAnswered,
    RequestOpened,
    Warned,
)
from affidavit.contracts.record.state import Record, RequestState
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.vocabulary import CallStatus, Effect, RequestKind, Withdrawal

_HOW = {
    RequestKind.APPROVAL: "approve or deny",
    RequestKind.QUESTION: "answer or deny",
    RequestKind.UNKNOWN_OUTCOME: "resolve",
    RequestKind.ESCALATION: "approve or deny",
    RequestKind.REPEAT: "approve or deny",
    RequestKind.UNDO: "approve or deny",
    RequestKind.BUDGET: "raise_budget or deny",
    RequestKind.SIGNAL: "signal",
    RequestKind.ONCE: "resume once the first write with its key has an outcome",
    RequestKind.QUOTA: "set_quota with a higher limit, or cancel the run",
    RequestKind.TIMER: "resume once its time has come",
}


@frozen(kw_only=True)
class Response:
    """What a person said. `kinds` are the requests that it can be an answer to."""

    kinds: tuple[RequestKind, ...]
    request: str | None
    by: str
    granted: bool
    value: Ref | None = None
    budget: Budget | None = None
    warnings: tuple[Warned, ...] = ()
    checked_for: str | None = None
    """The id of the call whose type `value` was held to."""
    edited: Ref | None = None

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.request, str | None):
            raise Refusal("request.unknown", f"{self.request!r:.80} is no id. Give a request's id.")


@frozen
class Signal:
    """One on its way to a run. A second with the same id adds nothing."""

    id: str
    name: str
    value: Ref
    warnings: tuple[Warned, ...] = ()


@frozen
class Reminder:
    """What the run waits for is there, such as its session's signal. If parked, it is due."""


@frozen
class LateReceipt:
    """From a host whose write returned after another had taken the run."""

    receipt: CallReceipt


@frozen
class Cancellation:
    by: str | None
    fork: str | None = None
    """The fork that is to take the run's place."""


def request_id(run_id: str, number: int) -> str:
    return "req-" + sha256(f"{run_id}\n{number}".encode()).hexdigest()[:10]


def addressed(record: Record, response: Response, now_us: int) -> RequestOpened:
    """The open request that `response` answers."""
    known = {state.request.id: state for state in _put_to_people(record)}
    wanted = response.request
    if wanted is None and len(known) > 1:
        open_ids = (
            ", ".join(request.id for request in record.pending if request.id in known) or "none"
        )
        raise Refusal(
            "request.ambiguous",
            f"Run {record.run_id} has had {len(known)} requests, so name the one that you mean "
            f"with request= or --request. Open now: {open_ids}.",
        )
    if (state := named(record, wanted)) is None:
        which = (
            f" {wanted!r}.{suggestion(wanted, known)}" if wanted is not None else " for a person."
        )
        raise Refusal("request.unknown", f"Run {record.run_id} has no request{which}")
    request = state.request
    if request not in record.pending:
        raise closed(state)
    if request.request_kind not in response.kinds:
        raise Refusal(
            "answer.invalid",
            f"Request {request.id} is of kind {request.request_kind}: "
            f"use {_HOW[request.request_kind]}.",
        )
    if request.expires_us is not None and request.expires_us <= now_us:
        raise closed(evolve(state, withdrawn=Withdrawal.EXPIRED))
    return request


def _put_to_people(record: Record) -> list[RequestState]:
    return [state for state in record.requests if state.request.request_kind.needs_a_person]


def named(record: Record, wanted: str | None) -> RequestState | None:
    """The request with that id, or with no id, the only one that the run has put to a person."""
    found = [state for state in record.requests if state.request.id == wanted]
    found = _put_to_people(record) if wanted is None else found
    return found[0] if len(found) == 1 else None


def call_meant(record: Record, wanted: str | None) -> Call | None:
    """The call of the request that is being answered.

    A write that a crash cut has no request until it is answered, so a lone such write counts too.
    """
    if state := named(record, wanted):
        return state.request.call
    cut = (CallStatus.SENT, CallStatus.UNKNOWN)
    writes = [
        state.call
        for state in record.calls.values()
        if state.call.effect is Effect.WRITE and state.status in cut
    ]
    return writes[0] if len(writes) == 1 and wanted is None and not _put_to_people(record) else None


class RepeatedAnswer(Refusal):
    """The same person has given this very answer, and it stands."""


def closed(state: RequestState, response: Response | None = None, said: str = "") -> Refusal:
    """For an answer that comes too late. `said` is the value of the first one, in words."""
    request, answer = state.request, state.answer
    if state.withdrawn is Withdrawal.EXPIRED and request.expires_us is not None:
        at = moment(request.expires_us)
        message = f"Request {request.id} expired at {at:%Y-%m-%d %H:%M:%S} UTC."
        return Refusal("request.answered", f"{message} This answer was not recorded.")
    if answer is None:
        message = f"Request {request.id} needs no answer now. Nothing was changed."
        return Refusal("request.answered", message)
    at = moment(state.answered_us)
    deed = answer_words(request.request_kind, answer.granted) + (f" ({said})" if said else "")
    how = f"{answer.by!r} {deed} at {at:%Y-%m-%d %H:%M:%S} UTC"
    if response is not None and _repeats(response, request, answer):
        message = f"Request {request.id} already has this answer, which stands: {how}."
        return RepeatedAnswer("request.answered", message)
    message = f"Request {request.id} was already answered: {how}. This answer was not recorded."
    return Refusal("request.answered", message)


def _repeats(response: Response, request: RequestOpened, answer: RequestAnswered) -> bool:
    limits = _limits(response.budget) if response.budget else {}
    return (
        request.request_kind in response.kinds
        and (response.by, response.granted) == (answer.by, answer.granted)
        and response.edited == answer.edited
        and (response.value == answer.value or request.repeats is not None)
        and all(getattr(answer.budget, name, None) == limit for name, limit in limits.items())
    )


def answer_to(record: Record, request: RequestOpened, response: Response) -> RequestAnswered:
    if request.call and response.checked_for not in (None, request.call.id):
        message = f"Request {request.id} has only just been opened. Look at it, and answer again."
        raise Refusal("run.busy", message)
    budget = None
    if response.budget is not None:
        current = record.budgets[request.account or ""]
        assert current is not None and request.dimension is not None
        budget = _raised(current, response.budget, request.dimension)
    value = response.value
    if request.repeats is not None and not response.granted:
        value = record.calls[request.repeats].result
    return RequestAnswered(
        request.id, response.by, response.granted, value, budget, response.edited
    )


def _limits(given: Budget) -> dict[str, Any]:
    return {name: getattr(given, name) for name in DIMENSIONS if getattr(given, name) is not None}


def _raised(current: Budget, given: Budget, exhausted: str) -> Budget:
    limits = _limits(given)
    old = getattr(current, exhausted)
    if limits.get(exhausted, old) <= old:
        raise Refusal(
            "answer.invalid",
            f"The {exhausted} budget ran out at {old}. Give a new total for it above that.",
        )
    for name, limit in limits.items():
        if getattr(current, name) is None or limit < getattr(current, name):
            raise Refusal("answer.invalid", f"{name}={limit} would lower the budget, not raise it.")
    return evolve(current, **limits)

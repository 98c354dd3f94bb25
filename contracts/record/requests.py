"""Binding a person's answer to exactly one request."""

from hashlib import sha256

from attrs import evolve, frozen

from affidavit.contracts.budgets import DIMENSIONS, Budget
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.events import RequestAnswered, RequestOpened, Warned
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.vocabulary import RequestKind

_HOW = {
    RequestKind.APPROVAL: "approve or deny",
    RequestKind.QUESTION: "answer or deny",
    RequestKind.UNKNOWN_OUTCOME: "resolve",
    RequestKind.ESCALATION: "approve or deny",
    RequestKind.REPEAT: "approve or deny",
    RequestKind.BUDGET: "raise_budget or deny",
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

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.request, str | None):
            raise Refusal("request.unknown", f"{self.request!r:.80} is no id. Give a request's id.")


@frozen
class Cancellation:
    by: str | None
    fork: str | None = None
    """The fork that is to take the run's place."""


def request_id(run_id: str, number: int) -> str:
    return "req-" + sha256(f"{run_id}\n{number}".encode()).hexdigest()[:10]


def addressed(record: Record, response: Response) -> RequestOpened:
    """The open request that `response` answers."""
    known = {state.request.id: state for state in record.requests}
    wanted = response.request
    if wanted is None and len(known) > 1:
        open_ids = ", ".join(request.id for request in record.pending) or "none"
        raise Refusal(
            "request.ambiguous",
            f"Run {record.run_id} has had {len(known)} requests, so name the one that you mean "
            f"with request= or --request. Open now: {open_ids}.",
        )
    state = known.get(wanted) if wanted is not None else next(iter(known.values()), None)
    if state is None:
        named = f" {wanted!r}.{suggestion(wanted, known)}" if wanted is not None else "."
        raise Refusal("request.unknown", f"Run {record.run_id} has no request{named}")
    request = state.request
    if request not in record.pending:
        why = f"was answered by {state.answer.by!r}" if state.answer else "needs no answer now"
        raise Refusal("request.answered", f"Request {request.id} {why}. Nothing was changed.")
    if request.request_kind not in response.kinds:
        raise Refusal(
            "answer.invalid",
            f"Request {request.id} is of kind {request.request_kind}: "
            f"use {_HOW[request.request_kind]}.",
        )
    return request


def answer_to(record: Record, request: RequestOpened, response: Response) -> RequestAnswered:
    budget = None
    if response.budget is not None:
        current = record.budgets[request.account or ""]
        assert current is not None and request.dimension is not None
        budget = _raised(current, response.budget, request.dimension)
    value = response.value
    if request.repeats is not None and not response.granted:
        value = record.calls[request.repeats].result
    return RequestAnswered(request.id, response.by, response.granted, value, budget)


def _raised(current: Budget, given: Budget, exhausted: str) -> Budget:
    limits = {name: getattr(given, name) for name in DIMENSIONS if getattr(given, name) is not None}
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

"""From what a step's code returned or raised to how its pass has ended."""

from functools import partial

import anyio
from attrs import evolve

from affidavit.actors.aside import aside
from affidavit.actors.executors.attempt import Attempt
from affidavit.actors.executors.divergence import (
    PASSING,
    divergence,
    obstruction,
    unpaid,
)
from affidavit.actors.executors.track import Track
from affidavit.actors.mail import messages as m
from affidavit.actors.usercode.containment import (
    Error,
    Outcome,
    Value,
)
from affidavit.actors.usercode.errors import is_denial, record_error, sole, was_lost
from affidavit.actors.usercode.verdicts import read_verdict
from affidavit.contracts.artifacts.schemas import schema_of, schema_problem
from affidavit.contracts.judging.builtin import OWNERS
from affidavit.contracts.reading.details import detail_of
from affidavit.contracts.record.events import Found, StepFinished, Stop
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.annotations.typecheck import mismatch
from affidavit.contracts.values.bulk import is_large
from affidavit.contracts.values.codec import write
from affidavit.contracts.values.jsontext import dumps
from affidavit.contracts.vocabulary import Owner, Status, StepKind


async def ending_of(attempt: Attempt, track: Track, outcome: Outcome, *, late: bool) -> m.Ending:
    order = attempt.order
    if isinstance(attempt.ending, m.Diverged) and (
        attempt.ending.code in PASSING or not attempt.tape.replaying
    ):
        return attempt.ending
    if late and anyio.current_time() >= attempt.token.deadline:
        return m.OutOfTime()
    if order.cut or (attempt.tape.replaying and attempt.ending is not None):
        stray = attempt.stray
        return m.Suspended(attempt.tape.stray_to_report(stray) if order.cut else stray)
    if attempt.unsure or (attempt.ending is not None and (attempt.stopped_in_time or not late)):
        return attempt.ending or m.Suspended()
    # A step that gave up on a held call has left its record, whatever it raised then.
    gave_up = attempt.tape.held_since is not None
    if (gave_up or isinstance(outcome, Value)) and (missed := unpaid(track)) is not None:
        return await divergence(attempt, None, missed)
    match outcome:
        case Value() | Error() if order.verdict is not None:
            return await _judged(attempt, order.verdict, outcome)
        case _ if late:
            seconds = order.spec.timeout_seconds
            timeout = TimeoutError(f"the step took more than {seconds} seconds")
            return evolve(await _raised(attempt, timeout), timed_out=True)
        case Error(error) if isinstance(cause := sole(error), Refusal) and cause.code in PASSING:
            return await obstruction(attempt, cause)
        case Error(error) if isinstance(cause := sole(error), Refusal) and _got_further(
            cause, track
        ):
            return await obstruction(attempt, cause)
        case Error(error):
            return await _raised(attempt, sole(error))
        case Value(value):
            return await _returned(attempt, value)
    return m.Suspended()


def _got_further(refusal: Refusal, track: Track) -> bool:
    """Whether only a limit lower than the run had keeps the step from its recorded calls."""
    return refusal.code in ("value.limit", "plan.limit") and unpaid(track) is not None


async def _judged(attempt: Attempt, blank: Found, outcome: Outcome) -> m.Ending:
    ((finding, reason),) = read_verdict(blank, outcome)
    if reason is not None:
        finding = evolve(finding, reason=(await attempt.keep(reason, "a finding")).ref)
    nothing = await attempt.keep(dumps(None), "a finding")
    finished = StepFinished(attempt.token.step, nothing.ref, attempt.tape.skipped())
    return m.Returned(finished, None, finding)


def _examined(attempt: Attempt, value: object) -> tuple[bytes, str | None, tuple[str, int]]:
    """An output as it is stored, where it doesn't fit its annotation, and its schema."""
    order = attempt.order
    data = write(value, order.program.types[order.spec.id], path="output", limits=attempt.limits)
    returns = order.program.steps[order.spec.id].returns
    # What a retrieval, reasoning or agent step lacks is for its contract to say.
    own_contract = order.spec.kind is not StepKind.STEP
    misfit = None if own_contract and value is None else mismatch(value, returns)
    return data, misfit or (None if own_contract else schema_problem(value)), schema_of(value)


async def _returned(attempt: Attempt, value: object) -> m.Ending:
    order = attempt.order
    try:
        data, misfit, schema = await aside(is_large(value), partial(_examined, attempt, value))
    except Exception as unstorable:
        return await _raised(attempt, unstorable)
    output = await attempt.keep(data, "the output")
    reason = None
    if misfit:
        said = detail_of(f"the output doesn't fit its annotation: {misfit}")
        reason = (await attempt.keep(said, "a finding")).ref
    skipped = attempt.tape.skipped()
    finished = StepFinished(
        order.token.step, output.ref, skipped, len(output.data), *schema, tuple(attempt.cites)
    )
    return m.Returned(finished, reason)


async def _raised(attempt: Attempt, error: BaseException) -> m.Raised:
    spec, token = attempt.order.spec, attempt.token
    detail = await attempt.keep(record_error(error), "an error")
    status, code, owner, what = Status.FAILED, "step.failed", OWNERS[spec.kind], "failed"
    if is_denial(error):
        status, code, owner, what = (
            Status.REJECTED,
            "call.denied",
            Owner.RUNTIME,
            "was stopped",
        )
    elif isinstance(error, Refusal):
        code, owner = error.code, error.owner
    stop = Stop(
        status, code, f"Step {spec.id!r} {what}", token.step, detail.ref, owner, token.visibility
    )
    return m.Raised(stop, retryable=code == "step.failed", lost=was_lost(error))

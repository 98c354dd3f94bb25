"""From what a step's code returned or raised to how its pass has ended."""

from functools import partial

import anyio
from attrs import evolve

from affidavit.actors.executors.divergence import (
    TEMPORARY_REFUSALS,
    divergence,
    ending_for_refusal,
)
from affidavit.actors.executors.matcher_driver import MatcherDriver
from affidavit.actors.executors.step_pass import StepPass
from affidavit.actors.mail import messages as m
from affidavit.actors.offload import offload
from affidavit.actors.usercode.checks import among, read_verdict
from affidavit.actors.usercode.containment import Error, Outcome, Value, wrong_loop
from affidavit.actors.usercode.errors.payloads import (
    describe_error,
    is_denial,
    unwrap_group,
    was_lost,
)
from affidavit.contracts.record.events import Found, StepFinished, Stop
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.details import detail_of
from affidavit.contracts.values.codec import is_large, write
from affidavit.contracts.values.jsontext import dumps
from affidavit.contracts.values.schemas import schema_of, schema_problem
from affidavit.contracts.values.typecheck import mismatch
from affidavit.contracts.verdicts.builtin_checks import OWNERS
from affidavit.contracts.vocabulary import Owner, Status, StepKind


async def ending_of(
    step_pass: StepPass, driver: MatcherDriver | None, outcome: Outcome, *, late: bool
) -> m.Ending:
    """The first rule that applies wins. `late` says that the step's deadline has passed."""
    decided = step_pass.ending
    if isinstance(decided, m.Diverged) and (
        decided.code in TEMPORARY_REFUSALS or not step_pass.replaying
    ):
        return decided
    if late and anyio.current_time() >= step_pass.token.deadline + step_pass.canceller.extended:
        return m.OutOfTime()
    if refusal := _temporary_refusal(step_pass, driver, outcome):
        return await ending_for_refusal(step_pass, refusal)
    if step_pass.replaying and (decided or step_pass.assignment.policy.was_cut):
        return decided if isinstance(decided, m.Suspended) else m.Suspended()
    is_stopped = (decided or step_pass.parked) and (step_pass.stopped_in_time or not late)
    if is_stopped or step_pass.unknown_writes:
        has_ended = isinstance(outcome, Value | Error)
        return decided or m.Suspended(lost=driver.lost_children() if driver and has_ended else ())
    matcher = driver.matcher if driver else None
    # A step that gave up on a held call has diverged, whatever it raised then.
    is_bound = matcher and (matcher.gave_up_on_held or isinstance(outcome, Value))
    if matcher and is_bound and (missed := matcher.unasked()):
        return await divergence(step_pass, None, missed)
    skipped, assignment = matcher.skipped() if matcher else (), step_pass.assignment
    match outcome:
        case Value() | Error() if assignment.verdict is not None:
            return await _finding_ending(step_pass, assignment.verdict, outcome, skipped)
        case _ if late:
            timeout = TimeoutError(
                f"the step took more than {assignment.spec.timeout_seconds} seconds"
            )
            return evolve(await _raised(step_pass, timeout), timed_out=True)
        case Error(error):
            return await _raised(step_pass, unwrap_group(error))
        case Value(value):
            return await _returned(step_pass, value, skipped)
    return m.Suspended()


def _temporary_refusal(
    step_pass: StepPass, driver: MatcherDriver | None, outcome: Outcome
) -> Refusal | None:
    """The refusal behind an error that is no fault of the step's, if a resume may get past it."""
    if not isinstance(outcome, Error) or step_pass.ending is not None:
        return None
    if isinstance(cause := unwrap_group(outcome.error), Refusal):
        # Only a limit lower than the run had can keep a step from its recorded calls so.
        lowered = cause.code in ("value.limit", "plan.limit")
        return (
            cause
            if cause.code in TEMPORARY_REFUSALS or (lowered and driver and driver.matcher.unasked())
            else None
        )
    return wrong_loop(outcome.error) if step_pass.assignment.is_async else None


async def _finding_ending(
    step_pass: StepPass, blank: Found, outcome: Outcome, skipped: tuple[str, ...]
) -> m.Ending:
    """For a check that runs as a step: what it returned or raised is its finding."""
    ((finding, reason),) = read_verdict(blank, outcome, among(step_pass.assignment.calls))
    if reason is not None:
        finding = evolve(finding, reason=(await step_pass.add_payload(reason, "a finding")).ref)
    nothing = await step_pass.add_payload(dumps(None), "a finding")
    finished = StepFinished(step_pass.token.step, nothing.ref, skipped)
    return m.Returned(finished, None, finding)


def _stored_output(step_pass: StepPass, value: object) -> tuple[bytes, str | None, tuple[str, int]]:
    """An output as it is stored, where it doesn't fit its annotation, and its schema."""
    assignment = step_pass.assignment
    if assignment.undoing is not None:
        return dumps(None), None, ("", 1)
    data = write(
        value, assignment.program.types[assignment.spec.id], path="output", limits=step_pass.limits
    )
    returns = assignment.program.steps[assignment.spec.id].returns
    # What a retrieval, reasoning or agent step lacks is for its contract to say.
    own_contract = assignment.spec.kind is not StepKind.STEP
    misfit = None if own_contract and value is None else mismatch(value, returns)
    return data, misfit or (None if own_contract else schema_problem(value)), schema_of(value)


async def _returned(step_pass: StepPass, value: object, skipped: tuple[str, ...]) -> m.Ending:
    assignment = step_pass.assignment
    try:
        data, misfit, schema = await offload(
            is_large(value), partial(_stored_output, step_pass, value)
        )
    except Exception as unstorable:
        return await _raised(step_pass, unstorable)
    output = await step_pass.add_payload(data, "the output")
    reason = None
    if misfit:
        said = detail_of(f"the output doesn't fit its annotation: {misfit}")
        reason = (await step_pass.add_payload(said, "a finding")).ref
    finished = StepFinished(
        assignment.token.step,
        output.ref,
        skipped,
        len(output.data),
        *schema,
        tuple(step_pass.cites),
    )
    return m.Returned(finished, reason)


async def _raised(step_pass: StepPass, error: BaseException) -> m.Raised:
    spec, token = step_pass.assignment.spec, step_pass.token
    detail = await step_pass.add_payload(describe_error(error), "an error")
    status, code, owner, what = Status.FAILED, "step.failed", OWNERS[spec.kind], "failed"
    if is_denial(error):
        status, code, owner, what = Status.REJECTED, "call.denied", Owner.RUNTIME, "was stopped"
    elif isinstance(error, Refusal):
        code, owner = error.code, error.owner
    stop = Stop(
        status, code, f"Step {spec.id!r} {what}", token.step, detail.ref, owner, token.visibility
    )
    return m.Raised(stop, retryable=code == "step.failed", lost=was_lost(error))

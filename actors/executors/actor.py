"""The executors' loop, and one pass through one step from its inputs to its ending."""

import threading
from concurrent.futures import Future
from functools import partial
from typing import Any

import anyio
from attrs import evolve

from affidavit.actors.aside import aside
from affidavit.actors.custody import Custody
from affidavit.actors.executors.attempt import Attempt, Place, Workshop, current_place
from affidavit.actors.executors.context import Context
from affidavit.actors.executors.divergence import (
    PASSING,
    divergence,
    obstruction,
    stop_where_the_record_ends,
    unpaid,
)
from affidavit.actors.executors.remote.workers import Workers
from affidavit.actors.executors.track import Track
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.loop import open_tasks
from affidavit.actors.settings import Settings
from affidavit.actors.usercode.containment import (
    Cancelled,
    Containment,
    Error,
    Leash,
    Outcome,
    Value,
)
from affidavit.actors.usercode.errors import is_denial, record_error, sole, was_lost
from affidavit.actors.usercode.seen_calls import seen_calls
from affidavit.actors.usercode.verdicts import read_verdict
from affidavit.contracts.artifacts.schemas import schema_of, schema_problem
from affidavit.contracts.judging.builtin import OWNERS
from affidavit.contracts.plans.program import Role
from affidavit.contracts.reading.details import detail_of
from affidavit.contracts.record.events import Found, StepFinished, Stop
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.bulk import is_large
from affidavit.contracts.values.codec import write
from affidavit.contracts.values.jsontext import dumps
from affidavit.contracts.values.typecheck import mismatch
from affidavit.contracts.vocabulary import Owner, Status, StepKind


class Executors:
    def __init__(self, inboxes: m.Inboxes, settings: Settings) -> None:
        self._inboxes = inboxes
        self._settings = settings
        self._attempts: dict[m.Token, Attempt] = {}
        self._writing: dict[Leash, m.Token] = {}

    async def serve(self) -> None:
        try:
            async with open_tasks() as tasks:
                shop = Workshop(
                    self._inboxes.planner,
                    Custody(self._inboxes.store),
                    Containment(self._settings.max_threads),
                    self._settings,
                    tasks,
                    anyio.lowlevel.current_token(),
                    threading.get_ident(),
                    self._writing,
                    Workers(executor) if (executor := self._settings.executor) else None,
                )
                async for batch in self._inboxes.executors:
                    for message in batch:
                        if isinstance(message, m.RunStep):
                            attempt = self._attempts[message.token] = Attempt(message, shop)
                            message.context.run(tasks.start_soon, self._pass, attempt)
                        elif message.token in self._attempts:
                            self._attempts[message.token].unwind(message.grace_seconds)
        finally:
            for attempt in self._attempts.values():
                attempt.close()

    def writes_still_executing(self) -> list[tuple[m.Token, "Future[Any]"]]:
        """Once the actor has stopped: the writes whose code nothing could stop."""
        return [
            (token, leash.outcome)
            for leash, token in self._writing.items()
            if leash.outcome is not None and not leash.outcome.cancel() and not leash.outcome.done()
        ]

    async def _pass(self, attempt: Attempt) -> None:
        track = Track(attempt.tape, attempt.token.step, None)
        if attempt.order.cut:
            attempt.shop.tasks.start_soon(stop_where_the_record_ends, attempt)
        outcome = await _run(attempt, Place(attempt, track))
        # A thread or a blocked loop can't be stopped on time, so the clock is read on return too.
        late = attempt.leash.expired
        await attempt.finish_flights(interrupted=isinstance(outcome, Cancelled))
        ending = await _ending(attempt, track, outcome, late=late or attempt.leash.expired)
        attempt.close()
        del self._attempts[attempt.token]
        await attempt.tell_planner(m.Ended(attempt.token, ending))


async def _run(attempt: Attempt, place: Place) -> Outcome:
    order, shop, leash = attempt.order, attempt.shop, attempt.leash
    program, verdict = order.program, order.verdict
    function = program.checks[verdict.rule] if verdict else program.steps[order.spec.id]
    shop.settings.vault.learn(order.secrets)
    if order.delay_seconds:
        with leash.scope():
            await anyio.sleep(order.delay_seconds)
    if order.spec.timeout_seconds is not None and not attempt.tape.replaying:
        leash.deadline = min(leash.deadline, anyio.current_time() + order.spec.timeout_seconds)
    try:
        arguments = await shop.custody.values(order.token.tenant, order.values, program.types)
        for name, states in order.calls:
            tools = program.tools.get(name, {})
            arguments[name] = await seen_calls(shop.custody, order.token.tenant, states, tools)
    except Refusal as unreadable:
        attempt.doom(await obstruction(attempt, unreadable))
        return Cancelled(started=False)
    if order.spec.remote and shop.workers and not attempt.tape.replaying:
        return await shop.workers.run_step(place, arguments)
    arguments.update(
        {p.name: Context(place) for p in function.parameters if p.role is Role.CONTEXT}
    )
    current_place.set(place)
    shop.settings.instruments.tell("entered", order.token.run_id, order.token.step)
    work = partial(function.call, **arguments)
    return await shop.containment.run(work, leash, is_async=function.is_async, depth=attempt.depth)


async def _ending(attempt: Attempt, track: Track, outcome: Outcome, *, late: bool) -> m.Ending:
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
        case Error(error):
            return await _raised(attempt, sole(error))
        case Value(value):
            return await _returned(attempt, value)
    return m.Suspended()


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

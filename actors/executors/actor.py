"""The executors' loop, and one pass through one step from its inputs to its ending."""

import threading
from concurrent.futures import Future
from functools import partial
from typing import Any

import anyio

from affidavit.actors import messages as m
from affidavit.actors.containment import Cancelled, Containment, Error, Leash, Outcome, Value
from affidavit.actors.custody import Custody
from affidavit.actors.errors import record_error, sole
from affidavit.actors.executors.attempt import Attempt, Place, Workshop, current_place
from affidavit.actors.executors.context import Context
from affidavit.actors.executors.divergence import divergence, stop_where_the_record_ends, unpaid
from affidavit.actors.executors.tape import Track
from affidavit.actors.settings import Settings
from affidavit.contracts.calls import Denied
from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.program import Role
from affidavit.contracts.reading.details import detail_of
from affidavit.contracts.record.events import Stop
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import decode, encode
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.values.typecheck import mismatch
from affidavit.contracts.vocabulary import Owner, Status


class Executors:
    def __init__(self, inboxes: m.Inboxes, settings: Settings) -> None:
        self._inboxes = inboxes
        self._settings = settings
        self._attempts: dict[m.Token, Attempt] = {}
        self._writing: dict[Leash, m.Token] = {}

    async def serve(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                shop = Workshop(
                    self._inboxes.planner,
                    Custody(self._inboxes.store),
                    Containment(self._settings.max_threads),
                    self._settings,
                    tasks,
                    anyio.lowlevel.current_token(),
                    threading.get_ident(),
                    self._writing,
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
    function = order.program.steps[order.spec.id]
    if order.delay_seconds:
        with leash.scope():
            await anyio.sleep(order.delay_seconds)
    if order.spec.timeout_seconds is not None and not attempt.tape.replaying:
        leash.deadline = min(leash.deadline, anyio.current_time() + order.spec.timeout_seconds)
    try:
        payloads = await shop.custody.fetch(order.token.tenant, dict(order.values).values())
        arguments = {
            name: decode(loads(payloads[ref]), order.program.types[name])
            for name, ref in order.values
        }
    except Refusal as unreadable:
        attempt.doom(await divergence(attempt, None, None, unreadable.message))
        return Cancelled(started=False)
    arguments.update(
        {p.name: Context(place) for p in function.parameters if p.role is Role.CONTEXT}
    )
    current_place.set(place)
    work = partial(function.call, **arguments)
    return await shop.containment.run(work, leash, is_async=function.is_async)


async def _ending(attempt: Attempt, track: Track, outcome: Outcome, *, late: bool) -> m.Ending:
    order = attempt.order
    if isinstance(attempt.ending, m.Diverged) and not attempt.tape.replaying:
        return attempt.ending
    if late and anyio.current_time() >= attempt.token.deadline:
        return m.OutOfTime()
    if order.cut or (attempt.tape.replaying and attempt.ending is not None):
        return m.Suspended(attempt.stray)
    if attempt.unsure or (attempt.ending is not None and (attempt.stopped_in_time or not late)):
        return attempt.ending or m.Suspended()
    match outcome:
        case _ if late:
            seconds = order.spec.timeout_seconds
            return await _raised(
                attempt, TimeoutError(f"the step took more than {seconds} seconds")
            )
        case Error(error):
            return await _raised(attempt, sole(error))
        case Value(value):
            if (missed := unpaid(track)) is not None:
                return await divergence(attempt, None, missed)
            return await _returned(attempt, value)
    return m.Suspended()


async def _returned(attempt: Attempt, value: object) -> m.Ending:
    order = attempt.order
    try:
        output = Payload.of(dumps(encode(value, order.program.types[order.spec.id], path="output")))
    except Refusal as unstorable:
        return await _raised(attempt, unstorable)
    misfit = mismatch(value, order.program.steps[order.spec.id].returns)
    reasons = (detail_of(f"the output doesn't fit its annotation: {misfit}"),) if misfit else ()
    await attempt.shop.custody.keep(order.token.tenant, output, *reasons)
    skipped = tuple(cue.state.call.id for cue in attempt.tape.unclaimed() if cue.loan is None)
    return m.Returned(output.ref, reasons[0].ref if reasons else None, skipped)


async def _raised(attempt: Attempt, error: BaseException) -> m.Raised:
    detail, step = record_error(error), attempt.token.step
    await attempt.shop.custody.keep(attempt.token.tenant, detail)
    name = f"Step {attempt.order.spec.id!r}"
    if _is_denial(error):
        stop = Stop(Status.REJECTED, "call.denied", f"{name} was denied a call", step, detail.ref)
        return m.Raised(stop, retryable=False)
    refused = isinstance(error, Refusal)
    code, owner = (
        (error.code, error.owner) if isinstance(error, Refusal) else ("step.failed", Owner.RUNTIME)
    )
    stop = Stop(Status.FAILED, code, f"{name} failed", step, detail.ref, owner)
    return m.Raised(stop, retryable=not refused)


def _is_denial(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(Denied) is not None
    return isinstance(error, Denied)

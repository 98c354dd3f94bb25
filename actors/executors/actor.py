"""The executors' loop: each step that the planner sends is run in a task of its own."""

import threading
from concurrent.futures import Future
from functools import partial
from typing import Any

import anyio

from affidavit.actors.custody import Custody
from affidavit.actors.executors.attempt import Attempt, Place, Workshop, current_place
from affidavit.actors.executors.context import Context
from affidavit.actors.executors.divergence import (
    obstruction,
    stop_where_the_record_ends,
)
from affidavit.actors.executors.endings import ending_of
from affidavit.actors.executors.remote.workers import Workers
from affidavit.actors.executors.track import Track
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.loop import open_tasks
from affidavit.actors.settings import Settings
from affidavit.actors.usercode.containment import (
    Cancelled,
    Containment,
    Leash,
    Outcome,
)
from affidavit.actors.usercode.seen_calls import seen_calls
from affidavit.contracts.plans.program import Role
from affidavit.contracts.refusals import Refusal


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
        ending = await ending_of(attempt, track, outcome, late=late or attempt.leash.expired)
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

"""The executors' loop: each step that the planner sends is run in a task of its own."""

import threading
from functools import partial

import anyio
from anyio.streams.memory import MemoryObjectSendStream

from affidavit.actors.executors.context import Context
from affidavit.actors.executors.divergence import obstruction
from affidavit.actors.executors.driver import Driver
from affidavit.actors.executors.endings import ending_of
from affidavit.actors.executors.remote.workers import Workers
from affidavit.actors.executors.site import Site, Visit, current_site
from affidavit.actors.executors.step_pass import Services, StepPass
from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.payload_reader import Custody
from affidavit.actors.settings import Settings
from affidavit.actors.usercode.checks import seen_calls
from affidavit.actors.usercode.containment import (
    Cancelled,
    Containment,
    Leash,
    Outcome,
)
from affidavit.contracts.matching.history import NO_HISTORY
from affidavit.contracts.plans.program import Role
from affidavit.contracts.refusals import Refusal


class Executors:
    def __init__(self, inboxes: m.Inboxes, settings: Settings) -> None:
        self._inboxes = inboxes
        self._settings = settings
        self._passes: dict[m.Token, StepPass] = {}
        self._writing: dict[Leash, m.Token] = {}
        self._workers = Workers(settings.executor) if settings.executor else None

    async def serve(self, last_word: MemoryObjectSendStream[sm.StillExecuting]) -> None:
        """On stopping, tells the store actor which runs it must go on owning."""
        try:
            await self._serve()
        finally:
            last_word.send_nowait(self._still_executing())

    async def _serve(self) -> None:
        async with loop.open_tasks() as tasks:
            services = Services(
                self._inboxes.planner,
                Custody(self._inboxes.planner),
                Containment(self._settings.max_threads),
                self._settings,
                tasks,
                loop.from_thread(),
                threading.get_ident(),
                self._writing,
            )
            try:
                async for batch in self._inboxes.executors:
                    for message in batch:
                        if isinstance(message, m.RunStep):
                            step_pass = self._passes[message.token] = StepPass(message, services)
                            message.context.run(tasks.start_soon, self._pass, step_pass)
                        elif message.token not in self._passes:
                            continue
                        elif isinstance(message, m.Extend):
                            self._passes[message.token].extend(message.seconds)
                        else:
                            self._passes[message.token].unwind(message.grace_seconds)
            finally:
                # Before the tasks are waited for, since some shield themselves until then.
                for step_pass in list(self._passes.values()):
                    step_pass.close()

    def _still_executing(self) -> sm.StillExecuting:
        """Writes that are still waiting for a thread are cancelled."""
        outcomes = [(token.key, leash.outcome) for leash, token in self._writing.items()]
        return sm.StillExecuting(
            tuple((key, it) for key, it in outcomes if it and not it.cancel() and not it.done())
        )

    async def _pass(self, step_pass: StepPass) -> None:
        order, leash, step = step_pass.order, step_pass.leash, step_pass.token.step
        if order.delay_seconds:
            with leash.scope():
                await anyio.sleep(order.delay_seconds)
        if order.is_unwritten:
            await step_pass.services.custody.written(order.token.key)
        driver = Driver(step_pass, step, leash, order.policy, order.history)
        if order.history is not NO_HISTORY or order.policy.was_cut:
            driver.act()
        outcome = await self._run(Site(step_pass, driver, Visit(step), Context, self._workers))
        # A thread or a blocked loop can't be stopped on time, so the clock is read on return too.
        late = leash.expired
        driver.end()
        await step_pass.finish_pending(interrupted=isinstance(outcome, Cancelled))
        ending = await ending_of(step_pass, driver, outcome, late=late or leash.expired)
        if not isinstance(ending, m.Diverged):
            driver.note_turns(ended=isinstance(ending, m.Returned | m.Raised))
        step_pass.close()
        del self._passes[step_pass.token]
        await step_pass.tell_planner(m.Ended(step_pass.token, ending))

    async def _run(self, site: Site) -> Outcome:
        step_pass = site.step_pass
        order, services, leash = step_pass.order, step_pass.services, step_pass.leash
        program, function, key = order.program, order.function, order.token.key
        services.settings.vault.learn(order.secrets)
        if order.spec.timeout_seconds is not None and not step_pass.replaying:
            leash.deadline = min(leash.deadline, anyio.current_time() + order.spec.timeout_seconds)
        try:
            arguments = await services.custody.values(key, order.values, program.types)
            for name, states in order.calls:
                tools = program.tools.get(name, {})
                arguments[name] = await seen_calls(services.custody, key, states, tools)
        except Refusal as unreadable:
            step_pass.end_with(await obstruction(step_pass, unreadable))
            return Cancelled(started=False)
        if order.spec.remote and self._workers and not step_pass.replaying:
            return await self._workers.run_step(site, arguments)
        arguments.update(
            {p.name: Context(site) for p in function.parameters if p.role is Role.CONTEXT}
        )
        current_site.set(site)
        services.settings.instruments.tell("entered", order.token.key, order.token.step)
        is_async = function.is_async
        work = site.visit.owning(partial(function.call, **arguments), is_async=is_async)
        return await services.containment.run(work, leash, is_async=is_async, depth=step_pass.depth)

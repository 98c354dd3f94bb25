"""The executors' loop: each step that the planner sends is run in a task of its own."""

import threading
from collections.abc import Awaitable, Mapping
from functools import partial
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectSendStream

from affidavit.actors.executors.call_site import CallSite, Visit, Workers, current_site
from affidavit.actors.executors.calls.undos import undo_write
from affidavit.actors.executors.context import Context
from affidavit.actors.executors.divergence import ending_for_refusal
from affidavit.actors.executors.endings import ending_of
from affidavit.actors.executors.execution import Execution
from affidavit.actors.executors.step_pass import ExecutorServices, StepPass
from affidavit.actors.executors.vault import Vault
from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.settings import Settings
from affidavit.actors.store_access import StoreAccess
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.actors.usercode.checks import seen_calls
from affidavit.actors.usercode.containment import Cancelled, Containment, Outcome
from affidavit.contracts.plans.program import Role
from affidavit.contracts.refusals import Refusal


class Executors:
    def __init__(
        self, inboxes: m.Inboxes, settings: Settings, vault: Vault, workers: Workers | None
    ) -> None:
        self._inboxes = inboxes
        self._settings = settings
        self._vault = vault
        self._passes: dict[m.Token, StepPass] = {}
        self._writing: dict[Canceller, m.Token] = {}
        self._workers = workers

    async def serve(self, writes_at_shutdown: MemoryObjectSendStream[sm.StillExecuting]) -> None:
        """On stopping, tells the store actor which runs it must go on owning."""
        try:
            await self._serve()
        finally:
            writes_at_shutdown.send_nowait(self._still_executing())

    async def _serve(self) -> None:
        async with loop.open_task_group() as tasks:
            services = ExecutorServices(
                self._inboxes.planner,
                StoreAccess(self._inboxes.planner),
                Containment(self._settings.max_threads),
                self._settings,
                self._vault,
                tasks,
                loop.from_thread(),
                loop.clock(),
                threading.get_ident(),
                self._writing,
            )
            try:
                async for batch in self._inboxes.executors:
                    for message in batch:
                        if isinstance(message, m.RunStep):
                            step_pass = self._passes[message.token] = StepPass(message, services)
                            message.context.copy().run(tasks.start_soon, self._pass, step_pass)
                        elif isinstance(message, m.LearnSecrets):
                            self._vault.learn(message.names)
                            message.reply.send(None)
                        elif message.token not in self._passes:
                            continue
                        elif isinstance(message, m.ExtendDeadline):
                            self._passes[message.token].extend(message.seconds)
                        else:
                            self._passes[message.token].unwind(message.grace_seconds)
            finally:
                # Before the tasks are waited for, since some shield themselves until then.
                for step_pass in list(self._passes.values()):
                    step_pass.close()

    def _still_executing(self) -> sm.StillExecuting:
        """Writes that are still waiting for a thread are cancelled."""
        outcomes = [(token.key, canceller.outcome) for canceller, token in self._writing.items()]
        return sm.StillExecuting(
            tuple((key, it) for key, it in outcomes if it and not it.cancel() and not it.done())
        )

    async def _pass(self, step_pass: StepPass) -> None:
        assignment, canceller = step_pass.assignment, step_pass.canceller
        step = step_pass.token.step
        if assignment.delay_seconds:
            with canceller.scope():
                await anyio.sleep(assignment.delay_seconds)
        if assignment.is_unwritten:
            await step_pass.services.store.written(assignment.token.key)
        execution = Execution(step_pass, step, canceller, assignment.policy, assignment.history)
        if execution.has_record or assignment.policy.was_cut:
            execution.drive().act()
        site = CallSite(step_pass, execution, Visit(step), Context, self._workers)
        outcome = await (await self._prepare(site))
        # A thread or a blocked loop can't be stopped on time, so the clock is read on return too.
        late = canceller.expired
        if (driver := execution.driver) is not None:
            driver.code_ended()
        await step_pass.finish_pending(interrupted=isinstance(outcome, Cancelled))
        ending = await ending_of(step_pass, driver, outcome, late=late or canceller.expired)
        if driver is not None and not isinstance(ending, m.Diverged):
            driver.note_turns(ended=isinstance(ending, m.Returned | m.Raised))
        step_pass.close()
        del self._passes[step_pass.token]
        await step_pass.tell_planner(m.PassEnded(step_pass.token, ending))

    async def _prepare(self, site: CallSite) -> Awaitable[Outcome]:
        """Load the step's inputs, and give what runs it. No frame is left waiting for that."""
        step_pass, canceller = site.step_pass, site.step_pass.canceller
        assignment, services = step_pass.assignment, step_pass.services
        services.vault.learn(assignment.secrets)
        if assignment.undoing is not None:
            undo = partial(undo_write, site)
            return site.visit.run(services.containment, undo, canceller, is_async=True, depth=0)
        program, function, key = assignment.program, assignment.function, assignment.token.key
        if assignment.spec.timeout_seconds is not None and not step_pass.replaying:
            canceller.deadline = min(
                canceller.deadline, anyio.current_time() + assignment.spec.timeout_seconds
            )
        try:
            arguments = await services.store.values(key, assignment.values, program.types)
            for name, states in assignment.calls:
                tools = program.tools.get(name, {})
                arguments[name] = await seen_calls(services.store, key, states, tools)
        except Refusal as refusal:  # An input can't be read.
            return _refused(step_pass, refusal)
        if assignment.spec.remote and self._workers and not assignment.token.run.mode.reruns:
            return _run_on_worker(self._workers, site, arguments)
        for parameter in function.parameters:
            if parameter.role is Role.CONTEXT:
                arguments[parameter.name] = Context(site)
        current_site.set(site)
        services.settings.instruments.tell("entered", assignment.token.key, assignment.token.step)
        work = partial(function.call, **arguments)
        return site.visit.run(
            services.containment, work, canceller, is_async=function.is_async, depth=step_pass.depth
        )


async def _run_on_worker(workers: Workers, site: CallSite, arguments: Mapping[str, Any]) -> Outcome:
    try:
        return await workers.run_step(site, arguments, site.step_pass.canceller)
    except Refusal as no_worker:
        return await _refused(site.step_pass, no_worker)


async def _refused(step_pass: StepPass, refusal: Refusal) -> Outcome:
    step_pass.end_with(await ending_for_refusal(step_pass, refusal))
    return Cancelled(started=False)

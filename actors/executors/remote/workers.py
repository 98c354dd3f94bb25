"""Running a step, a tool or a map item on a worker, to an outcome like one from a thread."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import anyio
import sniffio
from anyio.abc import TaskGroup

from affidavit.actors.executors.arguments import Bound
from affidavit.actors.executors.context import Context
from affidavit.actors.executors.divergence import obstruct, obstruction
from affidavit.actors.executors.remote.crossing import Crossing
from affidavit.actors.executors.remote.job import Job
from affidavit.actors.executors.remote.orders import code_of
from affidavit.actors.executors.remote.requests import Requests
from affidavit.actors.executors.site import Site
from affidavit.actors.links import TRIES, Executor
from affidavit.actors.offload import aside
from affidavit.actors.usercode.containment import (
    CLEAN_UP_SECONDS,
    Cancelled,
    Error,
    Leash,
    Outcome,
    wait_for_late,
)
from affidavit.actors.usercode.errors.payloads import was_lost
from affidavit.contracts.calls import ToolError
from affidavit.contracts.plans.manifest import Remote
from affidavit.contracts.plans.plan import Environment
from affidavit.contracts.record.events import WorkerUsed
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import is_large
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.jsontext import Json
from affidavit.contracts.vocabulary import Cut, Effect, Mode


class Workers:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.lease_us = round(executor.lease_seconds * 10**6)

    async def run_step(self, site: Site, arguments: Mapping[str, Any]) -> Outcome:
        step_pass = site.step_pass
        assert step_pass.order.spec.remote is not None
        given = await aside(is_large(arguments), partial(Crossing().pack, arguments, "input"))
        try:
            return await _Errand(self, site, step_pass.order.spec.remote, {"kind": "step"}).run(
                given, step_pass.leash
            )
        except Refusal as obstacle:
            step_pass.end_with(await obstruction(step_pass, obstacle))
            return Cancelled(started=False)

    async def run_tool(self, site: Site, bound: Bound) -> tuple[Outcome, bool]:
        """Also says whether the worker could still be executing it."""
        step_pass, pending, spec = site.step_pass, site.inside, bound.tool.spec
        assert pending is not None and spec.remote is not None
        try:
            values = _own_arguments(site, bound)
            given = await aside(is_large(values), partial(Crossing().pack, values, "arguments"))
        except Refusal as unsendable:
            return Error(ToolError(unsendable.message)), False
        errand = _Errand(self, site, spec.remote, {"kind": "tool", "tool": spec.name})
        try:
            return await errand.run(given, pending.leash), errand.may_linger
        except Refusal as obstacle:
            await obstruct(step_pass, obstacle)
            pending.stop(Cut.STOPPED)
            return Cancelled(started=False), False

    async def run_item(self, site: Site, job: Json, leash: Leash) -> Outcome:
        """An item that was lost before it asked the host for anything is simply run again."""
        needs = site.step_pass.order.spec.remote
        assert needs is not None
        for _ in range(TRIES):
            errand = _Errand(self, site, needs, {"kind": "item", "function": job["function"]})
            try:
                outcome = await errand.run(job["item"], leash)
            except Refusal as obstacle:
                await obstruct(site.step_pass, obstacle)
                return Cancelled(started=False)
            if errand.asked or not (isinstance(outcome, Error) and was_lost(outcome.error)):
                break
        return outcome

    def start(self, site: Site, needs: Remote, work: Json) -> Job:
        order = {
            **code_of(site.step_pass.order.program),
            **work,
            "step": site.step_pass.order.spec.id,
            "spreads": "tool" not in work and needs.only_cpus,
            "backend": sniffio.current_async_library(),
        }
        writes = "tool" in work and site.call is not None and site.call.effect is Effect.WRITE
        return Job(self._executor, order, needs, writes=writes)


def _own_arguments(site: Site, bound: Bound) -> dict[str, Any]:
    """Without the `self` and the defaults that the worker has its own of."""
    parameters = bound.tool.signature.parameters
    receiver = site.step_pass.tools[bound.tool.spec.name].receiver
    theirs = {*list(parameters)[: len(receiver)]} | {
        name
        for name, value in bound.unrecorded.items()
        if name in parameters and value is parameters[name].default
    }
    return {name: v for name, v in bound.values(revealed=True).items() if name not in theirs}


class _Errand:
    """One piece of work. It may take several jobs to find a worker, and only one is granted."""

    def __init__(self, workers: Workers, site: Site, needs: Remote, work: Json) -> None:
        self._start = partial(workers.start, site, needs, work)
        self._run_item = workers.run_item
        self._site = site
        self._unfit: Refusal | None = None
        self.asked = self.may_linger = False

    async def run(self, given: Json, leash: Leash) -> Outcome:
        """Refuses if no worker took it up, and then nothing has happened."""
        for _ in range(TRIES):
            if leash.pulled or leash.expired:
                return Cancelled(started=False)
            job = self._start()
            try:
                outcome = await self._follow(job, given, leash)
            finally:
                self.may_linger = job.granted and not job.finished
                job.close()
            if job.granted or isinstance(outcome, Cancelled):
                return outcome
            if self._unfit:
                raise self._unfit
        why = str(outcome.error if isinstance(outcome, Error) else "").rstrip(".")
        raise Refusal(
            "worker.unavailable",
            f"No worker took up the work ({why}), so nothing was sent. Resume the run once the "
            "cluster is back, or without an executor to run it here.",
        )

    async def _follow(self, job: Job, given: Json, leash: Leash) -> Outcome:
        requests = Requests(job, self._site, self._run_item)
        with leash.scope() as scope:
            async with anyio.create_task_group() as tasks:
                if nonce := await self._claim(job):
                    leash.outcome = job.outcome
                    job.grant(nonce, {"given": given, "place": self._whereabouts()})
                    await self._converse(job, requests, tasks)
        self.asked = requests.asked
        if not scope.cancelled_caught:
            return job.outcome.result()
        job.stop()
        if not job.granted:
            return Cancelled(started=False)
        with anyio.move_on_after(CLEAN_UP_SECONDS):
            await wait_for_late(job.outcome)
        return Cancelled(job.outcome)

    async def _claim(self, job: Job) -> str | None:
        """The worker's environment is on its way to the record before it can act."""
        step_pass = self._site.step_pass
        match await job.receive():
            case ["claim", str(nonce), environment]:
                used = WorkerUsed(step_pass.token.step, structure(environment, Environment))
                step_pass.unnoted.append(used)
                await step_pass.send_notices()
                return nonce
            case ["unfit", why]:
                self._unfit = Refusal("worker.mismatch", why)
                job.abandon(why)
        return None

    async def _converse(self, job: Job, requests: Requests, tasks: TaskGroup) -> None:
        while (message := await job.receive()) is not None:
            if message[0] == "claim":
                job.abandon("the cluster started its job a second time")
            else:
                requests.handle(message, tasks)
        outcome = job.outcome.result()
        if isinstance(outcome, Error) and not job.finished:
            requests.lose(outcome)
        else:
            requests.withdraw_all()

    def _whereabouts(self) -> Json:
        site, context = self._site, Context(self._site)
        return {
            "run_id": context.run_id,
            "tenant": context.tenant,
            "seed": site.step_pass.token.run.seed,
            "path": site.path,
            "dry_run": site.step_pass.token.run.mode is Mode.DRY_RUN,
            "idempotency_key": context.idempotency_key if site.call else None,
        }

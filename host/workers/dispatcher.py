"""Running a step, a tool or a map item on a worker, to an outcome like one from a thread."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from affidavit.actors.executors.worker_api import CallSite, HostSite
from affidavit.actors.mail import loop
from affidavit.actors.offload import offload
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.actors.usercode.containment import (
    CLEAN_UP_SECONDS,
    Cancelled,
    Error,
    Outcome,
    wait_for_late,
)
from affidavit.actors.usercode.errors.payloads import was_lost
from affidavit.contracts.budgets import WORKER_TRIES
from affidavit.contracts.calls import ToolError
from affidavit.contracts.plans.plan import Environment
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import is_large
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.jsontext import Json
from affidavit.contracts.vocabulary import Effect
from affidavit.workers.jobs import Job, code_of, codec_for
from affidavit.workers.protocol import WorkerBackend
from affidavit.workers.requests import Requests


class WorkerDispatcher:
    """The executors' `Workers`, on a cluster that a `WorkerBackend` reaches."""

    def __init__(self, backend: WorkerBackend) -> None:
        self._backend = backend
        self.lease_us = round(backend.lease_seconds * 10**6)

    async def run_step(
        self, site: CallSite, arguments: Mapping[str, Any], canceller: Canceller
    ) -> Outcome:
        here = HostSite(site)
        pack = partial(codec_for(here.program).pack, arguments, "input")
        given = await offload(is_large(arguments), pack)
        return await _Work(self._backend, here, {"kind": "step"}).run(given, canceller)

    async def run_tool(
        self, site: CallSite, arguments: Mapping[str, Any], canceller: Canceller
    ) -> tuple[Outcome, bool]:
        here = HostSite(site)
        try:
            pack = partial(codec_for(here.program).pack, arguments, "arguments")
            given = await offload(is_large(arguments), pack)
        except Refusal as unsendable:
            return Error(ToolError(unsendable.message)), False
        assert here.call is not None
        work = _Work(self._backend, here, {"kind": "tool", "tool": here.call.tool})
        return await work.run(given, canceller), work.may_be_running


async def _run_item(
    backend: WorkerBackend, site: HostSite, item: Json, canceller: Canceller
) -> Outcome:
    """An item that was lost before it asked the host for anything is simply run again."""
    for _ in range(WORKER_TRIES):
        work = _Work(backend, site, {"kind": "item", "function": item["function"]})
        try:
            outcome = await work.run(item["item"], canceller)
        except Refusal as no_worker:
            await site.stop_at(no_worker)
            return Cancelled(started=False)
        if work.asked or not (isinstance(outcome, Error) and was_lost(outcome.error)):
            break
    return outcome


class _Work:
    """One step, tool or map item. Finding it a worker may take several jobs, of which one runs."""

    def __init__(self, backend: WorkerBackend, site: HostSite, what: Json) -> None:
        self.asked = False
        """The worker made a request of the host."""
        self.may_be_running = False
        """A worker was granted the work, and has not said that it is over."""
        self._backend, self._site, self._what = backend, site, what
        self._mismatch: Refusal | None = None

    async def run(self, given: Json, canceller: Canceller) -> Outcome:
        """Refuses if no worker took it up, and then nothing has happened."""
        for _ in range(WORKER_TRIES):
            if canceller.cancelled or canceller.expired:
                return Cancelled(started=False)
            job = self._start_job()
            try:
                outcome = await self._follow(job, given, canceller)
            finally:
                self.may_be_running = job.granted and not job.finished
                job.close()
            if job.granted or isinstance(outcome, Cancelled):
                return outcome
            if self._mismatch:
                raise self._mismatch
        why = str(outcome.error if isinstance(outcome, Error) else "").rstrip(".")
        raise Refusal(
            "worker.unavailable",
            f"No worker took up the work ({why}), so nothing was sent. Resume the run once the "
            "cluster is back, or without an executor to run it here.",
        )

    def _start_job(self) -> Job:
        site, tool = self._site, self._what.get("tool")
        needs = site.needs(tool)
        job_spec = {
            **code_of(site.program),
            **self._what,
            "step": site.step,
            "spreads": tool is None and needs.only_cpus,
            "backend": loop.backend(),
        }
        writes = tool is not None and site.call is not None and site.call.effect is Effect.WRITE
        return Job(self._backend, job_spec, needs, codec_for(site.program), writes=writes)

    async def _follow(self, job: Job, given: Json, canceller: Canceller) -> Outcome:
        requests = Requests(job, self._site, partial(_run_item, self._backend))
        with canceller.scope() as scope:
            async with anyio.create_task_group() as tasks:
                if nonce := await self._receive_claim(job):
                    canceller.track(job.outcome)
                    job.grant(nonce, {"given": given, "place": self._site.facts()})
                    await self._serve_requests(job, requests, tasks)
        self.asked = requests.asked
        if not scope.cancelled_caught:
            return job.outcome.result()
        job.stop()
        if not job.granted:
            return Cancelled(started=False)
        with anyio.move_on_after(CLEAN_UP_SECONDS):
            await wait_for_late(job.outcome)
        return Cancelled(job.outcome)

    async def _receive_claim(self, job: Job) -> str | None:
        """Gives the claim's nonce, once the worker's environment is on its way to the record."""
        match await job.receive():
            case ["claim", str(nonce), environment]:
                await self._site.record_worker(structure(environment, Environment))
                return nonce
            case ["unfit", why]:
                self._mismatch = Refusal("worker.mismatch", why)
                job.abandon(why)
        return None

    async def _serve_requests(self, job: Job, requests: Requests, tasks: TaskGroup) -> None:
        while (message := await job.receive()) is not None:
            if message[0] == "claim":
                job.abandon("the cluster started its job a second time")
            else:
                requests.handle(message, tasks)
        outcome = job.outcome.result()
        if isinstance(outcome, Error) and not job.finished:
            requests.fail_items(outcome)
        else:
            requests.withdraw_all()

"""All that `affidavit.workers` may know of a step, or do to it.

On the host, a `HostSite` does what a worker's code asks for. The other names are for the worker,
which has no executors, and must read tools, map functions and arguments just as they do.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from attrs import frozen

from affidavit.actors.executors.bound_call import invocation
from affidavit.actors.executors.call_site import CallSite, current_site
from affidavit.actors.executors.calls import sessions, waits
from affidavit.actors.executors.calls.authority import grant_of
from affidavit.actors.executors.context import (
    Context,
    current_proxy,
    map_limit,
    tool_meant,
    with_context,
)
from affidavit.actors.executors.divergence import stop_at_refusal
from affidavit.actors.executors.entry import would_block
from affidavit.actors.executors.maps import fan_out, item_identity
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.actors.usercode.containment import Outcome
from affidavit.actors.usercode.questions import Expectation, GivenAnswer, Question
from affidavit.contracts.plans.manifest import Remote
from affidavit.contracts.plans.plan import Environment
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record.events import Call, WorkerUsed
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import Json
from affidavit.contracts.vocabulary import Mode

__all__ = [
    "CallSite",
    "Context",
    "HostSite",
    "current_proxy",
    "grant_of",
    "invocation",
    "item_identity",
    "map_limit",
    "tool_meant",
    "with_context",
    "would_block",
]


@frozen
class HostSite:
    """The step, tool or map item whose code a worker is running."""

    _site: CallSite

    @property
    def program(self) -> Program:
        return self._site.step_pass.assignment.program

    @property
    def step(self) -> str:
        assignment = self._site.step_pass.assignment
        return (assignment.undoing and assignment.undoing.lender) or assignment.spec.id

    @property
    def path(self) -> str:
        return self._site.path

    @property
    def call(self) -> Call | None:
        """The call whose tool this is, or is inside."""
        return self._site.call

    def needs(self, tool: str | None) -> Remote:
        """The resources that the tool declared, or with `None`, that the step did."""
        step_pass = self._site.step_pass
        spec = step_pass.assignment.spec if tool is None else step_pass.tools[tool].tool.spec
        assert spec.remote is not None
        return spec.remote

    def facts(self) -> Json:
        """What a worker's context gives without asking the host."""
        context, run = Context(self._site), self._site.step_pass.token.run
        return {
            "run_id": context.run_id,
            "tenant": context.tenant,
            "seed": run.seed,
            "session": run.session,
            "path": self.path,
            "dry_run": run.mode is Mode.DRY_RUN,
            "idempotency_key": context.idempotency_key if self.call else None,
        }

    def enter(self) -> Context:
        """From here on, the calls of the current task are made from this site."""
        current_site.set(self._site)
        return Context(self._site)

    async def ask(self, question: Question) -> GivenAnswer:
        return await waits.ask(self._site, question)

    async def session_items(self, last: int | None) -> list[bytes]:
        return await sessions.read(self._site, last)

    async def receive(self, expectation: Expectation) -> GivenAnswer:
        return await waits.receive(self._site, expectation)

    async def map(
        self,
        name: str,
        identities: Sequence[str],
        run: Callable[[int, "HostSite", Canceller], Awaitable[Outcome]],
        limit: int,
    ) -> list[Any]:
        """As `ctx.map`, where `run` runs the item at a position, from a site of its own."""

        async def run_item(index: int, site: CallSite, canceller: Canceller) -> Outcome:
            return await run(index, HostSite(site), canceller)

        return await fan_out(self._site, name, identities, run_item, limit)

    async def record_worker(self, environment: Environment) -> None:
        step_pass = self._site.step_pass
        step_pass.unsent_events.append(WorkerUsed(step_pass.token.step, environment))
        await step_pass.tell_planner(None)

    def record_draw(self, path: str, source: str, index: int) -> None:
        self._site.step_pass.entropy.note(path, source, index)

    async def stop_at(self, refusal: Refusal) -> None:
        """End the step's pass and leave its run open."""
        await stop_at_refusal(self._site.step_pass, refusal)

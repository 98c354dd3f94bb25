"""What a worker's code asks of the runtime, done here as if the code ran here."""

import itertools
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

import anyio
from anyio.abc import TaskGroup

from affidavit.actors.executors.worker_api import HostSite
from affidavit.actors.mail.channels import Reply
from affidavit.actors.offload import offload
from affidavit.actors.usercode.cancellation import Canceller, Unwound
from affidavit.actors.usercode.containment import Cancelled, Error, Outcome, Value
from affidavit.actors.usercode.errors.payloads import was_lost
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import is_large
from affidavit.contracts.values.jsontext import Json
from affidavit.workers.jobs import Job
from affidavit.workers.protocol import WireCodec

RunItem: TypeAlias = Callable[[HostSite, Json, Canceller], Awaitable[Outcome]]

_PASSED_ON = ("call", "undo", "keep", "sleep", "sleep_until", "artifact", "evidence")


class _ItemFailed(Exception):
    """Marks a failed map item, whose real error stays on the worker."""


class Requests:
    """Serves one job. The worker knows each site by a number, and the job's own is 0."""

    def __init__(self, job: Job, site: HostSite, run_item: RunItem) -> None:
        self.asked = False
        self._job = job
        self._run_item = run_item
        self._sites = {0: site}
        self._numbers = itertools.count(1)
        self._scopes: dict[int, anyio.CancelScope] = {}
        self._items: dict[int, Reply[Outcome]] = {}

    def handle(self, message: Json, tasks: TaskGroup) -> None:
        match message:
            case ["request", number, site, verb, given]:
                self.asked = True
                self._scopes[number] = anyio.CancelScope()
                tasks.start_soon(self._serve, number, self._sites.get(site), verb, given)
            case ["withdraw", number] if number in self._scopes:
                self._scopes[number].cancel()
            case ["item", site, failed] if site in self._items:
                self._items[site].send(Error(_ItemFailed()) if failed else Value(None))
            case ["drew", draws]:
                for path, source, index in draws:
                    self._sites[0].record_draw(path, source, index)

    def fail_items(self, outcome: Error) -> None:
        """The worker is lost. Calls under way still finish, so that a retry finds them."""
        for item in self._items.values():
            item.send(outcome)

    def withdraw_all(self) -> None:
        for scope in self._scopes.values():
            scope.cancel()

    async def _serve(self, number: int, site: HostSite | None, verb: str, given: Json) -> None:
        outcome: Value | Error | None = None
        with self._scopes[number]:
            try:
                outcome = Value(await self._act(number, site, verb, given))
            except Exception as error:
                outcome = Error(error)
            except Unwound:
                pass
        del self._scopes[number]
        if outcome is None:
            return self._job.send("withdrawn", number)
        large = isinstance(outcome, Value) and is_large(outcome.value)
        self._job.send(
            "reply", number, await offload(large, partial(self._job.codec.pack_outcome, outcome))
        )

    async def _act(self, number: int, site: HostSite | None, verb: str, given: Json) -> Any:
        if site is None:
            raise Refusal("token.revoked", "This map item has ended, so it can't make calls.")
        context = site.enter()
        if verb == "map":
            return await self._map(number, site, *given)
        args, kwargs = await offload(is_large(given), partial(self._job.codec.unpack, given))
        match verb:
            case "now":
                return context.now()
            case "ask":
                return await site.ask(*args)
            case "items":
                return await site.session_items(*args)
            case "append":
                return await context.session.append(*args[0], replace=args[1])
            case "receive":
                return await site.receive(*args)
            case "run":
                return await context.run(_loaded(self._job.codec, args[0]), args[1])
            case "compile":
                counter = kwargs.pop("counter")
                return await context.compile(
                    **kwargs, counter=counter and _loaded(self._job.codec, counter)
                )
            case "load":
                return await context.load(args[0], args[1] and _loaded(self._job.codec, args[1]))
        assert verb in _PASSED_ON
        return await getattr(context, verb)(*args, **kwargs)

    async def _map(
        self, number: int, site: HostSite, name: str, identities: list[str], limit: int, jobs: Json
    ) -> Any:
        """With `jobs`, each item goes to a worker of its own, and otherwise back to this one."""

        async def run(index: int, here: HostSite, canceller: Canceller) -> Outcome:
            if self._job.outcome.done():
                return Error(_ItemFailed())
            if jobs is None:
                with canceller.scope():
                    return await self._call_back(number, index, here)
                return Cancelled()
            outcome = await self._run_item(here, jobs[index], canceller)
            if isinstance(outcome, Error) and was_lost(outcome.error):
                # The item made calls, and only a new pass through the step can match them.
                self._job.abandon(str(outcome.error))
            return outcome

        try:
            return await site.map(name, identities, run, limit)
        except _ItemFailed:
            return None

    async def _call_back(self, number: int, index: int, here: HostSite) -> Outcome:
        site = next(self._numbers)
        self._sites[site], self._items[site] = here, Reply()
        try:
            self._job.send("item", number, index, site, here.path)
            return await self._items[site].wait()
        finally:
            del self._sites[site], self._items[site]


def _loaded(codec: WireCodec, name: list[str]) -> Any:
    if (found := codec.named(name)) is None:
        raise Refusal(
            "call.unsupported",
            f"A remote step named {name[1]!r} in module {name[0]!r}, and the host has no such "
            "thing loaded. Define it at the top level of a module that the flow imports.",
        )
    return found

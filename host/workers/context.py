"""`af.Context` and tool calls on a worker. The host does all but the seeded draws."""

import inspect
import random
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NoReturn

import anyio
from attrs import evolve, field, frozen

from affidavit.actors.executors.worker_api import (
    Context,
    current_proxy,
    grant_of,
    item_identity,
    map_limit,
    tool_meant,
    with_context,
    would_block,
)
from affidavit.actors.resolution import Resolvable, checked_flow
from affidavit.actors.usercode import questions
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.actors.usercode.containment import Containment, Error, Value
from affidavit.actors.usercode.entropy import RANDOM, UUID, Entropy, RecordedRandom
from affidavit.actors.usercode.errors.payloads import as_plain_copy
from affidavit.actors.usercode.sessions import Session
from affidavit.contracts.class_names import stored_module
from affidavit.contracts.plans.program import GrantedTool, Tool
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import Json
from affidavit.flows.sources import source_digest
from affidavit.flows.tools import granted
from affidavit.workers.connection import HostConnection, answer_in
from affidavit.workers.protocol import WireCodec


@frozen(kw_only=True)
class JobSession:
    """What all the code of one job shares."""

    host: HostConnection
    codec: WireCodec
    entropy: Entropy
    containment: Containment
    facts: Mapping[str, Any]
    step: str
    tools: Mapping[str, GrantedTool]
    spreads_items: bool
    loop_thread: int

    def result(self, packed: Json) -> Any:
        outcome = self.codec.unpack_outcome(packed)
        if isinstance(outcome, Error):
            raise as_plain_copy(outcome.error)
        return outcome.value


@frozen
class WorkerSite:
    """A step, tool or map item on this worker. The host has its `CallSite` under `number`."""

    session: JobSession
    number: int
    path: str
    _counts: Counter[str] = field(factory=Counter, init=False)

    def count(self, source: str) -> int:
        self._counts[source] += 1
        return self._counts[source] - 1

    def context(self) -> Context:
        return WorkerContext(self)

    async def call(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return await self.ask("call", *self._named(tool, args), **kwargs)

    def call_blocking(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() == self.session.loop_thread:
            raise would_block(tool.spec.name)
        return self.ask_blocking("call", *self._named(tool, args), **kwargs)

    async def ask(self, verb: str, /, *args: Any, **kwargs: Any) -> Any:
        given = self.session.codec.pack((args, kwargs), "arguments")
        return self.session.result(await self.session.host.ask(self.number, verb, given))

    def ask_blocking(self, verb: str, /, *args: Any, **kwargs: Any) -> Any:
        given = self.session.codec.pack((args, kwargs), "arguments")
        return self.session.result(self.session.host.ask_blocking(self.number, verb, given))

    def _named(self, tool: Tool, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A method is called on the host's own object."""
        granted = grant_of(self.session.step, self.session.tools, tool, args)
        return tool.spec.name, *args[len(granted.receiver) :]


class WorkerContext(Context):
    def __init__(self, site: WorkerSite) -> None:
        self._own = site
        self._session = site.session

    @property
    def _here(self) -> WorkerSite:
        here = current_proxy.get()
        return here if isinstance(here, WorkerSite) and here.session is self._session else self._own

    @property
    def _site(self) -> NoReturn:
        raise Refusal("call.unsupported", "This can't be done on a worker. Use a local step.")

    @property
    def run_id(self) -> str:
        return str(self._session.facts["run_id"])

    @property
    def tenant(self) -> str:
        return str(self._session.facts["tenant"])

    @property
    def step(self) -> str:
        return self._session.step

    @property
    def idempotency_key(self) -> str:
        if (key := self._session.facts["idempotency_key"]) is None:
            raise Refusal("call.outside_step", "Only a tool's own code has an idempotency key.")
        return str(key)

    @property
    def session(self) -> Session:
        async def ask(verb: str, *args: object) -> Any:
            return await self._here.ask(verb, *args)

        return Session(
            self._session.facts["session"], partial(ask, "items"), partial(ask, "append")
        )

    def now(self) -> datetime:
        moment: datetime = self._here.ask_blocking("now")
        return moment

    def uuid(self, key: object = None) -> uuid.UUID:
        site = self._here
        index = site.count(UUID if key is None else "keyed")
        return self._session.entropy.uuid(site.path, index, None if key is None else str(key))

    @property
    def random(self) -> random.Random:
        def draw(size: int) -> bytes:
            site = self._here
            return self._session.entropy.bytes(size, site.path, RANDOM, site.count(RANDOM))

        return RecordedRandom(draw)

    async def call(self, tool: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Any:
        meant = tool_meant(self.step, self._session.tools, tool)
        return await self._here.call(meant.tool, (*meant.receiver, *args), kwargs)

    async def map(
        self, fn: Callable[[Any], Any], items: Iterable[Any], *, limit: int | None = None
    ) -> list[Any]:
        most = map_limit(limit)
        return await map_items(self._here, fn, list(items), most)

    async def run(self, flow: Resolvable, inputs: Mapping[str, object] | None = None) -> Any:
        return await self._here.ask("run", self._name_of(checked_flow(flow)), inputs)

    async def ask(
        self,
        question: object,
        *,
        choices: Iterable[Any] | None = None,
        type: Any = None,
        timeout: float | timedelta | None = None,
    ) -> Any:
        put, dry_run = partial(self._here.ask, "ask"), self._session.facts["dry_run"]
        return await questions.ask(put, question, choices, type, timeout, dry_run=dry_run)

    async def receive(
        self, name: str, type: Any = None, *, timeout: float | timedelta | None = None
    ) -> Any:
        wait, dry_run = partial(self._here.ask, "receive"), self._session.facts["dry_run"]
        return await questions.receive(wait, name, type, timeout, dry_run=dry_run)

    async def undo(self) -> None:
        await self._here.ask("undo")

    async def keep(self) -> None:
        await self._here.ask("keep")

    async def sleep_until(self, when: datetime) -> None:
        await self._here.ask("sleep_until", when)

    async def sleep(self, seconds: float | timedelta) -> None:
        await self._here.ask("sleep", seconds)

    async def artifact(self, value: object, **options: Any) -> Any:
        return await self._here.ask("artifact", value, **_all_listed(options))

    async def evidence(self, kind: str, **options: Any) -> Any:
        return await self._here.ask("evidence", kind, **_all_listed(options))

    async def load(self, artifact: Any, type: Any = None) -> Any:
        return await self._here.ask("load", artifact, type and self._name_of(type))

    async def compile(self, *, counter: Callable[[str], int] | None = None, **options: Any) -> Any:
        named = counter and self._name_of(counter)
        return await self._here.ask("compile", counter=named, **_all_listed(options))

    def _name_of(self, thing: object) -> list[str]:
        """A flow, class or function can't cross, so the host uses its own of the same name."""
        codec = self._session.codec
        its_module = getattr(thing, "__module__", None) or ""
        its_module = its_module if its_module == codec.flow_module else stored_module(its_module)
        own = codec.name(its_module, getattr(thing, "__qualname__", ""))
        if codec.named(own) is thing:
            return own
        for name, module in reversed(list(sys.modules.items())):
            for variable, value in list(getattr(module, "__dict__", {}).items()):
                if value is thing and inspect.ismodule(module):
                    return codec.name(name, variable)
        raise Refusal(
            "call.unsupported",
            f"A remote step can name {thing!r:.80} only if a module has it at its top level.",
        )


def _listed(given: Any) -> Any:
    is_lazy = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    return list(given) if is_lazy else given


def _all_listed(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _listed(value) for name, value in options.items()}


async def map_items(
    site: WorkerSite, fn: Callable[..., Any], items: Sequence[Any], limit: int
) -> list[Any]:
    session, function = site.session, with_context(fn)
    jobs = _jobs(session, fn, items)
    given = [getattr(function, "__name__", ""), list(map(item_identity, items)), limit, jobs]
    is_async = inspect.iscoroutinefunction(function)
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}

    async def run(index: int, site_number: int, path: str) -> None:
        current_proxy.set(evolve(site, number=site_number, path=path))
        work = partial(function, items[index])
        match await session.containment.run(work, Canceller(), is_async=is_async, depth=2):
            case Value(value):
                results[index] = value
            case Error(error):
                errors[index] = error
        session.host.send_after_draws("item", site_number, index in errors)

    with session.host.request(site.number, "map", given) as (number, replies):
        try:
            async with anyio.create_task_group() as tasks:
                while (message := await replies.take())[0] == "item":
                    tasks.start_soon(run, *message[2:])
                tasks.cancel_scope.cancel()
        except anyio.get_cancelled_exc_class():
            session.host.send("withdraw", number)
            raise
    spread: list[Any] = session.result(answer_in(message))
    if errors:
        raise errors[min(errors)]
    return results if jobs is None else spread


def _jobs(session: JobSession, fn: Callable[..., Any], items: Sequence[Any]) -> Json | None:
    """One for each item, if other workers can find the function and be sent the items."""
    if not (session.spreads_items and inspect.isfunction(fn)) or granted(fn):
        return None
    name = session.codec.name(fn.__module__, fn.__qualname__)
    if session.codec.named(name) is not fn:
        return None
    function = {"name": name, "source": source_digest(fn)}
    try:
        return [{"function": function, "item": session.codec.pack(i, "item")} for i in items]
    except Refusal:
        return None

"""`af.Context`: all that a step or a tool can ask of the runtime."""

import inspect
import random
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import ContextVar
from datetime import datetime, timedelta
from functools import partial, wraps
from typing import Any, Protocol, TypeVar, overload

from affidavit.actors.executors import children, maps
from affidavit.actors.executors.artifacts import Citable, StepArtifacts
from affidavit.actors.executors.bridge import on_runtime_loop
from affidavit.actors.executors.call_site import CallSite, current_site
from affidavit.actors.executors.calls import sessions, undos, waits
from affidavit.actors.executors.calls.authority import noting_refusals, undeclared
from affidavit.actors.executors.calls.tools import call_tool
from affidavit.actors.resolution import Resolvable
from affidavit.actors.usercode import questions
from affidavit.actors.usercode.entropy import CLOCK, RANDOM, UUID, RecordedRandom
from affidavit.actors.usercode.sessions import Session
from affidavit.contracts.artifacts.context.compiler import ContextPackage
from affidavit.contracts.artifacts.records import Artifact, Evidence, artifact_run_id
from affidavit.contracts.budgets import checked_seconds
from affidavit.contracts.limits import checked_count, moment, wake_time_us
from affidavit.contracts.plans.program import GrantedTool, Tool
from affidavit.contracts.record.calls import KEEP, UNDO, idempotency_key
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.vocabulary import Mode, Visibility

A = TypeVar("A")
R = TypeVar("R")

DEFAULT_MAP_LIMIT = 64
DRAWS = "entropy:"


class Context:
    """Given to a parameter annotated with it, and by `af.current()`.

    Used inside a map item or a tool, a step's context acts on that item's or tool's own path.
    """

    def __init__(self, site: CallSite) -> None:
        self._home = site

    @property
    def _site(self) -> CallSite:
        here = current_site.get()
        return here if here is not None and here.step_pass is self._home.step_pass else self._home

    async def _on_loop(self, act: Callable[..., Awaitable[R]], /, *args: Any, **kwargs: Any) -> R:
        """`act(site, ...)` on the runtime's loop, since a `def` step may run a loop of its own."""
        site = self._site
        return await on_runtime_loop(site, partial(act, site, *args, **kwargs))

    async def _with_artifacts(
        self, act: Callable[..., Awaitable[R]], /, *args: Any, **kwargs: Any
    ) -> R:
        return await self._on_loop(lambda site: act(StepArtifacts(site), *args, **kwargs))

    @property
    def run_id(self) -> str:
        """In a replay or an experiment, that of the run being tried again."""
        token = self._home.step_pass.token
        return artifact_run_id(token.run_id, token.run)

    @property
    def tenant(self) -> str:
        return self._home.step_pass.token.tenant

    @property
    def step(self) -> str:
        return self._home.step_pass.assignment.spec.id

    @property
    def idempotency_key(self) -> str:
        """Inside a tool: the same for every resend of this call, and for no other call."""
        site, token = self._site, self._home.step_pass.token
        if site.call is None:
            raise Refusal("call.outside_step", "Only a tool's own code has an idempotency key.")
        if site.key_in_doubt:
            raise Refusal(
                "store.restored",
                "This store is a backup, so the write may have been made with another "
                "idempotency key. Look for it by its once_per key.",
            )
        return idempotency_key(token.tenant, token.run_id, token.run, site.call.id)

    @property
    def session(self) -> Session:
        """The list that this run shares with the others of its session."""
        read = partial(self._on_loop, sessions.read)
        append = partial(self._on_loop, sessions.append)
        return Session(self._home.step_pass.token.run.session, read, append)

    def now(self) -> datetime:
        """The time in UTC. A pass that comes this way again gets the same answer."""
        visit = self._site.visit
        return moment(
            self._home.step_pass.entropy.clock_us(visit.path, visit.counts.take(DRAWS, CLOCK))
        )

    def uuid(self, key: object = None) -> uuid.UUID:
        """The path's next UUID, or with a `key`, the one for that key whenever it is asked for."""
        visit = self._site.visit
        index = visit.counts.take(DRAWS, UUID if key is None else "keyed")
        return self._home.step_pass.entropy.uuid(
            visit.path, index, None if key is None else str(key)
        )

    @property
    def random(self) -> random.Random:
        """Seeded from the run and the path. It is not for secrets: the seed is in the record."""

        def draw(size: int) -> bytes:
            visit = self._site.visit
            index = visit.counts.take(DRAWS, RANDOM)
            return self._home.step_pass.entropy.bytes(size, visit.path, RANDOM, index)

        return RecordedRandom(draw)

    async def call(self, tool: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Any:
        """Call one of the step's tools, of either colour. A stream gives the list of its chunks."""
        site = self._site
        with noting_refusals(site, "a tool"):
            meant = tool_meant(self.step, site.step_pass.tools, tool)
        return await self._on_loop(call_tool, meant.tool, (*meant.receiver, *args), kwargs)

    @overload
    async def map(
        self, fn: Callable[[A], Awaitable[R]], items: Iterable[A], *, limit: int | None = None
    ) -> list[R]: ...
    @overload
    async def map(
        self, fn: Callable[[A], R], items: Iterable[A], *, limit: int | None = None
    ) -> list[R]: ...
    async def map(
        self, fn: Callable[[A], Any], items: Iterable[A], *, limit: int | None = None
    ) -> list[Any]:
        """`fn(item)` for each item, at most `limit` at once (by default 64), in the items' order.

        When one fails no more start, the rest finish, and the earliest failure is raised.
        """
        most = map_limit(limit)
        return await self._on_loop(maps.map_items, with_context(fn), list(items), most)

    async def run(self, flow: Resolvable, inputs: Mapping[str, object] | None = None) -> Run:
        """Run a child flow within this step's tools and budgets, and return it however it ends.

        Cancelling this await doesn't stop the child.
        """
        return await self._on_loop(children.run_child, flow, {} if inputs is None else inputs)

    async def undo(self) -> None:
        """Undo this flow's writes so far that have an undo and aren't kept, newest first.

        Cancelling this await doesn't stop the undos.
        """
        await self._on_loop(undos.mark, UNDO)

    async def keep(self) -> None:
        """Make this flow's writes so far final, so that nothing undoes them."""
        await self._on_loop(undos.mark, KEEP)

    async def ask(
        self,
        question: object,
        *,
        choices: Iterable[Any] | None = None,
        type: Any = None,
        timeout: float | timedelta | None = None,
    ) -> Any:
        """A person's answer: one of `choices`, or a value of `type`. No other is taken.

        Until there is one the run waits, and holds no task. After `timeout`, `TimeoutError`.
        """
        dry_run = self._home.step_pass.token.run.mode is Mode.DRY_RUN
        put = partial(self._on_loop, waits.ask)
        return await questions.ask(put, question, choices, type, timeout, dry_run=dry_run)

    async def receive(
        self, name: str, type: Any = None, *, timeout: float | timedelta | None = None
    ) -> Any:
        """The value of the next signal of that name, as `type`. After `timeout`, `TimeoutError`.

        Until there is one the run waits, and holds no task. A cancellation uses up no signal.
        """
        dry_run = self._home.step_pass.token.run.mode is Mode.DRY_RUN
        wait = partial(self._on_loop, waits.receive)
        return await questions.receive(wait, name, type, timeout, dry_run=dry_run)

    async def sleep_until(self, when: datetime) -> None:
        """Until then the run waits, and holds no task. Work `when` out from `ctx.now()`."""
        await self._on_loop(waits.sleep_until, wake_time_us(when))

    async def sleep(self, seconds: float | timedelta) -> None:
        """After a restart, sleep only what is left. A replay doesn't sleep."""
        amount = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        await self._on_loop(waits.sleep, checked_seconds("seconds", amount))

    async def artifact(
        self,
        value: object,
        *,
        name: str | None = None,
        sources: Iterable[Citable] = (),
        revises: Citable | None = None,
        visibility: Visibility | str = Visibility.OPERATOR,
        role: str | None = None,
        narrative: str | None = None,
    ) -> Artifact:
        """Record a value, checked against its schema. The step's own inputs are cited for it."""
        return await self._with_artifacts(
            StepArtifacts.artifact,
            value,
            name=name,
            sources=sources,
            revises=revises,
            visibility=visibility,
            role=role,
            narrative=narrative,
        )

    async def evidence(
        self,
        kind: str,
        *,
        passed: bool,
        artifacts: Iterable[Citable] = (),
        detail: str | None = None,
        deterministic: bool = True,
        blocking: bool = True,
    ) -> Evidence:
        """Record what was found about artifacts. A blocking failure rejects the run at once."""
        return await self._with_artifacts(
            StepArtifacts.evidence,
            kind,
            passed=passed,
            artifacts=artifacts,
            detail=detail,
            deterministic=deterministic,
            blocking=blocking,
        )

    async def load(self, artifact: Citable, type: Any = None) -> Artifact:
        """Read and cite an artifact of this run or another: as plain data, or rebuilt as `type`."""
        return await self._with_artifacts(StepArtifacts.load, artifact, type)

    async def compile(
        self,
        *,
        max_bytes: int | None = None,
        max_tokens: int | None = None,
        counter: Callable[[str], int] | None = None,
        inputs: Iterable[str] | None = None,
        extra: Mapping[str, object] | None = None,
    ) -> ContextPackage:
        """Excerpts of the step's inputs (or those named) and of `extra`, within a size.

        The package is an artifact, and says what it left out.
        """
        limit = max_bytes if max_tokens is None else max_tokens
        if (
            limit is None
            or (max_bytes is None) == (counter is None)
            or (None not in (max_bytes, max_tokens))
        ):
            raise Refusal(
                "option.invalid",
                "Give max_bytes=, or else max_tokens= with a counter= from text to tokens.",
            )
        return await self._with_artifacts(
            StepArtifacts.compile, limit, counter, inputs, extra or {}
        )


class SiteProxy(Protocol):
    """Takes the place of a `CallSite` on a worker, and sends calls on to the host."""

    def context(self) -> Context: ...

    async def call(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def call_blocking(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


current_proxy: ContextVar[SiteProxy | None] = ContextVar("affidavit_proxy", default=None)


def current() -> Context:
    """The context of the step or tool that is running here."""
    proxy = current_proxy.get()
    return proxy.context() if proxy else Context(site_or_refusal("af.current()"))


def site_or_refusal(what: str) -> CallSite:
    site = current_site.get()
    if site is None and current_proxy.get():
        raise Refusal("call.unsupported", f"{what} can't be used on a worker. Use a local step.")
    if site is None:
        raise Refusal(
            "call.outside_step",
            f"{what} was called outside a step. Call it from a step that declares it; a thread of "
            "your own needs contextvars.copy_context().run.",
        )
    return site


def tool_meant(step: str, known: Mapping[str, GrantedTool], given: object) -> GrantedTool:
    """The tool that `ctx.call` was given, by name or as a function."""
    if isinstance(given, str):
        if given not in known:
            raise undeclared(step, known, given)
        return known[given]
    if not isinstance(found := getattr(given, "__affidavit_tool__", None), Tool):
        raise Refusal("call.undeclared", f"{given!r:.80} is not a tool. Declare it with af.tool.")
    return GrantedTool(found, (given.__self__,) if inspect.ismethod(given) else ())


def map_limit(limit: object) -> int:
    return DEFAULT_MAP_LIMIT if limit is None else checked_count("limit", limit)


def with_context(fn: Callable[..., Any]) -> Callable[[Any], Any]:
    """`fn` as a function of the item alone, if it also asks for a context."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:
        return fn
    asks = [
        p.name
        for p in parameters
        if p.annotation is Context or str(p.annotation).rpartition(".")[2] == "Context"
    ]
    if not asks:
        return fn
    item_name = next((p.name for p in parameters if p.name not in asks), "item")

    @wraps(fn)
    def plain(item: Any) -> Any:
        return fn(**{item_name: item}, **dict.fromkeys(asks, current()))

    @wraps(fn)
    async def awaited(item: Any) -> Any:
        return await plain(item)

    return awaited if inspect.iscoroutinefunction(fn) else plain

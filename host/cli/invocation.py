"""What all commands share: their settings, the store, the event loop, and giving the result."""

import functools
import inspect
import os
import re
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import anyio
import click
from attrs import fields_dict, frozen
from rich.console import RenderableType

import affidavit as af
from affidavit.buckets import payload_store_at
from affidavit.cli.exits import Exit, exit_if
from affidavit.cli.options import DEFAULT_STORE, DEFAULT_TENANT, STORE_VARIABLE
from affidavit.cli.terminal import Terminal
from affidavit.contracts.limits import Limits
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import readable
from affidavit.flows.backends import default_backend
from affidavit.runtime.portal import check_unpatched

# Not on first use: by then a flow's folder is on the path, and could hide DuckDB.
from affidavit.runtime.startup import open_runtime
from affidavit.storage.addresses import Address, is_database_url, place_of

T = TypeVar("T")


@frozen
class Outcome:
    """A command's result for programs (`data`) and for people (`view`). Only one is used."""

    data: object
    view: Iterable[RenderableType]
    status: Exit = Exit.SUCCESS


@frozen
class Invocation:
    """The options and environment that every command has, and the runtime that they open."""

    store: Path | Address
    tenant: str
    limits: Limits
    terminal: Terminal
    is_store_from_variable: bool = False
    backend: str | None = None
    settle_seconds: float | None = None
    """These two are `None` unless the command has their options, and they were given."""

    def load(self, target: str) -> af.Flow:
        """Load a flow. Call it outside any event loop, so that the module binds nothing to one."""
        return af.load_flow(target, limits=self.limits)

    def backend_for(self, flow: af.Flow, recorded: str | None = None) -> str:
        """`--backend` comes first, so that a run which began on the wrong loop can go on."""
        return self.backend or recorded or default_backend(flow)

    def runtime_options(self) -> dict[str, Any]:
        """Those of `open_runtime` that hold for a scratch store too."""
        settle = {} if self.settle_seconds is None else {"settle_seconds": self.settle_seconds}
        return {"tenant": self.tenant, "limits": self.limits, **settle}

    async def plan(self, flow: af.Flow, inputs: Mapping[str, Any] | None = None) -> af.Plan:
        return await af.plan(flow, inputs, tenant=self.tenant, limits=self.limits)

    async def admit(self, flow: af.Flow, inputs: Mapping[str, Any] | None = None) -> None:
        """Check a flow before a store is made for it, so that a refusal leaves none behind."""
        if not af.store_exists(self.store):
            await self.plan(flow, inputs)

    def is_unused_folder(self) -> bool:
        """It lists as empty. A URL with no store is refused, since it is likelier a mistake."""
        return isinstance(self.store, Path) and not af.store_exists(self.store)

    def payload_store(self) -> af.PayloadStore | None:
        location = os.environ.get("AFFIDAVIT_PAYLOADS")
        return payload_store_at(location) if location else None

    @asynccontextmanager
    async def runtime(self, *, create: bool = False) -> AsyncIterator[af.Runtime]:
        ray = os.environ.get("AFFIDAVIT_RAY")
        async with open_runtime(
            self.store,
            create=create,
            payload_store=self.payload_store(),
            executor=af.RayExecutor(ray) if ray else None,
            **self.runtime_options(),
        ) as runtime:
            if damage := runtime.damage:
                self.terminal.warn_of_damage(damage)
            yield runtime

    @asynccontextmanager
    async def run_named(self, text: str) -> AsyncIterator[tuple[af.Runtime, str]]:
        """The runtime, and the id of the run that `text` names."""
        if not af.store_exists(self.store):
            raise Refusal(
                "run.unknown",
                f"There is no run {text!r}, because there is no store at {self.store}. "
                "Name the store with --store, or start a run with `affidavit run FLOW`.",
            )
        async with self.runtime() as runtime:
            yield runtime, await runtime.find(text)

    @asynccontextmanager
    async def run_to_change(self, text: str) -> AsyncIterator[tuple[af.Runtime, str]]:
        async with self.run_named(text) as (runtime, run_id):
            yield runtime, surely_meant(text, run_id)

    def command_line(self, name: str, run_id: str, *options: str) -> str:
        """A command on a run of this store and tenant, ready to paste into a shell."""
        words, run = list(map(shlex.quote, options)), shlex.quote(run_id)
        if self.is_store_from_variable and isinstance(self.store, Address):
            words += ["--store", f'"${STORE_VARIABLE}"']  # The URL as shown has no password.
        elif self.store != Path(DEFAULT_STORE) or os.environ.get(STORE_VARIABLE):
            words += ["--store", shlex.quote(str(self.store))]
        if self.tenant != DEFAULT_TENANT:
            words += ["--tenant", shlex.quote(self.tenant)]
        words = [*words, "--", run] if run_id.startswith("-") else [run, *words]
        return " ".join(["affidavit", name, *words])


Body: TypeAlias = Callable[..., Awaitable[Outcome] | Outcome]


def on_loop(work: Callable[[], Awaitable[T]], backend: str = "trio") -> T:
    """Run it on a new event loop in this thread, which is the one that gets signals."""
    check_unpatched()
    return anyio.run(work, backend=backend)


def carry_out(body: Body, store: str, tenant: str, as_json: bool, **parameters: Any) -> Exit:
    """Call a command's function with an `Invocation` and its own parameters, and show the outcome.

    A coroutine runs on trio. One that executes a flow's code is a plain function, which loads the
    flow and then chooses a loop for it.
    """
    terminal: Terminal = click.get_current_context().obj()
    if as_json:
        terminal.reserve_for_json()
    executing = {key: parameters.pop(key, None) for key in ("backend", "settle_seconds")}
    _check_not_store(parameters.get("out"))
    from_variable = store == os.environ.get(STORE_VARIABLE)
    invocation = Invocation(_place(store), tenant, _limits(), terminal, from_variable, **executing)
    work: Callable[[], Any] = functools.partial(body, invocation, **parameters)
    outcome: Outcome = on_loop(work) if inspect.iscoroutinefunction(body) else work()
    if as_json:
        terminal.show_json(readable(outcome.data))
    else:
        terminal.show(outcome.view)
    return outcome.status or exit_if(ok=terminal.damage is None)


def _place(text: str) -> Path | Address:
    if not text:  # Usually an unset shell variable, and `Path` would read it as ".".
        raise Refusal("option.invalid", "--store is empty. Give the store's folder or URL.")
    place = place_of(os.path.expanduser(text))
    return place if isinstance(place, Address) else Path(os.path.expanduser(text))


def _check_not_store(out: str | None) -> None:
    if out and is_database_url(out):
        message = "--out can't be a PostgreSQL URL. To put a store there, use `affidavit move`."
        raise Refusal("option.invalid", message)


def _limits() -> Limits:
    """Each field from its variable, such as AFFIDAVIT_MAX_NESTING. An empty one is not set."""
    variables = {name: f"AFFIDAVIT_{name.upper()}" for name in fields_dict(Limits)}
    given: dict[str, Any] = {}
    for name, variable in variables.items():
        if text := os.environ.get(variable, "").strip():
            given[name] = int(text) if re.fullmatch(r"[0-9](_?[0-9]){0,30}", text) else text
    try:
        return Limits(**given)
    except Refusal as refusal:
        message = re.sub("|".join(variables), lambda name: variables[name[0]], refusal.message)
        raise Refusal(refusal.code, message) from None


def surely_meant(text: str, run_id: str) -> str:
    """Refuses the mere start of a chosen id, since `order-1` may be meant and not `order-12`."""
    if text not in (run_id, "last") and not re.match("[0-9a-f]{27}", run_id):
        raise Refusal(
            "run.unknown",
            f"There is no run {text!r}. If you mean {run_id!r}, give the whole id, since this "
            "command changes the run.",
        )
    return run_id

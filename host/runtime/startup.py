"""Opening a runtime, and what is done without one."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeAlias

from anyio import to_thread

from affidavit.actors.instruments import Instrument, Instruments
from affidavit.actors.resolution import planned
from affidavit.actors.settings import RunTool, Settings, run_directly, system_time_us
from affidavit.actors.supervisor import open_system
from affidavit.contracts.budgets import checked_seconds
from affidavit.contracts.limits import Limits, checked_count, checked_limits
from affidavit.contracts.names import as_printed, checked_name
from affidavit.contracts.plans.authority import Grant
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.secrets.rules import RedactionRule
from affidavit.extras import needs
from affidavit.flows.flow import Flow
from affidavit.runtime.notifier import Notifier, Notify
from affidavit.runtime.portal import check_unpatched
from affidavit.runtime.runs import flows_in
from affidavit.runtime.runtime import Runtime
from affidavit.runtime.waker import Waker
from affidavit.storage import moving
from affidavit.storage.addresses import Address, place_of
from affidavit.storage.disk import Disk
from affidavit.storage.local.store import FolderStore
from affidavit.storage.maintenance import MoveReport
from affidavit.storage.protocols import PayloadStore
from affidavit.workers.dispatcher import WorkerDispatcher
from affidavit.workers.protocol import WorkerBackend

StorePath: TypeAlias = str | os.PathLike[str] | Address
Secrets: TypeAlias = Mapping[str, str] | Callable[[str], str | None]
_LEASES = 1, 3600
_SECRETS = "a dict by name, or a function of the name"
_PAYLOAD_STORES = "an af.FolderPayloadStore, an af.S3PayloadStore or another af.PayloadStore"


def _place(store: StorePath | None) -> Path | Address:
    if isinstance(place := place_of(store), Address):
        needs("psycopg", "postgres")
    return place


def store_exists(store: StorePath | None = None) -> bool:
    """Whether there is a store there. For a URL this asks the server, and blocks meanwhile."""
    if isinstance(place := _place(store), Path):
        return FolderStore.exists(place)
    from affidavit.storage.postgres import schema

    return schema.exists(place)


def move_store(
    store: StorePath | None = None, *, to: StorePath, payload_store: PayloadStore | None = None
) -> MoveReport:
    """Move a store to a new folder or PostgreSQL schema, and retire the old one. It blocks.

    No runtime may have a folder open, or be running a run in PostgreSQL. Give the `payload_store`
    that its hosts use. If this is cut short, call it again: the two are never both writable.
    """
    if not (isinstance(to, str | os.PathLike) and os.fspath(to)):
        raise Refusal("option.invalid", "Say where to move the store: a new folder, or a URL.")
    source, target = _place(store), _place(to)
    if not store_exists(store):
        raise Refusal("store.invalid", f"There is no store in {source} to move.")
    return moving.move(source, target, payload_store)


def _checked_lease(seconds: float) -> float:
    if not _LEASES[0] <= checked_seconds("lease_seconds", seconds) <= _LEASES[1]:
        message = f"lease_seconds={seconds!r} is not valid. Give from 1 to 3,600 seconds."
        raise Refusal("option.invalid", message)
    return float(seconds)


def _served(own: str | None, grant: Grant) -> tuple[str, ...] | None:
    """The tenants whose runs a runtime attends to unasked, or `None` for all."""
    if own is None:
        return None if grant.tenants is None else tuple(grant.tenants)
    return (own,) if grant.tenants is None or own in grant.tenants else ()


@asynccontextmanager
async def open_runtime(
    store: StorePath | None = None,
    *,
    tenant: str | None = "default",
    flows: Iterable[Flow] = (),
    recover: bool = False,
    notify: Notify | None = None,
    grant: Grant | None = None,
    secrets: Secrets | None = None,
    redaction: Sequence[RedactionRule] = (),
    payload_store: PayloadStore | None = None,
    executor: WorkerBackend | None = None,
    instruments: Sequence[Instrument] = (),
    create: bool = True,
    limits: Limits | None = None,
    max_runs: int = 10_000,
    max_steps: int = 10_000,
    max_threads: int = 64,
    divergence_seconds: float = 5.0,
    grace_seconds: float = 1.0,
    settle_seconds: float = 10.0,
    lease_seconds: float = 30.0,
    # For tests and `affidavit.testing`. These are no part of the public interface.
    _now_us: Callable[[], int] = system_time_us,
    _disk: Disk | None = None,
    _run_tool: RunTool = run_directly,
) -> AsyncIterator[Runtime]:
    """Open a store (else `AFFIDAVIT_STORE`, else `.affidavit`), on trio or asyncio.

    `store` is a folder or a `postgresql://` URL. In PostgreSQL, another host may take this one's
    runs once it has been out of touch for `lease_seconds`.

    With `tenant=None` every call must name its tenant. `grant` limits tenants, modes and effects
    whatever a flow asks for. Past `max_runs`, `max_steps` or `max_threads` in flight, more wait.
    Past `limits`, a value, plan, run, file or message is refused.
    A resumed path that makes no progress for `divergence_seconds` has diverged. A cancel, or
    leaving this block, gives writes in flight `grace_seconds` to finish. A write that was cut may
    still land, so `af.NotHappened` counts only `settle_seconds` later.

    Any number of runtimes, in one user's processes or in PostgreSQL on any machines, can have a
    store open. One with `flows` resumes their runs by itself once they are due, and with `recover`
    also those whose owner has died or closed. `notify` is called with an `af.Notice`, at least
    once, when a person's request opens or closes and when a run is sealed.

    `secrets` gives the values of `af.Secret`s, and is by default the environment. They are
    redacted from all that is stored, as is what the default rules and `redaction` match.

    Steps and tools that are marked `remote` go to the `executor`. Without one they run here.
    """
    check_unpatched()
    is_payload_store = hasattr(payload_store, "put") or hasattr(payload_store, "for_store")
    for name, value, is_valid, wanted in (
        ("grant", grant, isinstance(grant, Grant), "an af.Grant"),
        ("executor", executor, isinstance(executor, WorkerBackend), "an af.RayExecutor"),
        ("notify", notify, callable(notify), "a function that takes an af.Notice"),
        ("recover", recover, isinstance(recover, bool), "True or False"),
        ("secrets", secrets, isinstance(secrets, Mapping) or callable(secrets), _SECRETS),
        ("payload_store", payload_store, is_payload_store, _PAYLOAD_STORES),
    ):
        if value is not None and not is_valid:
            # Not the value itself, which may be a secret or a URL with one.
            message = f"{name}= can't be of type {type(value).__name__}. Give {wanted}."
            raise Refusal("option.invalid", message)
    registered = flows_in(flows)
    if recover and not registered:
        message = "recover=True has no flows. Give those whose runs it may take over as flows=."
        raise Refusal("option.invalid", message)
    place, lease_seconds = _place(store), _checked_lease(lease_seconds)
    source = os.getenv if secrets is None else secrets
    # Most of the environment is no secret, so a variable is masked only once it is used as one.
    given = source if isinstance(source, Mapping) and source is not os.environ else {}
    settings = Settings(
        grant=grant or Grant(),
        instruments=Instruments(instruments),
        look_up_secret=source.get if isinstance(source, Mapping) else source,
        redactor=Redactor(redaction, given),
        now_us=_now_us,
        run_tool=_run_tool,
        limits=checked_limits(limits),
        max_runs=checked_count("max_runs", max_runs),
        max_steps=checked_count("max_steps", max_steps),
        max_threads=checked_count("max_threads", max_threads),
        divergence_seconds=checked_seconds("divergence_seconds", divergence_seconds),
        grace_seconds=checked_seconds("grace_seconds", grace_seconds),
        settle_seconds=checked_seconds("settle_seconds", settle_seconds),
        lease_seconds=lease_seconds if isinstance(place, Address) else None,
    )
    own = None if tenant is None else checked_name("a tenant", as_printed(tenant))
    served = _served(own, settings.grant)
    if not create:
        is_local = isinstance(place, Path)
        if not (store_exists(place) if is_local else await to_thread.run_sync(store_exists, place)):
            message = f"There is no store in {place}. Running a flow makes one."
            raise Refusal("store.invalid", message)
    workers = WorkerDispatcher(executor) if executor else None
    async with open_system(place, settings, _disk or Disk(), payload_store, workers) as system:
        runtime = Runtime(system, own)
        if registered:
            system.alongside(Waker(system, served, registered, recover=recover).serve)
        if notifier := None if notify is None else Notifier(system, served, notify):
            system.alongside(notifier.serve)
        await system.learn_secrets()
        await system.heard.wait()
        if notifier:
            await notifier.begin()
        yield runtime


async def plan(
    flow: Flow,
    inputs: Mapping[str, Any] | None = None,
    *,
    tenant: str = "default",
    limits: Limits | None = None,
) -> Plan:
    """As `Runtime.plan`, with no store. With `inputs=None`, inputs aren't looked at."""
    name = checked_name("a tenant", as_printed(tenant))
    return await planned(flow, name, inputs, Grant(), checked_limits(limits))

"""Running flows from code that doesn't await: threaded hosts, scripts and notebooks."""

import functools
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager, suppress
from typing import Any, Concatenate, ParamSpec, Self, TypedDict, TypeVar, Unpack

from affidavit.actors.instruments import Instrument
from affidavit.contracts.limits import Limits
from affidavit.contracts.plans.authority import Grant
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.secrets.rules import RedactionRule
from affidavit.contracts.vocabulary import Guarantee, Mode
from affidavit.flows.backends import default_backend
from affidavit.flows.flow import Flow
from affidavit.runtime.notifier import Notify
from affidavit.runtime.portal import Portal, open_portal, run_to_end, running_backend
from affidavit.runtime.runs import flows_in
from affidavit.runtime.runtime import Runtime
from affidavit.runtime.startup import Secrets, StorePath, open_runtime
from affidavit.storage.protocols import PayloadStore
from affidavit.workers.protocol import WorkerBackend

P = ParamSpec("P")
R = TypeVar("R")


def _blocking(
    method: Callable[Concatenate[Runtime, P], Awaitable[R]],
) -> Callable[Concatenate["SyncRuntime", P], R]:
    @functools.wraps(method)
    def call(self: "SyncRuntime", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._portal.call(lambda: method(self._runtime, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[Runtime, P], AsyncIterator[R]],
) -> Callable[Concatenate["SyncRuntime", P], Iterator[R]]:
    @functools.wraps(method)
    def iterate(self: "SyncRuntime", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        items: Any = method(self._runtime, *args, **kwargs)
        try:
            while (item := self._portal.call(lambda: anext(items, None))) is not None:
                yield item
        finally:
            # Closed already, or still being cancelled after a Ctrl-C.
            with suppress(Refusal, RuntimeError):
                self._portal.call(items.aclose)

    return iterate


class SyncRuntime:
    """From `af.open_sync_runtime`. It has `af.Runtime`'s methods, and each of them blocks.

    Any number of threads can share it. Ctrl-C ends a wait, and never stops a run by itself.
    """

    def __init__(self, portal: Portal, runtime: Runtime) -> None:
        self._portal = portal
        self._runtime = runtime

    @property
    def damage(self) -> Refusal | None:
        return self._runtime.damage

    def for_tenant(self, tenant: str) -> Self:
        async def on_its_loop() -> Runtime:
            return self._runtime.for_tenant(tenant)

        return type(self)(self._portal, self._portal.call(on_its_loop))

    plan = _blocking(Runtime.plan)
    run = _blocking(Runtime.run)
    start = _blocking(Runtime.start)
    wait = _blocking(Runtime.wait)
    resume = _blocking(Runtime.resume)
    start_resume = _blocking(Runtime.start_resume)
    resume_all = _blocking(Runtime.resume_all)
    upgrade = _blocking(Runtime.upgrade)
    fork = _blocking(Runtime.fork)
    cancel = _blocking(Runtime.cancel)
    get = _blocking(Runtime.get)
    trace = _blocking(Runtime.trace)
    runs = _blocking(Runtime.runs)
    session_items = _blocking(Runtime.session_items)
    session_turns = _blocking(Runtime.session_turns)
    request_contexts = _blocking(Runtime.request_contexts)
    requests = _blocking(Runtime.requests)
    request_count = _blocking(Runtime.request_count)
    names = _blocking(Runtime.names)
    activity = _blocking(Runtime.activity)
    spending = _blocking(Runtime.spending)
    find = _blocking(Runtime.find)
    follow = _iterating(Runtime.follow)
    audit = _blocking(Runtime.audit)
    approve = _blocking(Runtime.approve)
    deny = _blocking(Runtime.deny)
    answer = _blocking(Runtime.answer)
    signal = _blocking(Runtime.signal)
    signal_session = _blocking(Runtime.signal_session)
    resolve = _blocking(Runtime.resolve)
    raise_budget = _blocking(Runtime.raise_budget)
    set_quota = _blocking(Runtime.set_quota)
    remove_quota = _blocking(Runtime.remove_quota)
    quotas = _blocking(Runtime.quotas)
    rejudge = _blocking(Runtime.rejudge)
    replay = _blocking(Runtime.replay)
    replay_all = _blocking(Runtime.replay_all)
    replays = _blocking(Runtime.replays)
    experiment = _blocking(Runtime.experiment)
    experiments = _blocking(Runtime.experiments)
    experiment_report = _blocking(Runtime.experiment_report)
    recorded_plan = _blocking(Runtime.recorded_plan)
    diff = _blocking(Runtime.diff)
    artifact = _blocking(Runtime.artifact)
    artifacts = _blocking(Runtime.artifacts)
    read_artifacts = _blocking(Runtime.read_artifacts)
    evidence = _blocking(Runtime.evidence)
    why = _blocking(Runtime.why)
    erase = _blocking(Runtime.erase)
    archive = _blocking(Runtime.archive)
    backup = _blocking(Runtime.backup)
    confirm_restore = _blocking(Runtime.confirm_restore)
    sql = _blocking(Runtime.sql)
    observe = _blocking(Runtime.observe)
    observe_all = _blocking(Runtime.observe_all)
    observe_file = _blocking(Runtime.observe_file)
    export = _blocking(Runtime.export)


class Options(TypedDict, total=False):
    """The options of `open_runtime`."""

    tenant: str | None
    grant: Grant | None
    secrets: Secrets | None
    redaction: Sequence[RedactionRule]
    payload_store: PayloadStore | None
    executor: WorkerBackend | None
    flows: Iterable[Flow]
    recover: bool
    notify: Notify | None
    instruments: Sequence[Instrument]
    create: bool
    limits: Limits | None
    max_runs: int
    max_steps: int
    max_threads: int
    divergence_seconds: float
    grace_seconds: float
    settle_seconds: float
    lease_seconds: float


@contextmanager
def open_sync_runtime(
    store: StorePath | None = None, *, backend: str | None = None, **options: Unpack[Options]
) -> Iterator[SyncRuntime]:
    """As `open_runtime`, with the event loop in a thread.

    That is trio, unless `backend="asyncio"` or the code of `flows` points to asyncio.
    Leaving the block, by Ctrl-C too, leaves runs in flight `interrupted` and ends the thread.
    """
    if backend is None:
        options["flows"] = flows_in(options.get("flows", ()))
        backend = default_backend(*options["flows"])
    with open_portal(backend) as portal, portal.entered(open_runtime(store, **options)) as runtime:
        yield SyncRuntime(portal, runtime)


def run(
    flow: Flow,
    inputs: Mapping[str, Any] | None = None,
    *,
    store: StorePath | None = None,
    run_id: str | None = None,
    session: str | None = None,
    labels: Mapping[str, str] | None = None,
    mode: Mode | str = Mode.LIVE,
    simulators: Mapping[Any, Any] | None = None,
    reason: str | None = None,
    drops: Iterable[Guarantee | str] = (),
    tenant: str = "default",
    limits: Limits | None = None,
    backend: str | None = None,
) -> Run:
    """Open a runtime, run one flow and close it.

    A script runs it on trio, unless `backend="asyncio"` or the flow's code points to asyncio.
    Where an event loop is running, as in a notebook, that loop is blocked and the flow runs on
    asyncio in another thread.
    """

    async def main() -> Run:
        async with open_runtime(store, tenant=tenant, limits=limits) as runtime:
            return await runtime.run(
                flow,
                inputs,
                run_id=run_id,
                session=session,
                labels=labels,
                mode=mode,
                simulators=simulators,
                reason=reason,
                drops=drops,
            )

    if backend is None:
        backend = default_backend(flow) if running_backend() is None else "asyncio"
    return run_to_end(main, backend)

"""Crashing a flow at every call boundary, and checking that it recovers each time."""

import copy
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio
from attrs import frozen

import affidavit as af
from affidavit.contracts.limits import microseconds
from affidavit.contracts.names import step_name
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Request, Run
from affidavit.contracts.vocabulary import RequestKind, Status
from affidavit.flows.flow import Flow
from affidavit.testing.crash_injection import CrashInjector, CrashPoint

_WHO = "crash-check"
_THREAD_SECONDS = 30.0
_MOST_DEADLINES = 100
"""In one run. A flow may wait again after every timeout, for ever."""
_DENIABLE = (RequestKind.APPROVAL, RequestKind.REPEAT, RequestKind.ESCALATION, RequestKind.UNDO)


@frozen
class Crash:
    point: CrashPoint
    problems: tuple[str, ...]
    """Empty if the flow recovered."""
    resolved: tuple[str, ...] = ()
    """The tools whose unknown outcome a person had to resolve."""


@frozen
class CrashReport:
    undisturbed: Run
    crashes: tuple[Crash, ...]

    def __str__(self) -> str:
        failed = [crash for crash in self.crashes if crash.problems]
        lines = [
            f"Flow {self.undisturbed.flow!r} recovered from "
            f"{len(self.crashes) - len(failed)} of {len(self.crashes)} crashes."
        ]
        for crash in failed:
            lines += [f"Crashed {crash.point}:", *(f"  {problem}" for problem in crash.problems)]
        return "\n".join(lines)


@frozen(kw_only=True)
class _Scenario:
    flow: Callable[[], Flow]
    inputs: Mapping[str, Any] | None
    session: str | None
    reset: Callable[[], object]
    world: Callable[[], Any]
    outcome: Callable[[Run], Any]
    answer: Callable[[Request], Any] | None
    resolve: bool


async def check_recovery(
    flow: Flow | Callable[[], Flow],
    inputs: Mapping[str, Any] | None = None,
    *,
    session: str | None = None,
    reset: Callable[[], object] = lambda: None,
    world: Callable[[], Any] = lambda: None,
    outcome: Callable[[Run], Any] = lambda run: dict(run.outputs),
    answer: Callable[[Request], Any] | None = None,
    resolve: bool = False,
    expect: Status | str = Status.ACCEPTED,
    **options: Any,
) -> CrashReport:
    """Raise `AssertionError` unless, wherever it crashes, the flow ends as an undisturbed run does.

    Its tools really execute, many times, so give them fakes. `reset` empties those before each run,
    and `world` reads them after it. A function given as `flow` is called anew after each crash, so
    that what the flow holds in memory is lost. `answer` gives a person's answer to an approval, a
    repeat, an undo or a question, and a signal's value, or raises `TimeoutError` to give none. By
    default every call is approved. When nothing else is left, the clock skips to the next deadline.
    With `resolve`, a write may need a person, who says truthfully what became of it.

    Each run has a store of its own. `options` are those of `open_runtime`, and if `store` is among
    them, each run starts from a copy of that folder.
    """
    __tracebackhide__ = True
    scenario = _Scenario(
        flow=flow if callable(flow) else lambda: flow,
        inputs=inputs,
        session=session,
        reset=reset,
        world=world,
        outcome=outcome,
        answer=answer,
        resolve=resolve,
    )
    with TemporaryDirectory(prefix="affidavit-crashes-") as folder:
        async with AsyncExitStack() as process:
            host = _Host(scenario, process, Path(folder), options)
            report = await host.crash_everywhere(expect)
    if any(crash.problems for crash in report.crashes):
        raise AssertionError(str(report))
    return report


class _Clock:
    """The system's time, which a trial can move."""

    def __init__(self) -> None:
        self._ahead_us = 0

    def now_us(self) -> int:
        return time.time_ns() // 1000 + self._ahead_us

    def set(self, at_us: int) -> None:
        self._ahead_us += at_us - self.now_us()

    def reset(self) -> None:
        self._ahead_us = 0


class _Host:
    """Runs the trials, each on a new copy of one store, since keys and quotas outlast a run."""

    def __init__(
        self, scenario: _Scenario, process: AsyncExitStack, folder: Path, options: dict[str, Any]
    ) -> None:
        # Not at the top: pytest imports this package at every start, and a disk brings DuckDB.
        from affidavit.testing.crashing_disk import CrashingDisk

        self._scenario, self._injector, self._process = scenario, CrashInjector(), process
        self._clock, self._store = _Clock(), folder / "trial"
        self._original = _original(options.get("store"), folder)
        self._options: dict[str, Any] = {
            "divergence_seconds": 2.0,
            # A fake's write can't land late: the next runtime opens only once it has ended.
            "settle_seconds": 0.0,
            **options,
            "store": self._store,
            "_now_us": self._clock.now_us,
            "_disk": CrashingDisk(self._injector),
            "_run_tool": self._injector.run_tool,
        }
        self._trials = 0
        self._resolved: list[str] = []
        self._signalled: set[str] = set()

    async def crash_everywhere(self, expect: Status | str) -> CrashReport:
        if not af.store_exists(self._original):
            # Copying an empty store is quicker than making one.
            async with af.open_runtime(self._original):
                pass
        run = await self._trial(None)
        if run.status != expect:
            raise AssertionError(
                f"With no crash the run is {run.status}, not {expect}. {_reason(run)}"
            )
        points, wanted = self._injector.passed, self._ending(run)
        if not points:
            raise AssertionError(f"Flow {run.flow!r} made no call, so there is nowhere to crash.")
        if unsteady := _differences(wanted, self._ending(await self._trial(None))):
            raise AssertionError(
                f"Two runs with no crash differ. {' '.join(unsteady)} Give reset= to empty your "
                "fakes, and leave times and ids out of outcome= and world=."
            )
        return CrashReport(run, tuple([await self._crash(point, wanted) for point in points]))

    async def _crash(self, point: CrashPoint, wanted: dict[str, Any]) -> Crash:
        run = await self._trial(point)
        problems = [
            f"Write {twice.tool.spec.name} in step {step_name(twice.step)!r} took effect twice. "
            "Check its reconcile= and raises=."
            for twice in self._injector.writes.repeated()
        ]
        if point not in self._injector.passed:
            problems.append("This run never got there, so its calls vary from run to run.")
        elif run.status != wanted["status"]:
            problems.append(_why_not(run))
        else:
            problems += _differences(wanted, self._ending(run))
        return Crash(point, tuple(problems), tuple(self._resolved))

    def _ending(self, run: Run) -> dict[str, Any]:
        return {
            "status": run.status.value,
            "outcome": self._scenario.outcome(run),
            "count of writes": self._injector.writes.counts(),
            "world": copy.deepcopy(self._scenario.world()),
        }

    async def _stop(self) -> None:
        await self._process.aclose()
        # A thread can't be killed, and holds its run until it ends.
        with anyio.move_on_after(_THREAD_SECONDS):
            while not all(execution.ended for execution in self._injector.writes.executions):
                await anyio.sleep(0.01)
        self._injector.dead = False

    async def _start(self) -> None:
        self._runtime = await self._process.enter_async_context(af.open_runtime(**self._options))

    async def _trial(self, target: CrashPoint | None) -> Run:
        self._trials += 1
        await self._stop()
        if self._store.exists():
            shutil.rmtree(self._store)
        shutil.copytree(self._original, self._store)
        self._resolved, self._signalled = [], set()
        self._clock.reset()
        self._scenario.reset()
        self._injector.begin_run(target)
        await self._start()
        run_id = f"crash-check-{self._trials}"
        try:
            run = await self._drive(run_id)
            if not self._injector.dead:
                return run
        except Refusal:
            if not self._injector.dead:
                raise
        crashed_us = self._clock.now_us()
        await self._stop()
        await self._start()
        self._clock.set(crashed_us)  # Or a slow restart would use up a short timeout.
        return await self._drive(run_id)

    async def _drive(self, run_id: str) -> Run:
        flow, inputs = self._scenario.flow(), self._scenario.inputs
        session, deadlines = self._scenario.session, 0
        while True:
            run = await self._runtime.run(flow, inputs, run_id=run_id, session=session)
            responded = False
            for request in run.waiting_on:
                with suppress(TimeoutError):  # From `answer`: no one answers this.
                    responded |= await self._respond(run_id, request)
            if responded:
                continue
            if run.due_at is None or (deadlines := deadlines + 1) > _MOST_DEADLINES:
                return run
            self._clock.set(max(self._clock.now_us(), microseconds("due_at", run.due_at)))

    async def _respond(self, run_id: str, request: Request) -> bool:
        runtime, answer = self._runtime, self._scenario.answer
        match request.kind:
            case RequestKind.APPROVAL | RequestKind.REPEAT if said := answer is None or answer(
                request
            ):
                edit = said if isinstance(said, dict) else None
                await runtime.approve(run_id, by=_WHO, request=request.id, arguments=edit)
            case RequestKind.ESCALATION | RequestKind.UNDO if answer is not None and answer(
                request
            ):
                await runtime.approve(run_id, by=_WHO, request=request.id)
            case kind if kind in _DENIABLE and answer is not None:
                await runtime.deny(run_id, by=_WHO, request=request.id)
            case RequestKind.QUESTION if answer is not None:
                await runtime.answer(run_id, answer(request), by=_WHO, request=request.id)
            case RequestKind.SIGNAL if answer is not None and request.id not in self._signalled:
                name, value = request.arguments["name"], answer(request)
                await runtime.signal(run_id, name, value, idempotency_key=request.id)
                self._signalled.add(request.id)
            case RequestKind.UNKNOWN_OUTCOME if self._scenario.resolve:
                return await self._resolve(run_id, request)
            case _:
                return False
        return True

    async def _resolve(self, run_id: str, request: Request) -> bool:
        executions = self._injector.executions_for(request.id)
        done = next((one for one in executions if one.happened), None)
        if done is None and any(one.happened is None for one in executions):
            return False
        await self._runtime.resolve(
            run_id,
            happened=done is not None,
            result=done.result if done else None,
            by=_WHO,
            request=request.id,
        )
        self._resolved.append(str(request.tool))
        return True


def _original(store: Any, folder: Path) -> Path:
    """The store that every trial starts from."""
    from affidavit.storage.addresses import place_of

    if store is None:
        return folder / "empty"
    if not isinstance(place := place_of(store), Path):
        raise Refusal("option.invalid", "A crash test needs a folder as store=, or no store=.")
    return place


def _differences(wanted: dict[str, Any], found: dict[str, Any]) -> list[str]:
    return [
        f"The {name} is {found[name]!r:.300}, where an undisturbed run's is {value!r:.300}."
        for name, value in wanted.items()
        if found[name] != value
    ]


def _reason(run: Run) -> str:
    reason = f"{run.failure.code}: {run.failure.message}" if run.failure else run.reason
    asks = {request.kind for request in run.waiting_on}
    needs_answer = asks & {RequestKind.QUESTION, RequestKind.ESCALATION, RequestKind.SIGNAL}
    return f"{reason} Give answer= to speak for the person." if needs_answer else reason


def _why_not(run: Run) -> str:
    for request in run.waiting_on:
        if request.kind is RequestKind.UNKNOWN_OUTCOME:
            step = step_name(request.step or "")
            return (
                f"Write {request.tool} in step {step!r} needs a person to say whether it "
                "happened. Give the tool idempotent=True or reconcile=, or accept this with "
                "resolve=True, which covers writes that returned or never began."
            )
    if run.failure and run.failure.code == "resume.diverged":
        return f"The flow diverged from its record. {run.failure.message}"
    return f"The resumed run is {run.status}. {_reason(run)}"

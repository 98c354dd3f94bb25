"""Finding the runs whose owner has died or closed, and choosing the order in which to resume them.

A run that kills its process takes the others there with it, and the record can't say which it was.
So the suspects, whose last recovery ended in a crash, start one at a time, and the last to have
started before that crash goes first. The cause then uses up its tries before the others do.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias

import anyio
from anyio.abc import TaskGroup

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.planner.conflicts import changed_plan_warnings
from affidavit.actors.system import System
from affidavit.contracts.names import RunKey
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.record.chain import Entry, read_event
from affidavit.contracts.record.crashes import crashes_of
from affidavit.contracts.record.events import Warned
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.summaries.listings import DueSelection
from affidavit.runtime.reader import Reader

_ALONE_SECONDS = 5.0
"""How long a suspect runs before the next is started."""
_ALL_ALONE_SECONDS = 60.0
"""Many suspects share this much, so that the last doesn't wait for hours."""


class _Abandoned(NamedTuple):
    key: RunKey
    position: int


_Line: TypeAlias = list[_Abandoned]
"""Runs that must start in this order: those of one session, or else just one."""


class Recovery:
    def __init__(
        self,
        system: System,
        wanted: DueSelection,
        take_over: Callable[[RunKey, anyio.Semaphore], Awaitable[bool]],
        tasks: TaskGroup,
        most_starting: int,
    ) -> None:
        """`take_over` tries until the run is running somewhere, or says that it won't be."""
        self._system, self._wanted, self._take_over, self._tasks = system, wanted, take_over, tasks
        self._seen_position = 0
        self._refused: set[_Abandoned] = set()
        self._taking: set[_Abandoned] = set()
        self._found_again: set[_Abandoned] = set()
        """Those of `_taking` whose owner may have died since they were last read."""
        self._starting = anyio.Semaphore(most_starting)
        self._warning = anyio.Semaphore(1)
        self._suspects_turn = anyio.Lock()

    async def sweep(self) -> None:
        """Start on each abandoned run, unless it was refused and hasn't changed since."""
        wanted = self._wanted
        ask = partial(sm.FindAbandoned, wanted.tenants, wanted.flows, self._seen_position)
        end, rows = await self._system.ask_store(ask)
        lines: dict[tuple[str, str | None, str | None], _Line] = {}
        changed, refused = [], set()
        for tenant, run_id, position, _, session, fingerprint in rows:
            if (run := _Abandoned((tenant, run_id), position)) in self._refused:
                refused.add(run)
                continue
            if run in self._taking:
                self._found_again.add(run)
            elif fingerprint in wanted.plans:
                lines.setdefault((tenant, session, None if session else run_id), []).append(run)
            else:
                changed.append(run)
            self._taking.add(run)
        self._seen_position, self._refused = end, refused
        if lines:
            self._tasks.start_soon(self._start, list(lines.values()))
        for run in changed:  # These only get a warning, so they queue apart.
            self._tasks.start_soon(self._take, [run], self._warning)

    async def _start(self, lines: list[_Line]) -> None:
        suspects: list[tuple[int, _Line]] = []
        for line in lines:
            if (since_us := await self._suspected_since(line)) is None:
                self._tasks.start_soon(self._take, line, self._starting)
            else:
                suspects.append((since_us, line))
        suspects.sort(key=lambda suspect: suspect[0], reverse=True)
        runs = [run for _, line in suspects for run in line]
        for run in runs:
            async with self._suspects_turn:
                await self._try_alone(run, min(_ALONE_SECONDS, _ALL_ALONE_SECONDS / len(runs)))

    async def _suspected_since(self, line: _Line) -> int | None:
        """When the last of its suspects was last recovered. One with no tries left is none."""
        times = []
        for (tenant, run_id), _ in line:
            with suppress(Refusal):  # `take_over` meets it too, and reports it.
                [stored] = await Reader(self._system, tenant).stored_runs([run_id])
                crashes = crashes_of(stored.entries)
                if crashes.with_only_reads and not (stored.live or crashes.stop):
                    times.append(crashes.resumed_us)
        return max(times, default=None)

    async def _try_alone(self, run: _Abandoned, seconds: float) -> None:
        """One that can't be taken yet holds up the next for no longer than one that is running."""
        taken = anyio.Event()

        async def take() -> None:
            await self._take([run], self._starting)
            taken.set()

        admission = self._system.admission
        if admission.is_full:  # Or all would queue for a place, and start together.
            await admission.wait(run.key)
            admission.give_back(run.key)
        self._tasks.start_soon(take)
        with anyio.move_on_after(seconds), suppress(Refusal):
            await taken.wait()
            await self._until_stopped(run.key)

    async def _until_stopped(self, key: RunKey) -> None:
        stored, seq = sm.Stored((), live=True), 0
        while stored.live:
            stored = await self._system.ask_store(partial(sm.Watch, *key, seq))
            seq += len(stored.entries)

    async def _take(self, line: Iterable[_Abandoned], starting: anyio.Semaphore) -> None:
        for run in line:
            self._found_again.add(run)
            while run in self._found_again:
                self._found_again.remove(run)
                if not await self._take_over(run.key, starting):
                    self._refused.add(run)
                    self._found_again.discard(run)
            self._taking.remove(run)


def was_warned(entries: Sequence[Entry], fingerprint: str | None, plan: Plan) -> bool:
    """Whether a run with this fingerprint has the warning that a host's plan is another."""
    warnings = (read_event(entry) for entry in entries if entry.kind == Warned.kind)
    return any(warning in warnings for warning in changed_plan_warnings(fingerprint, plan))

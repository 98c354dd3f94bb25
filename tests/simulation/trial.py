"""One run of a scenario, carried by a host through each of its faults to a seal."""

import errno
import itertools
import traceback
from contextlib import ExitStack, contextmanager
from functools import partial
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import trio

import affidavit as af
from affidavit.actors.settings import Settings
from affidavit.actors.system import open_system
from affidavit.actors.usercode import errors
from affidavit.running import launcher
from affidavit.storage.store import Store
from simulation.database import shared_database
from simulation.disk import FOLDER, FaultyDisk
from simulation.flows import INPUTS, flow_of
from simulation.person import Person
from simulation.process import Process
from simulation.world import RUN_ID, World, current_world

GRACE_SECONDS = 0.5
_EPOCH_US = 1_700_000_000 * 10**6
_MOST_RESUMES = 100
_DISK_REFUSALS = {errno.ENOSPC: "store.full", errno.EIO: "store.io"}
_TOO_SOON_OR_LATE = ("run.unknown", "run.busy", "run.sealed", "request.answered")


class Trial:
    def __init__(self, scenario, *, disturbed):
        self.scenario = scenario
        self.disturbed = disturbed
        self.struck = []
        self.stalled_seconds = 0.0
        self._random = Random(f"trial {scenario.seed} {disturbed}")
        self._flow = flow_of(scenario.flow)
        shared_database().checks_lookups = scenario.seed % 25 == 0
        self.world = World(FaultyDisk(shared_database(), self._random))
        self.person = Person(self.world)

    def run(self):
        now_us, world = _EPOCH_US, self.world
        with _repeatable(self.scenario):
            for fault in (*(self.scenario.faults if self.disturbed else ()), None):
                process = Process(fault, self._random, now_us, self.scenario.longest_stall_seconds)
                self._live(process)
                if world.violations:
                    break
                if process.struck:
                    self._after(fault)
                elif self.person.sealed:
                    break
                now_us = process.now_us() + self._random.choice((10**3, 10**6, 10**8))
        self.entries = [e for e in world.disk.entries(durable=True) if e.run_id == RUN_ID]
        return self

    def _live(self, process):
        self.world.begin(process)
        self.world.tell("process starts")
        process.run(self._host)
        if process.hang:
            self.world.violate("hang", process.hang)
        self.stalled_seconds += process.stalled_seconds

    def _after(self, fault):
        self.struck.append(fault.kind)
        self.world.tell(f"ended by {fault}")
        if fault.power_cut:
            self.world.disk.lose_power()
            self.world.receipts.clear()

    async def _host(self):
        world = self.world
        current_world.set(world)
        settings = Settings(
            grant=af.Grant(),
            max_runs=10,
            max_steps=self.scenario.max_steps,
            max_threads=1,
            divergence_seconds=5.0,
            grace_seconds=GRACE_SECONDS,
            now_us=world.process.now_us,
        )
        with self._expecting():
            async with open_system(FOLDER, settings, world.disk) as system:
                runtime = af.Runtime(system, "default")
                async with trio.open_nursery() as tasks:
                    if self.scenario.cancel_after is not None:
                        tasks.start_soon(self._cancel, runtime)
                    if self.scenario.meddles and self.disturbed:
                        tasks.start_soon(self._meddle, runtime)
                    await self._carry(runtime)
                    tasks.cancel_scope.cancel()
                if self.disturbed and self.person.sealed:
                    await self._review(runtime)

    async def _carry(self, runtime):
        person, world = self.person, self.world
        run = person.hear(await runtime.run(self._flow, INPUTS, run_id=RUN_ID))
        for _ in range(_MOST_RESUMES):
            if run.status.sealed:
                return
            if run.status != "waiting":
                return world.require(False, "diverged", f"{run.status}: {run.reason}")
            requests = self._random.sample(run.waiting_on, len(run.waiting_on))
            for request in requests[: self._random.choice((1, None, None))]:
                # One answer can end the run, or make another needless.
                with self._expecting(*_TOO_SOON_OR_LATE):
                    await person.attend(runtime, request)
            run = person.hear(await runtime.resume(RUN_ID, self._flow))
        world.require(False, "hang", f"after {_MOST_RESUMES} resumes: {run.reason}")

    async def _cancel(self, runtime):
        await trio.sleep(self.scenario.cancel_after)
        with self._expecting("run.unknown"):
            await self.person.cancel(runtime)

    async def _meddle(self, runtime):
        for _ in range(3):
            await trio.sleep(self._random.choice((0, 0.01, 0.1, 1)))
            with self._expecting(*_TOO_SOON_OR_LATE):
                run = self.person.hear(await runtime.start_resume(RUN_ID, self._flow))
                for request in run.waiting_on:
                    await self.person.attend(runtime, request)

    async def _review(self, runtime):
        self.world.tell("replaying")
        self.world.replaying = True
        replay = await runtime.replay(RUN_ID, self._flow)
        differences = "; ".join(difference.message for difference in replay.differences)
        certifiable = self.person.sealed.status != "non_certifiable"
        right = replay.verdict == ("acceptable" if certifiable else "non_certifiable")
        right |= self.world.outran_in_replay and replay.verdict == "unacceptable"
        self.world.require(right, "replay differs", f"{replay.verdict}. {differences}")
        audit = await runtime.audit()
        self.world.require(audit.ok, "audit failed", "; ".join(audit.problems))

    @contextmanager
    def _expecting(self, *codes):
        """Any error but these refusals, or the one that names the disk's fault, is a violation."""
        try:
            yield
        except* Exception as group:
            for error in _leaves(group):
                code = getattr(error, "code", None)
                expected = (*codes, _DISK_REFUSALS.get(self.world.process.disk_error, ""))
                if code not in expected:
                    detail = "".join(traceback.format_exception(error.__cause__ or error, limit=-4))
                    self.world.require(False, "unexpected error", f"{code}\n{detail}")


def _leaves(error):
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    return [leaf for inner in error.exceptions for leaf in _leaves(inner)]


@contextmanager
def _repeatable(scenario):
    numbers = itertools.count()

    def token_hex(size):
        return f"{scenario.seed + next(numbers):0{2 * size}x}"

    small_journal = partial(Store.open, journal_bytes=scenario.journal_bytes)
    with ExitStack() as patches:
        for owner, name, stand_in in (
            (launcher, "secrets", SimpleNamespace(token_hex=token_hex)),
            (Store, "open", small_journal),
            # A traceback holds the checkout's path, whose length would move the journal's frames.
            (errors, "_users_traceback", lambda error: ""),
        ):
            patches.enter_context(patch.object(owner, name, stand_in))
        yield

"""The runs of a scenario, carried by a host through each of its faults to their ends."""

import itertools
from contextlib import ExitStack, contextmanager
from functools import partial
from random import Random
from types import SimpleNamespace
from unittest.mock import patch
from uuid import UUID

import anyio

import affidavit as af
from affidavit.actors.settings import Settings
from affidavit.actors.supervisor import open_system
from affidavit.actors.usercode.errors import payloads
from affidavit.runtime import launcher, quotas, signals, upgrades
from affidavit.storage.local.store import FolderStore
from tests.simulation.carriers import Carrier, UnrulyCarrier
from tests.simulation.database import shared_database
from tests.simulation.disk import FOLDER, FaultyDisk
from tests.simulation.flows import current_host
from tests.simulation.process import Process
from tests.simulation.refusals import TOO_SOON_OR_LATE, expecting
from tests.simulation.styles import STYLES
from tests.simulation.world import DIVERGENCE_SECONDS, RUN_ID, Setting, World

GRACE_SECONDS = 0.5
EPOCH_US = 1_700_000_000 * 10**6


class Trial:
    def __init__(self, scenario, additions, backend, *, disturbed):
        self.scenario = scenario
        self.disturbed = disturbed
        self.struck = []
        self.stalled_seconds = 0.0
        self._additions, self._backend = additions, backend
        self._random = random = Random(f"trial {scenario.seed} {disturbed}")
        shared_database().checks_lookups = scenario.seed % 25 == 0
        setting = Setting(scenario.seed, FaultyDisk(shared_database(), random), backend, additions)
        blocks = STYLES[backend].blocks
        self.world = World(setting, RUN_ID, dawdles=additions.dawdles)
        self._own = Carrier(self.world, scenario.flow, blocks, random)
        self.person = self._own.person
        self.unruly = [
            UnrulyCarrier(World(setting, f"unruly{number}"), script, blocks, random)
            for number, script in enumerate(additions.scripts)
        ]
        self.carriers = [self._own, *self.unruly]

    def run(self):
        scenario, now_us, world = self.scenario, EPOCH_US, self.world
        faults = (*scenario.faults, *self._additions.faults) if self.disturbed else ()
        with repeatable(scenario):
            for fault in (*faults, None):
                stall_seconds = scenario.longest_stall_seconds
                process = Process(fault, self._random, now_us, stall_seconds, self._backend)
                self._live(process)
                if world.violations:
                    break
                if process.struck:
                    self._after(fault)
                elif self._is_done():
                    break
                now_us = process.now_us() + self._random.choice((10**3, 10**6, 10**8))
        lines = [run_id for carrier in self.carriers for run_id in carrier.world.line]
        self.entries = [e for e in world.disk.entries(durable=True) if e.run_id in lines]
        return self

    def _is_done(self):
        return all(carrier.is_done for carrier in self.carriers)

    def _live(self, process):
        for carrier in self.carriers:
            carrier.world.begin(process)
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
            for carrier in self.carriers:
                carrier.world.receipts.clear()

    async def _host(self):
        world, style = self.world, STYLES[self._backend]()
        current_host.set((style, {c.world.line[0]: c.world for c in self.carriers}))
        settings = Settings(
            grant=af.Grant(),
            max_runs=10,
            max_steps=self.scenario.max_steps,
            max_threads=16 if style.blocks else 1,
            divergence_seconds=DIVERGENCE_SECONDS,
            grace_seconds=GRACE_SECONDS,
            settle_seconds=self._additions.settle_seconds,
            now_us=world.process.now_us,
        )
        with expecting(world):
            async with open_system(FOLDER, settings, world.disk) as system:
                runtime = af.Runtime(system, "default")
                await (self._carry_all if self.unruly else self._carry_own)(runtime)
                if self.disturbed and self._is_done():
                    await self._review(runtime)

    async def _carry_all(self, runtime):
        async with anyio.create_task_group() as tasks:
            for carrier in self.unruly:
                tasks.start_soon(carrier.carry, runtime)
            await self._carry_own(runtime)

    async def _carry_own(self, runtime):
        async with anyio.create_task_group() as tasks:
            if self.scenario.cancel_after is not None:
                tasks.start_soon(self._cancel, runtime)
            if self.scenario.meddles and self.disturbed:
                tasks.start_soon(self._meddle, runtime)
            await self._own.carry(runtime)
            tasks.cancel_scope.cancel()

    async def _cancel(self, runtime):
        await anyio.sleep(self.scenario.cancel_after)
        with expecting(self.world, "run.unknown"):
            await self.person.cancel(runtime)

    async def _meddle(self, runtime):
        for _ in range(3):
            await anyio.sleep(self._random.choice((0, 0.01, 0.1, 1)))
            with expecting(self.world, *TOO_SOON_OR_LATE):
                run = self.person.hear(await runtime.start_resume(RUN_ID, self._own.flow))
                for request in run.waiting_on:
                    await self.person.attend(runtime, request)

    async def _review(self, runtime):
        for carrier in self.carriers:
            await carrier.review(runtime)
        audit = await runtime.audit()
        self.world.require(audit.ok, "audit failed", "; ".join(audit.problems))


@contextmanager
def repeatable(scenario):
    numbers = itertools.count()

    def token_hex(size):
        return f"{scenario.seed + next(numbers):0{2 * size}x}"

    small_journal = partial(FolderStore.open, journal_bytes=scenario.journal_bytes)
    with ExitStack() as patches:
        for owner, name, stand_in in (
            (launcher, "secrets", SimpleNamespace(token_hex=token_hex)),
            (upgrades, "secrets", SimpleNamespace(token_hex=token_hex)),
            (signals, "uuid", SimpleNamespace(uuid4=lambda: UUID(token_hex(16)))),
            (quotas, "uuid", SimpleNamespace(uuid4=lambda: UUID(token_hex(16)))),
            (FolderStore, "open", small_journal),
            # A traceback holds the checkout's path, whose length would move the journal's frames.
            (payloads, "users_traceback", lambda error: ""),
        ):
            patches.enter_context(patch.object(owner, name, stand_in))
        yield

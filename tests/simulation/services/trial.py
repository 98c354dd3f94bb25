"""A service, carried through its shifts until its runs are sealed and its notices delivered.

Nothing here resumes a parked run: the host's `flows` must.
"""

from functools import partial
from random import Random

import anyio

import affidavit as af
from affidavit.contracts.record.chain import fold_run, read_events
from tests.simulation.database import shared_database
from tests.simulation.disk import FOLDER, FaultyDisk
from tests.simulation.process import Process
from tests.simulation.refusals import TOO_SOON_OR_LATE, expecting
from tests.simulation.services.cases import PERSON
from tests.simulation.services.flows import current_service
from tests.simulation.services.kinds import KINDS
from tests.simulation.services.world import ServiceWorld
from tests.simulation.styles import STYLES
from tests.simulation.trial import GRACE_SECONDS, repeatable
from tests.simulation.world import DIVERGENCE_SECONDS

_LOOK_SECONDS = 0.15
_PATIENCE_SECONDS = 90
_SETTLE_SECONDS = 2.0


class ServiceTrial:
    disturbed = True

    def __init__(self, scenario, service, backend):
        self.scenario, self.service = scenario, service
        self.struck = []
        self._backend = backend
        self._random = Random(f"service trial {service.kind} {scenario.seed}")
        shared_database().checks_lookups = scenario.seed % 25 == 0
        self.world = ServiceWorld(scenario.seed, FaultyDisk(shared_database(), self._random))
        self._case = KINDS[service.kind][1](service.script, self.world, STYLES[backend].blocks)
        self._has_notified = False
        self._outputs = None

    def run(self):
        world, now_us = self.world, self._case.epoch_us
        stall_seconds = min(self.scenario.longest_stall_seconds, 0.02)
        with repeatable(self.scenario):
            for shift in self.service.shifts:
                process = Process(shift.fault, self._random, now_us, stall_seconds, self._backend)
                world.process = world.disk.process = process
                process.run(partial(self._host, shift))
                if process.hang:
                    world.violate("hang", process.hang)
                if process.struck:
                    self._after(shift.fault)
                if world.violations or (self._outputs and not process.struck):
                    break
                now_us = process.now_us() + round(shift.then_down_seconds * 10**6)
        self.entries = world.disk.entries(durable=True)
        if not world.violations:
            self._judge()
        return self

    def _after(self, fault):
        self.struck.append(fault.kind)
        self.world.tell(f"ended by {fault}")
        if fault.power_cut:
            self.world.power_cuts += 1
            self.world.disk.lose_power()

    async def _host(self, shift):
        world, case, style = self.world, self._case, STYLES[self._backend]()
        world.begin(wakes=shift.wakes)
        world.tell("process starts" + " without flows" * (not shift.wakes))
        current_service.set((style, case))
        # Notices are owed only from when a runtime with `notify` first opens.
        notifies = shift.wakes or not self._has_notified
        with expecting(world):
            async with af.open_runtime(
                FOLDER,
                flows=case.flows if shift.wakes else (),
                notify=world.notify if notifies else None,
                secrets={},
                max_runs=self.service.max_runs,
                max_steps=self.scenario.max_steps,
                max_threads=16,
                divergence_seconds=DIVERGENCE_SECONDS,
                grace_seconds=GRACE_SECONDS,
                settle_seconds=_SETTLE_SECONDS,
                _now_us=world.process.now_us,
                _disk=world.disk,
            ) as runtime:
                self._has_notified |= world.process.alive and not world.process.disk_error
                await self._serve(runtime, shift)

    async def _serve(self, runtime, shift):
        world, case = self.world, self._case
        with anyio.move_on_after(shift.seconds or _PATIENCE_SECONDS) as patience:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._watch, patience)
                tasks.start_soon(self._resolve, runtime)
                if shift.wakes:
                    tasks.start_soon(self._recover, runtime)
                await case.attend(runtime)
                await world.until(lambda: world.is_sealed(*case.run_ids))
                while self._undelivered():
                    await anyio.sleep(_LOOK_SECONDS)
                tasks.cancel_scope.cancel()
        if not patience.cancel_called:
            await self._review(runtime)
        elif not (shift.seconds or world.process.struck):
            is_sealed = world.is_sealed(*case.run_ids)
            lost = is_sealed and self._undelivered()
            world.require(not lost, "notice lost", str(lost))
            world.require(lost, "hang", f"no end after {_PATIENCE_SECONDS} s. Sealed: {is_sealed}")

    def _undelivered(self):
        return sorted(
            self.world.owed_notices(self._case.run_ids) - self.world.notices.keys(), key=str
        )

    async def _watch(self, patience):
        """A host whose disk has failed is restarted, even if no client has noticed."""
        while not self.world.process.disk_error:
            self.world.look()
            await anyio.sleep(_LOOK_SECONDS)
        await anyio.sleep(1)
        patience.cancel()

    async def _recover(self, runtime):
        world, case = self.world, self._case
        if self.service.resumes_all:
            await runtime.resume_all(case.flows, wait=False)
            return
        for run_id in case.run_ids:
            if world.events("run.started", run_id=run_id, durable=False):
                run = await runtime.get(run_id)
                if run.status == "interrupted":
                    with expecting(world, "plan.changed"):  # An upgrade came between, and wakes it.
                        await runtime.start_resume(run_id, case.flow_for(run))

    async def _resolve(self, runtime):
        """A person says truthfully whether each write of unknown outcome happened."""
        world = self.world
        while True:
            for request in await world.until(world.unknown_outcomes):
                await anyio.sleep(0.5)
                effect = world.effect_of(request.run_id, request.body["call"]["id"])
                world.tell(f"resolving {request.tool}: {effect}")
                with expecting(world, *TOO_SOON_OR_LATE):
                    await runtime.resolve(
                        request.run_id,
                        request=request.body["id"],
                        happened=bool(effect),
                        result=effect and effect.value,
                        by=PERSON,
                    )

    async def _review(self, runtime):
        world, case, outputs = self.world, self._case, {}
        world.tell("reviewing")
        world.replaying = True
        for run_id in case.run_ids:
            run = await runtime.get(run_id)
            world.require(case.may_end_as(run), "ends differently", f"{run_id}: {run.reason}")
            replay = await runtime.replay(run_id, case.flow_for(run))
            differences = "; ".join(difference.message for difference in replay.differences)
            detail = f"{run_id} is {replay.verdict}. {differences}"
            world.require(replay.verdict == case.verdict_on(run), "replay differs", detail)
            outputs[run_id] = dict(run.outputs)
        await case.review(runtime)
        audit = await runtime.audit()
        world.require(audit.ok, "audit failed", "; ".join(audit.problems))
        if world.process.alive:
            self._outputs = outputs

    def _judge(self):
        world, run_ids = self.world, self._case.run_ids
        writes = set()
        for run_id in run_ids:
            entries = [entry for entry in self.entries if entry.run_id == run_id]
            calls = fold_run("default", run_id, read_events(entries)).calls.values()
            returned = (
                state.call for state in calls if state.status == "returned" and not state.source
            )
            writes |= {
                (run_id, call.id) for call in returned if call.tool in self._case.write_tools
            }
        odd = writes ^ {(send.run_id, send.call_id) for send in world.effects.values()}
        world.require(not odd, "false outcome", f"the record and the world differ on calls {odd}")
        unowed = world.notices.keys() - world.owed_notices(run_ids)
        world.require(not unowed, "false notice", str(unowed))
        self._case.judge(self._outputs)

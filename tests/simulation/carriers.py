"""The part of a host that carries one run to its end, over any number of processes."""

from contextlib import contextmanager

import affidavit as af
from tests.simulation.flows import INPUTS, flow_of
from tests.simulation.person import Person, subject_of
from tests.simulation.refusals import TOO_SOON_OR_LATE, expecting
from tests.simulation.scenarios import Call

_MOST_RESUMES = 100


class Carrier:
    def __init__(self, world, spec, blocks, random):
        self.world = world
        self.person = Person(world, world.run_id)
        self.flow = flow_of(spec, blocks)
        self.driving_seconds = 0.0
        """How long the host has waited for the runtime to run it."""
        self._random = random

    @property
    def is_done(self):
        return self.person.sealed is not None

    async def carry(self, runtime):
        run = await self._join(runtime)
        for _ in range(_MOST_RESUMES):
            if (run := await self._go_on(runtime, run)) is None:
                return
        self.world.require(False, "hang", f"after {_MOST_RESUMES} resumes: {run.reason}")

    async def review(self, runtime):
        certifiable = self.person.sealed.status != "non_certifiable"
        verdict, detail = await self._replay(runtime)
        right = verdict == ("acceptable" if certifiable else "non_certifiable")
        self.world.require(right, "replay differs", detail)

    async def _join(self, runtime):
        return await self._drive(runtime.run(self.flow, INPUTS, run_id=self.world.run_id))

    async def _go_on(self, runtime, run):
        """The run as it is next, or `None` if there is no more to do."""
        if run.status.sealed:
            return None
        if run.status != "waiting":
            return self.world.require(False, "diverged", f"{run.status}: {run.reason}")
        await self._attend(runtime, run)
        return await self._drive(runtime.resume(self.world.run_id, self.flow))

    async def _attend(self, runtime, run):
        requests = self._random.sample(run.waiting_on, len(run.waiting_on))
        for request in requests[: self._random.choice((1, None, None))]:
            # One answer can end the run, or make another needless.
            with expecting(self.world, *TOO_SOON_OR_LATE):
                await self.person.attend(runtime, request)

    async def _drive(self, running):
        with self._driving():
            return self.person.hear(await running)

    @contextmanager
    def _driving(self):
        process = self.world.process
        began_us = process.now_us()
        try:
            yield
        finally:
            self.driving_seconds += (process.now_us() - began_us) / 10**6

    async def _replay(self, runtime):
        world = self.world
        world.tell("replaying" + (f" with {world.change}" if world.change else ""))
        world.replaying = True
        replay = await runtime.replay(world.run_id, self.flow)
        differences = "; ".join(difference.message for difference in replay.differences)
        return replay.verdict, f"{replay.verdict}. {differences}"


class UnrulyCarrier(Carrier):
    """It also resumes with the wrong code, forks, and replays an edit, as its script says."""

    def __init__(self, world, script, blocks, random):
        super().__init__(world, script.flow, blocks, random)
        self.script = script
        self.wants_identity = False
        self.did = set()
        self._blocks = blocks
        self._waits = 0
        self._forking = False
        self._people = {run_id: Person(world, run_id) for run_id in world.line}
        self._turn_to(world.run_id)
        actions = (action for step in script.flow.steps for action in step.body)
        world.lone_calls.update(action.name for action in actions if isinstance(action, Call))

    @property
    def is_done(self):
        sealed = self.person.sealed
        return self.wants_identity or (sealed is not None and not self._wants_fork(sealed))

    @property
    def has_forked(self):
        return self.world.run_id != self.world.line[0]

    async def review(self, runtime):
        world, edit = self.world, self.script.edit
        if self.wants_identity:
            return
        if self.script.has_lookalikes:
            await self._replay(runtime)  # It may stop, but not give one the other's result.
            return
        shows = edit and (edit.target in world.reached or world.has_written(edit.target))
        await super().review(runtime)
        if shows:
            world.change = edit
            verdict, detail = await self._replay(runtime)
            world.change = None
            world.require(not verdict.startswith("acceptable"), "edit missed", f"{edit}: {detail}")
            self.did.add(f"edit: {edit.kind}")

    async def _join(self, runtime):
        """A crash may have come at any point of a fork."""
        first, fork = self.world.line
        if any(entry.run_id == fork for entry in self.world.disk.entries(durable=False)):
            self._turn_to(fork)
            return await self._drive(runtime.resume(fork, self.flow))
        self._turn_to(first)
        return await super()._join(runtime)

    async def _go_on(self, runtime, run):
        if self._wants_fork(run) and (fork := await self._fork(runtime, run)):
            return fork
        if run.status == "interrupted" and self.script.has_lookalikes and "identity=" in run.reason:
            self.wants_identity = True
            return None
        self._waits += 1
        if self._lapse_is_due(run):
            return await self._lapse(runtime, run)
        return await super()._go_on(runtime, run)

    def _wants_fork(self, run):
        if self.has_forked:
            return False
        if self.script.choice:
            return self._forking or _asked(run) == [("question", "go")]
        waited_enough = run.status != "waiting" or self._waits >= self.script.waits_before_fork
        return self._forking or (run.status == self.script.fork_when and waited_enough)

    async def _fork(self, runtime, run):
        """`None` if it is refused for now."""
        world, (first, fork) = self.world, self.world.line
        if not world.process.alive:
            return None
        world.tell("forking")
        self._forking = True
        self._turn_to(fork)
        unknown = any(request.kind == "unknown_outcome" for request in run.waiting_on)
        choice = self.script.choice
        options = {choice.option: world.ids_of(choice.target)} if choice else {}
        try:
            with self._driving():
                forked = await runtime.fork(first, self.flow, **options)
        except af.Refusal as refusal:
            if not (unknown and refusal.code in ("run.unresolved", "run.busy")):
                raise
            self._turn_to(first)
            return None
        self.did.add(
            f"fork with {choice.option}" if choice else f"fork when {self.script.fork_when}"
        )
        return self.person.hear(forked)

    def _turn_to(self, run_id):
        self.world.run_id, self.person = run_id, self._people[run_id]
        self.world.closed = self.person.sealed and "the seal"
        if choice := self.script.choice:
            self.world.revision = choice.revision if self.has_forked else None
            if not self.has_forked:
                self.world.want_once()
            elif choice.option == "repeat":
                self.world.want_again(choice.target)

    def _lapse_is_due(self, run):
        script = self.script
        wanted = ("question" if script.lapse_after == "go" else "approval", script.lapse_after)
        is_due = script.lapse and _asked(run) == [wanted]
        return is_due and not (self._forking or script.has_lookalikes)

    async def _lapse(self, runtime, run):
        world, lapse = self.world, self.script.lapse
        await self.person.attend(runtime, run.waiting_on[0])
        world.tell(f"resuming with {lapse}")
        world.change = lapse
        flow = flow_of(
            self.script.flow, self._blocks, "south" if lapse.kind == "rebind" else "north"
        )
        run = await self._drive(runtime.resume(world.run_id, flow))
        world.change = None
        found = (str(run.status), run.failure and run.failure.code)
        if found != ("interrupted", "resume.diverged"):
            return world.require(False, "change missed", f"{lapse}: {found}, {run.reason}")
        self.did.add(f"lapse: {lapse.kind}")
        if self.script.fork_when == "diverged":
            return await self._fork(runtime, run)
        return await self._drive(runtime.resume(world.run_id, self.flow))


def _asked(run):
    """What it waits for, without the map items that each request comes from."""
    return [(request.kind, subject_of(request).split(".")[-1]) for request in run.waiting_on]

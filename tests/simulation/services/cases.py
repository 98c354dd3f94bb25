"""What the kinds of service have in common."""

from functools import partial

import anyio

from tests.simulation.scenarios import WRITES
from tests.simulation.services.flows import flow_of
from tests.simulation.trial import EPOCH_US

MOMENTS = (0, 0, 0.05, 0.4, 1, 1.5, 2.5, 4)
"""When clients act, in seconds after the service first started."""
PERSON = "person"
_ROUNDING_US = 10


class Case:
    """A service's runs and clients, as its script has them, and the oracle for its rules.

    A kind has `step`, which is its flow's code, and `attend`, which is all that its clients do.
    `attend` begins anew in each process, so it acts through `world.once`. `judge` gets the outputs
    of the sealed runs.
    """

    run_ids = ("run",)
    write_tools = ("write", "pay")
    epoch_us = EPOCH_US

    def __init__(self, script, world, blocks):
        self.script, self.world, self.blocks = script, world, blocks
        self.flows = [flow_of(script.shape, blocks)]

    def flow_for(self, run):
        return self.flows[0]

    def may_end_as(self, run):
        return run.status == "accepted"

    def verdict_on(self, run):
        return "acceptable"

    async def review(self, runtime):
        """The last look at the runtime, once every run is sealed."""

    async def start(self, runtime, run_id, session=None, **options):
        start = partial(runtime.start, self.flows[0], {}, run_id=run_id, session=session, **options)
        return await self.world.once(f"start {run_id}", start)

    async def request(self, run_id, tool, number=0):
        """That request of the run, once it is open. `None` if the run ends without it."""
        world = self.world
        await world.until(lambda: world.requests(run_id, tool)[number:] or world.is_sealed(run_id))
        return next(iter(world.requests(run_id, tool)[number:]), None)

    async def answer(self, name, request, method, *arguments, refusals=(), **options):
        signed = {"by": PERSON, "request": request.body["id"], **options}
        act = partial(method, request.run_id, *arguments, **signed)
        deed = await self.world.once(name, act, "request.answered", "run.sealed", *refusals)
        is_kept = deed.refusal or self.world.answer_to(request)
        self.world.require(is_kept, "acknowledged and lost", f"{name} is not durable")
        return deed

    def time_of(self, deed, event):
        """The record's time for a deed, which must lie within what the client saw."""
        fits = deed.began_us - _ROUNDING_US <= event.at_us <= deed.ended_us + _ROUNDING_US
        self.world.require(fits, "false outcome", f"{event} is outside {deed}")
        return event.at_us

    def answered_us(self, deed, request, deadline_us):
        """When the answer was taken, or `None` if it wasn't. It must have been in time."""
        world, answer = self.world, self.world.answer_to(request)
        if answer is None:
            return None
        # Only after a crash can the refusal be about the client's own first try.
        is_own = deed.refusal is None or deed.tries > 1
        world.require(is_own, "late answer", f"{answer} was refused, and yet recorded")
        at_us = self.time_of(deed, answer)
        detail = (
            f"{request.tool} took an answer {(at_us - deadline_us) / 10**6} s past its deadline"
        )
        world.require(at_us <= deadline_us, "late answer", detail)
        return at_us


def kind_of_writes(random):
    return random.choice(WRITES[:3])


async def together(works):
    async with anyio.create_task_group() as tasks:
        for work in works:
            tasks.start_soon(work)

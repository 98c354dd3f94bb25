"""A person who tells the truth, and remembers what the runtime has told them."""

from collections import Counter

import affidavit as af
from simulation.world import RUN_ID

_NAME = "person"
_PATIENCE = 6


class Person:
    def __init__(self, world):
        self.sealed = None
        self.cancelled = False
        self.outputs = {}
        self._world = world
        self._answered = set()
        self._fruitless_resends = Counter()

    def hear(self, run):
        """All that a returned `Run` says must be durable at this instant, and stay true."""
        world = self._world
        if not world.process.alive:
            return run
        world.tell(f"run is {run.status}" + (f" ({run.failure.code})" if run.failure else ""))
        entries = [e for e in world.disk.entries(durable=True) if e.run_id == RUN_ID]
        world.promised.update(entries)
        claims = [
            ("run.started", ""),
            *(("step.finished", f'"{step}"') for step in run.outputs),
            *(("request.opened", request.id) for request in run.waiting_on),
            *(("request.answered", request) for request in sorted(self._answered)),
            *[("run.sealed", run.status)] * run.status.sealed,
            *[("flow.stopped", "")] * (self.cancelled and not run.status.sealed),
        ]
        for kind, word in claims:
            durable = any(entry.kind == kind and word in entry.body for entry in entries)
            world.require(durable, "acknowledged and lost", f"{kind} {word} is not durable")
        for step, output in run.outputs.items():
            same = self.outputs.setdefault(step, output) == output
            world.require(same, "acknowledged and lost", f"the output of {step} changed")
        if run.status.sealed:
            self.sealed, world.closed = self.sealed or run, "the seal"
            world.require(run == self.sealed, "acknowledged and lost", "the sealed run changed")
        return run

    async def cancel(self, runtime):
        self._world.tell("cancelling")
        run = await runtime.cancel(RUN_ID, by=_NAME)
        if self._world.process.alive:
            self.cancelled, self._world.closed = True, "a cancel"
        self.hear(run)

    async def attend(self, runtime, request):
        if not self._world.process.alive:
            return
        self._world.tell(f"answering {request.kind} {request.arguments.get('name', request.step)}")
        run = await self._answer(runtime, request, {"by": _NAME, "request": request.id})
        if self._world.process.alive:
            self._answered.add(request.id)
        self.hear(run)

    async def _answer(self, runtime, request, signed):
        world, arguments = self._world, request.arguments
        match request.kind:
            case "approval" if arguments["gate"] == "approve":
                world.approved.append(dict(arguments))
                return await runtime.approve(RUN_ID, **signed)
            case "question" if not arguments["question"]["deny"]:
                pair = {"value": arguments["question"]["name"], "noise": world.process.now_us()}
                return await runtime.answer(RUN_ID, pair, **signed)
            case "unknown_outcome":
                opened = world.events("request.opened").values()
                call = next(body["call"]["id"] for body in opened if body["id"] == request.id)
                self._fruitless_resends[call] += call in world.may_never_finish
                if self._fruitless_resends[call] > _PATIENCE:
                    # A tool that writes inside and then always fails, or never gets the time
                    # that it needs, can't be finished. The only truthful way out is to cancel.
                    await self.cancel(runtime)
                effect = world.effects.get(call)
                result = effect.result if effect else None
                return await runtime.resolve(RUN_ID, happened=bool(effect), result=result, **signed)
            case "budget":
                total = {arguments["dimension"]: arguments["limit"] * 2}
                world.raised.setdefault(request.step or "", {}).update(total)
                return await runtime.raise_budget(RUN_ID, af.Budget(**total), **signed)
        return await runtime.deny(RUN_ID, **signed)

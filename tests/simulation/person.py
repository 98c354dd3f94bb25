"""A person who tells the truth, and remembers what the runtime has told them."""

from collections import Counter

import affidavit as af

_NAME = "person"
_PATIENCE = 6
_ARGUMENTS = ("name", "gate", "cents", "value", "noise")


class Person:
    def __init__(self, world, run_id):
        self.run_id = run_id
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
        entries = [e for e in world.disk.entries(durable=True) if e.run_id == self.run_id]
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
        run = await runtime.cancel(self.run_id, by=_NAME)
        if self._world.process.alive:
            self.cancelled, self._world.closed = True, "a cancel"
        self.hear(run)

    async def attend(self, runtime, request):
        if not self._world.process.alive:
            return
        self._world.tell(f"answering {request.kind} {subject_of(request)}")
        run = await self._answer(runtime, request, {"by": _NAME, "request": request.id})
        if self._world.process.alive:
            self._answered.add(request.id)
        self.hear(run)

    async def _answer(self, runtime, request, signed):
        world, arguments = self._world, request.arguments
        match request.kind:
            case "approval" if arguments["gate"] == "approve":
                world.approved.append({name: arguments[name] for name in _ARGUMENTS})
                return await runtime.approve(self.run_id, **signed)
            case "question" if not arguments["question"]["deny"]:
                pair = {"value": arguments["question"]["name"], "noise": world.process.now_us()}
                return await runtime.answer(self.run_id, pair, **signed)
            case "unknown_outcome":
                call = self._call_of(request)
                self._fruitless_resends[call] += call in world.may_never_finish
                if self._fruitless_resends[call] > _PATIENCE:
                    # A tool that writes inside and then always fails, or never gets the time
                    # that it needs, can't be finished. The only truthful way out is to cancel.
                    await self.cancel(runtime)
                effect = await world.outcome_of(call)
                result = effect.result if effect else None
                return await runtime.resolve(
                    self.run_id, happened=bool(effect), result=result, **signed
                )
            case "repeat" if arguments["name"] not in world.twins and self._was_given_up(request):
                # The step has had the first one's result, and does want another.
                return await runtime.approve(self.run_id, **signed)
            case "repeat":
                name = arguments["name"]
                world.require(name in world.twins, "needless request", f"{name} has no twin")
                if world.twins.get(name):
                    return await runtime.approve(self.run_id, **signed)
                world.given_anothers_result.add(self._call_of(request))
            case "budget":
                total = {arguments["dimension"]: arguments["limit"] * 2}
                world.raised.setdefault(request.step or "", {}).update(total)
                return await runtime.raise_budget(self.run_id, af.Budget(**total), **signed)
        return await runtime.deny(self.run_id, **signed)

    def _call_of(self, request):
        return self._opening(request)["call"]["id"]

    def _was_given_up(self, request):
        given_up = self._world.events("call.given_up").values()
        return any(body["id"] == self._opening(request)["repeats"] for body in given_up)

    def _opening(self, request):
        opened = self._world.events("request.opened").items()
        asked = (body for entry, body in opened if entry.run_id == self.run_id)
        return next(body for body in asked if body["id"] == request.id)


def subject_of(request):
    return request.arguments.get("question", request.arguments).get("name", request.step)

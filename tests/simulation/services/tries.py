"""What the services of quotas, keys and undos share: tools that note every try, and a person."""

from functools import partial
from itertools import pairwise

import anyio
from attrs import define

import affidavit as af
from tests.simulation.services.cases import PERSON, Case
from tests.simulation.services.world import Send
from tests.simulation.sites import call_in_progress, run_in_progress

TOOL_ERRORS = (af.ToolError, ConnectionError)
_LONGEST_LULL_US = 3 * 10**6
"""More than a tool, a person's `resolve` or the wait for a write to settle takes."""


@define
class Try:
    """One execution of a tool's code."""

    run_id: str
    call_id: str
    tool: str
    name: str
    value: int
    undone_result: int | None
    uptime: object
    began_us: int
    number: int
    """How many tries of the same call came before it."""
    effect_us: int | None = None
    result: int | None = None
    has_returned: bool = False


class Tried(Case):
    """A kind has `trouble_of`, and `take_effect`, which gives the result. Both get a `Try`.

    A trouble is `refuses`, which does no harm, or breaking `before` or `after` the effect.
    """

    def __init__(self, script, world, blocks):
        super().__init__(script, world, blocks)
        self.tries = []
        self.runs = {}
        """Each as it was sealed."""
        self._by_idempotency_key = {}

    def received(self, each):
        """A tool's code has begun."""

    async def inside(self, code, each):
        """The calls that a tool makes before its effect."""

    async def review(self, runtime):
        self.runs = {run_id: await runtime.get(run_id) for run_id in self.run_ids}

    # Tools

    async def work(self, code, tool, *arguments):
        is_idempotent = tool.effect == "write" and code.shape.writes == "idempotent"
        key = code.ctx.idempotency_key if is_idempotent else None
        each = await code.style.on_loop(self._receive, tool, *arguments)
        await self.inside(code, each)
        return await code.style.on_loop(self._carry_out, each, tool, key)

    async def _receive(self, tool, *arguments):
        world, run_id, call_id = self.world, run_in_progress(), call_in_progress().id
        await world.moment()
        number = sum((each.run_id, each.call_id) == (run_id, call_id) for each in self.tries)
        when = world.uptimes[-1], world.now_us(), number
        self.tries.append(each := Try(run_id, call_id, tool.name, *arguments, *when))
        world.tell(f"{run_id} sent {tool.name} {each.name} with {each.value} as {call_id[:6]}")
        is_over = world.replaying or world.is_sealed(run_id)
        world.require(not is_over, "sent after the end", f"{tool.name} {each.name}")
        if tool.effect != "read":
            recorded = world.events("call.intent", run_id=run_id)
            intents = sum(event.body["call"]["id"] == call_id for event in recorded)
            world.require(intents > number, "no durable intent", f"{tool.name} {each.name}")
        self.received(each)
        return each

    async def _carry_out(self, each, tool, key):
        world, trouble = self.world, self.trouble_of(each)
        seconds = world.random("tool", each.run_id, each.name).choice((0, 0.02, 0.1, 0.3))
        await anyio.sleep(seconds)
        await world.if_alive()
        if key in self._by_idempotency_key:
            each.result = self._by_idempotency_key[key]
            trouble = None
        elif trouble not in ("refuses", "before"):
            world.tell(f"effect of {tool.name} {each.name}")
            each.result, each.effect_us = self.take_effect(each), world.now_us()
            if tool.effect == "write":
                call = each.run_id, each.call_id
                world.require(call not in world.effects, "write repeated", each.name)
                world.effects[call] = Send(*call, each.name, each.result)
            if key:
                self._by_idempotency_key[key] = each.result
        await world.moment()
        await anyio.sleep(seconds)
        if trouble:
            world.tell(f"{tool.name} {each.name} has trouble: {trouble}")
            raise (af.ToolError if trouble == "refuses" else ConnectionError)(each.name)
        each.has_returned = True
        return each.result

    # Clients

    async def at(self, seconds, act, *arguments, **options):
        await self.world.sleep_until(self.world.time_us(seconds))
        return await act(*arguments, **options)

    async def cancel(self, runtime, run_id):
        cancel = partial(runtime.cancel, run_id, by=PERSON)
        await self.world.once(f"cancel {run_id}", cancel, "run.sealed")

    async def answer_all(self, runtime, decision):
        """`decision` gives a request's delay in seconds, and `approve`, `deny` or `None`."""
        world, seen = self.world, set()

        def unseen():
            return [each for each in self.asked("approval", "undo") if each.body["id"] not in seen]

        async def answer(request):
            seconds, verb = decision(request)
            await world.sleep_until(request.at_us + round(seconds * 10**6))
            if verb:
                await self.answer(f"{verb} {request.body['id']}", request, getattr(runtime, verb))

        async with anyio.create_task_group() as tasks:
            while not world.is_sealed(*self.run_ids):
                for request in unseen():
                    seen.add(request.body["id"])
                    tasks.start_soon(answer, request)
                await world.until(lambda: unseen() or world.is_sealed(*self.run_ids))

    def asked(self, *kinds, about=None):
        """The requests of those kinds, or only the ones for the call of a try."""
        opened = self.world.events("request.opened", run_id=about and about.run_id)
        found = (event for event in opened if event.body["request_kind"] in kinds)
        return [e for e in found if about is None or e.body["call"]["id"] == about.call_id]

    def was_told(self, verb, requests):
        """Whether the person has said so to any of them, and perhaps had no reply."""
        deeds = (self.world.deeds.get(f"{verb} {request.body['id']}") for request in requests)
        return any(deed and (deed.refusal is None or deed.tries > 1) for deed in deeds)

    # Oracles

    def require_wake(self, request, met_us):
        """Its step must start again before a host with its flow has been idle for long."""
        for first_us, last_us in self.lulls(request, met_us):
            self.require_short(request, last_us - first_us)

    def lulls(self, request, since_us):
        """The stretches with no event in which its run was parked, under a host with its flow."""
        events = self.world.events()
        own = (e for e in events[events.index(request) + 1 :] if e.run_id == request.run_id)
        woken_us = next(e.at_us for e in own if e.kind in ("step.started", "run.sealed"))
        for uptime in filter(lambda each: each.wakes, self.world.uptimes):
            first, last = max(since_us, uptime.began_us), min(woken_us, uptime.ended_us)
            busy = sorted(e.at_us for e in events if first < e.at_us < last)
            yield from pairwise([first, *busy, last] if first < last else [])

    def require_short(self, request, lull_us):
        detail = f"{request.run_id} stayed parked on an idle host for {lull_us / 10**6} s"
        self.world.require(lull_us < _LONGEST_LULL_US, "woken late", detail)

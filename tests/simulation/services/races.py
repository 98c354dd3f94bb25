"""Timers, deadlines and races between waits: their times alone decide how they end."""

import math
from datetime import UTC, datetime, timedelta
from functools import partial

from attrs import evolve, frozen

import affidavit as af
from tests.simulation.services.cases import MOMENTS, Case, kind_of_writes, together
from tests.simulation.services.flows import Shape, current_code, flow_of

_CENTS = 500
_GIVEN = 7
_INNER = "inner"
_TIMES = (0.2, 0.7, 1, 2, 3)
_TOOLS = {"approval": "pay", "question": "ctx.ask", "signal": "ctx.receive"}
_PROMPT_US = 1_500_000
"""How soon a host with `flows` must go on from a wait that is met."""


@frozen
class Wait:
    kind: str
    """`timer`, `sleep`, or one of `_TOOLS`."""
    seconds: float | None
    """A timer's time, a sleep's length, or the timeout."""
    met_after: float | None = None
    """A signal's time, or how long the person takes to answer."""
    denied: bool = False
    inside: str | None = None
    """A `tool`, a `child` flow or a `map` item, if the step's own code doesn't make it."""


@frozen
class Script:
    shape: Shape
    waits: tuple
    takes_all: bool
    """It notes the order of all its waits, and doesn't cancel the rest after the first."""
    parks_again: bool


def timers(random):
    waits = [Wait("timer", seconds) for seconds in random.sample(_TIMES, random.randint(1, 2))]
    return _script(random, waits + [_wait(random, "sleep")] * (random.random() < 0.4))


def race(random):
    kinds = random.sample(("timer", "sleep", *_TOOLS), random.choice((2, 2, 3, 4)))
    first, *others = (_wait(random, kind) for kind in kinds)
    # The tool is a read, and so can't pay.
    places = (None, None, None, None, "child", "map", *["tool"] * (first.kind != "approval"))
    return _script(random, [evolve(first, inside=random.choice(places)), *others])


def expiry(random):
    kind, timeout = random.choice(("approval", *_TOOLS)), random.choice((1, 2))
    lateness = random.choice((-0.5, -0.001, 0, 0.001, 0.5, 1.5))
    return _script(random, [Wait(kind, timeout, timeout + lateness)])


def _wait(random, kind):
    if kind not in _TOOLS:
        return Wait(kind, random.choice(_TIMES))
    timeout = random.choice((None, None, 0, 1, 2))
    met_after = random.choice(MOMENTS + (None,) * 3 * (timeout is not None))
    return Wait(kind, timeout, met_after, kind != "signal" and random.random() < 0.2)


def _script(random, waits):
    timeout = next((wait.seconds for wait in waits if wait.kind == "approval"), None)
    shape = Shape(kind_of_writes(random), ("write", "pay", "nest"), approval_timeout=timeout)
    waits = tuple(random.sample(waits, len(waits)))
    return Script(shape, waits, random.random() < 0.3, random.random() < 0.4)


class Races(Case):
    def __init__(self, script, world, blocks):
        super().__init__(script, world, blocks)
        # Threads can't be cancelled, and note their answers in any order.
        self._waits = script.waits[:1] if blocks else script.waits
        self._asked_us = None
        self._has_rung = False
        self._seen = {}
        """When code first had each outcome, and since when a host had been there to wake it."""

    async def step(self, code):
        """Gives the number and outcome of each wait that ended, in order."""
        if code.ctx.step == _INNER:
            return await self.nested(code)
        ended = []

        async def run(number, wait):
            outcome = await self._outcome_in_its_place(code, wait)
            ended.append([number, outcome])
            await code.note(self._note_ending, number, outcome)

        self._asked_us = self._asked_us or await code.note(self.world.now_us)
        works = [partial(run, *each) for each in enumerate(self._waits)]
        if len(works) == 1:
            await works[0]()
        else:
            await (code.style.together if self.script.takes_all else code.style.first)(works, 1)
        await code.call("write", f"after {ended}")
        if self.script.parks_again:
            when = code.ctx.now() + timedelta(seconds=1)
            await code.do(code.ctx.sleep_until, when)
            await code.note(self._note_last_timer, round(when.timestamp() * 10**6))
        return ended

    async def nested(self, code):
        [wait] = (wait for wait in self._waits if wait.inside)
        return [await self._outcome(code, wait)]

    async def _outcome_in_its_place(self, code, wait):
        match wait.inside:
            case "tool":
                [outcome] = await code.call("nest", "wait")
            case "child":
                child = flow_of(evolve(code.shape, steps=(_INNER,)), self.blocks)
                [outcome] = (await code.do(code.ctx.run, child)).outputs[_INNER]
            case "map":
                [[outcome]] = await code.style.map(code.ctx, self._item, [0], 1)
            case None:
                outcome = await self._outcome(code, wait)
        return outcome

    async def _item(self, _):
        return await self.nested(current_code(self.script.shape))

    async def _outcome(self, code, wait):
        ctx = code.ctx
        try:
            match wait.kind:
                case "timer":
                    since = timedelta(microseconds=self.world.time_us(wait.seconds))
                    await code.do(ctx.sleep_until, datetime.fromtimestamp(0, UTC) + since)
                case "sleep":
                    await code.do(ctx.sleep, wait.seconds)
                case "signal":
                    return await code.do(ctx.receive, "signal", timeout=wait.seconds)
                case "question":
                    return await code.do(ctx.ask, "How many?", timeout=wait.seconds)
                case "approval":
                    return await code.call("pay", "payment", _CENTS)
        except TimeoutError:
            pass
        except af.Denied as denial:
            return "time" if denial.by == "approval_timeout" else "denied"
        return "time"

    def _note_ending(self, number, outcome):
        world = self.world
        if world.process.alive and not world.replaying and (number, outcome) not in self._seen:
            world.tell(f"{self._waits[number]} ends with {outcome!r}")
            hosted_us = world.shift_began_us if world.wakes else math.inf
            self._seen[number, outcome] = world.now_us(), hosted_us

    def _note_last_timer(self, when_us):
        world = self.world
        if world.wakes and not (world.replaying or self._has_rung):
            self._require_prompt(world.now_us() - max(when_us, world.shift_began_us))
        self._has_rung = True

    def _require_prompt(self, late_us):
        """In threads the clock doesn't wait for the code."""
        is_prompt = late_us < _PROMPT_US or self.blocks
        self.world.require(is_prompt, "woken late", f"by {late_us / 10**6} s")

    async def attend(self, runtime):
        await self.start(runtime, "run")
        met = (wait for wait in self._waits if wait.met_after is not None)
        await together(partial(self._meet, runtime, wait) for wait in met)

    async def _meet(self, runtime, wait):
        world = self.world
        if wait.kind == "signal":
            await world.sleep_until(world.time_us(wait.met_after))
            send = partial(runtime.signal, "run", "signal", _GIVEN, idempotency_key="key")
            await world.once("signal", send, "run.sealed")
        elif request := await self.request("run", _TOOLS[wait.kind]):
            await world.sleep_until(request.at_us + round(wait.met_after * 10**6))
            given = (runtime.approve,) if wait.kind == "approval" else (runtime.answer, _GIVEN)
            await self.answer(wait.kind, request, *(runtime.deny,) if wait.denied else given)

    def judge(self, outputs):
        world, ended = self.world, outputs["run"]["only"]
        met = [self._met(wait) for wait in self._waits]
        times = sorted(at_us for at_us, _ in met)[: None if self.script.takes_all else 1]
        detail = f"the waits were met as {met}, but ended as {ended}"
        # Tasks start in any order, so a tie may go either way.
        is_right = [met[number] for number, _ in ended] == [
            (at_us, outcome) for at_us, (_, outcome) in zip(times, ended, strict=False)
        ]
        world.require(is_right and len(ended) == len(times), "wrong winner", detail)
        was_sent = any(send.name == "run payment" for send in world.sends)
        is_due = _CENTS in (outcome for _, outcome in ended)
        world.require(was_sent == is_due, "sent without leave", f"paid: {was_sent}, but {detail}")
        for (number, outcome), (seen_us, _) in self._seen.items():
            # Code may have had an outcome whose record a crash then lost, but never too soon.
            if self._waits[number].kind == "timer" or [number, outcome] in ended:
                soonest_us = self._soonest_us(self._waits[number], outcome)
                world.require(seen_us >= soonest_us, "woken early", str(self._waits[number]))
        if not world.violations:
            self._judge_waking(*ended[0], times[0])

    def _soonest_us(self, wait, outcome):
        if wait.kind == "timer":
            return self.world.time_us(wait.seconds)
        return self._asked_us + wait.seconds * 10**6 - 10 if outcome == "time" else 0

    def _judge_waking(self, number, outcome, met_us):
        seen_us, hosted_us = self._seen[number, outcome]
        # A tool or a child that sleeps is a call in flight, so until then the step isn't at rest.
        sleeps = (w for w in self._waits if w.kind == "sleep" and w.inside in ("tool", "child"))
        since_us = max(met_us, hosted_us, self._asked_us, *(self._met(w)[0] for w in sleeps))
        if outcome != _CENTS:  # A payment takes its own time.
            self._require_prompt(seen_us - since_us)
        how = "its time" if outcome == "time" else "its answer"
        self.world.did.add(f"{self._waits[number].kind} won by {how}")
        if seen_us - met_us > _PROMPT_US:
            self.world.did.add("host woke late")

    def _met(self, wait):
        """When and how it ends, if nothing else comes first."""
        world = self.world
        if wait.kind == "timer":
            return world.time_us(wait.seconds), "time"
        tool = _TOOLS.get(wait.kind, "ctx.sleep")
        begun = (e for e in world.events("request.opened", "call.intent") if e.tool == tool)
        if (first := next(begun, None)) is None:
            world.violate("wrong winner", f"{wait} was never recorded")
            return math.inf, None
        timeout_us = math.inf if wait.seconds is None else round(wait.seconds * 10**6)
        deadline_us, deed = first.at_us + timeout_us, world.deeds.get(wait.kind)
        if deed and wait.kind == "signal":
            sent = world.events("signal.sent", run_id="run")
            world.require(bool(sent) != bool(deed.refusal), "signal lost", f"{deed}, but {sent}")
            if sent and (at_us := self.time_of(deed, sent[0])) <= deadline_us:
                return at_us, _GIVEN
        elif deed and (at_us := self.answered_us(deed, first, deadline_us)):
            return at_us, "denied" if wait.denied else _CENTS if tool == "pay" else _GIVEN
        if deed and deed.refusal:
            world.did.add("late answer refused")
            if deed.ended_us < deadline_us:
                # Only a wait that had lost by then may refuse, so it must not be the first.
                return deed.ended_us, "refused"
        return deadline_us, "time"

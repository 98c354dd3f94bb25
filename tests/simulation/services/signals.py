"""Signals to a run, or to a session: each is received once, in order, and none is lost."""

import itertools
from collections import Counter
from functools import partial

from attrs import frozen

import affidavit as af
from tests.simulation.services.cases import MOMENTS, Case, kind_of_writes, together
from tests.simulation.services.flows import Shape

_NAMES = ("a", "b")
_SESSION = "chat"
_LAST = "last"
_REPEAT_VALUE = -1


@frozen
class Receive:
    names: tuple
    """With two, it takes whichever comes first."""
    timeout: float | None
    writes: bool


@frozen
class Signal:
    value: int
    name: str
    at: float
    run_id: str | None
    """`None` sends it to the session."""
    has_key: bool
    repeat: str | None
    """It is sent again `at once`, or with another value `later` or `after the seal`."""


@frozen
class Script:
    shape: Shape
    in_session: bool
    receivers: dict
    """Each is a step of the one run, or a run of the session. `last` takes what they leave."""
    starts: dict
    signals: tuple


def script_of(random, *, in_session):
    def receive():
        names = random.choice((("a",), ("a",), ("a",), ("b",), _NAMES))
        return Receive(names, random.choice((None, None, 0, 1.2)), random.random() < 0.4)

    def signal(name, *, is_needed):
        run_id = None if in_session else "run"
        if in_session and not is_needed and random.random() < 0.4:
            run_id = random.choice(list(receivers))
        has_key = is_needed or random.random() < 0.5
        repeat = random.choice((None, None, None, "at once", "later", "after the seal"))
        at = random.choice(MOMENTS)
        return Signal(next(values), name, at, run_id, has_key, repeat if has_key else None)

    values = itertools.count(1)
    receivers = {
        f"r{number}": tuple(receive() for _ in range(random.randint(1, 2)))
        for number in range(random.randint(1, 2))
    }
    wanted = [name for body in receivers.values() for each in body for name in each.names]
    signals = [signal(name, is_needed=True) for name in wanted]
    signals += [signal("a", is_needed=False) for _ in range(random.randint(0, 2))]
    steps = ("only",) if in_session else (*receivers, _LAST)
    starts = {name: random.choice(MOMENTS[:6]) for name in receivers if in_session}
    shape = Shape(kind_of_writes(random), steps=steps)
    return Script(shape, in_session, receivers, starts or {"run": 0}, tuple(signals))


class Signals(Case):
    def __init__(self, script, world, blocks):
        super().__init__(script, world, blocks)
        self.run_ids = (*script.starts, *[_LAST] * script.in_session)
        self._asked_us = {}

    async def step(self, code):
        """Gives each receive's place, name and value, which is `None` after a timeout."""
        who = code.ctx.run_id if self.script.in_session else code.ctx.step
        if who == _LAST:
            return await self._take_the_rest(code)
        taken = []

        async def take(place, name, timeout):
            taken.append(await self._receive(code, place, name, timeout))

        for number, receive in enumerate(self.script.receivers[who]):
            place = f"{who}.{number}"
            takes = [partial(take, place, name, receive.timeout) for name in receive.names]
            # A thread that lost couldn't be cancelled.
            await (code.style.first(takes, 1) if takes[1:] and not self.blocks else takes[0]())
            if receive.writes:
                await code.call("write", place, taken[-1][2] or 0)
        return taken

    async def _take_the_rest(self, code):
        if not self.script.in_session:
            await code.do(code.ctx.receive, "end")
        taken = []
        for name in sorted({signal.name for signal in self.script.signals}):
            for number in range(2 * len(self.script.signals) + 1):
                taken.append(await self._receive(code, f"{_LAST}.{number}", name, 0))
                if taken[-1][2] is None:
                    break
        return taken

    async def _receive(self, code, place, name, timeout):
        await code.note(lambda: self._asked_us.setdefault((place, name), self.world.now_us()))
        try:
            return [place, name, await code.do(code.ctx.receive, name, int, timeout=timeout)]
        except TimeoutError:
            return [place, name, None]

    async def attend(self, runtime):
        world, script = self.world, self.script
        starts = [partial(self._start, runtime, run_id) for run_id in script.starts]
        await together(starts + [partial(self._signal, runtime, each) for each in script.signals])
        if script.in_session:
            await world.until(lambda: world.is_sealed(*script.starts))
            await self.start(runtime, _LAST, _SESSION)
        else:
            await world.once("end", partial(runtime.signal, "run", "end", idempotency_key="end"))
        await world.until(lambda: world.is_sealed(*self.run_ids))
        for signal in script.signals:
            if signal.repeat == "after the seal":
                await self._repeat(runtime, signal)

    async def _start(self, runtime, run_id):
        await self.world.sleep_until(self.world.time_us(self.script.starts[run_id]))
        await self.start(runtime, run_id, _SESSION if self.script.in_session else None)

    async def _signal(self, runtime, signal):
        world, name = self.world, f"signal {signal.value}"
        await world.sleep_until(world.time_us(signal.at))
        if signal.run_id:
            await world.until(lambda: world.events("run.started", run_id=signal.run_id))
        send = partial(self._send, runtime, signal, signal.value)
        sends = partial(together, [send, send]) if signal.repeat == "at once" else send
        # With no key, a client that had no reply can't safely ask again.
        if signal.has_key or name not in world.deeds:
            await world.once(name, sends)
        if signal.repeat == "later":
            await world.sleep_until(world.deeds[name].ended_us + 500_000)
            await self._repeat(runtime, signal)

    async def _repeat(self, runtime, signal):
        await self.world.once(
            f"repeat {signal.value}", partial(self._send, runtime, signal, _REPEAT_VALUE)
        )

    async def _send(self, runtime, signal, value):
        options = {"idempotency_key": f"key {signal.value}" if signal.has_key else None}
        if signal.run_id is None:
            return await runtime.signal_session(_SESSION, signal.name, value, **options)
        try:
            await runtime.signal(signal.run_id, signal.name, value, **options)
        except af.Refusal as refusal:
            if self._must_arrive(signal) or refusal.code != "run.sealed":
                raise

    def _must_arrive(self, signal):
        """A run of the session may end without its own signals."""
        return not (self.script.in_session and signal.run_id)

    def judge(self, outputs):
        world, script = self.world, self.script
        taken = {run: each["only"] for run, each in outputs.items() if script.in_session}
        taken = taken or outputs["run"]
        signals = {signal.value: signal for signal in script.signals}
        counts = Counter(value for each in taken.values() for _, _, value in each if value)
        for value, count in counts.items():
            detail = f"signal {value} was received {count} times, and is {signals.get(value)}"
            world.require(count == 1 and value in signals, "signal received twice", detail)
        for value, signal in signals.items():
            is_owed = self._must_arrive(signal) and world.deeds[f"signal {value}"].has_ended
            world.require(counts[value] or not is_owed, "signal lost", str(signal))
        if not world.violations:
            for who, body in script.receivers.items():
                detail = f"{who} has {len(body)} receives, but took {taken[who]}"
                world.require(len(taken[who]) == len(body), "wrong winner", detail)
                self._judge_order(who, body, taken, signals)

    def _judge_order(self, who, body, taken, signals):
        world = self.world
        timeouts = {f"{who}.{number}": receive.timeout for number, receive in enumerate(body)}
        for earlier, later in itertools.combinations(taken[who] + taken[_LAST], 2):
            (place, name, value), (_, later_name, later_value) = earlier, later
            if name != later_name or later_value is None:
                continue
            if value is None:
                limit_us = self._asked_us[place, name] + timeouts.get(place, 0) * 10**6
            else:
                limit_us = world.deeds[f"signal {value}"].began_us
            is_in_order = world.deeds[f"signal {later_value}"].ended_us >= limit_us
            world.require(is_in_order, "signal out of order", f"{earlier} passed over {later}")
        for place, name, value in taken[who]:
            world.did.add("signal received" if value else "receive timed out")
            if value:
                signal = signals[value]
                is_its = signal.name == name and signal.run_id in (None, "run", who)
                world.require(is_its, "another's result", f"{place} was given {signal}")

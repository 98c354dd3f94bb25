"""The code of the simulated steps: what each action of a flow does.

Code hands on a pair. Its `value` is the same in every run of a seed. Its `noise` comes from the
clock, so a call that is wrongly made again changes the arguments of all that follow it.
"""

from collections.abc import Callable
from functools import partial
from random import Random
from zlib import crc32

from attrs import evolve, frozen

import affidavit as af
from tests.simulation import episodes as e
from tests.simulation import scenarios as s
from tests.simulation.changes import changed
from tests.simulation.sites import call_in_progress
from tests.simulation.styles import ThreadStyle, TrioStyle
from tests.simulation.tools import callable_for
from tests.simulation.world import DIVERGENCE_SECONDS, World, real_cents

_FAILURES = (af.ToolError, af.Denied, ConnectionError, TimeoutError)
_DAWDLES_SECONDS = (0, 0, 0.02, 0.12, 0.3)
_TWIN_AFTER_SECONDS = 0.7


@frozen
class Pass:
    """One pass of a step's code."""

    world: World
    style: object
    number: int
    child_flow: Callable
    account: str
    """What the flow's partial has bound."""
    objects: dict


@frozen
class Hand:
    at: Pass
    scope: str
    """The map items and children that the code is inside."""
    value: str
    noise: str
    in_tool: bool = False

    @property
    def pair(self):
        return {"value": self.value, "noise": self.noise}

    def within(self, name):
        return evolve(self, scope=f"{self.scope}{name}.")

    def plus(self, *pairs):
        def mixed(part):
            return f"{crc32(repr([self.pair[part], *(p.get(part) for p in pairs)]).encode()):08x}"

        return evolve(self, value=mixed("value"), noise=mixed("noise"))

    def whim(self, name):
        """Chance that differs from pass to pass."""
        return Random(f"{self.at.world.seed} {self.scope}{name} {self.at.number}")

    def form(self, action):
        """Which way of writing it the code's author chose."""
        return crc32(f"{self.at.world.seed} {action}".encode()) >> 8

    async def dawdle(self, name):
        if seconds := self.whim(name).choice(_DAWDLES_SECONDS):
            await self.at.style.sleep(seconds)

    async def note(self, fact, *arguments):
        """Only the loop's thread may touch the world."""

        async def tell():
            return fact(*arguments)

        return await self.at.style.on_loop(tell)


@frozen
class Job:
    """One thing that the flow means to do once, named without the runtime's help."""

    key: str
    call: s.Call
    at: Pass
    """With the style of the tool's code, which may not be its caller's."""

    @property
    def world(self):
        return self.at.world

    async def receive(self, arguments):
        await self.at.style.on_loop(self.world.receive, self, arguments)

    async def serve(self, arguments, early):
        world, call = self.world, self.call
        hand = Hand(self.at, f"{self.key}.", arguments["value"], arguments["noise"], in_tool=True)
        if call.patience and call.inner:
            world.may_never_finish.add(call_in_progress().id)
        try:
            # A tool that refuses says that nothing happened, so it does so before it calls others.
            hand = await do_all(() if call.trouble == "refuses" else call.inner, hand)
        except* _FAILURES:
            world.may_never_finish.add(call_in_progress().id)
            raise af.ToolError(f"{self.key} failed inside, before its own effect") from None
        pair = hand.plus({"value": self.key, "noise": world.process.now_us()}).pair
        padding = {"padding": pair["value"] * (2500 if call.large else 0)}
        result = [*early, padding, {**pair, "cents": real_cents(call.cents)}]
        if call.holder:
            result[-1]["whose"] = call.name
        key = af.current().idempotency_key
        return await self.at.style.on_loop(world.perform, self, arguments, result, key)


async def do_all(body, hand):
    world = hand.at.world
    for action in changed(changed(body, world.revision), world.change):
        hand = await _after(action, hand)
    return hand


async def _after(action, hand):
    pairs = await _do(action, hand)
    return hand if pairs is None or getattr(action, "quiet", False) else hand.plus(*pairs)


async def _do(action, hand):
    """The pairs that an action gives, or `None` if nothing depends on it."""
    ctx, style = af.current(), hand.at.style
    match action:
        case s.Call():
            return await _calls_in_a_row(action, hand)
        case s.Together():
            return await _together(action, hand)
        case s.Map():
            items = [f"{action.name}[{number}]" for number in range(action.items)]
            return await style.map(ctx, partial(_item, action.body, hand), items, action.limit)
        case s.Child():
            inputs = {"scope": hand.within(action.name).scope, "given": hand.pair}
            child = await style.on_loop(ctx.run, hand.at.child_flow(action.flow), inputs)
            if child.status != "accepted" and not action.caught:
                raise af.ToolError(f"child {action.name} was not accepted")
            return [] if action.caught else [child.outputs[step.id] for step in action.flow.steps]
        case s.Ask():
            question = {"name": hand.scope + action.name, "deny": action.denied}
            try:
                return [await style.on_loop(ctx.ask, question)]
            except af.Denied:
                return []
        case s.Sleep():
            await style.on_loop(ctx.sleep, action.seconds)
            return []
        case s.Draw("now"):
            return [{"noise": ctx.now().isoformat()}]
        case s.Draw("uuid"):
            return [{"noise": ctx.uuid().hex}]
        case s.Draw("random"):
            return [{"noise": ctx.random.random()}]
    return await _EPISODES[type(action)](action, hand)


async def _item(body, hand, item):
    if hand.at.world.dawdles:
        await hand.dawdle(item)
    return (await do_all(body, hand.within(item))).pair


async def _together(action, hand):
    pairs, form = [None] * len(action.branches), hand.form(action)

    async def follow(number):
        if hand.at.world.dawdles:
            await hand.dawdle(f"{form} {number}")
        pairs[number] = (await do_all(action.branches[number], hand)).pair

    # A tool that failed must leave nothing running, or it could not say that it is over.
    works = [partial(follow, number) for number in range(len(pairs))]
    await hand.at.style.together(works, 0 if hand.in_tool else form)
    return pairs


async def _calls_in_a_row(call, hand):
    """To ask again for a write that the step gave up on is to ask for that same write."""
    pairs, turn = [], 0

    async def make():
        pairs.append(await _call(call, hand, turn))

    for made in range(call.times):
        if call.patience:
            await hand.at.style.within(call.patience, make, hand.form(call.name))
        else:
            await make()
        if gave_up := len(pairs) == made:
            pairs.append({})
        turn += not (gave_up and call.kind in s.WRITES)
    return pairs


async def _call(call, hand, turn=0):
    """A call that may be given up on gives nothing, or a retry would rightly diverge."""
    job = _job(call, hand, turn)
    try:
        result = await _make(job, hand)
    except _FAILURES as error:
        await hand.note(job.world.step_saw_error, job, error)
        if not call.caught:
            raise
    return {} if call.caught or call.patience else result[-1]


def _job(call, hand, turn=0):
    at = hand.at
    if at.style.blocks and isinstance(call, e.Outer) and call.awaits:
        at = evolve(at, style=TrioStyle())
    elif at.world.in_threads and not at.style.blocks:
        at = evolve(at, style=ThreadStyle())
    return Job(f"{hand.scope}{call.name}#{turn}", call, at)


async def _make(job, hand):
    at, call = hand.at, job.call
    tool = callable_for(call, job.at.style.blocks, at.account, at.objects)
    name = hand.scope + (call.alias or call.name)
    if call.holder in e.LOOKALIKES:
        at.world.twins[name] = True  # The runtime may ask whether the second is meant.
    arguments = {"name": name, "gate": call.gate, "cents": call.cents, **hand.pair, "job": job}
    if job.at.style is at.style:
        result = await at.style.result(tool(**arguments))
    else:
        result = await at.style.on_loop(partial(af.current().call, tool, **arguments))
    await hand.note(at.world.step_saw_result, job, result)
    return result


# Episodes


async def _pause(pause, hand):
    await hand.at.style.sleep(pause.seconds)
    hand.at.world.reached.add(pause.name)


async def _gather(gather, hand):
    style, arrivals, pairs = hand.at.style, [], [None] * len(gather.branches)

    async def follow(number):
        own = hand
        for place, action in enumerate(changed(gather.branches[number], hand.at.world.change)):
            # With only one of them on record, nothing could tell lookalikes from a single object.
            if getattr(action, "holder", None) not in e.LOOKALIKES:
                await hand.dawdle(f"{gather.name} {number} {place}")
            own = await _after(action, own)
            if isinstance(action, s.Call):
                arrivals.append(action.name)
        pairs[number] = own.pair

    numbers = hand.whim(gather.name).sample(range(len(pairs)), len(pairs))
    if gather.limit:
        await style.map(af.current(), follow, numbers, gather.limit)
    else:
        await style.together([partial(follow, n) for n in numbers], hand.form(gather.name))
    await hand.note(hand.at.world.tell, f"answers came in the order {arrivals}")
    # Threads that are woken in order needn't run in order.
    return [*pairs, {"noise": arrivals if gather.tells and not style.blocks else None}]


async def _cached(cached, hand):
    """A replay does as the last pass did, since to skip or change a read there is a difference."""
    call, world = cached.call, hand.at.world
    if not world.replaying:
        world.caches[call.name] = hand.whim(call.name).choice(("miss", "miss", "hit", "other"))
    match world.caches.get(call.name):
        case "miss":
            await _call(call, hand)
        case "other":
            await _call(evolve(call, alias=f"{call.name} again"), hand)


async def _remembered(remembered, hand):
    """One task's next recorded call shows that it has skipped the reads, so nothing need wait."""
    world = hand.at.world
    if not await hand.note(world.has_waited):
        await do_all(remembered.reads, hand)
        return [await _call(remembered.then, hand)]
    began = world.process.unstalled_seconds()
    pair = await _call(remembered.then, hand)
    waited = world.process.unstalled_seconds() - began
    detail = f"{remembered.then.name} is on record, and took {waited:.2f} s after a skipped read"
    await hand.note(world.require, waited < DIVERGENCE_SECONDS, "needless wait", detail)
    return [pair]


async def _lag(lag, hand):
    world = hand.at.world
    if await hand.note(world.has_waited):
        await hand.note(world.process.stall, lag.seconds)


async def _timed(timed, hand):
    left, own = list(changed(timed.body, hand.at.world.change)), hand

    async def go_on():
        nonlocal own
        while left:
            own = await _after(left[0], own)
            del left[0]

    await hand.at.style.within(timed.seconds, go_on, hand.form(timed))
    if cut := len(left):
        await hand.note(hand.at.world.tell, f"own timeout fired with {cut} to go")
    if timed.retries:
        await go_on()
    return [own.pair, {"noise": cut if timed.tells else None}]


async def _race(race, hand):
    answers = []

    async def enter(call):
        if race.dawdles:
            await hand.dawdle(call.name)
        answers.append(await _call(call, hand))

    calls = hand.whim(race.calls[0].name).sample(race.calls, len(race.calls))
    await hand.at.style.first([partial(enter, call) for call in calls], hand.form(race))
    return None if hand.at.style.blocks else answers[:1]


async def _twin(twin, hand):
    style, results = hand.at.style, []

    async def first():
        try:
            results.append(await _make(_job(twin.call, hand), hand))
        except af.ToolError:
            if twin.wanted:
                raise

    async def second():
        if twin.wanted or not results:
            await _call(twin.call, hand, turn=int(twin.wanted))

    hand.at.world.twins[twin.call.name] = twin.wanted
    await style.impatiently(_TWIN_AFTER_SECONDS, first, second, hand.form(twin))


async def _beside(beside, hand):
    works = [partial(_call, beside.failing, hand), partial(do_all, beside.side, hand)]
    try:
        await hand.at.style.together(works, 0 if beside.cancels else 1)
    except* af.ToolError:
        if not beside.caught:
            raise


async def _fallback(fallback, hand):
    try:
        await _call(fallback.first, hand)
    except af.ToolError:
        return await _do(fallback.second, hand)
    return None


_EPISODES = {
    e.Pause: _pause,
    e.Gather: _gather,
    e.Cached: _cached,
    e.Remembered: _remembered,
    e.Lag: _lag,
    e.Timed: _timed,
    e.Race: _race,
    e.Twin: _twin,
    e.Beside: _beside,
    e.Fallback: _fallback,
}

"""Runs that share a session: each append is there once, and they execute one at a time."""

from collections import Counter
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial

from attrs import frozen

from tests.simulation.services.cases import MOMENTS, Case, kind_of_writes, together
from tests.simulation.services.flows import Shape


@frozen
class Read:
    last: int | None


@frozen
class Append:
    items: tuple
    replace: bool


@frozen
class Turn:
    session: str
    at: float
    parts: tuple
    """The run parks between them. Each has reads, appends and the names of tools."""


@frozen
class Script:
    shape: Shape
    turns: dict


def script_of(random):
    def part(name):
        items = tuple(f"{name} item {number}" for number in range(random.randint(1, 2)))
        actions = [Append(items, random.random() < 0.12)]
        actions += [Read(random.choice((None, None, 1, 3)))] * (random.random() < 0.6)
        actions += [random.choice(("model", "write", "sleep"))]
        return tuple(random.sample(actions, len(actions)))

    def turn(run_id):
        parts = tuple(part(f"{run_id}.{number}") for number in range(random.choice((1, 1, 2))))
        return Turn(random.choice(("chat",) * 7 + ("other",)), random.choice(MOMENTS[:5]), parts)

    run_ids = [f"turn{number}" for number in range(random.choice((2, 2, 3)))]
    shape = Shape(kind_of_writes(random), ("write", "model"))
    return Script(shape, {run_id: turn(run_id) for run_id in run_ids})


class Sessions(Case):
    def __init__(self, script, world, blocks):
        super().__init__(script, world, blocks)
        self.run_ids = tuple(script.turns)
        self._executing = []
        self._begun = set()
        self._lists = {}

    async def step(self, code):
        """Gives what each of its reads saw."""
        ctx, seen = code.ctx, []
        for number, part in enumerate(self.script.turns[ctx.run_id].parts):
            if number:
                await code.do(ctx.sleep_until, ctx.now() + timedelta(seconds=0.6))
            async with self._at_work(code):
                for action in part:
                    match action:
                        case Read(last):
                            seen.append(await code.do(ctx.session.items, last=last))
                        case Append(items, replace):
                            await code.do(ctx.session.append, *items, replace=replace)
                        case "sleep":
                            await code.do(ctx.sleep, 0.2)
                        case tool:
                            await code.call(tool, f"{tool} {number}")
        return seen

    @asynccontextmanager
    async def _at_work(self, code):
        entry = await code.note(self._enter, code.ctx.run_id)
        try:
            yield
        finally:
            self._executing.remove(entry)

    def _enter(self, run_id):
        world, turns = self.world, self.script.turns
        mates = {other for other in turns if turns[other].session == turns[run_id].session}
        mates.remove(run_id)
        others = mates & {other for process, other in self._executing if process is world.process}
        world.require(not others, "turn ignored", f"{run_id} executes beside {others}")
        if run_id not in self._begun:
            self._begun.add(run_id)
            asked_us = world.deeds[f"start {run_id}"].began_us
            for other in mates - self._begun:
                deed = world.deeds.get(f"start {other}")
                is_ahead = deed and world.shift_began_us <= deed.ended_us < asked_us
                world.require(not is_ahead, "turn ignored", f"{run_id} overtook {other}")
        self._executing.append(entry := (world.process, run_id))
        return entry

    async def attend(self, runtime):
        async def start(run_id, turn):
            await self.world.sleep_until(self.world.time_us(turn.at))
            await self.start(runtime, run_id, turn.session)

        await together(partial(start, *each) for each in self.script.turns.items())

    async def review(self, runtime):
        for session in sorted({turn.session for turn in self.script.turns.values()}):
            self._lists[session] = await runtime.session_items(session)

    def judge(self, outputs):
        """The record gives only the order in which the runs took their turns."""
        world, turns = self.world, self.script.turns
        uses = {
            run_id: [a for part in turn.parts for a in part if isinstance(a, Read | Append)]
            for run_id, turn in turns.items()
        }
        intents = (e for e in world.events("call.intent") if e.run_id in turns)
        order = [event.run_id for event in intents if event.tool.startswith("ctx.session.")]
        expected = {run_id: len(actions) for run_id, actions in uses.items()}
        if Counter(order) != expected:
            return world.violate("session differs", f"{Counter(order)} uses, not {expected}")
        appends, reads = {session: [] for session in self._lists}, {run_id: [] for run_id in turns}
        for run_id in order:
            action, made = uses[run_id].pop(0), appends[turns[run_id].session]
            if isinstance(action, Read):
                reads[run_id].append(_list_of(made, action.last))
            else:
                made[:] = [action.items] if action.replace else [*made, action.items]
        found = {run_id: each["only"] for run_id, each in outputs.items()}, self._lists
        right = reads, {session: _list_of(made, None) for session, made in appends.items()}
        world.require(found == right, "session differs", f"reads and lists {found}, not {right}")


def _list_of(appends, last):
    items = []
    for append in reversed(appends):
        if last is None or len(items) < last:
            items[:0] = append
    return items

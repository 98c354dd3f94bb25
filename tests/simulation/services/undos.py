"""A booking of several writes: the world ends as it began, or as the flow meant to leave it."""

from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import count

from attrs import evolve, frozen

import affidavit as af
from tests.simulation.services.cases import PERSON, kind_of_writes, together
from tests.simulation.services.flows import Declared, Shape, flow_of
from tests.simulation.services.tries import Tried

_RELEASE = Declared("release", "write")
_TOOLS = {
    "book": Declared("book", "write", undo=_RELEASE),
    "hold": Declared("hold", "write", undo=Declared("lift", "write", (("approval", True),))),
    "mail": Declared("mail", "write"),
}
_UNDO_TOOLS = ("release", "lift")
_ENDINGS = {"returns": "accepted", "raises": "failed", "is rejected": "rejected"}
_LAST_CANCEL_SECONDS = 6


@frozen
class Write:
    name: str
    tool: str
    trouble: str | None
    undo_troubles: tuple
    """For each try of its undo."""
    answers: tuple
    """To each request about its undo. Any more are approved."""
    inner: "Write | None" = None


@frozen
class Mark:
    name: str
    verb: str
    """`undo` or `keep`."""


@frozen
class Part:
    """The run's own flow, or a child."""

    name: str
    actions: tuple
    """Marks, children, `park`, and tuples of writes that are made at once."""
    ending: str
    hurries: bool
    """If it raises, it does so beside its last writes, which may be under way."""


@frozen
class Script:
    shape: Shape
    root: Part
    quota: af.Quota | None
    cancel_at: float | None


def script_of(random):
    numbers = count()

    def write(*, is_inner=False):
        tool = random.choice(("book",) * 6 + ("hold", "mail"))
        inner = write(is_inner=True) if not is_inner and random.random() < 0.15 else None
        # A tool that has written inside can't say that it did no harm.
        troubles = (None,) * 9 + ("before", "after") + ("refuses",) * (not (inner or is_inner))
        of_undo = ((),) * 6 + (("before",), ("after",), ("refuses",), ("refuses", "after"))
        answers = tuple(random.choice(("approve", "approve", "deny")) for _ in range(2))
        name = f"write{next(numbers)}"
        return Write(name, tool, random.choice(troubles), random.choice(of_undo), answers, inner)

    def part(name, writes):
        actions = [(write(), write()) if random.random() < 0.15 else (write(),) for _ in writes]
        extras = [Mark(f"{name} {verb}", verb) for verb in ("undo", "keep")] + ["park"]
        extras = [extra for extra in extras if random.random() < 0.25]
        if name == "only" and random.random() < 0.35:
            extras.append(part("child", range(random.randint(1, 2))))
        for extra in extras:
            actions.insert(random.randint(1, len(actions)), extra)
        ending = random.choice(list(_ENDINGS))
        hurries = ending == "raises" and isinstance(actions[-1], tuple) and random.random() < 0.5
        return Part(name, tuple(actions), ending, hurries)

    root = part("only", range(random.randint(2, 3)))
    stop = random.choice((None, None, None, "cancel", "cancel", "budget", "fail", "wait"))
    if stop and random.random() < 0.7:
        root = evolve(root, ending="returns", hurries=False)
    calls = random.randint(1, 3)
    quota = af.Quota("all", calls=calls, on_exhaustion=stop) if stop in ("fail", "wait") else None
    cancels = {"cancel": random.uniform(0, 2), "wait": _LAST_CANCEL_SECONDS}
    shape = Shape(
        kind_of_writes(random),
        tuple(_TOOLS.values()),
        most_calls=calls if stop == "budget" else None,
        rejects=root.ending == "is rejected",
    )
    return Script(shape, root, quota, cancels.get(stop))


@frozen
class Place:
    """Where a write is in the script."""

    write: Write
    turn: int
    """Writes that are made at once have the same."""
    outer: Write | None
    fates: tuple
    """The marks and the ends of flows that could decide it, in order."""


def _places(part, turns, fates=()):
    for number, action in enumerate(part.actions):
        marks = (each for each in part.actions[number:] if isinstance(each, Mark))
        later = (*marks, part, *fates)
        if isinstance(action, Part):
            yield from _places(action, turns, later)
        elif isinstance(action, tuple):
            turn = next(turns)
            for write in action:
                yield Place(write, turn, None, later)
                if write.inner:
                    yield Place(write.inner, turn, write, later)


class Undos(Tried):
    write_tools = (*_TOOLS, *_UNDO_TOOLS)

    def __init__(self, script, world, blocks):
        super().__init__(script, world, blocks)
        self._places = {place.write.name: place for place in _places(script.root, count())}
        self._booked = {}
        """The try that had each write's effect."""
        self._undone = set()
        self._begun = set()
        """The marks, and the ends of flows, that the code has come to."""
        self._passed = {}
        """Those that it has got past, with the number of power cuts by then."""

    # The flow

    async def step(self, code):
        root = self.script.root
        children = (action for action in root.actions if isinstance(action, Part))
        part = next(children) if code.ctx.step.endswith("child") else root
        *earlier, last = (partial(self._act, code, action) for action in part.actions)
        for act in earlier:
            await act()
        if part.hurries:
            await code.style.together([last, partial(self._end, code, part)])
        await last()
        await self._end(code, part)
        return []

    async def _end(self, code, part):
        if part.hurries:
            await code.do(code.ctx.sleep, 0.05)
        await code.note(self._begun.add, part.name)
        if part.ending == "raises":
            raise ValueError("the booking can't be finished")

    async def _act(self, code, action):
        ctx = code.ctx
        match action:
            case "park":
                await code.do(ctx.sleep_until, ctx.now() + timedelta(seconds=0.5))
            case Mark(name, verb):
                await code.note(self._begun.add, name)
                await code.do(getattr(ctx, verb))
                await code.note(self._pass, action)
            case Part(name, _, ending):
                rejects = ending == "is rejected"
                shape = evolve(code.shape, steps=(name,), most_calls=None, rejects=rejects)
                child = await code.do(ctx.run, flow_of(shape, self.blocks))
                if child.status == _ENDINGS[ending]:
                    await code.note(self._pass, action)
            case writes:
                await code.style.together([partial(self._write, code, each) for each in writes])

    async def _write(self, code, write):
        with suppress(af.ToolError):
            await code.use(_TOOLS[write.tool], write.name)

    async def inside(self, code, each):
        if each.tool in _TOOLS and (inner := self._places[each.name].write.inner):
            await self._write(code, inner)

    def _pass(self, fate):
        if self.world.process.alive and not self.world.replaying:
            self._passed[fate.name] = self.world.power_cuts
            self.world.did.add(f"ctx.{fate.verb}" if isinstance(fate, Mark) else "child ended")
            for name in self._booked:
                if fate in self._places[name].fates and self._is_owed(name, until=fate):
                    self.world.violate("left standing", f"{name}, once past {fate.name}")

    # The world

    def trouble_of(self, each):
        write = self._places[each.name].write
        troubles = (write.trouble,) if each.tool in _TOOLS else write.undo_troubles
        return next(iter(troubles[each.number :]), None)

    def received(self, each):
        if each.tool in _TOOLS:
            return
        world, name = self.world, each.name
        booked = self._booked.get(name)
        is_real = booked and booked.result == each.undone_result
        world.require(is_real, "wrongly undone", f"{name} never gave {each.undone_result}")
        world.require(not self._is_covered(name), "wrongly undone", f"{name} is inside an undo")
        world.require(not self._is_left(name), "sent without leave", f"{name} was to be left")
        requests = self.asked("approval", "undo", about=each)
        is_cleared = each.tool != "lift" or self.was_told("approve", requests)
        world.require(is_cleared, "sent without leave", f"the undo of {name} wasn't approved")
        turn = self._places[name].turn
        newer = (other for other in self._booked if self._places[other].turn > turn)
        first = [other for other in newer if self._is_owed(other, anyhow=True)]
        world.require(not first, "undone out of order", f"{name} before {first}")

    def take_effect(self, each):
        if each.tool in _TOOLS:
            self.world.require(each.name not in self._booked, "write repeated", each.name)
            self._booked[each.name] = each
        else:
            self.world.require(each.name not in self._undone, "write repeated", f"undo {each.name}")
            self._undone.add(each.name)
            self.world.did.add("undone")
        return len(self.tries) * 100 + self.tries.index(each)

    # Clients

    async def attend(self, runtime):
        script = self.script
        if script.quota:
            await self.world.once("set", partial(runtime.set_quota, script.quota, by=PERSON))
        await self.start(runtime, "run")
        works = [partial(self.answer_all, runtime, self._decision)]
        if script.cancel_at is not None:
            works.append(partial(self.at, script.cancel_at, self.cancel, runtime, "run"))
        await together(works)

    def _decision(self, request):
        name = self._name_of(request)
        number = self._requests_about(name, "approval", "undo").index(request)
        return 0.3, next(iter(self._places[name].write.answers[number:]), "approve")

    def _name_of(self, request):
        effect = self.world.effect_of("run", request.body["call"]["undoes"])
        return effect and effect.name

    def _requests_about(self, name, *kinds):
        return [request for request in self.asked(*kinds) if self._name_of(request) == name]

    # The oracle

    def _is_left(self, name):
        return self.was_told("deny", self._requests_about(name, "undo"))

    def _is_covered(self, name):
        outer = self._places[name].outer
        return bool(outer and _TOOLS[outer.tool].undo and outer.name in self._booked)

    def _has_own_undo(self, name):
        return bool(_TOOLS[self._places[name].write.tool].undo) and not self._is_covered(name)

    def _is_owed(self, name, *, until=None, anyhow=False):
        """Whether it stands though it must be undone. With `anyhow`, unless it may be kept."""
        if name in self._undone or not self._has_own_undo(name) or self._is_left(name):
            return False
        fates = self._places[name].fates
        ends = self._ends(fates[: fates.index(until) + 1] if until else fates)
        return "kept" not in ends if anyhow else ends == {"undone"}

    def _ends(self, fates):
        """What may have been decided for a write: `kept`, `undone`, or nothing so far."""
        ends = set()
        for fate in fates:
            end = {"keep": "kept", "undo": "undone"}[fate.verb] if isinstance(fate, Mark) else None
            if end := end or (fate.ending != "returns" and "undone"):
                # A power cut may lose a mark that no write has followed.
                if self._passed.get(fate.name) == self.world.power_cuts:
                    return ends | {end}
                ends.update([end] * (fate.name in self._begun))
        return ends | {None}

    def may_end_as(self, run):
        script, code = self.script, run.failure and run.failure.code
        if run.status == "cancelled":
            return "cancel run" in self.world.deeds
        if code == "quota.exhausted":
            return script.quota is not None and script.quota.on_exhaustion == "fail"
        if code == "budget.calls":
            return script.shape.most_calls is not None
        return run.status == _ENDINGS[script.root.ending] and script.root.name in self._begun

    def judge(self, outputs):
        world, run = self.world, self.runs["run"]
        world.did.add(f"booking {run.failure.code if run.failure else run.status}")
        for name, place in self._places.items():
            if name not in self._booked:
                is_cut = any(isinstance(fate, Part) and fate.hurries for fate in place.fates)
                is_excused = run.status != "accepted" or place.write.trouble == "refuses" or is_cut
                world.require(is_excused, "ends differently", f"{name} was never made")
            elif self._has_own_undo(name):
                self._judge_write(name, run)
        for request in self.asked("undo"):
            name = self._name_of(request)
            failed = any(e.name == name and self.trouble_of(e) == "refuses" for e in self.tries)
            denied = self.was_told("deny", self._requests_about(name, "approval"))
            world.require(failed or denied, "needless request", f"nothing stopped undoing {name}")

    def _judge_write(self, name, run):
        world, at_last = self.world, "kept" if run.status == "accepted" else "undone"
        ends = {end or at_last for end in self._ends(self._places[name].fates)}
        detail = f"{name}, in a run that is {run.status}"
        if name in self._undone:
            world.require("undone" in ends, "wrongly undone", detail)
        elif self._is_left(name):
            world.did.add("undo denied")
            world.require(run.warnings, "left standing", f"{detail} with no warning")
        else:
            world.require("kept" in ends, "left standing", detail)

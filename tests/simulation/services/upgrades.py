"""Deploys: an upgraded run repeats nothing, and a refused one is left as it was."""

from functools import partial

import anyio
from attrs import evolve, frozen

from tests.simulation.services.cases import MOMENTS, Case, kind_of_writes, together
from tests.simulation.services.flows import Shape, flow_of

_GATES = {"approval": "pay", "question": "ctx.ask", "signal": "ctx.receive"}
_NOT_NOW = ("run.busy", "run.sealed")


@frozen
class Script:
    shape: Shape
    changes: tuple
    """Any of `prompt`, `tools` and `write`."""
    keeps_plan: bool
    writes_first: dict
    """For each run, whether it makes the write that may change before it waits at its gate."""
    gate: str
    at: float | None
    """When the deploy comes. With `None`, once all the runs are parked, and none is answered."""
    answers_at: float
    checks_first: bool


def script_of(random):
    changes = random.sample(("prompt", "tools", "write"), random.choice((1, 1, 2)))
    at = random.choice(MOMENTS[:6]) if random.random() < 0.4 else None
    return Script(
        shape=Shape(kind_of_writes(random), ("model", "look", "write", "pay"), ("draft", "reply")),
        changes=tuple(changes),
        keeps_plan=changes == ["prompt"] and at is None and random.random() < 0.5,
        writes_first={f"run{n}": random.random() < 0.75 for n in range(random.choice((1, 1, 2)))},
        gate=random.choice(tuple(_GATES)),
        at=at,
        answers_at=random.choice(MOMENTS),
        checks_first=random.random() < 0.3,
    )


class Upgrades(Case):
    def __init__(self, script, world, blocks):
        super().__init__(script, world, blocks)
        self.run_ids = tuple(script.writes_first)
        self._is_deployed = False
        self._before = None
        if not script.keeps_plan:
            tools = script.shape.tools + ("search",) * ("tools" in script.changes)
            self.flows.append(flow_of(evolve(script.shape, tools=tools, version="2"), blocks))

    def flow_for(self, run):
        return self.flows[-1 if self._is_upgraded(run.id) else 0]

    def verdict_on(self, run):
        return "acceptable_with_warnings" if self._is_upgraded(run.id) else "acceptable"

    def _is_upgraded(self, run_id):
        return bool(self.world.events("flow.upgraded", run_id=run_id, durable=False))

    async def step(self, code):
        """Gives whether the new code ended it, and the models' replies, which echo the prompt."""
        ctx, script = code.ctx, self.script
        if ctx.step == "draft":
            return [await code.call("model", "draft")]
        is_new = self._is_deployed if script.keeps_plan else code.shape.version == "2"
        changes = script.changes if is_new else ()
        prompt, amount = 1 + ("prompt" in changes), 1 + ("write" in changes)
        replies = [await code.call("model", "first", prompt)]
        await code.call("search" if "tools" in changes else "look", "order")
        if script.writes_first[ctx.run_id]:
            await code.call("write", "booking", amount)
        replies.append(await code.call("model", "second", prompt))
        if script.gate == "approval":
            await code.call("pay", "payment")
        else:
            await code.do(ctx.ask if script.gate == "question" else ctx.receive, "go")
        if not script.writes_first[ctx.run_id]:
            await code.call("write", "booking", amount)
        return [is_new, *replies, await code.call("model", "third", prompt)]

    async def attend(self, runtime):
        await together(partial(self.start, runtime, run_id) for run_id in self.run_ids)
        answers = [partial(self._open_gate, runtime, run_id) for run_id in self.run_ids]
        if self.script.at is None:
            await self._deploy_when_parked(runtime)
            await together(answers)
        else:
            await together([partial(self._deploy_at_its_time, runtime), *answers])

    async def _open_gate(self, runtime, run_id):
        world, gate, name = self.world, self.script.gate, f"open {run_id}"
        request = await self.request(run_id, _GATES[gate])
        await world.sleep_until(world.time_us(self.script.answers_at))
        if gate == "signal":
            await world.once(name, partial(runtime.signal, run_id, "go", idempotency_key="go"))
        else:
            given = (runtime.approve,) if gate == "approval" else (runtime.answer, "yes")
            await self.answer(name, request, *given)

    async def _deploy_at_its_time(self, runtime):
        await self.world.sleep_until(self.world.time_us(self.script.at))
        for name in self._commands():
            await self._upgrade(runtime, name)

    async def _deploy_when_parked(self, runtime):
        world = self.world
        if self._before is None:
            await world.until(lambda: all(map(self._is_parked, self.run_ids)))
            self._before = self._records()
        self._is_deployed = True
        for name in self._commands():
            if name in world.deeds and world.deeds[name].has_ended:
                continue
            outcomes, after = await self._upgrade(runtime, name), self._records()
            for run_id in self.run_ids:
                is_same = after[run_id] == self._before[run_id]
                may_differ = name == "upgrade" and outcomes[run_id] is None
                detail = f"{name} gave {outcomes[run_id]}, but added to the record of {run_id}"
                world.require(is_same or may_differ, "refused and changed", detail)

    def _commands(self):
        return ("check", "upgrade") if self.script.checks_first else ("upgrade",)

    async def _upgrade(self, runtime, name):
        upgrade = partial(runtime.upgrade, self.flows[-1], by="deploy", check=name == "check")

        async def deploy():
            outcomes = await upgrade(run_ids=self.run_ids)
            for _ in range(3):
                if busy := [i for i, why in outcomes.items() if why and why.code == "run.busy"]:
                    await anyio.sleep(0.3)
                    outcomes |= await upgrade(run_ids=busy)
            return outcomes

        return (await self.world.once(name, deploy)).result

    def _is_parked(self, run_id):
        last = self.world.events(run_id=run_id)[-1]
        is_waiting = last.kind == "run.paused" and last.body["status"] == "waiting"
        return is_waiting and self.world.requests(run_id, _GATES[self.script.gate])

    def _records(self):
        return {run_id: self.world.events(run_id=run_id, durable=False) for run_id in self.run_ids}

    def judge(self, outputs):
        for run_id in self.run_ids:
            self._judge_outcome(run_id)
            self._judge_ending(run_id, *outputs[run_id]["reply"])

    def _judge_outcome(self, run_id):
        world, script = self.world, self.script
        is_stuck = "write" in script.changes and script.writes_first[run_id]
        allowed = {"upgrade.refused" if is_stuck else None}
        if script.at is not None:  # The run may be anywhere.
            allowed = {None, *_NOT_NOW, *["upgrade.refused"] * self._had_written(run_id)}
        for name in self._commands():
            refusal = world.deeds[name].result[run_id]
            detail = f"{name} of {run_id} gave {refusal!r}, and not one of {allowed}"
            world.require((refusal and refusal.code) in allowed, "upgrade misjudged", detail)
        deed, is_upgraded = world.deeds["upgrade"], self._is_upgraded(run_id)
        code = deed.result[run_id] and deed.result[run_id].code
        if not (deed.tries > 1 and code in _NOT_NOW):  # A try that had no reply may have moved it.
            rule = "refused and changed" if code else "acknowledged and lost"
            world.require(is_upgraded == (code is None), rule, f"{run_id} after {code}")
        world.did.add(f"upgrade: {code or 'done'}")

    def _had_written(self, run_id):
        """Whether the write that changes was on record by the end of the deploy."""
        intents = (e for e in self.world.events("call.intent", run_id=run_id) if e.tool == "write")
        ended_us = self.world.deeds["upgrade"].ended_us
        return "write" in self.script.changes and any(e.at_us <= ended_us for e in intents)

    def _judge_ending(self, run_id, is_new, *replies):
        world, changes = self.world, self.script.changes if is_new else ()
        detail = f"the {'new' if is_new else 'old'} code ended {run_id}"
        world.require(is_new == self._is_upgraded(run_id), "upgrade misjudged", detail)
        sent = {send.name: send.value for send in world.sends}
        given = [sent[f"{run_id} {name}"] for name in ("first", "second", "third")]
        world.require(list(replies) == given, "false outcome", f"replies {replies}, not {given}")
        amount = world.effects[f"{run_id} booking"].value
        is_right = amount == 1 + ("write" in changes)
        world.require(is_right, "upgrade misjudged", f"{detail}, which booked {amount}")

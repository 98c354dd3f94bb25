"""Turns a scenario's flow into an `af.Flow` whose tools act on the simulated world.

Code hands on a pair. Its `value` is the same in every run of a seed. Its `noise` comes from the
clock, so a call that is wrongly made again changes the arguments of all that follow it.
"""

import inspect
import math
from contextlib import aclosing
from decimal import Decimal
from functools import cache, partial
from zlib import crc32

import trio
from attrs import evolve, frozen

import affidavit as af
from affidavit.actors.executors.site import current_site
from affidavit.contracts.names import parent
from simulation import scenarios as s
from simulation.world import TOOL_TIMEOUT_SECONDS, Job, call_in_progress, current_world, real_cents

INPUTS = {"scope": "", "given": {"value": "", "noise": ""}}
_FAILURES = (af.ToolError, af.Denied, ConnectionError, TimeoutError)


@frozen
class Hand:
    scope: str
    """The map items and children that the code is inside."""
    value: str
    noise: str

    @property
    def pair(self):
        return {"value": self.value, "noise": self.noise}

    def within(self, name):
        return evolve(self, scope=f"{self.scope}{name}.")

    def plus(self, *pairs):
        def mixed(part):
            return f"{crc32(repr([self.pair[part], *(p.get(part) for p in pairs)]).encode()):08x}"

        return evolve(self, value=mixed("value"), noise=mixed("noise"))


# Steps


@cache
def flow_of(spec):
    flow = af.Flow(spec.name, version="1", budget=spec.budget)
    flow.loaded_from("simulation")  # Not this file's path, which differs between checkouts.
    barred = set()
    for step in spec.steps:
        flow.step(
            _step(spec, step, is_barred=bool(barred & set(step.needs))),
            id=step.id,
            needs=step.needs,
            tools=list(map(_tool_for, _calls(step.body))),
            budget=step.budget,
            retry=af.Retry(step.attempts, backoff_seconds=0.02),
            timeout=step.timeout,
        )
        if step.check:
            check = _check(step.id, step.check)
            flow.check(check, name=f"check_{step.id}", blocking=step.check != "warns")
        if step.check in ("fails", "crashes"):
            barred.add(step.id)
    calls = [call for step in spec.steps for call in _calls(step.body)]
    if any(call.gate == "guard" for call in calls):
        flow.guard(_guard, tools=list(map(_tool_for, calls)))
    return flow


def _step(flow, step, is_barred):
    async def run(scope: str, given: dict, **needs) -> dict:
        world, path = current_world.get(), current_site.get().step_pass.token.step
        world.require(not is_barred, "check ignored", f"{path} started after a failed check")
        world.budgets.setdefault(path, step.budget)
        world.budgets.setdefault(parent(path), flow.budget)
        hand = Hand(scope, **given).plus(*(needs[name] for name in step.needs))
        return (await _do_all(step.body, hand)).pair

    return run


@cache
def _check(step_id, verdict):
    async def check(**_):
        await trio.sleep(0.03)
        if verdict == "crashes":
            raise ValueError(step_id)
        return verdict == "passes"

    check.__signature__ = inspect.Signature(
        [inspect.Parameter(step_id, inspect.Parameter.KEYWORD_ONLY)]
    )
    return check


async def _guard(call, calls):
    await trio.sleep(0.01)
    return call.arguments["gate"] != "guard"


def _calls(body):
    for action in body:
        match action:
            case s.Call():
                yield action
                yield from _calls(action.inner)
            case s.Together():
                yield from _calls(sum(action.branches, ()))
            case s.Map():
                yield from _calls(action.body)
            case s.Child():
                yield from _calls(sum((step.body for step in action.flow.steps), ()))


async def _do_all(body, hand):
    for action in body:
        hand = hand.plus(*await _do(action, hand))
    return hand


async def _do(action, hand):
    """The pairs that an action gives."""
    ctx = af.current()
    match action:
        case s.Call():
            return await _calls_in_a_row(action, hand)
        case s.Together():
            return await _together(action.branches, hand)
        case s.Map():
            items = [f"{action.name}[{number}]" for number in range(action.items)]
            return await ctx.map(partial(_item, action.body, hand), items, limit=action.limit)
        case s.Child():
            inputs = {"scope": hand.within(action.name).scope, "given": hand.pair}
            child = await ctx.run(flow_of(action.flow), inputs)
            if child.status != "accepted" and not action.caught:
                raise af.ToolError(f"child {action.name} was not accepted")
            return [] if action.caught else [child.outputs[step.id] for step in action.flow.steps]
        case s.Ask():
            try:
                return [await ctx.ask({"name": hand.scope + action.name, "deny": action.denied})]
            except af.Denied:
                return []
        case s.Sleep():
            await ctx.sleep(action.seconds)
            return []
        case s.Draw("now"):
            return [{"noise": ctx.now().isoformat()}]
        case s.Draw("uuid"):
            return [{"noise": ctx.uuid().hex}]
        case s.Draw("random"):
            return [{"noise": ctx.random.random()}]


async def _item(body, hand, item):
    return (await _do_all(body, hand.within(item))).pair


async def _together(branches, hand):
    pairs = [None] * len(branches)

    async def follow(number):
        pairs[number] = (await _do_all(branches[number], hand)).pair

    async with trio.open_nursery() as tasks:
        for number in range(len(branches)):
            tasks.start_soon(follow, number)
    return pairs


async def _calls_in_a_row(call, hand):
    """To ask again for a write that the step gave up on is to ask for that same write."""
    pairs, turn = [], 0
    for _ in range(call.times):
        job = Job(f"{hand.scope}{call.name}#{turn}", call)
        with trio.move_on_after(call.patience or math.inf) as patience:
            pairs.append(await _call(job, hand))
        if patience.cancelled_caught:
            pairs.append({})
        current_world.get().step_waited(job, gave_up=patience.cancelled_caught)
        turn += not (patience.cancelled_caught and call.kind in s.WRITES)
    return pairs


async def _call(job, hand):
    """A call that may be given up on gives nothing, or a retry would rightly diverge."""
    world, call = current_world.get(), job.call
    arguments = {"name": hand.scope + call.name, "gate": call.gate, "cents": call.cents}
    try:
        result = await _result(_tool_for(call)(**arguments, **hand.pair, job=job))
    except _FAILURES as error:
        world.step_saw_error(job, error)
        if not call.caught:
            raise
    else:
        world.step_saw_result(job, result)
    return {} if call.caught or call.patience else result[-1]


async def _result(made):
    if inspect.iscoroutine(made):
        return await made
    async with aclosing(made):
        return [chunk async for chunk in made]


# Tools. Each gives a list of pairs, whole or as a stream.


def _tool_for(call):
    return _tool(call.kind, call.retries, bool(call.inner), call.cents > 0)


@cache
def _tool(kind, retries, nests, paid):
    async def whole(name, gate, cents, value, noise, job):
        arguments = {"name": name, "gate": gate, "cents": cents, "value": value, "noise": noise}
        await current_world.get().receive(job, arguments)
        return await _serve(job, arguments, [])

    async def stream(name, gate, cents, value, noise, job):
        arguments = {"name": name, "gate": gate, "cents": cents, "value": value, "noise": noise}
        await current_world.get().receive(job, arguments)
        early = [{"value": name}] if "after" in (job.call.trouble or "") else []
        for chunk in early:
            yield chunk
        for chunk in (await _serve(job, arguments, early))[len(early) :]:
            yield chunk

    return af.tool(
        name="paid_" * paid + kind + "_retried" * retries + "_outer" * nests,
        effect="write" if kind in s.WRITES else kind.removeprefix("streamed_"),
        idempotent=kind == "idempotent",
        reconcile=_reconcile if kind == "reconciled" else None,
        approval=_needs_approval,
        reserve=_cost if paid else None,
        cost=_real_cost if paid else None,
        unrecorded="job",
        timeout=None if nests else TOOL_TIMEOUT_SECONDS,
        # Each crash can use up a try, and a determinate flow needs two more.
        retry=af.Retry(s.MOST_FAULTS + 2, backoff_seconds=0.02) if retries else None,
    )(stream if "streamed" in kind else whole)


async def _serve(job, arguments, early):
    world, hand = current_world.get(), Hand(f"{job.key}.", arguments["value"], arguments["noise"])
    if job.call.patience and job.call.inner:
        world.may_never_finish.add(call_in_progress().id)
    try:
        # A tool that refuses says that nothing happened, so it does so before it calls others.
        hand = await _do_all(() if job.call.trouble == "refuses" else job.call.inner, hand)
    except* _FAILURES:
        world.may_never_finish.add(call_in_progress().id)
        raise af.ToolError(f"{job.key} failed inside, before its own effect") from None
    pair = hand.plus({"value": job.key, "noise": world.process.now_us()}).pair
    padding = {"padding": pair["value"] * (2500 if job.call.large else 0)}
    result = [*early, padding, {**pair, "cents": real_cents(job.call.cents)}]
    return await world.perform(job, arguments, result, af.current().idempotency_key)


async def _reconcile():
    await trio.sleep(0.02)
    effect = current_world.get().effects.get(call_in_progress().id)
    return af.Happened(effect.result) if effect else af.NotHappened()


def _needs_approval(gate):
    return gate in ("approve", "deny")


def _cost(cents):
    return af.Cost(tokens=10 * cents, usd=Decimal(cents) / 100)


def _real_cost(result):
    return _cost(result[-1]["cents"])

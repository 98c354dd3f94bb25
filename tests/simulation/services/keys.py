"""Runs that race to refund the same few orders: at most one refund stands for each."""

import math
from datetime import timedelta
from functools import partial

from attrs import evolve, frozen

import affidavit as af
from tests.simulation.services.cases import MOMENTS, PERSON, kind_of_writes, together
from tests.simulation.services.flows import MOST_CENTS, Declared, Shape
from tests.simulation.services.tries import Tried

_CENTS = (100,) * 9 + (5, 5, MOST_CENTS + 1)
"""A guard refuses the last."""


@frozen
class Ask:
    order: str
    cents: int
    then: str | None
    """`park`, or `undo`."""


@frozen
class Client:
    at: float
    asks: tuple
    trouble: str | None
    """Of its first try."""
    answer: tuple
    """To its approvals: a delay, and `approve`, `deny` or nothing."""
    undo_answer: str
    raises: bool
    cancel_after: float | None
    at_once: bool
    """It makes its asks side by side."""


@frozen
class Script:
    shape: Shape
    clients: dict
    quota: af.Quota | None
    """It is removed after a while."""


def _order(name):
    return name


def script_of(random):
    orders = random.choice(("A", "A", "AB"))
    has_undo, needs_approval = random.random() < 0.5, random.random() < 0.4
    timeout = random.choice((None, 1)) if needs_approval else None

    def ask():
        then = random.choice((None, None, None, "park") + ("undo", "park", "park") * has_undo)
        return Ask(random.choice(orders), random.choice(_CENTS), then)

    def client():
        verb = random.choice(("approve", "approve", "approve", "deny") + (None,) * bool(timeout))
        asks, at_once = [ask() for _ in range(random.choice((1, 1, 2)))], random.random() < 0.3
        return Client(
            random.choice(MOMENTS[:6]),
            tuple(evolve(each, then=None) if at_once and asks[1:] else each for each in asks),
            random.choice((None, None, None, "refuses", "before", "after")),
            (random.choice((0, 0.3, 1.2)), verb),
            random.choice(("approve", "deny")),
            random.random() < (0.5 if has_undo else 0.1),
            random.uniform(0, 1) if random.random() < 0.2 else None,
            at_once,
        )

    options = ("once_per", _order), ("approval", needs_approval), ("approval_timeout", timeout)
    refund = Declared("refund", "write", options, Declared("recall", "write") if has_undo else None)
    clients = {f"run{number}": client() for number in range(random.randint(2, 4))}
    stop = random.choice((None,) * 7 + ("wait", "wait", "fail"))
    quota = stop and af.Quota("all", calls=random.randint(0, 1), on_exhaustion=stop)
    return Script(Shape(kind_of_writes(random), (refund,)), clients, quota)


class Keys(Tried):
    write_tools = ("refund", "recall")

    def __init__(self, script, world, blocks):
        super().__init__(script, world, blocks)
        self.run_ids = tuple(script.clients)
        [self._refund] = script.shape.tools
        self._needs_approval = dict(self._refund.options)["approval"]
        self._refunds = {}
        """The try that made each, by its result."""
        self._recalls = {}
        """The try that undid each."""
        self._asked_us = {}
        """When each run first came to each of its asks."""
        self._outcomes = {}
        """What each ask last gave, and when."""
        self._reuses = {}

    # The flow

    async def step(self, code):
        client = self.script.clients[code.ctx.run_id]
        asks = [partial(self._ask, code, *each) for each in enumerate(client.asks)]
        for some in [asks] if client.at_once else ([each] for each in asks):
            await code.style.together(some)
        if client.raises:
            raise ValueError("the conversation went wrong")
        return []

    async def _ask(self, code, number, ask):
        ctx = code.ctx
        await code.note(self._begin, (ctx.run_id, number))
        try:
            outcome = "result", await code.use(self._refund, ask.order, ask.cents)
        except af.Denied as denial:
            outcome = denial.by, denial.reason
        except af.ToolError:
            outcome = "error", None
        await code.note(self._end, (ctx.run_id, number), outcome)
        if ask.then == "park":
            await code.do(ctx.sleep_until, ctx.now() + timedelta(seconds=1.2))
        elif ask.then == "undo":
            await code.do(ctx.undo)

    def _begin(self, key):
        self._asked_us.setdefault(key, self.world.now_us())

    def _end(self, key, outcome):
        if self.world.process.alive and not self.world.replaying:
            self._outcomes[key] = outcome, self.world.now_us()

    # The world

    def trouble_of(self, each):
        is_first = each is next(e for e in self.tries if e.run_id == each.run_id)
        return self.script.clients[each.run_id].trouble if is_first else None

    def received(self, each):
        if each.tool == "refund":
            is_approved = self.was_told("approve", self.asked("approval", about=each))
            is_cleared = each.value <= MOST_CENTS and (is_approved or not self._needs_approval)
            self.world.require(is_cleared, "sent without leave", f"{each.run_id}'s refund")

    def take_effect(self, each):
        world, result = self.world, 1000 + len(self._refunds)
        if each.tool == "recall":
            made = self._refunds.get(each.undone_result)
            is_own = made and made.run_id == each.run_id
            world.require(is_own, "wrongly undone", f"{each.run_id} didn't make that refund")
            world.require(each.undone_result not in self._recalls, "write repeated", "a recall")
            self._recalls[each.undone_result] = each
            return 0
        earlier = {r: made.run_id for r, made in self._refunds.items() if made.name == each.name}
        standing = [run_id for result, run_id in earlier.items() if result not in self._recalls]
        detail = f"{each.run_id} refunded {each.name}, as {standing} had"
        world.require(not standing, "key used twice", detail)
        world.did.update(["key taken after an undo"] * bool(earlier))
        self._refunds[result] = each
        return result

    # Clients

    async def attend(self, runtime):
        async def serve(run_id, client):
            await self.at(client.at, self.start, runtime, run_id)
            if client.cancel_after is not None:
                await self.at(client.at + client.cancel_after, self.cancel, runtime, run_id)

        clients = [partial(serve, *each) for each in self.script.clients.items()]
        if quota := self.script.quota:
            await self.world.once("set", partial(runtime.set_quota, quota, by=PERSON))
            remove = partial(runtime.remove_quota, quota.name, by=PERSON)
            clients.append(partial(self.at, 2, self.world.once, "remove", remove, "quota.unknown"))
        await together([partial(self.answer_all, runtime, self._decision), *clients])

    def _decision(self, request):
        client = self.script.clients[request.run_id]
        return (0.3, client.undo_answer) if request.tool == "recall" else client.answer

    async def review(self, runtime):
        await super().review(runtime)
        for run_id in self.run_ids:
            steps = (await runtime.trace(run_id)).steps
            self._reuses[run_id] = [call for step in steps for call in step.calls if call.reused]

    # The oracle

    def may_end_as(self, run):
        if run.status == "cancelled":
            return f"cancel {run.id}" in self.world.deeds
        if run.failure and run.failure.code == "quota.exhausted":
            return self.script.quota is not None and self.script.quota.on_exhaustion == "fail"
        if self.script.clients[run.id].raises:
            return run.status == "failed" and "went wrong" in run.failure.message
        return run.status == "accepted"

    def judge(self, outputs):
        for (run_id, number), (outcome, got_us) in self._outcomes.items():
            ask = self.script.clients[run_id].asks[number]
            self._judge_ask(run_id, ask, *outcome, self._asked_us[run_id, number], got_us)
        for result, made in self._refunds.items():
            self._judge_refund(result, made)
        for request in self.asked("once"):
            self.world.did.add("parked for a key")
            self.require_wake(request, self._last_busy_us(request))

    def _judge_ask(self, run_id, ask, what, detail, asked_us, got_us):
        world = self.world
        standing = {
            result: made
            for result, made in self._refunds.items()
            if made.name == ask.order and made.effect_us <= got_us
            if result not in self._recalls or self._recalls[result].effect_us >= asked_us
        }
        is_guarded = (ask.cents > MOST_CENTS) == (what == "_guard")
        world.require(is_guarded, "sent without leave", f"{ask} gave {what}: guards go first")
        if what == "result":
            made = standing.get(detail)
            is_real = made and made.value == ask.cents
            world.require(is_real, "false reuse", f"{run_id} got {detail} for {ask}")
            if made and made.run_id != run_id:
                world.did.add("result reused")
                is_marked = any(call.result == detail for call in self._reuses[run_id])
                is_marked |= self.runs[run_id].status == "cancelled" and bool(world.power_cuts)
                world.require(is_marked, "false reuse", f"{run_id}'s result isn't marked reused")
        elif what == "once_per":
            world.did.add("key denied")
            others = {made.run_id for made in standing.values() if made.value != ask.cents}
            itself = set() if self.script.clients[run_id].at_once else {run_id}
            others |= self._awaiting_approval(ask.order, asked_us, got_us) - itself
            is_named = any(other in detail for other in others)
            world.require(is_named, "denied a free key", f"{run_id}: {detail}. It isn't {others}")
        elif what == "error":
            refused = self.script.clients[run_id].trouble == "refuses"
            world.require(refused, "false outcome", f"{run_id} got an error that wasn't its own")

    def _awaiting_approval(self, order, first_us, last_us):
        """The runs that may have been, at some time between the two."""
        found = set()
        for (run_id, number), asked_us in self._asked_us.items() if self._needs_approval else ():
            if self.script.clients[run_id].asks[number].order == order and asked_us <= last_us:
                ends = self.world.events("request.answered", "run.sealed", run_id=run_id)
                outcome_us = self._outcomes.get((run_id, number), (None, math.inf))[1]
                is_only = len(self.script.clients[run_id].asks) == 1
                if min(outcome_us, ends[0 if is_only else -1].at_us) + 10**5 >= first_us:
                    found.add(run_id)
        return found

    def _judge_refund(self, result, made):
        world, run = self.world, self.runs[made.run_id]
        reusers = [i for i, calls in self._reuses.items() if result in [c.result for c in calls]]
        reusers = [run_id for run_id in reusers if run_id != made.run_id]
        requests = [e for e in self.asked("undo") if e.run_id == made.run_id]
        requests = [e for e in requests if e.body["call"]["undoes"] == made.call_id]
        world.did.update(["undo of a reused write"] * bool(requests))
        if result in self._recalls:
            asks = self.script.clients[made.run_id].asks
            has_cause = run.status != "accepted" or any(ask.then == "undo" for ask in asks)
            world.require(has_cause, "wrongly undone", f"{made.run_id} was accepted")
            is_cleared = not reusers or self.was_told("approve", requests)
            world.require(
                is_cleared, "wrongly undone", f"{reusers} reused {result}. No one was asked"
            )
        elif self._refund.undo and run.status != "accepted":
            is_left = self.was_told("deny", requests) and run.warnings
            world.require(is_left, "left standing", f"{made.run_id} is {run.status}")

    def _last_busy_us(self, request):
        """After this no other run's write is in flight, unknown or approved and yet to be sent."""
        kinds = ("call.receipt", "call.failed", "call.void", "request.answered", "run.sealed")
        others = (e.at_us for e in self.world.events(*kinds) if e.run_id != request.run_id)
        return max([request.at_us, *others])

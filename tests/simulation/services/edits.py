"""Edited approvals: a payment is only ever sent as the person last approved it."""

import math
from datetime import timedelta

from attrs import frozen

import affidavit as af
from tests.simulation.services.cases import Case, kind_of_writes
from tests.simulation.services.flows import MOST_CENTS, Shape

_ASKED_CENTS = 500


@frozen
class Answer:
    after: float
    """Seconds from when its request opened."""
    cents: int | None
    """The edit, if there is one."""
    denied: bool = False
    after_a_misfit: bool = False
    """The person first tries an edit of the wrong type."""


@frozen
class Script:
    shape: Shape
    answers: tuple
    """The guard refuses the edits of all but the last."""
    parks_again: bool


def script_of(random):
    def answer(cents, denied=False):
        return Answer(random.choice((0, 0.3, 1.2)), cents, denied, random.random() < 0.2)

    barred = [answer(MOST_CENTS + 1 + number) for number in range(random.choice((0, 0, 1, 1, 2)))]
    last = answer(*random.choice(((200,), (200,), (900,), (900,), (None,), (None, True))))
    timeout = random.choice((None, None, 2))
    shape = Shape(kind_of_writes(random), ("write", "pay"), approval_timeout=timeout)
    return Script(shape, (*barred, last), random.random() < 0.5)


class Edits(Case):
    async def step(self, code):
        try:
            outcome = await code.call("pay", "payment", _ASKED_CENTS)
        except af.Denied as denial:
            outcome = denial.by
        await code.call("write", f"after {outcome}")
        if self.script.parks_again:
            await code.do(code.ctx.sleep_until, code.ctx.now() + timedelta(seconds=1))
        return [outcome]

    async def attend(self, runtime):
        await self.start(runtime, "run")
        for number, answer in enumerate(self.script.answers):
            if request := await self.request("run", "pay", number):
                await self._decide(runtime, number, answer, request)

    async def _decide(self, runtime, number, answer, request):
        await self.world.sleep_until(request.at_us + round(answer.after * 10**6))
        if answer.after_a_misfit:
            misfit = {"arguments": {"value": "a lot"}, "refusals": ["answer.invalid"]}
            deed = await self.answer(f"misfit {number}", request, runtime.approve, **misfit)
            self.world.require(deed.refusal, "not the edit", "an edit of the wrong type was taken")
        edit = {} if answer.cents is None else {"arguments": {"value": answer.cents}}
        method = runtime.deny if answer.denied else runtime.approve
        await self.answer(f"answer {number}", request, method, **edit)

    def judge(self, outputs):
        world, [outcome] = self.world, outputs["run"]["only"]
        expected = self._expected()
        sent = {send.value for send in world.sends if send.name == "run payment"}
        allowed = {expected} if isinstance(expected, int) else set()
        detail = f"it should end with {expected!r}, but {sent} was sent and it got {outcome!r}"
        world.require((sent, outcome) == (allowed, expected), "not the edit", detail)

    def _expected(self):
        world, timeout = self.world, self.script.shape.approval_timeout
        requests = world.requests("run", "pay")
        deadline_us = requests[0].at_us + (math.inf if timeout is None else timeout * 10**6)
        for number, (answer, request) in enumerate(
            zip(self.script.answers, requests, strict=False)
        ):
            deed = world.deeds[f"answer {number}"]
            if not self.answered_us(deed, request, deadline_us):
                world.require(deed.ended_us >= deadline_us, "answer refused", str(deed))
                world.did.add("edit expired")
                return "approval_timeout"
            if (cents := answer.cents or _ASKED_CENTS) <= MOST_CENTS:
                world.did.update(["edit sent"] * bool(answer.cents))
                return "person" if answer.denied else cents
            world.did.add("edit refused by a guard")
        return "another request"

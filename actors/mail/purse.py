"""An experiment's budget, which the calls of all its samples draw on."""

import math
from decimal import Decimal

from affidavit.actors.mail import loop
from affidavit.contracts.budgets import Budget, Cost
from affidavit.contracts.experiments.report import Usage
from affidavit.contracts.refusals import Refusal

DIMENSIONS = ("calls", "tokens", "usd")


class Purse:
    """Like a semaphore, it is shared by the tasks of one loop, and only ever says yes or no.

    Once it has said no it always does, so that no cheap call goes ahead of one that didn't fit.
    """

    def __init__(self, budget: Budget, spent: Usage) -> None:
        self._budget = budget
        self._deadline = loop.now() + (math.inf if budget.seconds is None else budget.seconds)
        self._spent = spent
        self._held: list[Usage] = []
        self._closed = False
        self._changed: loop.Event | None = None
        self.refusal: Refusal | None = None
        """Why a call can't be held to the budget at all."""

    @property
    def is_empty(self) -> bool:
        return self._closed or loop.now() >= self._deadline

    def close(self) -> None:
        self._closed = True
        self._wake()

    async def reserve(self, tool: str, cost: Cost, *, is_paid: bool, may_wait: bool) -> bool:
        """If it would fit once other calls have settled, this waits for them."""
        for name in ("tokens", "usd") if is_paid else ():
            if getattr(self._budget, name) is not None and getattr(cost, name) is None:
                self.refusal = self.refusal or unreserved(tool, name)
                self.close()
        need = _usage(cost)
        while not (self.is_empty or self._fits(need, *self._held)):
            if not (may_wait and self._fits(need)):
                self.close()
                break
            if self._changed is None:
                self._changed = loop.new_event()
            await self._changed.wait()
        if self.is_empty:
            return False
        self._held.append(need)
        return True

    def settle(self, reserved: Cost, cost: Cost | None) -> None:
        """`cost` is `None` for a call that wasn't sent."""
        self._held.remove(_usage(reserved))
        if cost is not None:
            self._spent += _usage(cost)
        self._wake()

    def _fits(self, *needs: Usage) -> bool:
        total = sum(needs, self._spent)
        limits = ((getattr(self._budget, name), getattr(total, name)) for name in DIMENSIONS)
        return all(limit is None or used <= limit for limit, used in limits)

    def _wake(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None


def unreserved(tool: str, dimension: str) -> Refusal:
    return Refusal(
        "budget.unreserved",
        f"The experiment has a {dimension} budget, but a call to {tool!r} doesn't say how much of "
        "that it may cost. Give the tool a reserve, or its client the model's price and a limit on "
        "output tokens. Or bound the experiment by calls.",
    )


def _usage(cost: Cost) -> Usage:
    return Usage(calls=1, tokens=cost.tokens or 0, usd=cost.usd or Decimal(0))

"""The cancel scope that enforces a deadline on users' code, and cancellations that are put off."""

import asyncio
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import anyio

from affidavit.actors.mail import loop

_NO_SCOPE = nullcontext()


class Canceller:
    """A deadline and a switch, from which a cancel scope is made for each piece of work.

    This is how a `seconds` budget is enforced. The planner gives a step the nearest deadline of all
    the budgets around it, and `Containment.run` runs the step's code in `scope()`. Each of the
    step's calls has a canceller of its own with the same deadline. Unlike a bare scope, a canceller
    can be cancelled before the work starts, and lasts through several pieces of it.
    """

    __slots__ = (
        "_latest", "_scope", "_stop", "cancelled", "deadline", "extended", "on_cancel", "outcome",
    )  # fmt: skip

    def __init__(self, deadline: float = math.inf) -> None:
        self.deadline = deadline
        self.extended = 0.0
        """How many seconds `extend` has added."""
        self.cancelled = False
        self.outcome: Future[Any] | None = None
        """That of work in a thread, an asyncio task or a worker, for as long as it runs."""
        self.on_cancel: Callable[[], None] | None = None
        """Called by `cancel`, to wake code that has shielded itself from the scope."""
        self._latest = math.inf
        self._stop: Callable[[], None] | None = None
        self._scope: loop.CancelScope | None = None

    def track(self, outcome: "Future[Any]") -> None:
        """Keep `outcome` until it is done, after which an error in it would keep users' objects."""

        def forget(done: object) -> None:
            if self.outcome is done:
                self.outcome = None

        self.outcome = outcome
        outcome.add_done_callback(forget)

    def extend(self, seconds: float) -> None:
        if not self.expired:
            self.deadline = min(self.deadline + seconds, self._latest)
            self.extended += seconds
            if self._scope is not None:
                self._scope.deadline = self.deadline

    @contextmanager
    def within(self, seconds: float, *, is_firm: bool = False) -> Iterator[None]:
        """Brings the deadline forward for the length of a block. `extend` can't move a firm one."""
        unextended, end = self.deadline - self.extended, loop.now() + seconds
        self.deadline, self._latest = min(self.deadline, end), end if is_firm else math.inf
        try:
            yield
        finally:
            self.deadline, self._latest = unextended + self.extended, math.inf

    def cancel(self) -> None:
        self.cancelled = True
        if self._stop is not None:
            self._stop()
        if self.on_cancel is not None:
            self.on_cancel()

    @property
    def expired(self) -> bool:
        return self.deadline != math.inf and loop.now() >= self.deadline

    def scope(self) -> loop.CancelScope:
        """A cancel scope for the next piece of work. One is in use at a time."""
        scope = self._scope = loop.cancel_scope(self.deadline)
        self._stop = scope.cancel
        if self.cancelled:
            scope.cancel()
        return scope

    def scope_or(self, stop: Callable[[], None]) -> AbstractContextManager[object]:
        """As `scope`. With no deadline it saves making one, and `cancel` calls `stop` instead."""
        if self.cancelled or self.deadline != math.inf:
            return self.scope()
        self._stop = stop
        return _NO_SCOPE


class Unwound(asyncio.CancelledError):
    """Raised in a thread or a leftover task that was waiting in a call when its pass ended."""


def cancel_again(cancellation: BaseException) -> None:
    """Raise a caught cancellation again at the next `await`, unless its timeout is left first.

    Trio's scopes and anyio's do that by themselves. `asyncio` cancels only once.
    """
    task = None if loop.on_trio() else asyncio.current_task()
    if task is None:
        return
    requests = task.cancelling()

    def cancel() -> None:
        if not task.done() and task.cancelling() >= requests > 0:
            task.uncancel()
            task.cancel(*cancellation.args[:1])

    task.get_loop().call_soon(cancel)


async def raise_if_cancelled() -> None:
    """Raises a cancellation that was put off. With none, it lets no other task run."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    if not loop.on_trio() and (task := asyncio.current_task()) and task.cancelling():
        await asyncio.sleep(0)

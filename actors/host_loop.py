"""The event loop that a runtime lives on, and the refusals for callers who are elsewhere."""

import asyncio
import os
from collections.abc import Callable

from affidavit.actors.mail.loop import backend
from affidavit.contracts.refusals import Refusal


class HostLoop:
    """The loop that is running where this is made.

    Channels and replies wake only tasks of that loop, so a caller on any other would wait for ever.
    """

    def __init__(self) -> None:
        self.backend = backend()
        self._running: Callable[[], object] = asyncio.get_running_loop
        if self.backend == "trio":
            import trio

            self._running = trio.lowlevel.current_trio_token
        self._loop = self._running()
        self._process = os.getpid()

    def is_current(self) -> bool:
        try:
            return self._running() is self._loop
        except RuntimeError:
            return False

    def is_in_this_process(self) -> bool:
        return os.getpid() == self._process

    def check_process(self) -> None:
        if not self.is_in_this_process():
            raise Refusal(
                "runtime.closed",
                "This runtime was opened before the process forked, and its event loop was left "
                "behind. Open one in each worker, after the fork.",
            )

    def check_awaiting(self) -> None:
        """Refuse a caller whom this loop could never wake."""
        self.check_process()
        if self.is_current():
            return
        if isinstance(self._loop, asyncio.AbstractEventLoop) and self._loop.is_closed():
            raise Refusal(
                "runtime.closed",
                "The event loop that this runtime was opened on has closed. Open another on this "
                "loop, or use `af.open_sync_runtime`, which keeps a loop of its own.",
            )
        raise Refusal(
            "call.on_loop",
            f"This runtime was opened on another event loop ({self.backend}), and can be awaited "
            "only there. Open one on this loop too, which can have the same store, or share an "
            "`af.open_sync_runtime` between threads. In a step, use `ctx.run` for a child flow.",
        )

    def check_blocking(self) -> None:
        """Refuse a caller whom this loop could never answer while they block."""
        self.check_process()
        if self.is_current():
            raise Refusal(
                "call.on_loop",
                "A blocking call from an async step or tool would stop the runtime that it waits "
                "for. Use `ctx.run` for a child flow, or make the step a plain `def`.",
            )

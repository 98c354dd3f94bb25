"""Notices runs that are kept waiting by the store, so that the time counts against nothing."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from affidavit.actors.mail.channels import Reply
from affidavit.contracts.names import RunKey

TICK_SECONDS = 0.1


class Stalls:
    """Time is given back tick by tick, so code that blocks the loop can't pass for the store."""

    def __init__(self) -> None:
        self._waits: list[tuple[RunKey, Reply[Any]]] = []
        self._watching = False

    def note(self, key: RunKey, reply: Reply[Any]) -> None:
        self._waits.append((key, reply))

    def needs_watching(self) -> bool:
        """If so, the caller starts `watch`."""
        needed = bool(self._waits) and not self._watching
        self._watching |= needed
        return needed

    async def watch(self, tell: Callable[[tuple[RunKey, ...], float], Awaitable[None]]) -> None:
        while waits := [wait for wait in self._waits if not wait[1].answered]:
            self._waits = list(waits)
            await anyio.sleep(TICK_SECONDS)
            if stalled := {key: None for key, reply in waits if not reply.answered}:
                await tell(tuple(stalled), TICK_SECONDS)
        self._waits, self._watching = [], False

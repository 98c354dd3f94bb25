"""What the planner has decided in one turn and has yet to send."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from affidavit.actors.instruments import Instruments
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.contracts.names import RunKey
from affidavit.contracts.record.events import Event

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


class Outbox:
    """The planner's rules never await, so nothing can come between a check and its event."""

    def __init__(self, inboxes: m.Inboxes, instruments: Instruments) -> None:
        self.instruments = instruments
        self.stalls = Stalls()
        self._inboxes = inboxes
        self.recorder: list[m.Recordable] = []
        self.executors: list[m.ToExecutors] = []
        self.verifier: list[m.ToVerifier] = []

    def happened(self, tenant: str, run_id: str, event: Event, at_us: int) -> None:
        self.recorder.append(m.Happened(tenant, run_id, event, at_us))
        self.instruments.happened(tenant, run_id, event, at_us)

    async def flush(self) -> None:
        if self.recorder:
            await self._inboxes.recorder.send(m.Batch(tuple(self.recorder)))
            self.recorder.clear()
        for order in self.executors:
            await self._inboxes.executors.send(order)
        self.executors.clear()
        for request in self.verifier:
            await self._inboxes.verifier.send(request)
        self.verifier.clear()

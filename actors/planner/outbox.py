"""What the planner has decided in one turn and has yet to send."""

from affidavit.actors.instruments import Instruments
from affidavit.actors.mail import messages as m
from affidavit.actors.planner.stalls import Stalls
from affidavit.contracts.record.events import Event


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

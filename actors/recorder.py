"""The recorder: numbers each run's events, links their causes, chains them, and finalizes."""

from attrs import define, evolve, field

from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.contracts.names import ROOT
from affidavit.contracts.record.causality import Causality
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.entries import next_entry


@define
class _Chain:
    head: Entry | None = None
    causality: Causality = field(factory=Causality)


class Recorder:
    def __init__(self, inboxes: m.Inboxes) -> None:
        self._inboxes = inboxes
        self._chains: dict[str, _Chain] = {}

    async def serve(self) -> None:
        async for batches in self._inboxes.recorder:
            for batch in batches:
                await self._record(batch)

    async def _record(self, batch: m.Batch) -> None:
        entries, acks, loads, finalized = [], [], [], []
        for item in batch.items:
            match item:
                case m.Happened():
                    entries.append(self._append(item))
                case sm.Ack():
                    acks.append(item)
                case m.Continue():
                    chain = self._chains[item.head.run_id] = _Chain(item.head)
                    for event, _ in item.events:
                        chain.causality.note(event)
                case m.Forget():
                    self._chains.pop(item.run_id, None)
                case sm.Load():
                    loads.append(item)
                case m.Arbitrate():
                    finalized.append(self._finalize(item))
        if entries or acks:
            await self._inboxes.store.send(sm.Commit(tuple(entries), tuple(acks)))
        # Passing these on from here means that they see every event that came before them.
        for load in loads:
            await self._inboxes.store.send(load)
        for message in finalized:
            await self._inboxes.verifier.send(message)

    def _append(self, happened: m.Happened) -> Entry:
        chain = self._chains.get(happened.run_id)
        if chain is None:
            chain = self._chains[happened.run_id] = _Chain()
        causes = chain.causality.note(happened.event)
        chain.head = next_entry(
            chain.head, happened.tenant, happened.run_id, happened.event, happened.at_us, causes
        )
        return chain.head

    def _finalize(self, message: m.Arbitrate) -> m.Arbitrate:
        if message.flow != ROOT:
            return message
        return evolve(message, problems=self._chains[message.record.run_id].causality.problems())

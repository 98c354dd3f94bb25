"""The recorder: numbers each run's events, links their causes, chains them, and finalizes."""

from collections import defaultdict

from attrs import define, evolve, field

from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.contracts.names import ROOT, RunKey
from affidavit.contracts.payloads import Payload, Ref, refs_in
from affidavit.contracts.record.causality import Causality
from affidavit.contracts.record.chain import Entry, next_entry


@define
class _Chain:
    seq: int = 0
    hash: str = ""
    """Of the last entry, whose body is not worth keeping."""
    causality: Causality = field(factory=Causality)
    offered: dict[Ref, Payload] = field(factory=dict)

    def append(self, new: m.NewEvent) -> Entry:
        (tenant, run_id), causes = new.key, self.causality.note(new.event)
        entry = next_entry(self, tenant, run_id, new.event, new.at_us, causes)
        self.seq, self.hash = entry.seq, entry.hash
        return entry

    def take_named_by(self, entry: Entry) -> list[tuple[str, Payload]]:
        """The offered payloads that `entry` is the first to name.

        They are committed with it, so the store never holds one that an erasure could take for a
        leftover.
        """
        offered = self.offered
        named = [(entry.tenant, offered.pop(ref)) for ref in refs_in(entry.body) if ref in offered]
        if not offered:
            offered.clear()  # This frees its table, which `pop` doesn't.
        return named


class Recorder:
    """Turns each `Batch` from the planner into one `Commit` for the store actor."""

    def __init__(self, inboxes: m.Inboxes) -> None:
        self._inboxes = inboxes
        self._chains: defaultdict[RunKey, _Chain] = defaultdict(_Chain)

    async def serve(self) -> None:
        async for batches in self._inboxes.recorder:
            for batch in batches:
                await self._record(batch)

    async def _record(self, batch: m.Batch) -> None:
        """Number and chain the events, and send them as one commit with their payloads and acks."""
        entries, acks, finalized = [], [], []
        payloads: list[tuple[str, Payload]] = []
        requests: list[sm.ToStore] = []
        for item in batch.items:
            match item:
                case m.NewEvent():
                    chain = self._chains[item.key]
                    entries.append(entry := chain.append(item))
                    if chain.offered:
                        payloads += chain.take_named_by(entry)
                case m.OfferPayloads():
                    offered = self._chains[item.key].offered
                    for payload in item.payloads:
                        offered[payload.ref] = payload
                case sm.Ack():
                    acks.append(item)
                case m.ResumeChain():
                    head = item.head
                    chain = self._chains[head.tenant, head.run_id] = _Chain(head.seq, head.hash)
                    for event, _ in item.events:
                        chain.causality.note(event)
                case m.CloseChain():
                    self._chains.pop(item.key, None)
                case sm.ClaimNew():
                    await self._inboxes.store.send(item)
                case m.Arbitrate():
                    finalized.append(self._finalize(item))
                case _:
                    requests.append(item)
        if entries or acks:
            await self._inboxes.store.send(sm.Commit(tuple(entries), tuple(acks), tuple(payloads)))
        # Passing these on from here means that they see every event that came before them.
        for request in requests:
            await self._inboxes.store.send(request)
        for message in finalized:
            await self._inboxes.verifier.send(message)

    def _finalize(self, message: m.Arbitrate) -> m.Arbitrate:
        """Add what is wrong with a root flow's causal trace, if anything, for the verifier."""
        if message.flow != ROOT:
            return message
        problems = self._chains[message.record.key].causality.problems()
        return evolve(message, problems=problems) if problems else message

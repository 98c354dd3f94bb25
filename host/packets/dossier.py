"""A run with its replays and judgments, read from their entries."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Self

from attrs import frozen

from affidavit.contracts.payloads import Ref, refs_in
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.entries import fold_run, read_events
from affidavit.contracts.record.events import Event
from affidavit.contracts.record.state import Record
from affidavit.contracts.values.annotations.converter import structure
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Mode

LINKED_MODES = (Mode.REPLAY, Mode.JUDGMENT)


@frozen
class Chain:
    entries: tuple[Entry, ...]
    events: tuple[tuple[Event, int], ...]
    record: Record

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> Self:
        """Refuses entries that are not one whole chain of events that could have happened."""
        whole = tuple(entries)
        events = read_events(whole)
        return cls(whole, events, fold_run(whole[0].tenant, whole[0].run_id, events).freeze())


def chains_of(entries: Sequence[Entry]) -> tuple[Chain, ...]:
    return tuple(Chain.of(run) for _, run in groupby(entries, lambda e: (e.tenant, e.run_id)))


def refs_of(chains: Iterable[Chain]) -> list[Ref]:
    return sorted({ref for c in chains for entry in c.entries for ref in refs_in(entry.body)})


@frozen
class Dossier:
    chains: tuple[Chain, ...]
    """The run's, then those of its linked records, oldest first."""
    payloads: Mapping[Ref, bytes]

    @property
    def run(self) -> Record:
        return self.chains[0].record

    def linked(self, mode: Mode) -> list[Record]:
        return [chain.record for chain in self.chains[1:] if chain.record.started.mode is mode]

    def plan(self, ref: Ref) -> Plan | None:
        """`None` once it has been erased."""
        data = self.payloads.get(ref)
        plan: Plan | None = None if data is None else structure(loads(data), Plan)
        return plan

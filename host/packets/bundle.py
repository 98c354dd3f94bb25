"""What a packet holds: a run with its replays and judgments, and the payloads that may be shown."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Self

from attrs import fields, frozen, has

from affidavit.contracts.payloads import Ref, refs_in
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry, fold_run, read_events
from affidavit.contracts.record.events import Event
from affidavit.contracts.record.state import Record
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Mode, RequestKind, Visibility

PACKED_MODES = (Mode.REPLAY, Mode.JUDGMENT)


@frozen
class Chain:
    """One record's entries, with the events that they spell and the state that those fold to."""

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
class RunBundle:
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


def visible_refs(chain: Chain) -> set[Ref]:
    """The payloads that at least one input, step or request open to operators refers to."""
    places = _VisibleTexts(chain.record)
    return {
        ref
        for entry, (event, _) in zip(chain.entries, chain.events, strict=True)
        if (refs := refs_in(entry.body))
        for ref in set(places.open_text(event, shown=True)).intersection(refs)
    }


class _VisibleTexts:
    """Finds the texts in an event that an operator may see.

    It goes by an event's fields and not its kind, so a new kind is as hidden as its step.
    """

    def __init__(self, record: Record) -> None:
        self._record = record
        self._steps = {state.request.id: state.request.step for state in record.requests}
        self._steps |= {call_id: state.call.step for call_id, state in record.calls.items()}

    def open_text(self, part: object, *, shown: bool) -> Iterator[str]:
        match part:
            case str() if shown:
                yield part
            case tuple():
                for item in part:
                    yield from self.open_text(item, shown=shown)
            case e.CallInherited():
                return  # Its visibility is in the record of the run that was forked.
            case e.Admission():
                yield part.plan
            case e.RequestOpened(request_kind=RequestKind.QUESTION, call=e.Call() as call):
                yield call.arguments
        if has(kind := type(part)):
            shown = self._is_shown(part, shown)
            for field in fields(kind):
                yield from self.open_text(getattr(part, field.name), shown=shown)

    def _is_shown(self, part: object, inherited: bool) -> bool:
        if (own := getattr(part, "visibility", None)) is not None:
            return bool(own == Visibility.OPERATOR)
        path = getattr(getattr(part, "call", part), "step", None)
        path = path or self._steps.get(getattr(part, "id", ""))
        if not path:
            return inherited
        step = self._record.steps.get(path)
        return step is not None and step.started.visibility == Visibility.OPERATOR

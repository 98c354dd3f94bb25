"""What a run's upgrades leave in its state, besides the plan that it now has."""

from collections.abc import Mapping
from types import MappingProxyType

from attrs import evolve, frozen

from affidavit.contracts.record.events import Admission, CallsMatched, FlowUpgraded


@frozen
class Upgrades:
    events: tuple[FlowUpgraded, ...] = ()
    replaced: tuple[Admission, ...] = ()
    """What each of those flows had before."""
    times_us: tuple[int, ...] = ()
    at: int = 0
    """The sequence number of the latest."""
    pairs: Mapping[str, str] = MappingProxyType({})
    """For each model call that has changed, the id of the recorded call whose reply it takes."""

    def with_event(self, event: FlowUpgraded, had: Admission, seq: int, at_us: int) -> "Upgrades":
        events, replaced = (*self.events, event), (*self.replaced, had)
        return Upgrades(events, replaced, (*self.times_us, at_us), seq, self.pairs)

    def with_pairs(self, event: CallsMatched) -> "Upgrades":
        return evolve(self, pairs=MappingProxyType({**self.pairs, **dict(event.pairs)}))

    def of(self, flow: str) -> list[FlowUpgraded]:
        return [event for event in self.events if event.flow == flow]


NO_UPGRADES = Upgrades()

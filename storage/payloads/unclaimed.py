"""Payloads that were handed to the store, and whose events are still on their way.

To an erasure they look like leftovers, and some are, such as the inputs of a run that was refused.
So it removes them from the disk all the same, and they wait here in case their event does come.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from attrs import define

from affidavit.contracts.payloads import Payload, Ref, refs_in
from affidavit.contracts.record.chain import Entry

Name: TypeAlias = tuple[str, Ref]

_REMEMBERED = 1 << 17
"""Far more than can be in flight. The oldest are leftovers."""


@define
class _Wait:
    events: int = 0
    claimed_by: frozenset[str] = frozenset()
    """A run that refers to a payload twice must not use up the turn of another."""
    rescued: bytes | None = None


class Unclaimed:
    def __init__(self) -> None:
        self._waits: OrderedDict[Name, _Wait] = OrderedDict()

    def expect(self, tenant: str, ref: Ref) -> None:
        """The caller stores the bytes."""
        name = tenant, ref
        if (wait := self._waits.get(name)) is None:
            wait = self._waits[name] = _Wait()
            if len(self._waits) > _REMEMBERED:
                self._waits.popitem(last=False)
        else:
            self._waits.move_to_end(name)
        wait.events += 1
        wait.rescued = None

    def claim(self, entry: Entry) -> Iterator[Payload]:
        """The payloads that must be stored again with this entry."""
        for ref in refs_in(entry.body) if self._waits else ():
            if (wait := self._waits.get((entry.tenant, ref))) is None:
                continue
            if wait.rescued is not None:
                yield Payload(ref, wait.rescued)
                wait.rescued = None
            if entry.run_id in wait.claimed_by:
                continue
            wait.events -= 1
            if wait.events:
                # A payload that all runs use, and some twice, would otherwise gather every id.
                others = wait.claimed_by if len(wait.claimed_by) < 64 else frozenset()
                wait.claimed_by = others | {entry.run_id}
            else:
                del self._waits[entry.tenant, ref]

    def refs(self, tenant: str) -> list[Ref]:
        return [ref for owner, ref in self._waits if owner == tenant]

    def rescue(self, tenant: str, erased: Mapping[Ref, bytes]) -> None:
        for ref, data in erased.items():
            self._waits[tenant, ref].rescued = data

    def rescued(self, tenant: str, ref: Ref) -> bytes | None:
        wait = self._waits.get((tenant, ref))
        return wait.rescued if wait else None

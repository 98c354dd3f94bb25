"""How far the notices of a store's events have been delivered.

The events are their own outbox, so a run pays nothing for it. Only a position is kept for each
tenant, with the notices before it that have failed.
"""

from collections.abc import Collection
from typing import TypeAlias

from attrs import Factory, define, frozen

from affidavit.contracts.record import events as e

Tenants: TypeAlias = tuple[str, ...] | None
"""`None` stands for all."""

NOTICE_KINDS = {
    e.RequestOpened.kind: "request.opened",
    e.RequestAnswered.kind: "request.closed",
    e.RequestWithdrawn.kind: "request.closed",
    e.RunSealed.kind: "run.sealed",
}
"""The kind of notice that each kind of event may give."""
MOST_NEW = 64
MOST_RETRIES = 8
"""In one batch. Each may take long to fail again, while new notices wait."""
_LONGEST_RETRY_US = 3600 * 10**6
_OTHERS = ""


@frozen
class Owed:
    """An event whose notice is yet to be delivered."""

    position: int
    tenant: str
    run_id: str
    seq: int
    failures: int = 0
    retry_us: int = 0


@frozen
class OwedBatch:
    owed: tuple[Owed, ...] = ()
    retry_us: int | None = None
    """When the first of those that have failed is to be tried again."""


@frozen
class Backlog:
    """The events of one tenant that may yet give a notice."""

    after: int = 2**63 - 1
    """All that are past this position."""
    failed: tuple[int, ...] = ()
    """And those at these positions."""


@define
class NoticeProgress:
    positions: dict[str, int] = Factory(dict)
    """By tenant, and under `""` for all others, the last position that has been tried."""
    failed: dict[int, Owed] = Factory(dict)

    def begin(self, tenants: Tenants, end: int) -> bool:
        """Start at `end` for those that no host has notified for. False if there are none."""
        new = [t for t in ((_OTHERS,) if tenants is None else tenants) if t not in self.positions]
        self.positions |= dict.fromkeys(new, self.positions.get(_OTHERS, end))
        return bool(new)

    def of(self, tenants: Tenants) -> dict[str, int]:
        return {t: at for t, at in self.positions.items() if tenants is None or t in tenants}

    def backlog(self, tenant: str) -> Backlog:
        after = self.positions.get(tenant, self.positions.get(_OTHERS))
        failed = tuple(owed.position for owed in self.failed.values() if owed.tenant == tenant)
        return Backlog() if after is None else Backlog(after, failed)

    def advance(self, tenants: Tenants, position: int) -> None:
        self.positions |= {t: max(at, position) for t, at in self.of(tenants).items()}

    def settle(self, tenants: Tenants, owed: Owed, failed_us: int | None) -> None:
        if not owed.failures:
            self.advance(tenants, owed.position)
        if failed_us is None:
            self.failed.pop(owed.position, None)
            return
        retry_us = failed_us + min(10**6 << min(owed.failures, 12), _LONGEST_RETRY_US)
        self.failed[owed.position] = Owed(
            owed.position, owed.tenant, owed.run_id, owed.seq, owed.failures + 1, retry_us
        )

    def batch(self, tenants: Tenants, new: Collection[Owed], now_us: int) -> OwedBatch:
        def retry_us(owed: Owed) -> int:
            # Any later, and the clock has gone back since it failed.
            return owed.retry_us if owed.retry_us <= now_us + _LONGEST_RETRY_US else now_us

        ours = (o for o in self.failed.values() if tenants is None or o.tenant in tenants)
        failed = sorted(ours, key=retry_us)[:MOST_RETRIES]
        again = [owed for owed in failed if retry_us(owed) <= now_us]
        return OwedBatch((*again, *new), retry_us(failed[0]) if failed else None)

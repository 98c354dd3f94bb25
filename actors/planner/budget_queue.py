"""The calls that would fit their budget if open reservations settled for less."""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from attrs import frozen

from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import enclosing_calls
from affidavit.contracts.record.ledger import Account, Amounts, Shortfall

T = TypeVar("T")


@frozen
class _Waiter(Generic[T]):
    proposal: T
    account: Account
    need: Amounts
    enclosing: list[str]


class _Line(Generic[T]):
    """Calls that are short of the same thing, by their numbers."""

    def __init__(self) -> None:
        self.waiters: OrderedDict[int, _Waiter[T]] = OrderedDict()
        self.by_need: list[tuple[int, int]] = []

    def oldest(self) -> int:
        return next(iter(self.waiters))

    def smallest(self) -> int:
        while self.by_need[0][1] not in self.waiters:
            heapq.heappop(self.by_need)
        return self.by_need[0][1]


class BudgetQueue(Generic[T]):
    """Finds the next call to decide without looking at all that wait."""

    def __init__(self) -> None:
        self._lines: dict[tuple[Shortfall, bool], _Line[T]] = {}
        self._numbers = itertools.count()
        self._holders: set[str] = set()
        self._stuck: set[str] = set()
        self._waiting_inside = Counter[str]()

    @property
    def has_stuck_reservations(self) -> bool:
        return bool(self._stuck)

    def reserve(self, call: str) -> None:
        self._holders.add(call)

    def release(self, call: str) -> bool:
        """Says whether the call had a reservation."""
        held = call in self._holders or call in self._stuck
        self._holders.discard(call)
        self._stuck.discard(call)
        return held

    def mark_stuck(self, path: str) -> None:
        """The calls that enclose `path` won't settle in this pass."""
        stuck = self._holders.intersection(enclosing_calls(path))
        self._holders -= stuck
        self._stuck |= stuck

    def can_settle(self, call: e.Call) -> bool:
        """Whether some open reservation is of a call that isn't itself waiting."""
        return self._can_settle(enclosing_calls(call.path))

    def add(
        self, proposal: T, call: e.Call, account: Account, need: Amounts, shortfall: Shortfall
    ) -> None:
        waiter = _Waiter(proposal, account, need, enclosing_calls(call.path))
        line = self._lines.setdefault((shortfall, bool(waiter.enclosing)), _Line())
        number = next(self._numbers)
        line.waiters[number] = waiter
        heapq.heappush(line.by_need, (need[shortfall.dimension], number))
        self._waiting_inside.update(waiter.enclosing)

    def take_next(self) -> T | None:
        """A call that now fits or never will, or else one that has nothing left to wait for."""
        for key, number in self._candidates():
            waiter = self._lines[key].waiters[number]
            shortfall = waiter.account.shortfall(waiter.need)
            if shortfall != key[0]:
                return self._remove(key, number)
        for key, number in self._candidates():
            if not self._can_settle(self._lines[key].waiters[number].enclosing):
                return self._remove(key, number)
        return None

    def keep_only(self, wanted: Callable[[T], bool]) -> None:
        for key, line in list(self._lines.items()):
            for number, waiter in list(line.waiters.items()):
                if not wanted(waiter.proposal):
                    self._remove(key, number)

    def _candidates(self) -> Iterator[tuple[tuple[Shortfall, bool], int]]:
        """The oldest go first. If the smallest of a line doesn't fit, none of it does."""
        yield from sorted(
            ((key, line.oldest()) for key, line in self._lines.items()), key=lambda pair: pair[1]
        )
        yield from [(key, line.smallest()) for key, line in self._lines.items()]

    def _can_settle(self, enclosing: list[str]) -> bool:
        if not enclosing:
            return bool(self._holders)
        return any(not (self._waiting_inside[call] or call in enclosing) for call in self._holders)

    def _remove(self, key: tuple[Shortfall, bool], number: int) -> T:
        line = self._lines[key]
        waiter = line.waiters.pop(number)
        if not line.waiters:
            del self._lines[key]
        self._waiting_inside.subtract(waiter.enclosing)
        return waiter.proposal

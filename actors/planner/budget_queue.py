"""Calls that wait for room in a budget, which reservations of calls in flight have taken up."""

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


class _Group(Generic[T]):
    """Waiting calls that are short of the same thing in the same budget, oldest first."""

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
        self._groups: dict[tuple[Shortfall, bool], _Group[T]] = {}
        self._numbers = itertools.count()
        self._reserving: set[str] = set()
        self._stuck: set[str] = set()
        self._waiting_inside = Counter[str]()

    @property
    def has_stuck_reservations(self) -> bool:
        return bool(self._stuck)

    def reserve(self, call: str) -> None:
        self._reserving.add(call)

    def release(self, call: str) -> bool:
        """Says whether the call had a reservation."""
        held = call in self._reserving or call in self._stuck
        self._reserving.discard(call)
        self._stuck.discard(call)
        return held

    def mark_stuck(self, path: str) -> None:
        """The tools that enclose `path` wait for a person, so their reservations stay open."""
        stuck = self._reserving.intersection(enclosing_calls(path))
        self._reserving -= stuck
        self._stuck |= stuck

    def can_settle(self, call: e.Call) -> bool:
        """Whether some open reservation is of a call that isn't itself waiting."""
        return self._can_settle(enclosing_calls(call.path))

    def add(
        self, proposal: T, call: e.Call, account: Account, need: Amounts, shortfall: Shortfall
    ) -> None:
        waiter = _Waiter(proposal, account, need, enclosing_calls(call.path))
        group = self._groups.setdefault((shortfall, bool(waiter.enclosing)), _Group())
        number = next(self._numbers)
        group.waiters[number] = waiter
        heapq.heappush(group.by_need, (need[shortfall.dimension], number))
        self._waiting_inside.update(waiter.enclosing)

    def take_next(self) -> T | None:
        """A call that now fits or never will, or else one that has nothing left to wait for."""
        for key, number in self._candidates():
            waiter = self._groups[key].waiters[number]
            shortfall = waiter.account.shortfall(waiter.need)
            if shortfall != key[0]:
                return self._remove(key, number)
        for key, number in self._candidates():
            if not self._can_settle(self._groups[key].waiters[number].enclosing):
                return self._remove(key, number)
        return None

    def keep_only(self, wanted: Callable[[T], bool]) -> None:
        for key, group in list(self._groups.items()):
            for number, waiter in list(group.waiters.items()):
                if not wanted(waiter.proposal):
                    self._remove(key, number)

    def _candidates(self) -> Iterator[tuple[tuple[Shortfall, bool], int]]:
        """The oldest go first. If the smallest of a group doesn't fit, none of it does."""
        yield from sorted(
            ((key, group.oldest()) for key, group in self._groups.items()), key=lambda pair: pair[1]
        )
        yield from [(key, group.smallest()) for key, group in self._groups.items()]

    def _can_settle(self, enclosing: list[str]) -> bool:
        if not enclosing:
            return bool(self._reserving)
        return any(
            not (self._waiting_inside[call] or call in enclosing) for call in self._reserving
        )

    def _remove(self, key: tuple[Shortfall, bool], number: int) -> T:
        group = self._groups[key]
        waiter = group.waiters.pop(number)
        if not group.waiters:
            del self._groups[key]
        self._waiting_inside.subtract(waiter.enclosing)
        return waiter.proposal

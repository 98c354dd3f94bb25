"""Choosing which parked runs to wake: as many as their quotas have room for, the oldest first."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from affidavit.contracts.budgets import Exhaustion
from affidavit.contracts.names import RunKey
from affidavit.contracts.quotas.rules import DIMENSIONS, FOR_EVER, period_around
from affidavit.contracts.quotas.tally import Meter, Tally, meter_of
from affidavit.contracts.record.quota_lines import NO_LINE, Line
from affidavit.storage.protocols import LineHead, Parked

PROMISE_US = 10 * 10**6
"""How long room is kept for a run that was chosen, before the next in line is chosen too."""
_MOST_KEPT = 20_000
_PAGE = 16
"""Of one line at a time. A run that can't be made due is on only one page."""

_Place: TypeAlias = tuple[Meter, int]
"""A meter and a dimension."""


class _Promise(NamedTuple):
    place: _Place
    need: int
    until_us: int


class Gauge(NamedTuple):
    """What a line waits for now."""

    place: _Place
    limit: int
    end_us: int | None
    is_barred: bool


def gauges(tally: Tally, names: Iterable[str], now_us: int) -> dict[str, Gauge]:
    """A line that has none is free to go."""
    quotas = {quota.id: quota for each in tally.quotas.values() for quota in each.values()}
    found = {}
    for name in names:
        line = None if name == NO_LINE else Line.named(name)
        if line is None or (quota := quotas.get(line.quota)) is None:
            continue
        dimension = DIMENSIONS.index(line.dimension)
        if (limit := quota.limits[dimension]) is None:
            continue
        must_retry = line.is_keyed and line.revision != quota.revision
        if quota.terms.on_exhaustion is Exhaustion.WAIT and not must_retry:
            place = meter_of(quota, line.value, now_us), dimension
            end_us = period_around(quota.terms.period, now_us)[1]
            resets_us = end_us if limit and end_us != FOR_EVER else None
            found[name] = Gauge(place, limit, resets_us, line.is_barred(quota.revision, now_us))
    return found


class QuotaLines:
    """Nothing here decides whether a call is sent. A new holder lacks it, and wakes more."""

    def __init__(self) -> None:
        self._promises: dict[RunKey, _Promise] = {}
        """To the runs that were chosen and have yet to call."""
        self._promised: Counter[_Place] = Counter()
        self._lapsed: dict[RunKey, None] = {}
        """Those chosen that take no room, or didn't come in time. They hold back no one."""
        self._awaited: dict[_Place, int] = {}
        """The use at or below which a run that was left in line would fit."""
        self._touched: set[_Place] = set()

    def heads(
        self,
        tally: Tally,
        lines: Sequence[tuple[str, int, int]],
        gauged: dict[str, Gauge],
        now_us: int,
    ) -> list[LineHead]:
        """What to read of the lines that may have a run to wake."""
        self._expire(now_us)
        wanted, most = [], _PAGE + len(self._promises) + len(self._lapsed)
        for name, least, greatest in lines:
            if (gauge := gauged.get(name)) is None:
                wanted.append(LineHead(name, greatest, greatest, most))
            elif not gauge.is_barred:
                at_most = gauge.limit - least
                self._awaited[gauge.place] = max(at_most, self._awaited.get(gauge.place, at_most))
                room = gauge.limit - _used(tally, gauge.place)
                if least <= room or greatest > gauge.limit > 0:
                    wanted.append(LineHead(name, room, gauge.limit or greatest, most))
        return wanted

    def choose(
        self, tally: Tally, parked: Iterable[Parked], gauged: dict[str, Gauge], now_us: int
    ) -> tuple[tuple[RunKey, ...], bool]:
        """One that needs more than is left is passed over. Also says whether a page was filled."""
        chosen: dict[RunKey, None] = {}
        pages: Counter[str] = Counter()
        for tenant, run_id, name, need in parked:
            key, gauge = (tenant, run_id), gauged.get(name)
            if key not in self._promises and key not in self._lapsed:
                if pages[name] == _PAGE:
                    continue
                if gauge is None or need > gauge.limit:
                    self._lapsed[key] = None
                elif need <= gauge.limit - self._taken(tally, gauge.place):
                    self._promises[key] = _Promise(gauge.place, need, now_us + PROMISE_US)
                    self._promised[gauge.place] += need
                else:
                    continue
                pages[name] += 1
            chosen[key] = None
        return tuple(chosen), _PAGE in pages.values()

    def next_us(self, gauged: dict[str, Gauge]) -> int | None:
        """When there may be room without any event."""
        times = [gauge.end_us for gauge in gauged.values() if gauge.end_us is not None]
        if gauged:
            times += (promise.until_us for promise in self._promises.values())
        return min(times, default=None)

    def came(self, key: RunKey) -> None:
        """The run has made a call or has ended, so it needs no room kept."""
        self._lapsed.pop(key, None)
        if promise := self._promises.pop(key, None):
            self._touched.add(promise.place)
            self._promised[promise.place] -= promise.need
            if not self._promised[promise.place]:
                del self._promised[promise.place]

    def may_settle(self, tally: Tally, key: RunKey) -> None:
        """Call it before the tally is shown an event that may give back a reserve of the run."""
        for charge in tally.charges.get(key, {}).values() if self._awaited else ():
            for meter in tally.meters_of(charge):
                self._touched.update(((meter, 1), (meter, 2)))

    def has_news(self, tally: Tally) -> bool:
        """Whether room has come free for a run in line. That is said once, until the next look."""
        has_news = False
        while self._touched:
            place = self._touched.pop()
            if place in self._awaited and self._taken(tally, place) <= self._awaited[place]:
                del self._awaited[place]
                has_news = True
        return has_news

    @property
    def meters(self) -> set[Meter]:
        """Those on which a run in line waits for room."""
        return {meter for meter, _ in self._awaited}

    def may_have_settled(self) -> None:
        """Other hosts have changed the counts."""
        self._touched.update(self._awaited)

    def forget_meters(self) -> None:
        """The tally starts anew, so the wakers must look again."""
        self._awaited.clear()

    def _taken(self, tally: Tally, place: _Place) -> int:
        return _used(tally, place) + self._promised[place]

    def _expire(self, now_us: int) -> None:
        """The clock may have gone back."""
        for key, promise in list(self._promises.items()):
            if abs(promise.until_us - PROMISE_US - now_us) >= PROMISE_US:
                self.came(key)
                self._lapsed[key] = None
        while len(self._lapsed) > _MOST_KEPT:
            del self._lapsed[next(iter(self._lapsed))]


def _used(tally: Tally, place: _Place) -> int:
    use = tally.use.get(place[0])
    return use[place[1]] if use else 0

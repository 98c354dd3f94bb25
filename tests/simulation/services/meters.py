"""The oracle for quotas: it adds up what tools really spent, in the order of the disk's entries.

Where the manual leaves a call's charge open, it keeps both the least and the most that it can be.
"""

import json
import math
from collections import Counter
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from hashlib import sha256

from attrs import define, frozen

_DIMENSIONS = ("calls", "tokens", "usd")
_FORMATS = {"minute": "%F %R", "hour": "%F %H", "day": "%F", "month": "%Y-%m", None: "always"}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MINUTE_US = 60 * 10**6


@frozen
class Spend:
    name: str
    tool: str
    reserve: int
    cents: int
    """What it really costs."""
    trouble: str | None
    inner: "Spend | None"


@define
class Charge:
    """An intent on the disk."""

    event: object
    place: int
    spend: Spend
    labels: dict
    is_withheld: bool
    sent: object = None
    """Its try."""
    settled_at: float = math.inf
    """The place of the receipt for what that try returned."""

    def real(self):
        cents = self.spend.cents if self.sent and self.sent.effect_us else 0
        return amounts(cents) if self.sent else {}

    def reported(self):
        """The least and the most to show. With no reserve and no receipt, no one knows its cost."""
        bounds = self.real(), self.most(math.inf)
        if self.spend.tool == "unreserved" and self.settled_at == math.inf:
            return [{"calls": bound.get("calls", 0)} for bound in bounds]
        return bounds

    def most(self, place):
        if self.is_withheld:
            return {}
        return amounts(self.spend.cents if self.settled_at < place else self.spend.reserve)


def amounts(cents):
    return {"calls": 1, "tokens": 10 * cents, "usd": Decimal(cents) / 100}


def _period(quota, at_us):
    return (_EPOCH + timedelta(microseconds=at_us)).strftime(_FORMATS[quota.period])


def _allowance(quota, labels, at_us):
    """`None` if the quota doesn't bind a run with these labels."""
    binds = quota.where.items() <= labels.items()
    return (labels.get(quota.per), _period(quota, at_us)) if binds else None


def _limits(quota):
    return {name: getattr(quota, name) for name in _DIMENSIONS if getattr(quota, name) is not None}


def _total(each):
    total = Counter()
    for amount in each:
        total.update(amount)
    return total


def _reference(spend):
    arguments = json.dumps({"name": spend.name, "value": spend.reserve}, separators=(",", ":"))
    return f"sha256:{sha256(arguments.encode()).hexdigest()}"


class Meters:
    def __init__(self, case):
        self._case, self._world = case, case.world
        self._events = self._world.events()
        self._changes = [
            (place, event, case.script.changes[int(event.body["by"])])
            for place, event in enumerate(self._events)
            if event.kind in ("quota.set", "quota.removed")
        ]
        self._charges = list(self._intents())
        for each in case.tries:
            self._match(each)

    def _intents(self):
        case, spends = (
            self._case,
            {_reference(spend): spend for spend in self._case.spends.values()},
        )
        withheld = {(e.body["run"], e.body["seq"]) for e in self._world.events("intent.withheld")}
        for place, event in enumerate(self._events):
            if event.kind == "call.intent" and event.run_id in case.run_ids:
                spend, client = spends[event.body["call"]["arguments"]], case.script.clients
                is_withheld = (event.run_id, event.seq) in withheld
                yield Charge(event, place, spend, client[event.run_id].labels, is_withheld)

    def _match(self, each):
        """A free read needs no durable intent, so a crash may forget that it was counted."""
        own = (charge for charge in self._charges if charge.spend.name == each.name)
        found = [c for c in own if each.uptime.began_us <= c.event.at_us <= each.began_us]
        if not found or found[-1].sent:
            return self._world.require(each.tool == "read", "no durable intent", each.name)
        (charge := found[-1]).sent = each
        later = (u.began_us for u in self._world.uptimes if u.began_us > each.began_us)
        next_process_us = min(later, default=math.inf)
        for place, event in list(enumerate(self._events))[charge.place :]:
            if (event.run_id, event.body.get("id")) == (each.run_id, each.call_id):
                is_its_own = each.has_returned and event.at_us < next_process_us
                if event.kind == "call.receipt" and is_its_own:
                    charge.settled_at = place
                return None
        return None

    def _in_force(self, place):
        """Each quota by its name, with the place from which it counts, and its last change."""
        quotas = {}
        for at, event, change in self._changes:
            if at < place and change.quota:
                since = quotas[change.name][1] if change.name in quotas else at
                quotas[change.name] = change.quota, since, event
            elif at < place:
                del quotas[change.name]
        return quotas

    def _drawn(self, quota, allowance, first, last):
        between = (charge for charge in self._charges if first < charge.place <= last)
        return [c for c in between if _allowance(quota, c.labels, c.event.at_us) == allowance]

    def judge(self):
        world, case = self._world, self._case
        recorded = [change for _, _, change in self._changes]
        is_kept = recorded == list(case.script.changes)
        world.require(is_kept, "acknowledged and lost", f"the changes on record are {recorded}")
        for charge in filter(lambda each: each.sent, self._charges):
            self._judge_send(charge)
        for request in case.asked("quota"):
            self._judge_request(request)
        for run in case.runs.values():
            if run.failure:
                world.did.add("failed by a quota")
                own = (c for c in self._charges if c.event.run_id == run.id and not c.sent)
                is_right = any((run.failure.quota, "fail") in self._stops(c) for c in own)
                world.require(is_right, "stopped with room", f"{run.id}: {run.failure.message}")
            else:
                rounds = case.script.clients[run.id].rounds
                unsent = {s.name for r in rounds for s in r} - {each.name for each in case.tries}
                world.require(not unsent, "ends differently", f"{run.id} never sent {unsent}")

    def _judge_send(self, charge):
        world, spend = self._world, charge.spend
        for quota, since, change in self._in_force(charge.place).values():
            if not (allowance := _allowance(quota, charge.labels, charge.event.at_us)):
                continue
            # The store isn't asked about a free read until the host has heard of a quota.
            heard_us = world.deeds[f"change {change.body['by']}"].ended_us
            if spend.tool == "read" and charge.event.at_us <= heard_us:
                continue
            total = _total(c.real() for c in self._drawn(quota, allowance, since, charge.place))
            for name, limit in _limits(quota).items():
                fits = total[name] <= limit or not charge.real()[name]
                is_reserved = spend.tool != "unreserved" or name == "calls"
                detail = f"{spend.name} took {name} of {quota} to {total[name]} for {allowance}"
                world.require(fits and is_reserved, "quota passed", detail)

    def _stops(self, charge):
        """Each quota that may have had no room for it, and whether that means `fail` or `wait`."""
        spend, stops = charge.spend, set()
        # Only a call inside a tool may be stopped by a reserve that will be given back.
        seen_from = charge.place if spend.name.endswith("inner") else math.inf
        for quota, since, _ in self._in_force(charge.place).values():
            if allowance := _allowance(quota, charge.labels, charge.event.at_us):
                earlier = self._drawn(quota, allowance, since, charge.place - 1)
                total = _total(each.most(seen_from) for each in earlier)
                for name, limit in _limits(quota).items():
                    need = amounts(spend.reserve)[name]
                    if need > limit > 0 or (spend.tool == "unreserved" and name != "calls"):
                        stops.add((quota.name, "fail"))
                    elif need and total[name] + need > limit:
                        stops.add((quota.name, quota.on_exhaustion))
        return stops

    def _judge_request(self, request):
        world, place = self._world, self._events.index(request)
        own = (c for c in self._charges if c.event.run_id == request.run_id and c.place < place)
        charge = [c for c in own if c.event.body["call"]["id"] == request.body["call"]["id"]][-1]
        full = [name for name, stop in self._stops(charge) if stop == "wait"]
        world.require(full, "stopped with room", f"{charge.spend.name} was parked")
        world.did.add("parked by a quota" + " inside a tool" * charge.spend.name.endswith("inner"))
        for first_us, last_us in self._case.lulls(request, request.at_us):
            # Nothing is spent in a lull, so only a new period can make room during it.
            place = sum(event.at_us <= first_us for event in self._events)
            minutes = range(first_us - first_us % _MINUTE_US + _MINUTE_US, last_us + 1, _MINUTE_US)
            times = (at_us for at_us in (first_us, *minutes) if self._fits(charge, place, at_us))
            if (room_us := next(times, None)) is not None:
                world.did.update(["woken by a new period"] * (room_us > first_us))
                self._case.require_short(request, last_us - room_us)

    def _fits(self, charge, place, at_us):
        """Whether every quota surely has room for it, after so many events and at that time."""
        need = amounts(charge.spend.reserve)
        seen_from = charge.place if charge.spend.name.endswith("inner") else place
        for quota, since, _ in self._in_force(place).values():
            if allowance := _allowance(quota, charge.labels, at_us):
                drawn = self._drawn(quota, allowance, since, place - 1)
                total = _total(each.most(seen_from) for each in drawn)
                if any(total[name] + need[name] > most for name, most in _limits(quota).items()):
                    return False
        return True

    def judge_reports(self, first_us, reports, last_us):
        """`quotas()` was called between the two times, with every run sealed."""
        world, standing = self._world, self._in_force(math.inf)
        is_listed = {report.quota for report in reports} == {each[0] for each in standing.values()}
        world.require(is_listed, "acknowledged and lost", f"the quotas are {reports}")
        for report in reports if is_listed else ():
            quota, since, _ = standing[report.quota.name]
            shown = {use.value: use for use in report.use}
            for value in (
                ("a", "b", None) if first_us // _MINUTE_US == last_us // _MINUTE_US else ()
            ):
                drawn = self._drawn(quota, (value, _period(quota, last_us)), since, math.inf)
                least = _total(charge.reported()[0] for charge in drawn)
                most = _total(charge.reported()[1] for charge in drawn)
                for name in _DIMENSIONS:
                    used = getattr(shown.get(value), name, 0)
                    detail = f"{quota.name} shows {used} {name} for {value}, not {least} to {most}"
                    world.require(least[name] <= used <= most[name], "use misreported", detail)

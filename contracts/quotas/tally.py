"""What has been used of each quota, as a fold over the entries of all runs in the store's order.

The store actor keeps one to decide by. A store runs another over the same entries to keep its
tables, so that use follows from events alone. Like an index's rule, it never raises.
"""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from affidavit.contracts.budgets import Cost
from affidavit.contracts.names import CALL_SEGMENT, JUDGE_SEGMENT, RunKey
from affidavit.contracts.quotas.rules import (
    QUOTA_CHAIN,
    Allowance,
    Demand,
    Standing,
    allowances,
    period_around,
)
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import OWN_CALLS
from affidavit.contracts.record.chain import Entry, read_event
from affidavit.contracts.record.ledger import amounts_of
from affidavit.contracts.record.undos import is_undoing
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Effect, Mode, RequestKind

Meter: TypeAlias = tuple[str, str, int]
"""An allowance in one period: the quota's id, the label's value, and when the period starts."""
NOTHING = (0, 0, 0)
_MOST_UNITS = 10**30
"""Above any limit, and small enough for sums of them to fit a column."""
_MALFORMED = (Refusal, ArithmeticError, AttributeError, KeyError, TypeError, ValueError)
_EMPTY: Mapping[str, Any] = {}
_WAIT, _READ, _MODEL = Effect.WAIT.value, Effect.READ.value, Effect.MODEL.value
_OBSERVE = Mode.OBSERVE.value


class Charge(NamedTuple):
    """A call whose cost may yet change: it is in flight, of unknown outcome, or void."""

    tenant: str
    run_id: str
    call: str
    at_us: int
    """Of its intent."""
    tokens: int
    usd: int
    drawn_on: tuple[tuple[str, str, str], ...]
    """The name, id and label value of each quota that it was counted in."""
    in_flight: bool = True
    request: str | None = None
    """That which asks a person for its outcome."""


class Intent(NamedTuple):
    """The intent of a call that quotas count."""

    key: RunKey
    call: str
    demand: Demand
    drawn_on: tuple[Allowance, ...]
    meters: tuple[Meter, ...]
    can_be_withheld: bool
    """Its grant waits for the store, and it is no part of an undo."""


class _Run(NamedTuple):
    mode: str | None
    labels: Mapping[str, str]
    allowances: tuple[Allowance, ...]


class Tally:
    def __init__(
        self, quotas: Iterable[tuple[str, Standing]] = (), charges: Iterable[Charge] = ()
    ) -> None:
        """Each quota comes with its tenant."""
        self.quotas: dict[str, dict[str, Standing]] = {}
        """By tenant and name. A tenant with none is left out."""
        self.charges: dict[RunKey, dict[str, Charge]] = {}
        self.runs: dict[RunKey, _Run] = {}
        """Those whose start it was shown. It must know a run before that run's intents."""
        self.use: dict[Meter, list[int]] = {}
        """Counts, and then the time of the latest intent. A meter that isn't here starts at 0."""
        self.in_flight: dict[Meter, tuple[int, int, int]] = {}
        """The part of `use` that may yet settle for less. It holds until a quota is changed."""
        for tenant, quota in quotas:
            self.quotas.setdefault(tenant, {})[quota.terms.name] = quota
        for charge in charges:
            self.charges.setdefault(charge[:2], {})[charge.call] = charge
            if charge.in_flight:
                self._hold(self.meters_of(charge), charge.tokens, charge.usd)

    def note(self, entry: Entry) -> None:
        if rule := _RULES.get(entry.kind):
            try:
                rule(self, entry)
            except _MALFORMED:
                return

    def intent_of(self, entry: Entry) -> Intent | None:
        """`None` if no quota counts the call."""
        run = self.runs.get(key := entry[:2])
        if run is None or not run.allowances:
            return None
        try:
            body = loads(entry.body)
            call, reserve = body["call"], body.get("reserve", _EMPTY)
            if call["effect"] == _WAIT or call["tool"] in OWN_CALLS or "simulated" in body:
                return None
            if run.mode == _OBSERVE and not call["step"].startswith(JUDGE_SEGMENT):
                return None
            need = _amounts(reserve.get("tokens"), reserve.get("usd"))
            is_paid = call["effect"] == _MODEL or body.get("paid", False)
            is_inside_tool = f"/{CALL_SEGMENT}" in call["path"]
            demand, drawn_on = Demand(entry.at_us, need, is_paid, is_inside_tool), run.allowances
            if not (is_decided := bool(reserve or call["effect"] != _READ or body.get("gated"))):
                # Its intent may have been held back while a quota was set.
                drawn_on = tuple(each for each in drawn_on if each.quota.first_us < entry.at_us)
            meters = [meter_of(quota, value, entry.at_us) for quota, value in drawn_on]
            is_stoppable = is_decided and not is_undoing(call["step"])
            return Intent(key, call["id"], demand, drawn_on, tuple(meters), is_stoppable)
        except _MALFORMED:
            return None

    def reserve(self, intent: Intent) -> None:
        """An earlier try of the call whose outcome stayed unknown is now spent for good."""
        at_us, (_, tokens, usd) = intent.demand.at_us, intent.demand.need
        drawn_on = tuple([(quota.terms.name, quota.id, value) for quota, value in intent.drawn_on])
        charge = Charge(*intent.key, intent.call, at_us, tokens or 0, usd or 0, drawn_on)
        self.charges.setdefault(intent.key, {})[intent.call] = charge
        self._add(intent.meters, at_us, 1, charge.tokens, charge.usd)
        self._hold(intent.meters, charge.tokens, charge.usd)

    def abandon(self, key: RunKey) -> None:
        """The run has no live owner, so its reservations count as spent."""
        for call in self.charges.get(key, ()):
            self._give_up(key, call)

    def meters_of(self, charge: Charge) -> list[Meter]:
        standing = self.quotas.get(charge.tenant, _EMPTY)
        return [
            meter_of(quota, value, charge.at_us)
            for name, quota_id, value in charge.drawn_on
            if (quota := standing.get(name)) is not None and quota.id == quota_id
        ]

    def _add(self, meters: Iterable[Meter], at_us: int, calls: int, tokens: int, usd: int) -> None:
        for meter in meters:
            use = self.use.get(meter) or self.use.setdefault(meter, [0, 0, 0, at_us])
            use[:] = use[0] + calls, use[1] + tokens, use[2] + usd, max(use[3], at_us)

    def _hold(self, meters: Iterable[Meter], tokens: int, usd: int) -> None:
        for meter in meters if tokens or usd else ():
            _, held_tokens, held_usd = self.in_flight.pop(meter, NOTHING)
            if (held := (0, held_tokens + tokens, held_usd + usd)) != NOTHING:
                self.in_flight[meter] = held

    def _settle(self, key: RunKey, call: str, cost: Mapping[str, Any], calls: int = 0) -> None:
        """Put the cost in place of the reserve, in the period of the intent."""
        if charge := self.charges.get(key, _EMPTY).get(call):
            _, tokens, usd = _amounts(cost.get("tokens"), cost.get("usd"))
            meters = self.meters_of(charge)
            changes = calls, (tokens or 0) - charge.tokens, (usd or 0) - charge.usd
            self._add(meters, charge.at_us, *changes)
            if charge.in_flight:
                self._hold(meters, -charge.tokens, -charge.usd)
            self._forget(charge)

    def _void(self, key: RunKey, call: str) -> None:
        """It is free, but its charge is kept, in case a late receipt gives it a cost after all."""
        if charge := self.charges.get(key, _EMPTY).get(call):
            self._settle(key, call, _EMPTY)
            free = charge._replace(tokens=0, usd=0, in_flight=False, request=None)
            self.charges.setdefault(key, {})[call] = free

    def _forget(self, charge: Charge) -> None:
        charges = self.charges[charge[:2]]
        del charges[charge.call]
        if not charges:
            del self.charges[charge[:2]]

    def _give_up(self, key: RunKey, call: str) -> None:
        if (charge := self.charges.get(key, _EMPTY).get(call)) and charge.in_flight:
            self._hold(self.meters_of(charge), -charge.tokens, -charge.usd)
            self.charges[key][call] = charge._replace(in_flight=False)

    def _quota_changed(self, entry: Entry) -> None:
        event, tenant = read_event(entry), entry.tenant
        standing = dict(self.quotas.get(tenant, ()))
        if isinstance(event, e.QuotaSet):
            change = entry.run_id.removeprefix(QUOTA_CHAIN)
            first = standing[event.name][:2] if event.name in standing else (change, entry.at_us)
            standing[event.name] = Standing.of(*first, change, event)
        elif isinstance(event, e.QuotaRemoved):
            standing.pop(event.name, None)
        self.quotas[tenant] = standing
        if not standing:
            del self.quotas[tenant]
        for key, (mode, labels, _) in self.runs.items():
            if key[0] == tenant:
                self.runs[key] = _Run(mode, labels, allowances(standing.values(), mode, labels))

    def _started(self, entry: Entry) -> None:
        body, standing = loads(entry.body), self.quotas.get(entry.tenant, _EMPTY).values()
        mode, labels = body["mode"], dict(body.get("labels", ()))
        self.runs[entry[:2]] = _Run(mode, labels, allowances(standing, mode, labels))

    def _sealed(self, entry: Entry) -> None:
        self.runs.pop(entry[:2], None)
        self.abandon(entry[:2])
        self.charges.pop(entry[:2], None)

    def _paused(self, entry: Entry) -> None:
        """After a crash this comes before the calls are made unknown."""
        self.abandon(entry[:2])

    def _intended(self, entry: Entry) -> None:
        if intent := self.intent_of(entry):
            self.reserve(intent)

    def _ended(self, entry: Entry) -> None:
        if entry[:2] in self.charges:
            body = loads(entry.body)
            self._settle(entry[:2], body["id"], body.get("cost", _EMPTY))

    def _voided(self, entry: Entry) -> None:
        self._void(entry[:2], loads(entry.body)["id"])

    def _withheld(self, entry: Entry) -> None:
        body = loads(entry.body)
        self._settle((entry.tenant, body["run"]), body["call"], _EMPTY, calls=-1)

    def _unknown(self, entry: Entry) -> None:
        self._give_up(entry[:2], loads(entry.body)["id"])

    def _asked(self, entry: Entry) -> None:
        if charges := self.charges.get(entry[:2]):
            body = loads(entry.body)
            if body["request_kind"] == RequestKind.UNKNOWN_OUTCOME:
                call = body["call"]["id"]
                charges[call] = charges[call]._replace(request=body["id"])

    def _answered(self, entry: Entry) -> None:
        """A write that happened keeps its reserve for its cost, and one that didn't is free."""
        for charge in list(self.charges.get(entry[:2], _EMPTY).values()):
            if charge.request and (body := loads(entry.body))["id"] == charge.request:
                if body["granted"]:
                    self._forget(charge)
                else:
                    self._void(entry[:2], charge.call)


_RULES = {
    e.QuotaSet.kind: Tally._quota_changed,
    e.QuotaRemoved.kind: Tally._quota_changed,
    e.RunStarted.kind: Tally._started,
    e.RunPaused.kind: Tally._paused,
    e.RunSealed.kind: Tally._sealed,
    e.CallIntent.kind: Tally._intended,
    e.IntentWithheld.kind: Tally._withheld,
    e.CallReceipt.kind: Tally._ended,
    e.CallFailed.kind: Tally._ended,
    e.CallVoid.kind: Tally._voided,
    e.CallUnknown.kind: Tally._unknown,
    e.RequestOpened.kind: Tally._asked,
    e.RequestAnswered.kind: Tally._answered,
}
KINDS = frozenset(_RULES)
"""Those that a `Tally` must be shown."""


def meter_of(quota: Standing, value: str, at_us: int) -> Meter:
    return quota.id, value, period_around(quota.terms.period, at_us)[0]


@lru_cache(maxsize=256)
def _amounts(tokens: int | None, usd: str | None) -> tuple[int, int | None, int | None]:
    """One call with a cost as an event's body gives it."""
    if usd is None:
        return 1, Cost(tokens=tokens).tokens, None
    units = amounts_of(Cost(tokens=tokens, usd=Decimal(usd))).get("usd", 0)
    return 1, tokens, min(units, _MOST_UNITS)

"""What a run's events add to its spending, as rows that a store keeps and adds up.

The view `charges` has the same rules in SQL, and a test holds the two together. Like an index's
rule, this one never raises, whatever a body holds.
"""

from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import OWN_CALLS
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.ledger import usd_units
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import dumps_text, loads
from affidavit.contracts.vocabulary import Effect, RequestKind

KINDS = frozenset(
    event.kind
    for event in (
        *(e.RunStarted, e.RequestOpened, e.RequestAnswered),
        *(e.CallIntent, e.CallReceipt, e.CallFailed, e.CallUnknown, e.CallVoid, e.CallWithheld),
    )
)
"""The events that `charged` needs."""
MOST_UNITS = 10**32
"""A dearer try counts as an estimate of this much, so that a store can add up a million of them."""
_UNREADABLE = (Refusal, ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


class Charge(NamedTuple):
    """One try of a call. With its amounts negated, it takes back an earlier row."""

    sent_us: int
    tool: str
    model: str | None
    calls: int
    tokens: int
    usd: int
    """In the ledger's units, as `estimated_usd` is."""
    estimated_calls: int
    estimated_usd: int
    unread: int | None = None
    """The `seq` of an event that couldn't be read, in a row that says only that."""


AMOUNTS = Charge._fields[3:8]


def charged(unsettled: str | None, entries: Iterable[Entry]) -> tuple[list[Charge], str | None]:
    """The rows that a run's next entries add, and the `unsettled` to give with those after them.

    A run's rows so far always add up to its spending so far, however its entries are divided.
    """
    run, unread = _Run(), []
    before: list[_Try] = []
    for entry in entries:
        try:
            if unsettled is not None:
                text, unsettled = unsettled, None
                before = run.restore(text)
            if entry.kind in KINDS:
                run.apply(entry)
        except _UNREADABLE:
            unread.append(Charge(entry.at_us, "", None, 0, 0, 0, 1, 0, entry.seq))
    tries = [*run.settled, *run.unsettled_tries()]
    if not before:
        return [each.charge(1) for each in tries] + unread, unsettled or run.saved()
    changes = Counter(tries)
    changes.subtract(before)
    return [each.charge(count) for each, count in changes.items() if count] + unread, run.saved()


def unread_event(run_id: str, seq: int) -> Refusal:
    return Refusal(
        "record.tampered",
        f"Spending can't be added up, because event {seq} of run {run_id!r} can't be read. "
        "Audit the store.",
    )


class _Try(NamedTuple):
    sent_us: int
    tool: str
    is_model: bool
    model: str | None
    tokens: int | None
    usd: int | None
    estimated: bool = False

    def charge(self, count: int) -> Charge:
        sent_us, tool, is_model, model, tokens, usd, estimated = self
        if usd and usd > MOST_UNITS:
            usd, estimated = MOST_UNITS, True
        model, usd = tool if is_model and model is None else model, (usd or 0) * count
        doubted = (count, usd) if estimated else (0, 0)
        return Charge(sent_us, tool, model, count, (tokens or 0) * count, usd, *doubted)

    def in_doubt(self) -> "_Try":
        """It stays at its reserve, which is a guess unless the call is a free one."""
        return _Try(*self[:6], self.is_model or self.tokens is not None or self.usd is not None)

    def free(self) -> "_Try":
        return _Try(*self[:4], None, None)


class _Run:
    __slots__ = ("doubts", "replaced", "settled", "tries")

    def __init__(self) -> None:
        self.settled: list[_Try] = []
        self.tries: dict[str, _Try] = {}
        """By call, the latest try, while another event may still change its charge."""
        self.replaced: dict[str, _Try] = {}
        """By call, the try before one in flight. It is the latest again if that was withheld."""
        self.doubts: dict[str, str] = {}
        """By request, the call whose unknown outcome it asks about."""

    def unsettled_tries(self) -> list[_Try]:
        return [*self.replaced.values(), *self.tries.values()]

    def saved(self) -> str | None:
        if not (self.tries or self.replaced):
            return None
        tries, replaced = (
            {call: [*each[:5], each.usd and str(each.usd), each[6]] for call, each in found.items()}
            for found in (self.tries, self.replaced)
        )
        return dumps_text([tries, replaced, self.doubts])

    def restore(self, text: str) -> list[_Try]:
        *both, doubts = loads(text)
        self.tries, self.replaced = (
            {call: _restored(*fields) for call, fields in found.items()} for found in both
        )
        self.doubts = dict(doubts)
        return self.unsettled_tries()

    def apply(self, entry: Entry) -> None:
        kind, body = entry.kind, loads(entry.body)
        if kind == e.CallIntent.kind:
            call = body["call"]
            call_id, tool, effect = _text(call["id"]), _text(call["tool"]), call["effect"]
            if earlier := self.tries.pop(call_id, None):
                self.replaced[call_id] = earlier
            if effect != Effect.WAIT and tool not in OWN_CALLS and "simulated" not in body:
                reserve = _cost(body.get("reserve"), None)
                sent = _Try(entry.at_us, tool, effect == Effect.MODEL, *reserve)
                self.tries[call_id] = sent.in_doubt()
        elif kind == e.RunStarted.kind:  # Without these, no selection would have the run.
            _text(body["mode"])
            _text(body["flow"]["name"])
        elif kind == e.CallWithheld.kind:
            self.tries.pop(body["id"], None)
            if earlier := self.replaced.pop(body["id"], None):
                self.tries[body["id"]] = earlier
        elif kind == e.RequestOpened.kind:
            if self.tries and body["request_kind"] == RequestKind.UNKNOWN_OUTCOME:
                self.doubts[_text(body["id"])] = _text(body["call"]["id"])
        elif kind == e.RequestAnswered.kind:
            doubted = self.doubts.pop(body["id"], "")
            if doubted in self.tries and not body["granted"]:
                self.tries[doubted] = self.tries[doubted].free()
        else:
            self._settle(kind, body)

    def _settle(self, kind: str, outcome: Any) -> None:
        call_id = outcome["id"]
        if earlier := self.replaced.pop(call_id, None):
            self.settled.append(earlier)
        if before := self.tries.get(call_id):
            self.tries[call_id] = _after_outcome(before, kind, outcome)
            if kind == e.CallReceipt.kind:  # No event can follow it.
                self.settled.append(self.tries.pop(call_id))


def _after_outcome(before: _Try, kind: str, body: Any) -> _Try:
    if kind == e.CallUnknown.kind:
        return before.in_doubt()
    if kind == e.CallVoid.kind:
        return before.free()
    model, tokens, usd = _cost(body.get("cost"), before.model)
    is_unpriced = before.is_model and kind == e.CallReceipt.kind and usd is None
    return _Try(*before[:3], model, tokens, usd, bool(body.get("estimated") or is_unpriced))


def _cost(cost: Any, model: str | None) -> tuple[str | None, int | None, int | None]:
    if cost is None:
        return model, None, None
    model, tokens, usd = cost.get("model", model), cost.get("tokens"), cost.get("usd")
    return (
        None if model is None else _text(model),
        None if tokens is None else _whole(tokens, 0, 2**53),
        None if usd is None else _units(usd),
    )


def _restored(sent_us: Any, tool: Any, is_model: Any, model: Any, *rest: Any) -> _Try:
    tokens, units, estimated = rest
    about = _whole(sent_us, -(2**63), 2**63), _text(tool), bool(is_model)
    model, tokens, _ = _cost({"model": model, "tokens": tokens}, None)
    return _Try(*about, model, tokens, None if units is None else abs(int(units)), bool(estimated))


@lru_cache(maxsize=256)
def _units(usd: str) -> int:
    amount = Decimal(usd)
    if amount < 0 or abs(amount.adjusted()) > 100:  # As `Cost` refuses.
        raise ValueError(usd)
    return usd_units(amount)


def _whole(value: Any, least: int, beyond: int) -> int:
    if type(value) is not int or not least <= value < beyond:
        raise ValueError(value)
    return value


def _text(value: Any) -> str:
    if type(value) is not str:
        raise TypeError(value)
    return value

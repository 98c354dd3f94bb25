"""What many runs spent, by the time at which each call was sent.

The view `charges` gives the same figures in SQL, and a test holds the two together.
"""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

from attrs import astuple, define, field, frozen

from affidavit.contracts.labels import Labels, checked_key
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import SESSION_CALLS
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.ledger import dollars, usd_units
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.summaries.listings import Selection
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Effect, Mode, RequestKind

EXECUTED = (Mode.LIVE, Mode.UNSAFE, Mode.REPLAY, Mode.EXPERIMENT)
"""The modes whose calls this runtime really sent. The last two send only their fresh ones."""
KINDS = tuple(
    event.kind
    for event in (
        *(e.RunStarted, e.RunSealed, e.RequestOpened, e.RequestAnswered),
        *(e.CallIntent, e.CallReceipt, e.CallFailed, e.CallUnknown, e.CallVoid, e.CallWithheld),
    )
)
"""The events that a `Tally` needs."""
_LABEL = "label:"


@frozen(kw_only=True)
class SpendingGroup:
    key: str | None
    """`None` for the calls with no such label or no model, and for a total."""
    calls: int
    """Each try counts."""
    tokens: int
    usd: Decimal
    estimated_calls: int
    """Those of `calls` that are in flight, have an unknown outcome, or have no exact price."""
    estimated_usd: Decimal
    """Their part of `usd`."""

    @property
    def estimated(self) -> bool:
        return self.estimated_calls > 0


@frozen(kw_only=True)
class Spending:
    by: str
    groups: tuple[SpendingGroup, ...]
    """The dearest first."""
    group_count: int
    """How many there are with no `limit` or `offset`."""
    total: SpendingGroup
    dropped_runs: int
    """How many runs have been dropped for an archive since the period began. None is counted."""


@frozen
class Stretch:
    """The entries of `KINDS` in some of the store's positions."""

    entries: tuple[Entry, ...]
    last: int
    """The position up to which they go."""


def checked_grouping(by: object) -> str:
    if isinstance(by, str) and by.startswith(_LABEL):
        return _LABEL + checked_key(by.removeprefix(_LABEL))
    if by not in ("flow", "tool", "model", "run"):
        raise Refusal(
            "option.invalid",
            f"Spending can't be grouped by {by!r:.80}. Give flow, tool, model, run or label:KEY.",
        )
    return str(by)


def checked_group(within: object) -> tuple[str, str | None]:
    if not (isinstance(within, tuple | list) and len(within) == 2):
        raise Refusal(
            "option.invalid",
            f"within is {within!r:.80}. Give a grouping and a key, such as ('tool', 'search').",
        )
    by, key = within
    if not (key is None or isinstance(key, str)):
        raise Refusal("option.invalid", f"A group's key can't be {key!r:.80}. Give a str or None.")
    return checked_grouping(by), key


@define
class _Sums:
    calls: int = 0
    tokens: int = 0
    usd_units: int = 0
    estimated_calls: int = 0
    estimated_units: int = 0


class _Try(NamedTuple):
    tool: str
    is_model: bool
    model: str | None
    tokens: int | None
    usd_units: int | None
    estimated: bool = False


@define
class _Run:
    keys: dict[str, str]
    tries: dict[str, _Try] = field(factory=dict)
    """By call, the latest try, while another event may still change its charge."""
    replaced: dict[str, _Try] = field(factory=dict)
    """By call, the try before one in flight. It is the latest again if that was withheld."""
    doubts: dict[str, str] = field(factory=dict)
    """By request, the call whose unknown outcome it asks about."""

    @property
    def is_unsettled(self) -> bool:
        return bool(self.tries or self.replaced)


class Tally:
    """Adds up one tenant's events in the store's order. It keeps nothing of a sealed run."""

    def __init__(
        self, by: str, wanted: Selection, within: tuple[str, str | None] | None = None
    ) -> None:
        self._within = within
        self._by = by
        self._wanted = wanted
        self.since_us = -(2**63) if wanted.since_us is None else wanted.since_us
        self.until_us = 2**63 - 1 if wanted.until_us is None else wanted.until_us
        self._runs: dict[str, _Run | None] = {}
        """`None` for one that isn't wanted."""
        self._sums: dict[str | None, _Sums] = {}

    @property
    def is_settled(self) -> bool:
        """Whether nothing matters now before the next intent of the period."""
        return not any(run and run.is_unsettled for run in self._runs.values())

    @property
    def size(self) -> int:
        return len(self._runs) + len(self._sums)

    def unstarted(self, entries: Iterable[Entry]) -> tuple[str, ...]:
        """The runs whose `run.started` has to be added before these entries."""
        started, needed = set(), set()
        for entry in entries:
            if entry.kind == e.RunStarted.kind:
                started.add(entry.run_id)
            elif self._is_counted_intent(entry) and entry.run_id not in self._runs:
                needed.add(entry.run_id)
        return tuple(needed - started)

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            try:
                if entry.kind == e.RunStarted.kind:
                    self._runs[entry.run_id] = self._started(entry.run_id, loads(entry.body))
                elif entry.kind == e.RunSealed.kind:
                    self._charge_rest(self._runs.pop(entry.run_id, None))
                elif run := self._runs.get(entry.run_id):
                    self._apply(run, entry)
            except (Refusal, ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
                raise Refusal(
                    "record.tampered",
                    f"Spending can't be added up, because event {entry.seq} of run "
                    f"{entry.run_id!r} can't be read. Audit the store.",
                ) from None

    def spending(self, dropped_runs: int) -> Spending:
        """Call it once, after the last entry."""
        for run in self._runs.values():
            self._charge_rest(run)
        total = _Sums(*map(sum, zip(*map(astuple, self._sums.values()), strict=True)))
        order = sorted(
            self._sums.items(),
            key=lambda item: (-item[1].usd_units, -item[1].tokens, -item[1].calls, item[0] or ""),
        )
        groups = tuple(_group(key, sums) for key, sums in order)
        return Spending(
            by=self._by,
            groups=groups,
            group_count=len(groups),
            total=_group(None, total),
            dropped_runs=dropped_runs,
        )

    def _is_counted_intent(self, entry: Entry) -> bool:
        return entry.kind == e.CallIntent.kind and self.since_us <= entry.at_us < self.until_us

    def _started(self, run_id: str, body: Any) -> _Run | None:
        wanted, flow, labels = self._wanted, body["flow"]["name"], dict(body.get("labels", ()))
        is_wanted = body["mode"] in (wanted.modes or EXECUTED) and wanted.flow in (None, flow)
        if not (is_wanted and _has_all(labels, wanted.labels)):
            return None
        return _Run({"flow": flow, "run": run_id} | {_LABEL + k: v for k, v in labels.items()})

    def _apply(self, run: _Run, entry: Entry) -> None:
        if not (run.is_unsettled or self._is_counted_intent(entry)):
            return
        body = loads(entry.body)
        if entry.kind == e.CallIntent.kind:
            call = body["call"]
            if earlier := run.tries.pop(call["id"], None):
                run.replaced[call["id"]] = earlier
            is_tool = call["effect"] != Effect.WAIT and call["tool"] not in SESSION_CALLS
            if is_tool and "simulated" not in body and self._is_counted_intent(entry):
                run.tries[call["id"]] = _sent(call, body.get("reserve", {}))
        elif entry.kind == e.CallWithheld.kind:
            run.tries.pop(body["id"], None)
            if earlier := run.replaced.pop(body["id"], None):
                run.tries[body["id"]] = earlier
        elif entry.kind == e.RequestOpened.kind:
            if body["request_kind"] == RequestKind.UNKNOWN_OUTCOME:
                run.doubts[body["id"]] = body["call"]["id"]
        elif entry.kind == e.RequestAnswered.kind:
            doubted = run.doubts.pop(body["id"], "")
            if doubted in run.tries and not body["granted"]:
                run.tries[doubted] = _free(run.tries[doubted])
        else:
            self._settle(run, entry.kind, body)

    def _settle(self, run: _Run, kind: str, outcome: Any) -> None:
        call_id = outcome["id"]
        if earlier := run.replaced.pop(call_id, None):
            self._charge(run, earlier)
        if before := run.tries.get(call_id):
            run.tries[call_id] = _after_outcome(before, kind, outcome)
            if kind == e.CallReceipt.kind:  # No event can follow it.
                self._charge(run, run.tries.pop(call_id))

    def _charge_rest(self, run: _Run | None) -> None:
        if run:
            for each in (*run.replaced.values(), *run.tries.values()):
                self._charge(run, each)

    def _charge(self, run: _Run, sent: _Try) -> None:
        model = sent.tool if sent.is_model and sent.model is None else sent.model
        keys = run.keys | {"tool": sent.tool, "model": model}
        if self._within and keys.get(self._within[0]) != self._within[1]:
            return
        key = keys.get(self._by)
        if (sums := self._sums.get(key)) is None:
            sums = self._sums[key] = _Sums()
        units = sent.usd_units or 0
        sums.calls += 1
        sums.tokens += sent.tokens or 0
        sums.usd_units += units
        if sent.estimated:
            sums.estimated_calls += 1
            sums.estimated_units += units


def _has_all(labels: dict[str, str], wanted: Labels) -> bool:
    return all(labels.get(key) == value for key, value in wanted)


def _amounts(cost: Any) -> tuple[int | None, int | None]:
    tokens, usd = cost.get("tokens"), cost.get("usd")
    return None if tokens is None else int(tokens), None if usd is None else usd_units(Decimal(usd))


def _sent(call: Any, reserve: Any) -> _Try:
    is_model = call["effect"] == Effect.MODEL
    return _in_doubt(_Try(call["tool"], is_model, reserve.get("model"), *_amounts(reserve)))


def _after_outcome(before: _Try, kind: str, body: Any) -> _Try:
    if kind == e.CallUnknown.kind:
        return _in_doubt(before)
    if kind == e.CallVoid.kind:
        return _free(before)
    cost = body.get("cost", {})
    is_unpriced = before.is_model and kind == e.CallReceipt.kind and "usd" not in cost
    estimated = body.get("estimated", False) or is_unpriced
    return _Try(
        before.tool, before.is_model, cost.get("model", before.model), *_amounts(cost), estimated
    )


def _in_doubt(sent: _Try) -> _Try:
    """It stays at its reserve, which is a guess unless the call is a free one."""
    return sent._replace(estimated=sent.is_model or (sent.tokens, sent.usd_units) != (None, None))


def _free(sent: _Try) -> _Try:
    return sent._replace(tokens=None, usd_units=None, estimated=False)


def _group(key: str | None, sums: _Sums) -> SpendingGroup:
    return SpendingGroup(
        key=key,
        calls=sums.calls,
        tokens=sums.tokens,
        usd=dollars(sums.usd_units),
        estimated_calls=sums.estimated_calls,
        estimated_usd=dollars(sums.estimated_units),
    )

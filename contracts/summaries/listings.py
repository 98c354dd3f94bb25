"""Many runs at once: which are meant, what a listing shows of them, and their totals over time."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

from attrs import field, frozen

from affidavit.contracts.added_fields import ADDED
from affidavit.contracts.labels import Labels
from affidavit.contracts.limits import moment
from affidavit.contracts.payloads import Ref, read_object
from affidavit.contracts.record.ledger import dollars
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.details import MOST_CHARACTERS, cut
from affidavit.contracts.values.jsontext import dumps
from affidavit.contracts.vocabulary import RequestKind


@frozen(kw_only=True)
class Selection:
    """A filter on runs. An empty field matches all, but `LINKED_MODES` need `modes`."""

    statuses: tuple[str, ...] = ()
    flow: str | None = None
    session: str | None = None
    labels: Labels = ()
    modes: tuple[str, ...] = ()
    prefix: str = ""
    since_us: int | None = None
    until_us: int | None = None
    """The first time that is left out."""
    due_by_us: int | None = None
    """Only the parked runs that can go on by this time with no one's help."""


def unknown_start(run_id: str) -> Refusal:
    message = f"There is no run {run_id!r} to list from. Give a listed run's id."
    return Refusal("run.unknown", message)


@frozen(kw_only=True)
class DueSelection:
    """Which parked runs a host has yet to look at."""

    tenants: tuple[str, ...] | None
    """`None` for all."""
    flows: tuple[str, ...]
    plans: tuple[str, ...]
    other_plans: bool = False
    """The runs of `flows` that have none of these fingerprints, and not those that have one."""
    seen_position: int = 0
    seen_us: int = -1
    """A run that was due by this time, and hasn't changed since that position, is left out."""


DueRun: TypeAlias = tuple[int, int, str, str]
"""A run's due time, the position of its last change, its tenant and its id."""


RunnableRun: TypeAlias = tuple[str, str, int, bool, str | None, str | None]
"""The `tenant`, `run_id`, `position`, `paused`, `session` and `fingerprint` of an `OpenRun`."""


@frozen(kw_only=True)
class RequestSelection:
    """A filter on open requests. An empty field matches all."""

    now_us: int
    """Past its deadline, a person's request takes no answer, even if no host has woken its run."""
    kinds: tuple[str, ...] = ()
    session: str | None = None
    labels: Labels = ()
    after: int = 0
    """A position."""


PERSONS_KINDS = tuple(kind.value for kind in RequestKind if kind.needs_a_person)
MOST_NAMES = 1_000


@frozen(kw_only=True)
class Names:
    """Each in order, and only the first `MOST_NAMES`."""

    flows: tuple[str, ...]
    label_keys: tuple[str, ...]


LARGEST_LISTED_BYTES = 2**20
"""Above any message and traceback that were cut, however their characters are escaped."""


def text_refs(records: Iterable[Record]) -> set[Ref]:
    """The payloads that a listing may cut: errors, reasons and warnings, but never a value."""
    texts, values = set[Ref | None](), set[Ref | None]()
    for record in records:
        stops = [record.divergence, *(flow.stop for flow in record.flows.values())]
        texts |= {stop.detail for stop in stops if stop}
        texts |= {found.reason for findings in record.findings.values() for found in findings}
        texts |= {warning.detail for warning in record.warnings}
        values |= {step.output for step in record.steps.values()}
        for call in (request.call for request in record.pending if request.call):
            texts.add(asked.error if (asked := record.calls.get(call.id)) else None)
            values |= {call.arguments, call.bound, asked.edited if asked else None}
        texts |= {request.objection for request in record.pending}
    return {ref for ref in texts - values if ref}


def listed_text(data: bytes) -> bytes:
    if len(data) <= MOST_CHARACTERS:
        return data
    fields = read_object(data)
    return dumps({key: cut(fields[key]) for key in ("message", "traceback") if fields.get(key)})


def unread_text(size_bytes: int) -> bytes:
    message = f"[{size_bytes:,} bytes cut from this listing: read the run by its id to see them]"
    return dumps({"message": message})


MOST_PERIODS = 60
_LENGTHS_SECONDS = (1, 5, 15, 60, 300, 900, 3600, 6 * 3600, 86400, 7 * 86400, 28 * 86400)


class Count(NamedTuple):
    """The runs of one flow that were started in one period, and have one status."""

    start_us: int
    flow: str | None
    status: str
    runs: int
    tokens: int
    usd_units: int
    estimated_calls: int
    estimated_units: int

    @classmethod
    def of(cls, row: Sequence[Any]) -> "Count":
        """From the same fields as a query gives them, but with the sums of all `AMOUNTS`."""
        start_us, flow, status, runs, _, *sums = row
        return cls(start_us, flow, status, runs, *(int(each or 0) for each in sums))


@frozen
class Counted:
    length_us: int
    """Of a period."""
    counts: tuple[Count, ...]


@frozen(kw_only=True)
class Period:
    start: datetime
    runs: Mapping[str, int]
    """How many were started in it, by their present status."""
    tokens: int
    usd: Decimal
    """All that those runs have spent so far."""
    estimated_calls: int = field(default=0, metadata=ADDED)
    estimated_usd: Decimal = field(default=Decimal(0), metadata=ADDED)
    """As in a `SpendingGroup`."""


@frozen(kw_only=True)
class Activity:
    period_seconds: int
    periods: tuple[Period, ...]
    """Oldest first, and only those in which a run was started."""
    flows: tuple[str, ...]


def period_us(span_us: int) -> int:
    fitting = (n for n in _LENGTHS_SECONDS if n * 10**6 * (MOST_PERIODS - 1) >= span_us)
    return next(fitting, _LENGTHS_SECONDS[-1]) * 10**6


def activity_of(counted: Counted) -> Activity:
    groups: dict[int, list[Count]] = {}
    for count in counted.counts:
        groups.setdefault(count.start_us, []).append(count)
    periods = []
    for start_us, group in sorted(groups.items()):
        runs: Counter[str] = Counter()
        for count in group:
            runs[count.status] += count.runs
        periods.append(
            Period(
                start=moment(start_us),
                runs=dict(sorted(runs.items())),
                tokens=sum(count.tokens for count in group),
                usd=dollars(sum(count.usd_units for count in group)),
                estimated_calls=sum(count.estimated_calls for count in group),
                estimated_usd=dollars(sum(count.estimated_units for count in group)),
            )
        )
    flows = sorted({count.flow for group in groups.values() for count in group if count.flow})
    return Activity(
        period_seconds=counted.length_us // 10**6, periods=tuple(periods), flows=tuple(flows)
    )

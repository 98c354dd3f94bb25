"""What a host says of work that it ran itself. Whatever it leaves out stays a gap."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from enum import Enum
from types import MappingProxyType
from typing import Any, TypeVar

from attrs import field, frozen

from affidavit.contracts.added_fields import ADDED
from affidavit.contracts.budgets import Cost
from affidavit.contracts.names import checked_name, composed
from affidavit.contracts.plans.manifest import TOOL_EFFECTS, chosen
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import Effect

DEFAULT_STEP = "agent"
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
T = TypeVar("T")
_MOST_NAMED = 3
_LONGEST_NAME = 48


class _Missing(Enum):
    NOT_REPORTED = "not reported"

    def __repr__(self) -> str:
        return self.name


NOT_REPORTED: Any = _Missing.NOT_REPORTED
"""Stands for a result or an output that isn't known, since `None` can be a real one."""


def invalid(message: str) -> Refusal:
    return Refusal("observation.invalid", message)


def _tool(name: str) -> str:
    return checked_name("a tool's name", name)


def _step_id(name: str) -> str:
    return checked_name("a step's id", composed(name), forbidden="/")


def _effect(effect: str | None) -> Effect | None:
    return None if effect is None else chosen("an effect", effect, TOOL_EFFECTS)


def _by_name(what: str, values: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(values, Mapping) or any(type(name) is not str for name in values):
        raise invalid(f"Give {what} as a dict with string keys, not this {type(values).__name__}.")
    return MappingProxyType(dict(values))


def _arguments(values: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    return None if values is None else _by_name("a call's arguments", values)


def _inputs(values: Mapping[str, Any]) -> Mapping[str, Any]:
    return _by_name("an observation's inputs", values)


def _error(error: str | BaseException | None) -> str | None:
    if isinstance(error, BaseException):
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    if error is not None and not isinstance(error, str):
        raise invalid(f"Give an error as text or an exception, not a {type(error).__name__}.")
    return error


def _cost(cost: Cost | None) -> Cost | None:
    if cost is not None and not isinstance(cost, Cost):
        raise invalid(f"cost={cost!r:.80} is not valid. Give an af.Cost(tokens=, usd=).")
    return cost


def _moment(at: datetime | None) -> datetime | None:
    if at is not None and not (
        isinstance(at, datetime) and at.utcoffset() is not None and at >= EPOCH and at.year < 9000
    ):
        raise invalid(
            f"{at!r:.80} can't be a time. Give a datetime from 1970 on with a time zone, such as "
            "datetime.now(UTC)."
        )
    return at


def _all_of(kind: type[T], items: Iterable[T]) -> tuple[T, ...]:
    lone = isinstance(items, str) or not isinstance(items, Iterable)
    found: tuple[Any, ...] = (items,) if lone else tuple(items)
    for item in found:
        if not isinstance(item, kind):
            raise invalid(f"Expected a list of {kind.__name__}, and got a {type(item).__name__}.")
    return found


def _check_ending(
    what: str, value: object, error: str | None, start: datetime | None, end: datetime | None
) -> None:
    if error is not None and value is not NOT_REPORTED:
        raise invalid(f"{what} has both a value and an error. Report one of them.")
    if start and end and end < start:
        raise invalid(f"{what} ends at {end}, before it starts at {start}. Correct its times.")


@frozen
class ObservedCall:
    """With neither a `result` nor an `error`, its outcome is unknown.

    With no `arguments` they are unknown, and no rule that is shown the call can pass.
    """

    tool: str = field(converter=_tool)
    arguments: Mapping[str, Any] | None = field(default=None, converter=_arguments)
    result: Any = field(default=NOT_REPORTED, kw_only=True)
    error: str | None = field(default=None, converter=_error, kw_only=True)
    effect: Effect | None = field(default=None, converter=_effect, kw_only=True)
    """Used only if the observer flow doesn't declare the tool."""
    cost: Cost | None = field(default=None, converter=_cost, kw_only=True)
    started_at: datetime | None = field(default=None, converter=_moment, kw_only=True)
    ended_at: datetime | None = field(default=None, converter=_moment, kw_only=True)

    def __attrs_post_init__(self) -> None:
        what = f"The call to {self.tool!r}"
        _check_ending(what, self.result, self.error, self.started_at, self.ended_at)


def _calls(calls: Iterable[ObservedCall]) -> tuple[ObservedCall, ...]:
    return _all_of(ObservedCall, calls)


@frozen
class ObservedStep:
    id: str = field(converter=_step_id)
    calls: tuple[ObservedCall, ...] = field(default=(), converter=_calls)
    """In the order in which they were sent, unless their times say otherwise."""
    output: Any = field(default=NOT_REPORTED, kw_only=True)
    error: str | None = field(default=None, converter=_error, kw_only=True)
    started_at: datetime | None = field(default=None, converter=_moment, kw_only=True)
    ended_at: datetime | None = field(default=None, converter=_moment, kw_only=True)

    def __attrs_post_init__(self) -> None:
        _check_ending(f"Step {self.id!r}", self.output, self.error, self.started_at, self.ended_at)


def _steps(steps: Iterable[ObservedStep]) -> tuple[ObservedStep, ...]:
    return _all_of(ObservedStep, steps)


def _gaps(gaps: Iterable[str]) -> tuple[str, ...]:
    return tuple(checked_name("a gap", gap) for gap in _all_of(str, gaps))


@frozen
class Observation:
    """One run's worth of work."""

    steps: tuple[ObservedStep, ...] = field(converter=_steps)
    inputs: Mapping[str, Any] = field(factory=dict, converter=_inputs, kw_only=True)
    gaps: tuple[str, ...] = field(default=(), converter=_gaps, kw_only=True)
    """What the reporter knows to be missing. They go in events, so must quote no user's value."""
    unread: tuple[str, ...] = field(default=(), converter=_gaps, kw_only=True, metadata=ADDED)
    """Gaps that may hide a call. With any, no rule about calls can pass."""
    other_spans: frozenset[str] = field(default=frozenset(), eq=False, kw_only=True, metadata=ADDED)
    """The names of spans that weren't taken for calls. A flow may know one for a tool's."""
    place: str = field(default="", eq=False, kw_only=True)
    """Where it was read, for messages. It is not recorded."""

    def __attrs_post_init__(self) -> None:
        if not self.steps:
            raise invalid("An observation has no steps. Give at least one af.ObservedStep.")
        seen: set[str] = set()
        for step in self.steps:
            if step.id in seen:
                raise invalid(f"Step {step.id!r} is reported twice. Put its calls in one step.")
            seen.add(step.id)


class Gaps:
    """Collects what a report lacks, and gives one sentence for each kind of gap."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = {}
        self._unread: dict[str, dict[str, None]] = {}

    def add(self, kind: str, place: str) -> None:
        """`place` is a position or a name, and never a user's value."""
        self._places.setdefault(kind, {})[place] = None

    def add_unread(self, place: str, kind: str = "What looks like a call was not read") -> None:
        """Add a gap that may hide a call."""
        self._unread.setdefault(kind, {})[place] = None

    @property
    def unread(self) -> tuple[str, ...]:
        """For `Observation.unread`. Iterating gives only the other gaps."""
        return tuple(_sentences(self._unread))

    def __iter__(self) -> Iterator[str]:
        return _sentences(self._places)


def _sentences(places_by_kind: Mapping[str, Mapping[str, None]]) -> Iterator[str]:
    for kind, places in places_by_kind.items():
        # A name is left out whole, since part of a secret would get past the redactor.
        named = [place for place in places if len(place) <= _LONGEST_NAME][:_MOST_NAMED]
        rest = len(places) - len(named)
        more = f" and {rest:,} more" if rest else ""
        yield f"{kind}: {', '.join(named)}{more}." if named else f"{kind}: {rest:,} in all."

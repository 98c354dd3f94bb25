"""How far a replay may differ from its record: what a flow declares, and what that tolerates."""

from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Literal, TypeAlias

from attrs import field, frozen

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.locations import covers, parsed

MAX_SAMPLES = 1000
_MAX_EXPONENT = 1000
"""Exact arithmetic on a `Decimal` such as 1e999999999 would not end."""

_Tolerances: TypeAlias = Mapping[str, float | str] | tuple[tuple[str, str], ...]


def _invalid(name: str, value: object, wanted: str) -> Refusal:
    return Refusal("option.invalid", f"An envelope can't have {name}={value!r:.80}. Give {wanted}.")


def _path(path: object) -> str:
    if not isinstance(path, str):
        raise _invalid("path", path, "a string such as 'summary.text'")
    parsed(path.strip())
    return path.strip()


def _paths(given: str | Iterable[str]) -> tuple[str, ...]:
    many = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(sorted({_path(path) for path in (given if many else [given])}))


def _bound(given: object) -> str:
    """As text that is the same however the number was written."""
    text = str(given).strip()
    try:
        amount = Decimal(text.removesuffix("%"))
    except InvalidOperation:
        amount = Decimal("NaN")
    if not amount.is_finite() or amount < 0 or abs(amount.adjusted()) > 400:
        raise _invalid("tolerance", given, "a number of zero or more, or a share such as '5%'")
    digits = format(abs(amount), "f")
    return (digits.rstrip("0").rstrip(".") if "." in digits else digits) + "%" * text.endswith("%")


def _tolerances(given: _Tolerances) -> tuple[tuple[str, str], ...]:
    try:
        bounds = dict(given)
    except (TypeError, ValueError):
        raise _invalid("tolerances", given, "paths with bounds, as {'score': 0.05}") from None
    return tuple(sorted((_path(path), _bound(bound)) for path, bound in bounds.items()))


def _samples(given: int) -> int:
    if type(given) is not int or not 1 <= given <= MAX_SAMPLES:
        raise _invalid("samples", given, f"a whole number from 1 to {MAX_SAMPLES}")
    return given


def _rate(given: float) -> float:
    if type(given) not in (int, float) or not 0 < given <= 1:
        raise _invalid("pass_rate", given, "a number above 0 and at most 1, such as 0.9")
    return float(given)


@frozen(kw_only=True)
class Envelope:
    """With no arguments it is exact. No envelope lets a write differ.

    A path starts with a step's id for its output, `tool:NAME` for a read or model tool's calls,
    or `artifact:NAME`. It covers all that lies under it, and `*` and `**` are wildcards.
    """

    may_differ: tuple[str, ...] = field(default=(), converter=_paths)
    """Paths that may hold anything, as long as the checks hold."""
    tolerances: _Tolerances = field(default=(), converter=_tolerances)
    """By path, how far a number may move: an amount, or a share of the recorded one as `"5%"`."""
    samples: int = field(default=1, converter=_samples)
    """How often a replay with fresh calls is made."""
    pass_rate: float = field(default=1.0, converter=_rate)
    """The share of those samples that must stay inside the envelope."""

    @property
    def kind(self) -> Literal["exact", "invariant_preserving", "statistically_bounded"]:
        if self.tolerances or self.samples > 1:
            return "statistically_bounded"
        return "invariant_preserving" if self.may_differ else "exact"


EXACT = Envelope()


def as_envelope(given: object) -> Envelope | None:
    """`None` for an exact one, so that declaring the default doesn't change a plan."""
    if given is None or given == EXACT or given == "exact":
        return None
    if not isinstance(given, Envelope):
        raise Refusal(
            "option.invalid",
            f"{given!r:.80} can't be an envelope. Use 'exact', or an af.Envelope with "
            "may_differ=[paths] or tolerances={path: bound}.",
        )
    return given


def may_differ(envelope: Envelope, place: Sequence[object]) -> bool:
    return any(covers(parsed(path), place) for path in envelope.may_differ)


def tolerates(envelope: Envelope, place: Sequence[object], before: object, after: object) -> bool:
    """Whether the value at `place`, a trail of keys and indexes, may change in this way.

    Every tolerance that covers the place must hold, even inside a path that may differ.
    """
    tolerances = dict(envelope.tolerances)
    bounds = [str(bound) for path, bound in tolerances.items() if covers(parsed(path), place)]
    old, new = _exactly(before), _exactly(after)
    if not bounds or old is None:
        return may_differ(envelope, place) and not _holds_bounded(envelope, place, before)
    return new is not None and all(abs(new - old) <= _width(bound, old) for bound in bounds)


def _holds_bounded(envelope: Envelope, place: Sequence[object], before: object) -> bool:
    """Whether a bounded number went with a whole container that was removed or replaced."""
    if not envelope.tolerances:
        return False
    if isinstance(before, dict | list | tuple):
        parts = before.items() if isinstance(before, dict) else enumerate(before)
        return any(_holds_bounded(envelope, (*place, key), part) for key, part in parts)
    paths = dict(envelope.tolerances)
    return _exactly(before) is not None and any(covers(parsed(path), place) for path in paths)


def _width(bound: str, recorded: Fraction) -> Fraction:
    if bound.endswith("%"):
        return abs(recorded) * Fraction(bound[:-1]) / 100
    return Fraction(bound)


def _exactly(value: object) -> Fraction | None:
    """A float counts as it is written, so that 0.8 and 0.85 are 0.05 apart."""
    if type(value) is int:
        return Fraction(value)
    number = Decimal(repr(value)) if type(value) is float else value
    if isinstance(number, Decimal) and number.is_finite():
        return Fraction(number) if abs(number.adjusted()) <= _MAX_EXPONENT else None
    return None

"""What an envelope allows at one place."""

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

from affidavit.contracts.plans.envelope import Envelope
from affidavit.contracts.values.patterns import covers, parsed

_MAX_EXPONENT = 1000
"""Exact arithmetic on a `Decimal` such as 1e999999999 would not end."""


def may_differ(envelope: Envelope, place: Sequence[object]) -> bool:
    return any(covers(parsed(path), place) for path in envelope.may_differ)


def tolerates(envelope: Envelope, place: Sequence[object], before: object, after: object) -> bool:
    """Where tolerances name a place, all of them must hold, whatever else may differ around it."""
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

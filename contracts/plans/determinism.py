"""How much a flow may depend on what its inputs don't decide, and how much it did."""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import Any

from attrs import Attribute, field, frozen

from affidavit.contracts.refusals import Refusal, suggestion

SOURCES = ("random", "clock", "data", "model", "human")
PREFIX = "entropy."
"""The budget ledger counts the uses of a source under this and its name, as `entropy.clock`."""


class DeterminismLevel(StrEnum):
    STRICT = "strict"
    """Only seeded randomness."""
    BOUNDED = "bounded"
    """Only the sources named, each up to a number of uses."""
    PROBABILISTIC = "probabilistic"
    """Only the sources named, with or without a limit."""
    UNCONSTRAINED = "unconstrained"
    """Any source, but for those that are limited."""


class Violation(StrEnum):
    HALT = "halt"
    DEGRADE = "degrade"
    NON_CERTIFIABLE = "non_certifiable"


def _member(kind: type[StrEnum], value: str) -> Any:
    if value not in tuple(kind):
        known = ", ".join(kind)
        raise Refusal(
            "option.invalid", f"{value!r} is not one of {known}.{suggestion(str(value), kind)}"
        )
    return kind(value)


def _level(value: str) -> DeterminismLevel:
    return DeterminismLevel(_member(DeterminismLevel, value))


def _violation(value: str) -> Violation:
    return Violation(_member(Violation, value))


def _allowance(owner: "Determinism", source: "Attribute[Any]", value: object) -> None:
    if value is None or value is False:
        return
    if value is not True and (type(value) is not int or value < 0):
        wanted = "a number of uses, True for any number, or False for none"
    elif owner.level is DeterminismLevel.STRICT and source.name != "random":
        wanted = "another level: a strict flow has only seeded randomness"
    elif owner.level is DeterminismLevel.BOUNDED and value is True:
        wanted = "a number of uses, since the flow is bounded"
    else:
        return
    raise Refusal("option.invalid", f"{source.name}={value!r} is not valid. Give {wanted}.")


@frozen
class Determinism:
    """Each source is a number of uses, or `True` for any.

    `random` counts draws and UUIDs, `clock` readings of `ctx.now`, `data` read calls, `model`
    model calls, and `human` questions.
    """

    level: DeterminismLevel = field(default=DeterminismLevel.UNCONSTRAINED, converter=_level)
    random: bool | int | None = field(default=None, kw_only=True, validator=_allowance)
    clock: bool | int | None = field(default=None, kw_only=True, validator=_allowance)
    data: bool | int | None = field(default=None, kw_only=True, validator=_allowance)
    model: bool | int | None = field(default=None, kw_only=True, validator=_allowance)
    human: bool | int | None = field(default=None, kw_only=True, validator=_allowance)
    on_violation: Violation = field(default=Violation.HALT, kw_only=True, converter=_violation)

    def violations(
        self, spent: Mapping[str, int], next_use: str | None
    ) -> Iterator[tuple[str, str]]:
        """A code and a summary for each source that is overused, or would be by `next_use`."""
        for source in SOURCES:
            allowed = getattr(self, source)
            if allowed is True or (
                allowed is None and self.level is DeterminismLevel.UNCONSTRAINED
            ):
                continue
            if spent.get(PREFIX + source, 0) + (source == next_use) <= (allowed or 0):
                continue
            if allowed:
                yield "entropy.exhausted", f"The flow's {allowed} uses of {source} entropy ran out"
            else:
                yield (
                    "entropy.undeclared",
                    f"A {self.level} flow used {source} entropy without declaring it",
                )


def as_determinism(given: Determinism | str | None) -> Determinism | None:
    return given if given is None or isinstance(given, Determinism) else Determinism(given)


@frozen(kw_only=True)
class Entropy:
    """A run's uses of each source, and the narrowest level that would have allowed them."""

    level: DeterminismLevel = DeterminismLevel.STRICT
    random: int = 0
    clock: int = 0
    data: int = 0
    model: int = 0
    human: int = 0


def entropy_of(spent: Mapping[str, int], *, degraded: bool) -> Entropy:
    uses = {source: spent.get(PREFIX + source, 0) for source in SOURCES}
    if degraded:
        level = DeterminismLevel.UNCONSTRAINED
    elif uses["model"]:
        level = DeterminismLevel.PROBABILISTIC
    elif uses["clock"] or uses["data"] or uses["human"]:
        level = DeterminismLevel.BOUNDED
    else:
        level = DeterminismLevel.STRICT
    return Entropy(level=level, **uses)

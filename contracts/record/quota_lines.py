"""The lines in which parked runs wait for room in a quota."""

from typing import NamedTuple

from affidavit.contracts.names import CALL_SEGMENT
from affidavit.contracts.record import events as e
from affidavit.contracts.record.ledger import usd_units
from affidavit.contracts.values.jsontext import dumps_text, loads

NO_LINE = ""
"""In place of a line's name, for a run that its quota no longer binds."""


class Line(NamedTuple):
    quota: str
    """Its id."""
    value: str
    dimension: str
    revision: str | None = None
    """Of the quota when it refused, if the line is nested or keyed."""
    until_us: int | None = None
    is_nested: bool = False
    """Its calls are inside tools, so room in the same period may be what those gave back."""
    is_keyed: bool = False
    """Its calls have `once_per` keys, so another run's write may have left them needing no room."""

    @classmethod
    def of(cls, shortage: e.Shortage, call: e.Call, *, is_keyed: bool = False) -> "Line":
        is_nested = f"/{CALL_SEGMENT}" in call.path
        revision = shortage.revision if is_nested or is_keyed else None
        place = shortage.id, shortage.value or "", shortage.dimension
        return cls(*place, revision, shortage.until_us if is_nested else None, is_nested, is_keyed)

    @classmethod
    def named(cls, name: str) -> "Line":
        return cls(*loads(name))

    @property
    def name(self) -> str:
        return dumps_text(list(self))

    def is_barred(self, revision: str, now_us: int) -> bool:
        is_same_period = self.until_us is None or now_us < self.until_us
        return self.is_nested and self.revision == revision and is_same_period


def start_of_names(quota_id: str) -> str:
    """What the names of all of a quota's lines begin with."""
    return dumps_text([quota_id]).removesuffix("]")


def need_of(shortage: e.Shortage) -> int:
    """In the units of its dimension."""
    if shortage.dimension != "usd":
        return int(shortage.needed)
    return usd_units(shortage.needed)

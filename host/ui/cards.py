"""What the card of a request shows besides the request."""

from collections.abc import Sequence
from datetime import UTC, datetime

from attrs import frozen

import affidavit as af
from affidavit.contracts.phrases import counted
from affidavit.ui.edits import EditField, edit_fields, is_withheld

_UNITS = (("day", 86_400), ("hour", 3_600), ("minute", 60))


@frozen
class Card:
    fields: Sequence[EditField]
    is_withheld: bool
    age: str | None
    time_left: str | None
    """`None` with no deadline, and empty once it has passed."""


def card(request: af.Request) -> Card:
    now, opened, expires = datetime.now(UTC), request.created_at, request.expires_at
    return Card(
        fields=list(edit_fields(request)),
        is_withheld=is_withheld(request),
        age=_roughly(now, opened) if opened else None,
        time_left=None if expires is None else _roughly(expires, now) * (expires > now),
    )


def _roughly(later: datetime, earlier: datetime) -> str:
    seconds = int((later - earlier).total_seconds())
    for unit, length in _UNITS:
        if seconds >= (length if unit == "minute" else 2 * length):
            return counted(seconds // length, unit)
    return "under a minute"

"""Times and ages as the values of options."""

import re
from datetime import UTC, datetime, timedelta

import click

# There is no `m`: whoever meant months would erase all but the last few minutes.
_UNITS = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_AGE = re.compile(rf"([0-9]+) ?({'|'.join(_UNITS)})")
_AGES = "an age such as 90s, 15min, 12h, 7d or 8w"


def ago(text: str) -> datetime:
    if not (age := _AGE.fullmatch(text.strip())):
        raise click.BadParameter(f"{text!r:.80} is not {_AGES}.")
    try:
        return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])})
    except (OverflowError, ValueError):
        raise click.BadParameter(f"{text!r:.80} is before year 1. Give a smaller age.") from None


def age_or_moment(text: str) -> datetime:
    """A moment is local unless it has a zone."""
    if _AGE.fullmatch(text.strip()):
        return ago(text)
    try:
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"{text!r:.80} is not a time. Give 2025-01-31, 2025-01-31T09:00Z, or {_AGES}."
        ) from None

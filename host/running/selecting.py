"""Checking the options that choose among runs."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import TypeAlias

from affidavit.contracts.names import checked_name
from affidavit.contracts.plans.manifest import chosen
from affidavit.contracts.reading.selection import Selection
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import Mode, Status

Statuses: TypeAlias = Status | str | Iterable[Status | str] | None

_EPOCH = datetime.fromtimestamp(0, UTC)


def selection(
    status: Statuses,
    flow: str | None,
    mode: Mode | str | None,
    since: datetime | None,
    until: datetime | None,
) -> Selection:
    statuses = [status] if isinstance(status, str) else status or ()
    return Selection(
        statuses=tuple(chosen("a status", name, Status).value for name in statuses),
        flow=flow and checked_name("a flow's name", flow),
        modes=() if mode is None else (chosen("a mode", mode, Mode).value,),
        since_us=_microseconds("since", since),
        until_us=_microseconds("until", until),
    )


def check_count(option: str, count: object) -> None:
    if type(count) is not int or not 1 <= count <= 2**31:
        raise Refusal("option.invalid", f"{option}={count!r:.80} is not valid. Give 1 or more.")


def _microseconds(option: str, moment: datetime | None) -> int | None:
    if moment is None:
        return None
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise Refusal(
            "option.invalid", f"{option}={moment!r:.80} is not valid. Give a datetime with a zone."
        )
    return (moment - _EPOCH) // timedelta(microseconds=1)

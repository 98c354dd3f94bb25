"""Checking the options that choose among runs."""

from collections.abc import Iterable
from datetime import datetime
from typing import TypeAlias

from affidavit.contracts.limits import microseconds
from affidavit.contracts.names import checked_name
from affidavit.contracts.plans.manifest import chosen
from affidavit.contracts.summaries.listings import Selection
from affidavit.contracts.vocabulary import Mode, Status

Statuses: TypeAlias = Status | str | Iterable[Status | str] | None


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
        since_us=None if since is None else microseconds("since", since),
        until_us=None if until is None else microseconds("until", until),
    )

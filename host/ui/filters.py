"""The filters that the list of runs and the spending page share, as people type them."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from attrs import frozen

import affidavit as af
from affidavit.contracts.names import composed
from affidavit.ui.addresses import link
from affidavit.ui.visit import Visit

MODES = tuple(mode for mode in af.Mode if mode is not af.Mode.PLAN)


@frozen
class Filters:
    flow: str | None = None
    mode: str | None = None
    labels: Mapping[str, str] | None = None
    since: datetime | None = None
    until: datetime | None = None

    @property
    def options(self) -> dict[str, Any]:
        """For `runs`, `activity` and `spending`."""
        return {name: getattr(self, name) for name in ("flow", "mode", "labels", "since", "until")}

    @property
    def pairs(self) -> list[str]:
        return [f"{key}={value}" for key, value in (self.labels or {}).items()]

    def typed(self, name: str) -> str:
        """A time as its field takes it."""
        at: datetime | None = getattr(self, name)
        return at.isoformat()[:19].removesuffix(":00") if at else ""

    def link(self, page: str, /, **more: object) -> str:
        """The address of `page` with these filters."""
        query = {**self.options, "labels": None, "label": self.pairs}
        return link(page, **query | more)


async def filters_of(visit: Visit, names: af.Names) -> Filters:
    labels: dict[str, str] = {}
    for pair in filter(str.strip, visit.labels):
        key, equals, value = pair.partition("=")
        key = _meant(key, names.label_keys)
        if value != value.strip() and not await visit.runtime.runs(labels={key: value}, limit=1):
            value = value.strip()
        if not equals or labels.setdefault(key, value) != value:
            message = f"{pair!r:.80} is not a label to filter by. Give KEY=VALUE, once for a key."
            raise af.Refusal("option.invalid", message)
    since, until = visit.time("since"), visit.time("until")
    if since and until and since > until:
        raise af.Refusal("option.invalid", "The period ends before it begins. Swap its two times.")
    return Filters(
        flow=_meant(visit.query.get("flow", ""), names.flows) or None,
        mode=visit.text("mode") or None,
        labels=labels,
        since=since,
        until=until,
    )


def _meant(typed: str, names: Iterable[str]) -> str:
    """The one name that differs from what was typed by no more than case and spaces."""
    alike = [name for name in names if _loosely(name) == _loosely(typed)]
    if typed in alike:
        return typed
    return alike[0] if len(alike) == 1 else typed.strip()


def _loosely(name: str) -> str:
    return " ".join(composed(name).casefold().split())

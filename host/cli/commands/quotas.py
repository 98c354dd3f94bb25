"""`quota set`, `quota remove` and `quota list`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.text import Text

import affidavit as af
from affidavit.cli.invocation import Invocation, Outcome
from affidavit.cli.terminal import line, spaced
from affidavit.contracts.budgets import Exhaustion
from affidavit.contracts.quotas.declaration import Quota, QuotaReport, QuotaUse
from affidavit.contracts.quotas.rules import DIMENSIONS
from affidavit.storage.addresses import place_of


async def set_quota(invocation: Invocation, name: str, by: str, **terms: Any) -> Outcome:
    quota = Quota(name, **terms)
    is_new = not af.store_exists(invocation.store)
    async with invocation.runtime(create=True) as runtime:
        if is_new:  # In the wrong folder, a stop switch would seem to be set and stop nothing.
            invocation.terminal.note(
                f"Warning: there was no store at {place_of(invocation.store)}, so one was "
                "made. The quota binds only runs there. For another store, give --store."
            )
        await runtime.set_quota(quota, by=by)
        found = [report for report in await runtime.quotas() if report.quota.name == name]
    return Outcome(found[0] if found else None, [Text("✓ set", "bold green"), *_view(found)])


async def remove_quota(invocation: Invocation, name: str, by: str) -> Outcome:
    async with invocation.runtime() as runtime:
        await runtime.remove_quota(name, by=by)
    return Outcome({"removed": name}, [spaced(Text("✓ removed", "bold green"), line(name))])


async def list_quotas(
    invocation: Invocation, labels: Mapping[str, str] | None, limit: int
) -> Outcome:
    found: list[QuotaReport] = []
    if not invocation.is_unused_folder():
        async with invocation.runtime() as runtime:
            found = await runtime.quotas(labels=labels or None, limit=limit)
    return Outcome(found, _view(found))


def _view(reports: Sequence[QuotaReport]) -> Iterator[Text]:
    if not reports:
        yield Text("No quotas.")
    for report in reports:
        yield spaced(line(report.quota.name, "bold"), line(" · ".join(_terms(report)), "dim"))
        for use in report.use:
            yield _use_line(report.quota, use)
        if not report.use:
            yield spaced(Text("  unused"), _figures(report.quota, QuotaUse(value=None)))
        if (more := report.allowances - len(report.use)) > 0:
            yield Text(f"  and {more:,} more. Use --limit N, or --label KEY=VALUE.", "dim")


def _terms(report: QuotaReport) -> Iterator[str]:
    quota = report.quota
    yield f"each {quota.period}" if quota.period else "all time"
    if quota.per:
        yield f"per {quota.per}"
    if quota.where:
        yield "where " + ", ".join(f"{key}={value}" for key, value in quota.where.items())
    yield "then runs wait" if quota.on_exhaustion is Exhaustion.WAIT else "then runs fail"
    if report.resets_at:
        yield f"resets {report.resets_at:%Y-%m-%d %H:%M} UTC"


def _use_line(quota: Quota, use: QuotaUse) -> Text:
    whose = f"no {quota.per}" if use.value is None else f"{quota.per}={use.value}"
    return Text("  ") + spaced(line(whose) if quota.per else None, _figures(quota, use))


def _figures(quota: Quota, use: QuotaUse) -> Text:
    parts = []
    for dimension in DIMENSIONS:
        if (limit := getattr(quota, dimension)) is not None:
            used = getattr(use, dimension)
            words = f"{used:,} of {limit:,} {dimension}"
            words = f"${used:,f} of ${limit:,f}" if dimension == "usd" else words
            parts.append(Text(words, "red" if used >= limit else ""))
    return spaced(*parts, between=" · ")

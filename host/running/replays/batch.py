"""Choosing many runs, and replaying several of them at a time."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import datetime
from typing import TypeAlias

import anyio

from affidavit.contracts.judging.reports import ReplayReport
from affidavit.contracts.names import checked_name
from affidavit.contracts.plans.manifest import chosen
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import Mode, Status
from affidavit.declaring.flow import Flow
from affidavit.running.reader import Reader
from affidavit.running.replays.replayer import Replayer, uncertifiable

Progress: TypeAlias = Callable[[ReplayReport, int, int], object]

SEALED = tuple(status for status in Status if status.sealed)

_PAGE = 100
_CONCERN_EVERY_RUN = ("runtime.", "store.", "grant.", "replay.")
"""The starts of the refusal codes that end a batch. Any other is one run's own."""


async def selected_runs(
    reader: Reader,
    name: str | None,
    status: Status | str | Iterable[Status | str] | None,
    since: datetime | None,
    until: datetime | None,
    limit: int | None,
) -> list[str]:
    """Newest first."""
    if limit is not None:
        _check_count("limit", limit)
    earliest, latest = _microseconds("since", since), _microseconds("until", until)
    statuses = [status] if isinstance(status, str) else status or SEALED
    run_ids = await reader.ids(
        statuses=tuple(chosen("a status to replay", each, SEALED).value for each in statuses),
        flow=None if name is None else checked_name("a flow's name", name),
        modes=(Mode.LIVE.value,),
        limit=limit if latest is None else None,
    )
    if earliest is None and latest is None:
        return list(run_ids)
    found: list[str] = []
    for start in range(0, len(run_ids), _PAGE):
        firsts = [stored.entries[0] for stored in await reader.stored(run_ids[start:][:_PAGE])]
        recent = [first for first in firsts if earliest is None or first.at_us >= earliest]
        found += (first.run_id for first in recent if latest is None or first.at_us < latest)
        if not recent or (limit is not None and len(found) >= limit):
            break
    return found[:limit]


async def replay_each(
    replayer: Replayer,
    flow: Flow | Callable[[str], Awaitable[Flow]],
    run_ids: Sequence[str],
    concurrency: int,
    progress: Progress | None,
) -> list[ReplayReport]:
    _check_count("concurrency", concurrency)
    waiting = iter(run_ids)
    reports: dict[str, ReplayReport] = {}

    async def work() -> None:
        for run_id in waiting:
            report = reports[run_id] = await _replayed(replayer, flow, run_id)
            if progress is not None:
                progress(report, len(reports), len(run_ids))

    try:
        async with anyio.create_task_group() as tasks:
            for _ in range(min(concurrency, len(run_ids))):
                tasks.start_soon(work)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    return [reports[run_id] for run_id in run_ids]


async def _replayed(
    replayer: Replayer, flow: Flow | Callable[[str], Awaitable[Flow]], run_id: str
) -> ReplayReport:
    try:
        return await replayer.replay(run_id, await flow(run_id) if callable(flow) else flow)
    except Refusal as refusal:
        if refusal.code.startswith(_CONCERN_EVERY_RUN):
            raise
        return uncertifiable(run_id, [f"{refusal.message} [{refusal.code}]"])


def _check_count(option: str, count: object) -> None:
    if type(count) is not int or not 1 <= count <= 2**31:
        raise Refusal("option.invalid", f"{option}={count!r:.80} is not valid. Give 1 or more.")


def _microseconds(option: str, moment: datetime | None) -> int | None:
    if moment is None:
        return None
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise Refusal(
            "option.invalid", f"{option}={moment!r:.80} is not valid. Give a datetime with a zone."
        )
    return round(moment.timestamp() * 10**6)

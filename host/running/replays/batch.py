"""Choosing many runs, and replaying several of them at a time."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import datetime
from typing import TypeAlias

import anyio

from affidavit.contracts.judging.reports import ReplayReport
from affidavit.contracts.options import checked_count
from affidavit.contracts.plans.manifest import chosen
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import Mode, Status
from affidavit.declaring.flow import Flow
from affidavit.running.reader import Reader
from affidavit.running.replays.replayer import Replayer, uncertifiable
from affidavit.running.selecting import selection

Progress: TypeAlias = Callable[[ReplayReport, int, int], object]

SEALED = tuple(status for status in Status if status.sealed)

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
        checked_count("limit", limit)
    statuses = [status] if isinstance(status, str) else status or SEALED
    sealed = [chosen("a status to replay", each, SEALED) for each in statuses]
    return list(await reader.ids(selection(sealed, name, Mode.LIVE, since, until), limit=limit))


async def replay_each(
    replayer: Replayer,
    flow: Flow | Callable[[str], Awaitable[Flow]],
    run_ids: Sequence[str],
    concurrency: int,
    progress: Progress | None,
) -> list[ReplayReport]:
    checked_count("concurrency", concurrency)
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

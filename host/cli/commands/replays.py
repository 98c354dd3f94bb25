"""`replay` and `diff`."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from itertools import count
from typing import Any, TypeAlias

import click

import affidavit as af
from affidavit.cli.exits import FOR_VERDICT
from affidavit.cli.invocation import Invocation, Outcome, on_loop
from affidavit.cli.progress import interruptible
from affidavit.cli.recorded_flows import Recorded, flow_of, read_recorded
from affidavit.cli.report_files import ReportFile
from affidavit.cli.views.replays import (
    diff_view,
    junit_xml,
    progress_line,
    replay_view,
    summary_view,
)
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.verdicts.reports import ReplayReport, ReplaySummary, summarise
from affidavit.defaults import BACKENDS
from affidavit.flows.backends import default_backend
from affidavit.offline import open_packet
from affidavit.runtime.replays import SEALED

_UNCHANGED = "The runs themselves are unchanged."
_PAGE = 200
_MISMATCH = "backend.mismatch"
_Opener: TypeAlias = Callable[[], AbstractAsyncContextManager[tuple[af.Runtime, str]]]
"""Opens the place where a run is, and gives the run's id."""


def replay(
    invocation: Invocation,
    run: str | None,
    target: str | None,
    fresh: tuple[str, ...],
    everything: bool,
    junit: str | None,
    archive: str | None,
    **selection: Any,
) -> Outcome:
    given = {option: value for option, value in selection.items() if value}
    if run is None and not everything:
        raise click.UsageError("Name a run or a packet to replay, or give --all")
    if run is None and archive is not None:
        raise click.UsageError("--archive needs the id of a run")
    if run is not None and given:
        option = min(given).replace("labels", "label")
        raise click.UsageError(f"--{option} selects runs for --all, so leave out {run!r}")
    results = None if junit is None else ReportFile.emptied("--junit", junit)
    if run is None:
        summary = _replay_all(invocation, target, fresh, **given)
        reports = summary.reports
        if any(f"[{_MISMATCH}]" in found.message for one in reports for found in one.differences):
            invocation.terminal.note(
                "Some runs met the wrong event loop, so their code was not judged. Replay those "
                "with --backend."
            )
        outcome = Outcome(summary, summary_view(summary), FOR_VERDICT[summary.verdict])
    else:
        reports = (report := _replay_one(invocation, run, archive, target, fresh),)
        view = replay_view(report, everything=everything)
        outcome = Outcome(report, view, FOR_VERDICT[report.verdict])
    if results is not None:
        results.write(junit_xml(reports))
    return outcome


def _replay_one(
    invocation: Invocation,
    run: str,
    archive: str | None,
    target: str | None,
    fresh: tuple[str, ...],
) -> ReplayReport:
    copy = _opener_of_copy(invocation, run, archive)

    async def look() -> Recorded:
        async with copy() if copy else invocation.run_named(run) as (runtime, run_id):
            return await read_recorded(runtime, run_id, target)

    recorded = on_loop(look)
    flow = flow_of(invocation, recorded, target)
    backend = invocation.backend_for(flow, recorded.backend)

    async def work() -> ReplayReport:
        async with copy() if copy else invocation.run_named(recorded.run_id) as (runtime, run_id):
            with interruptible(invocation, "replaying", advice="The run itself is unchanged."):
                return await runtime.replay(run_id, flow, fresh=fresh)

    try:
        return on_loop(work, backend)
    except Refusal as refusal:
        if refusal.code != _MISMATCH:
            raise
        (other,) = set(BACKENDS) - {backend}
        advice = f"The replay ran on {backend}, and has no verdict. Give --backend {other}."
        raise Refusal(_MISMATCH, f"{refusal.message} {advice}") from None


def _opener_of_copy(invocation: Invocation, text: str, archive: str | None) -> _Opener | None:
    """Opens the archive or packet that holds the run, or is `None` if the store does.

    A run of the store wins over a file of the same name, which `./NAME` still reaches.
    """
    limits, file = invocation.limits, os.path.expanduser(text)
    if archive is not None:
        return partial(af.open_archived, archive, text, tenant=invocation.tenant, limits=limits)
    if os.path.isfile(file) and not on_loop(partial(_names_a_run, invocation, text)):
        return partial(open_packet, file, limits=limits)
    return None


async def _names_a_run(invocation: Invocation, text: str) -> bool:
    try:
        async with invocation.run_named(text) as (_, run_id):
            return text in (run_id, "last")
    except Refusal:
        return False


def _replay_all(
    invocation: Invocation,
    target: str | None,
    fresh: tuple[str, ...],
    *,
    name: str | None = None,
    jobs: int = 8,
    **filters: Any,
) -> ReplaySummary:
    """Replay the selected runs in one batch for each event loop that they need."""
    given = None if target is None else invocation.load(target)
    name = given.name if name is None and given is not None else name
    selected = on_loop(partial(_select, invocation, target, name, **filters))
    flows = _Flows(invocation, given)
    batches: dict[str, list[str]] = defaultdict(list)
    for run_id, recorded in selected.items():
        batches[flows.add(run_id, recorded)].append(run_id)
    done = count(1)

    def progress(report: ReplayReport, *_: int) -> None:
        invocation.terminal.show_on_stderr([progress_line(report, next(done), len(selected))])

    async def replay_batch(run_ids: list[str]) -> ReplaySummary:
        async with invocation.runtime() as runtime:
            with interruptible(invocation, "replaying", advice=_UNCHANGED):
                return await runtime.replay_all(
                    flows.of_run if given is None else given,
                    name=name,
                    run_ids=run_ids,
                    fresh=fresh,
                    concurrency=jobs,
                    progress=progress,
                )

    reports: dict[str, ReplayReport] = {}
    # Even with no run, so that a flow or a --fresh that can't be replayed is refused.
    for backend, run_ids in (batches or {"trio": []}).items():
        summary = on_loop(partial(replay_batch, run_ids), backend)
        reports |= {report.run_id: report for report in summary.reports}
    return summarise([reports[run_id] for run_id in selected if run_id in reports])


async def _select(
    invocation: Invocation,
    target: str | None,
    name: str | None,
    *,
    status: tuple[str, ...] = SEALED,
    limit: int | None = None,
    **period: Any,
) -> dict[str, Recorded | Refusal]:
    """What the record says of each run that `--all` selects, newest first."""
    selected: dict[str, Recorded | Refusal] = {}
    async with invocation.runtime() as runtime:
        listed = partial(runtime.runs, status=status, flow=name, mode=af.Mode.LIVE, **period)
        with interruptible(invocation, "reading", advice=_UNCHANGED):
            while page := await listed(
                limit=_PAGE if limit is None else min(_PAGE, limit - len(selected)),
                before=next(reversed(selected), None),
            ):
                for run in page:
                    try:
                        selected[run.id] = await read_recorded(runtime, run.id, target)
                    except Refusal as refusal:
                        selected[run.id] = refusal
    return selected


class _Flows:
    """Each run's flow, or why it has none. Runs of one origin share a flow."""

    def __init__(self, invocation: Invocation, given: af.Flow | None) -> None:
        self._invocation = invocation
        self._given = given
        self._by_origin: dict[str | None, af.Flow] = {}
        self._by_run: dict[str, af.Flow | Refusal] = {}
        self._defaults: dict[af.Flow, str] = {}

    def add(self, run_id: str, recorded: Recorded | Refusal) -> str:
        """Load a run's flow, and give the event loop to replay it on."""
        try:
            if isinstance(recorded, Refusal):
                raise recorded
            flow = self._by_run[run_id] = self._given or self._loaded(recorded)
        except Refusal as refusal:
            self._by_run[run_id] = refusal
            return self._invocation.backend or "trio"
        if flow not in self._defaults:
            self._defaults[flow] = default_backend(flow)
        return self._invocation.backend_for(flow, recorded.backend or self._defaults[flow])

    async def of_run(self, run_id: str) -> af.Flow:
        if isinstance(found := self._by_run[run_id], Refusal):
            raise found
        return found

    def _loaded(self, recorded: Recorded) -> af.Flow:
        if recorded.origin not in self._by_origin:
            self._by_origin[recorded.origin] = flow_of(self._invocation, recorded, None)
        return self._by_origin[recorded.origin]


async def diff(invocation: Invocation, a: str, b: str, everything: bool) -> Outcome:
    async with invocation.run_named(a) as (runtime, first):
        found = await runtime.diff(first, await runtime.find(b))
    return Outcome(found, diff_view(found, everything=everything))

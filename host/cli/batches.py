"""`replay --all`: the selected runs, in one batch for each event loop."""

from collections import defaultdict
from functools import partial
from itertools import count
from typing import Any

import affidavit as af
from affidavit.cli.invocation import Invocation, on_loop
from affidavit.cli.origins import Recorded, flow_of, read_recorded
from affidavit.cli.views.replays import progress_line
from affidavit.cli.watching import interruptible
from affidavit.contracts.judging.comparing.tallies import summarise
from affidavit.contracts.judging.reports import ReplayReport, ReplaySummary
from affidavit.contracts.refusals import Refusal
from affidavit.declaring.backends import default_backend
from affidavit.running.replays.batch import SEALED

_UNCHANGED = "The runs themselves are unchanged."
_PAGE = 200


def replay_all(
    invocation: Invocation,
    target: str | None,
    fresh: tuple[str, ...],
    *,
    name: str | None = None,
    jobs: int = 8,
    **filters: Any,
) -> ReplaySummary:
    given = None if target is None else invocation.load(target)
    name = given.name if name is None and given is not None else name
    selected = on_loop(partial(_select, invocation, target, name, **filters))
    flows = _Flows(invocation, given)
    batches: dict[str, list[str]] = defaultdict(list)
    for run_id, recorded in selected.items():
        batches[flows.add(run_id, recorded)].append(run_id)
    done = count(1)

    def progress(report: ReplayReport, *_: int) -> None:
        invocation.terminal.complain([progress_line(report, next(done), len(selected))])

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
    """Newest first."""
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

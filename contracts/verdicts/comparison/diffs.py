"""Where two runs first part, and which of their other differences follow from that."""

from collections.abc import Iterator, Mapping, Sequence

from affidavit.contracts.names import ROOT
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.state import Record, StepState
from affidavit.contracts.verdicts.comparison.order import reordered_writes
from affidavit.contracts.verdicts.comparison.pair import Pair, Side
from affidavit.contracts.verdicts.comparison.steps import (
    every_step,
    finding_differences,
    input_differences,
)
from affidavit.contracts.verdicts.reports import ComparedCall, Difference, RunDiff
from affidavit.contracts.vocabulary import Status


def diff_runs(a: Record, b: Record, payloads: Mapping[Ref, bytes], drift: Sequence[str]) -> RunDiff:
    pair = Pair(Side(a, "the first run"), Side(b, "the second"), payloads)
    steps = pair.steps()
    unreached = list(every_step(pair, (step for step in steps if _unreached(pair, *step))))
    found = [
        *input_differences(pair, ROOT, ROOT),
        *every_step(pair, (step for step in steps if not _unreached(pair, *step))),
        *reordered_writes(pair),
        *finding_differences(pair),
    ]
    endings = [*unreached, *_status(pair)]
    first = next(iter([*found, *endings]), None)
    reached = _downstream(pair, _names(pair, found[0])) if found else set()
    following = [each for each in found[1:] if _names(pair, each) & reached]
    independent = [each for each in found[1:] if not _names(pair, each) & reached]
    if not found:
        following += endings[1:]
    elif _can_stop(independent) and not _can_stop([found[0], *following]):
        independent += endings
    else:
        following += endings
    return RunDiff(
        a=a.run_id,
        b=b.run_id,
        first=first,
        following=tuple(following),
        independent=tuple(independent),
        drift=tuple(drift),
        stopped_at={side.record.run_id: _strays(pair, side) for side in (pair.old, pair.new)},
    )


def _strays(pair: Pair, side: Side) -> tuple[ComparedCall, ...]:
    calls = (
        pair.whole_call(side, step.stray, edited=False, visibility=step.started.visibility)
        for step in side.record.steps.values()
        if step.stray
    )
    return tuple(filter(None, calls))


def _unreached(pair: Pair, before: StepState | None, after: StepState | None) -> bool:
    """Whether one run lacks a step because it didn't get that far, which something else caused."""
    record = (pair.new if before else pair.old).record
    ended_early = record.flows[ROOT].stop is not None or not record.status.sealed
    return not (before and after) and ended_early


def _can_stop(differences: Sequence[Difference]) -> bool:
    return any(difference.kind in ("step", "finding") for difference in differences)


def _status(pair: Pair) -> Iterator[Difference]:
    was, now = _ending(pair.old.record), _ending(pair.new.record)
    if was != now:
        message = pair.both("The status is", was, now)
        yield Difference(kind="status", message=message, recorded=was, replayed=now)


def _ending(record: Record) -> str:
    stop = record.sealed.stop if record.sealed else None
    status = "open" if record.status is Status.RUNNING else record.status
    return f"{status} ({stop.code})" if stop else str(status)


def _names(pair: Pair, difference: Difference) -> set[str]:
    """The root flow's steps and inputs that a difference concerns."""
    if difference.step:
        return {difference.step.partition("/")[0]}
    if difference.kind == "input":
        return {difference.name or ""}
    findings = (f for side in (pair.old, pair.new) for f in side.record.findings.get(ROOT, ()))
    return {
        target for found in findings if found.rule == difference.name for target in found.targets
    }


def _downstream(pair: Pair, names: set[str]) -> set[str]:
    reached = set(names)
    for side in (pair.old, pair.new):
        for step in sorted(side.record.steps.values(), key=lambda step: step.opened):
            if "/" not in step.started.step and reached.intersection(step.started.sources):
                reached.add(step.started.step)
    return reached

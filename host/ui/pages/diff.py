"""Two runs side by side."""

import affidavit as af
from affidavit.contracts.record.calls import enclosing_calls
from affidavit.contracts.values.difference import ABSENT
from affidavit.ui import marking
from affidavit.ui.pairing import aligned_steps
from affidavit.ui.visit import Visit


async def diff(visit: Visit) -> str:
    runtime = visit.runtime
    a, b = [await visit.run_id(side) for side in "ab"]
    left, right = await runtime.trace(a), await runtime.trace(b)
    replayed = right.run.mode is af.Mode.REPLAY and right.run.parent == a
    report = next(iter(await runtime.replays(b)), None) if replayed else None
    found = await runtime.diff(a, b)
    # An erased report keeps only its verdict, and must not read as one that found nothing.
    if report and (report.differences or report.verdict is not af.Verdict.UNACCEPTABLE):
        first, drift = report.first_divergence, report.drift
        groups = {"Other differences": [d for d in report.differences if d is not first]}
    else:
        first, drift = found.first, found.drift
        groups = {"What follows from it": [*found.following], "Unrelated": [*found.independent]}
    every = [*filter(None, [first]), *(each for group in groups.values() for each in group)]
    writes = [each for each in every if each.changes_a_write and each is not first]
    return await visit.render(
        "diff",
        left=left.run,
        right=right.run,
        names=_names(left.run, right.run),
        report=report,
        first=first,
        writes=writes,
        groups={name: [d for d in each if not d.changes_a_write] for name, each in groups.items()},
        drift=drift,
        stretches=aligned_steps(left, right, every, found),
        marking=marking,
        absent=ABSENT,
        enclosing_calls=enclosing_calls,
    )


def _names(left: af.Run, right: af.Run) -> tuple[str, str]:
    if right.parent != left.id:
        return "First run", "Second run"
    names = {af.Mode.REPLAY: ("Recorded", "Replayed"), af.Mode.EXPERIMENT: ("Then", "Now")}
    return names.get(right.mode, ("Original", "Fork"))

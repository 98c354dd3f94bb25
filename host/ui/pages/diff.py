"""Two runs side by side."""

import affidavit as af
from affidavit.ui.pairing import aligned_steps
from affidavit.ui.visit import Visit


async def diff(visit: Visit) -> str:
    runtime = visit.runtime
    a, b = [await visit.run_id(side) for side in "ab"]
    left, right = await runtime.trace(a), await runtime.trace(b)
    replayed = right.run.mode is af.Mode.REPLAY and right.run.parent == a
    report = next(iter(await runtime.replays(b)), None) if replayed else None
    if report is not None:
        first, drift = report.first_divergence, report.drift
        groups = {"Other differences": [d for d in report.differences if d is not first]}
    else:
        found = await runtime.diff(a, b)
        first, drift = found.first, found.drift
        groups = {"What follows from it": [*found.following], "Unrelated": [*found.independent]}
    every = [*filter(None, [first]), *(each for group in groups.values() for each in group)]
    return await visit.render(
        "diff",
        left=left.run,
        right=right.run,
        report=report,
        first=first,
        groups=groups,
        drift=drift,
        stretches=aligned_steps(left, right, every),
    )

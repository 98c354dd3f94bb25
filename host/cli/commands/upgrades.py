"""`upgrade`: moving a flow's open runs to its new code."""

from collections.abc import Iterator, Mapping

from rich.text import Text

import affidavit as af
from affidavit.cli.exits import exit_if
from affidavit.cli.invocation import Invocation, Outcome, on_loop, surely_meant
from affidavit.cli.progress import interruptible
from affidavit.cli.recorded_flows import recorded_backend
from affidavit.cli.terminal import line, paragraph

_INTERRUPTED = "Each run is either upgraded or as it was. Run the command again."


def upgrade(
    invocation: Invocation, target: str, runs: tuple[str, ...], check: bool, by: str
) -> Outcome:
    flow = invocation.load(target)

    async def choose() -> tuple[list[str] | None, str | None]:
        """The runs that are named, and the event loop of one that is to be upgraded."""
        async with invocation.runtime() as runtime:
            named = [surely_meant(text, await runtime.find(text)) for text in runs]
            newest = await runtime.runs(status=("waiting", "interrupted"), flow=flow.name, limit=1)
            some = named or [run.id for run in newest]
            return named or None, await recorded_backend(runtime, some[0]) if some else None

    run_ids, backend = on_loop(choose)

    async def work() -> dict[str, af.Refusal | None]:
        async with invocation.runtime() as runtime:
            with interruptible(invocation, "upgrading", advice=_INTERRUPTED):
                return await runtime.upgrade(flow, by=by, run_ids=run_ids, check=check)

    outcomes = on_loop(work, invocation.backend_for(flow, backend))
    if run_ids is None:  # One that ended while it was checked is no longer an open run.
        outcomes = {i: r for i, r in outcomes.items() if r is None or r.code != "run.sealed"}
    data = {
        run_id: refusal and {"code": refusal.code, "message": refusal.message}
        for run_id, refusal in outcomes.items()
    }
    return Outcome(data, _view(outcomes, check=check), exit_if(ok=not any(data.values())))


def _view(outcomes: Mapping[str, af.Refusal | None], *, check: bool) -> Iterator[Text]:
    refusals = [(run_id, refusal) for run_id, refusal in outcomes.items() if refusal]
    for run_id, refusal in refusals:
        yield line(f"{run_id}  {refusal.code}", "bold")
        yield paragraph(refusal.message, indent="  ")
    state = "can be upgraded. Nothing was recorded" if check else "are on this code"
    yield line(f"{len(outcomes) - len(refusals):,} of {len(outcomes):,} open runs {state}.")

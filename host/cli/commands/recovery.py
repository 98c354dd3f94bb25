"""Going on with an open run, or ending it: `resume`, `fork` and `cancel`."""

from functools import partial

import affidavit as af
from affidavit.cli.exits import Exit
from affidavit.cli.inputs import read_inputs
from affidavit.cli.invocation import Invocation, Outcome, on_loop
from affidavit.cli.progress import interruptible, run_and_report, run_outcome
from affidavit.cli.recorded_flows import Recorded, flow_of, read_recorded
from affidavit.cli.views.runs import summary_view
from affidavit.contracts.vocabulary import Status

_FORK_INTERRUPTED = "If the new run had begun, `affidavit list` shows it, and you can resume it."


def resume(invocation: Invocation, run: str, target: str | None, everything: bool) -> Outcome:
    recorded = on_loop(partial(_recorded, invocation, run, target))
    flow = flow_of(invocation, recorded, target)

    async def begin(runtime: af.Runtime) -> af.Run:
        return await runtime.start_resume(recorded.run_id, flow)

    work = partial(run_and_report, invocation, begin, everything=everything)
    return on_loop(work, invocation.backend_for(flow, recorded.backend))


def fork(
    invocation: Invocation,
    run: str,
    target: str | None,
    pairs: tuple[str, ...],
    file: str | None,
    adopt: tuple[str, ...],
    repeat: tuple[str, ...],
    set_aside: tuple[str, ...],
    everything: bool,
) -> Outcome:
    recorded = on_loop(partial(_recorded, invocation, run, target))
    flow = flow_of(invocation, recorded, target)
    inputs = read_inputs(flow.program(), pairs, file, invocation.limits)

    async def work() -> Outcome:
        async with invocation.runtime() as runtime:
            with interruptible(invocation, "forking", advice=_FORK_INTERRUPTED):
                forked = await runtime.fork(
                    recorded.run_id,
                    flow,
                    inputs=inputs,
                    adopt=adopt,
                    repeat=repeat,
                    set_aside=set_aside,
                )
            trace = await runtime.trace(forked.id)
        return run_outcome(invocation, trace, everything=everything)

    return on_loop(work, invocation.backend_for(flow, recorded.backend))


async def _recorded(invocation: Invocation, run: str, target: str | None) -> Recorded:
    async with invocation.run_to_change(run) as (runtime, run_id):
        return await read_recorded(runtime, run_id, target)


async def cancel(invocation: Invocation, run: str, by: str) -> Outcome:
    async with invocation.run_to_change(run) as (runtime, run_id):
        await runtime.cancel(run_id, by=by)
        trace = await runtime.trace(run_id)
    if (status := _cancel_status(trace.run.status)) is Exit.BAD:
        invocation.terminal.note("The run had already ended, so it was not cancelled.")
    view = summary_view(trace, invocation.command_line)
    return Outcome(trace.run, view, status)


def _cancel_status(status: Status) -> Exit:
    """Success means that the run is cancelled, and not that it ended some other way first."""
    if status is Status.CANCELLED:
        return Exit.SUCCESS
    return Exit.BAD if status.sealed else Exit.OPEN

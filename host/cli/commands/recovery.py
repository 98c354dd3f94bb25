"""Going on with an open run, or ending it: `resume`, `resume-all`, `fork` and `cancel`."""

from collections.abc import Iterator, Mapping
from functools import partial

from rich.text import Text

import affidavit as af
from affidavit.cli.exits import Exit, exit_for
from affidavit.cli.inputs import read_inputs
from affidavit.cli.invocation import Invocation, Outcome, on_loop
from affidavit.cli.progress import interruptible, run_and_report, run_outcome
from affidavit.cli.recorded_flows import Recorded, flow_of, read_recorded
from affidavit.cli.terminal import line, paragraph, spaced, status_word
from affidavit.cli.views.detail import unsafe_view
from affidavit.cli.views.runs import summary_view
from affidavit.contracts.vocabulary import Status
from affidavit.flows.backends import default_backend

_FORK_INTERRUPTED = "If the new run had begun, `affidavit list` shows it, and you can resume it."


def resume(invocation: Invocation, run: str, target: str | None, everything: bool) -> Outcome:
    recorded = on_loop(partial(_recorded, invocation, run, target))
    flow = flow_of(invocation, recorded, target)

    async def begin(runtime: af.Runtime) -> af.Run:
        return await runtime.start_resume(recorded.run_id, flow)

    work = partial(run_and_report, invocation, begin, everything=everything)
    return on_loop(work, invocation.backend_for(flow, recorded.backend))


def resume_all(invocation: Invocation, targets: tuple[str, ...]) -> Outcome:
    flows = [invocation.load(target) for target in targets]

    async def work() -> dict[str, af.Run | af.Refusal]:
        async with invocation.runtime() as runtime:
            with interruptible(invocation, "resuming", advice="Run the command again."):
                return await runtime.resume_all(flows)

    outcomes = on_loop(work, invocation.backend or default_backend(*flows))
    data = {
        run_id: each if isinstance(each, af.Run) else {"code": each.code, "message": each.message}
        for run_id, each in outcomes.items()
    }
    status = min(
        set(map(_resumed_status, outcomes.values())) - {Exit.SUCCESS}, default=Exit.SUCCESS
    )
    return Outcome(data, _resumed_view(outcomes), status)


def _resumed_status(outcome: af.Run | af.Refusal) -> Exit:
    """A run that now waits for something else is nothing for a scheduled job to report."""
    if isinstance(outcome, af.Refusal):
        return Exit.BAD
    if outcome.status is Status.WAITING:
        return Exit.SUCCESS
    return exit_for(outcome.status, outcome.mode, outcome.failure)


def _resumed_view(outcomes: Mapping[str, af.Run | af.Refusal]) -> Iterator[Text]:
    if not outcomes:
        yield Text("No run is interrupted or due.")
    for run_id, found in outcomes.items():
        if isinstance(found, af.Run):
            yield spaced(line(run_id), status_word(found.status), line(found.reason))
            yield from unsafe_view(found)
        else:
            yield spaced(line(run_id), Text(f"refused [{found.code}]", "red"))
            yield paragraph(found.message, indent="  ")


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
    elif status is Exit.OPEN and trace.run.due_at is not None and not trace.run.waiting_on:
        invocation.terminal.note(
            "The cancel is recorded, and the run has writes to undo. A host that has its flow in "
            "flows= does that by itself, and ends it. Only with no such host, resume it."
        )
    view = summary_view(trace, invocation.command_line)
    return Outcome(trace.run, view, status)


def _cancel_status(status: Status) -> Exit:
    """Success means that the run is cancelled, and not that it ended some other way first."""
    if status is Status.CANCELLED:
        return Exit.SUCCESS
    return Exit.BAD if status.sealed else Exit.OPEN

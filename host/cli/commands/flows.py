"""Starting with a flow: `init`, `plan` and `run`."""

from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import click

import affidavit as af
from affidavit.cli.inputs import read_inputs
from affidavit.cli.invocation import Invocation, Outcome, on_loop
from affidavit.cli.progress import run_and_report
from affidavit.cli.recorded_flows import recorded_backend
from affidavit.cli.terminal import line, paragraph
from affidavit.cli.views.plans import mermaid, plan_view
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import Guarantee, Mode

STARTER = Path("flow.py")


async def init(invocation: Invocation) -> Outcome:
    source = files("affidavit.cli").joinpath("starter.txt").read_text(encoding="utf-8")
    try:
        with STARTER.open("x", encoding="utf-8") as file:
            file.write(source)
    except FileExistsError:
        message = f"{STARTER} already exists, and is left as it is. Move it, or use another folder."
        raise Refusal("option.invalid", message) from None
    except OSError as error:
        raise Refusal("option.invalid", f"Can't write {STARTER} here: {error.strerror}.") from None
    advice = f"Wrote {STARTER}. Try:\n  affidavit run {STARTER}\n  affidavit replay last"
    return Outcome({"path": str(STARTER.absolute())}, [paragraph(advice)])


def plan(
    invocation: Invocation,
    target: str,
    pairs: tuple[str, ...],
    file: str | None,
    everything: bool,
    as_mermaid: bool,
) -> Outcome:
    flow = invocation.load(target)
    inputs = (
        read_inputs(flow.program(), pairs, file, invocation.limits)
        if pairs or file is not None
        else None
    )
    if as_mermaid:
        lines = list(mermaid(on_loop(partial(invocation.plan, flow, inputs))))
        return Outcome({"mermaid": "\n".join(lines)}, map(line, lines))
    return _show_plan(invocation, flow, inputs, everything=everything)


def run(
    invocation: Invocation,
    target: str,
    pairs: tuple[str, ...],
    file: str | None,
    mode: str,
    reason: str | None,
    drops: tuple[str, ...],
    run_id: str | None,
    session: str | None,
    labels: dict[str, str] | None,
    everything: bool,
) -> Outcome:
    _check_unsafe_options(mode, reason, drops)
    flow = invocation.load(target)
    inputs = read_inputs(flow.program(), pairs, file, invocation.limits)
    if mode == Mode.PLAN:
        return _show_plan(invocation, flow, inputs, everything=everything)

    async def begin(runtime: af.Runtime) -> af.Run:
        return await runtime.start(
            flow,
            inputs,
            run_id=run_id,
            session=session,
            labels=labels,
            mode=mode,
            reason=reason,
            drops=drops,
        )

    async def work() -> Outcome:
        await invocation.admit(flow, inputs)
        return await run_and_report(invocation, begin, everything=everything)

    return on_loop(work, invocation.backend_for(flow, _backend_of_known_run(invocation, run_id)))


def _backend_of_known_run(invocation: Invocation, run_id: str | None) -> str | None:
    if run_id is None or invocation.backend or not af.store_exists(invocation.store):
        return None

    async def look() -> str | None:
        async with invocation.runtime() as runtime:
            return await recorded_backend(runtime, run_id)

    return on_loop(look)


def _check_unsafe_options(mode: str, reason: str | None, drops: tuple[str, ...]) -> None:
    if mode != Mode.UNSAFE and (drops or reason is not None):
        raise click.UsageError("--reason and --drop go with --mode unsafe.")
    if mode == Mode.UNSAFE and not (drops and reason and reason.strip()):
        raise Refusal(
            "mode.unsafe",
            "An unsafe run needs --reason TEXT, and --drop for each guarantee that it goes "
            f"without: {', '.join(Guarantee)}.",
        )


def _show_plan(
    invocation: Invocation, flow: af.Flow, inputs: dict[str, Any] | None, *, everything: bool
) -> Outcome:
    admitted = on_loop(partial(invocation.plan, flow, inputs))
    return Outcome(admitted, plan_view(admitted, everything=everything))

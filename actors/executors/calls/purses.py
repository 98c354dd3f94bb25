"""Holding a sample's fresh calls to the budget of its experiment."""

from collections.abc import Awaitable, Callable

from affidavit.actors.executors.calls.tool_runner import ToolRunner
from affidavit.actors.executors.divergence import stop_for
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.purse import Purse
from affidavit.contracts.experiments.outcomes import PURSE_EMPTY
from affidavit.contracts.secrets.details import detail_of


async def paid_from(
    purse: Purse, runner: ToolRunner, send: Callable[[], Awaitable[m.Ruling | None]]
) -> m.Ruling | None:
    """With no room for it, the sample is left open, and a higher budget lets it go on."""
    reserve, sends, spec, has_room = runner.reserve, runner.sends, runner.tool.spec, False
    with runner.pending.canceller.scope():
        # A call inside a tool might wait for that tool's own reserve.
        has_room = await purse.reserve(
            spec.name, reserve, is_paid=spec.is_paid, may_wait=runner.site.inside is None
        )
    if not has_room:
        if not runner.pending.is_stopped:
            reason = detail_of(f"{spec.name} was not called")
            detail = await runner.step_pass.add_payload(reason, "a stop")
            ending = m.Diverged(detail.ref, PURSE_EMPTY, "The experiment can't pay for more")
            await stop_for(runner.step_pass, ending)
        return m.Parked()
    try:
        return await send()
    finally:
        sent = runner.state if runner.sends > sends else None
        purse.settle(reserve, sent.cost if sent else None)

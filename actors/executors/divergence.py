"""Stopping a pass that differs from its record, or can't go on for now, and saying why."""

from typing import NoReturn

from affidavit.actors.executors.call_site import CallSite
from affidavit.actors.executors.step_pass import StepPass
from affidavit.actors.mail import messages as m
from affidavit.contracts.matching.differences import describe_divergence
from affidavit.contracts.record.events import Call
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.details import detail_of

_ADVICE = (
    "Make the step repeat its recorded calls (use ctx.now, ctx.uuid and ctx.random, or a tool's "
    "identity=) and resume. If the code has changed, run `affidavit upgrade FLOW`. Or fork the "
    "run, and say which writes to adopt, repeat or set aside"
)
TEMPORARY_REFUSALS = (
    "payload.unavailable",
    "worker.unavailable",
    "worker.mismatch",
    "backend.mismatch",
)
"""The refusals that are no fault of the run's, and leave it open."""


async def diverge(
    step_pass: StepPass, made: Call | None, recorded: Call | None, *, because: str | None = None
) -> None:
    """End the pass because `made` and `recorded` differ, or `because` of something else."""
    if step_pass.replaying or (because and step_pass.assignment.sampling):
        step_pass.end_with(m.Suspended(made, doubt=because))
    else:
        await stop_for(step_pass, await divergence(step_pass, made, recorded, because))


async def stop_at_refusal(step_pass: StepPass, refusal: Refusal) -> None:
    """End the pass and leave the run open, so that the step can't take this for a failure."""
    if step_pass.replaying and refusal.code not in TEMPORARY_REFUSALS:
        step_pass.end_with(m.Suspended())
    else:
        await stop_for(step_pass, await ending_for_refusal(step_pass, refusal))


async def park_at(site: CallSite, refusal: Refusal) -> NoReturn:
    """As `stop_at_refusal`, and never return to the step's code."""
    await stop_at_refusal(site.step_pass, refusal)
    await site.park()


async def stop_for(step_pass: StepPass, ending: m.Diverged) -> None:
    step_pass.end_with(ending)
    await step_pass.services.planner.send(m.Revoke(step_pass.token, None))


async def ending_for_refusal(step_pass: StepPass, refusal: Refusal) -> m.Diverged:
    ending = await divergence(step_pass, None, None, refusal.message)
    if refusal.code not in TEMPORARY_REFUSALS:
        return ending
    return m.Diverged(ending.detail, refusal.code, "The run can't go on yet")


async def divergence(
    step_pass: StepPass, made: Call | None, recorded: Call | None, because: str | None = None
) -> m.Diverged:
    """The ending for `diverge`, with the difference put into words."""
    store, key = step_pass.services.store, step_pass.token.key
    if because is None:
        try:
            refs = {r for side in (made, recorded) if side for r in (side.arguments, side.bound)}
            payloads = {payload.ref: payload.data for payload in step_pass.unsent_payloads}
            payloads |= await store.fetch(key, refs - payloads.keys())
            because = describe_divergence(made, recorded, payloads)
            because += "" if step_pass.assignment.policy.trial else f". {_ADVICE}"
        except Refusal as lost:
            because = lost.message
    detail = await step_pass.add_payload(detail_of(because), "a difference")
    return m.Diverged(detail.ref, unmatched=None if made is recorded else made)

"""Sending a call until it has an outcome: its intent and its retries."""

from collections.abc import Awaitable
from functools import partial

from attrs import evolve

from affidavit.actors.executors.calls.authority import note_refusal
from affidavit.actors.executors.calls.edits import editable_types, with_edit
from affidavit.actors.executors.calls.once import KeyWait, once_key
from affidavit.actors.executors.calls.purses import paid_from
from affidavit.actors.executors.calls.recovery import Recovery
from affidavit.actors.executors.calls.tool_runner import ToolRunner
from affidavit.actors.executors.divergence import TEMPORARY_REFUSALS
from affidavit.actors.executors.step_pass import PendingCall
from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.mail.store_messages import Leased, Withheld
from affidavit.actors.usercode.errors.payloads import record_error
from affidavit.actors.usercode.errors.writer import safe_text
from affidavit.contracts.budgets import NO_COST
from affidavit.contracts.matching.history import has_outcome
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import may_have_written
from affidavit.contracts.record.chain import read_event
from affidavit.contracts.record.state import is_unknown_write
from affidavit.contracts.record.waits import NO_TERMS, Terms, as_microseconds
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import CallStatus, Cut, Effect, RequestKind


def dispatch(runner: ToolRunner) -> Awaitable[m.Ruling]:
    """Make the call until it has an outcome for the step, or can't get one."""
    if (inside := runner.pending.outer) is not None and runner.call.effect is Effect.WRITE:
        return _write_inside(list(inside.lineage()), runner)
    return _send_until_answered(runner)


async def _write_inside(around: list[PendingCall], runner: ToolRunner) -> m.Ruling:
    """The tools `around` a write can't say that nothing happened while it may have."""
    call = runner.call
    for outer in around:
        outer.writes_inside[call.id] = None
    ruling = await _send_until_answered(runner)
    state = ruling.state if isinstance(ruling, m.Recorded) else runner.state
    for outer in around:
        if not (state and may_have_written(state)):
            outer.writes_inside.pop(call.id, None)
    return ruling


def _apply_tool_rules(runner: ToolRunner) -> RequestKind | None:
    """Look up the call's secrets, and run the tool's `reserve` and `approval`.

    Gives the kind of request that a person must answer first, if any.
    """
    bound, step_pass = runner.bound, runner.step_pass
    for name in () if runner.simulated else bound.secrets:
        step_pass.services.vault.reveal(name)
        step_pass.unsent_events.append(e.SecretUsed(name))
    if not (bound.edit and bound.edit.objection):
        runner.reserve = bound.reserve()
        runner.once = once_key(step_pass.token.key[0], bound)
    if runner.repeats is not None:
        return RequestKind.REPEAT
    asked = runner.state is not None and runner.state.status is CallStatus.REQUESTED
    return RequestKind.APPROVAL if asked or bound.edit or bound.needs_approval() else None


async def _refuse(runner: ToolRunner, error: BaseException) -> m.Ruling:
    """Record `error` as the call's failure, since a replay never runs the tool's rules."""
    step_pass, call, state = runner.step_pass, runner.call, runner.state
    if state is not None and is_unknown_write(state):
        # The step must not hear that a write failed which may have happened.
        raise error if isinstance(error, Refusal) else Refusal("tool.invalid", safe_text(error))
    if isinstance(error, Refusal):
        if error.code in TEMPORARY_REFUSALS:
            raise error  # On record, it would stop every resume too.
        note_refusal(runner.site, call.tool, error)
    record = record_error(error, runner.tool)
    detail = await step_pass.add_payload(record, f"an error of {call.tool}")
    reply: Reply[m.Ruling] = Reply()
    await runner.site.tell_planner(m.RefuseCall(step_pass.token, call, detail.ref, reply))
    return await reply.wait()


async def _send_until_answered(runner: ToolRunner) -> m.Ruling:
    """Propose the call and run its tool once granted, again for each retry. Gives the ruling."""
    runner.step_pass.unsent_payloads += runner.bound.payloads
    if runner.state is not None and (runner.state.edited or runner.bound.edit):
        runner.bound = await with_edit(runner.site, runner.bound, runner.state)
    try:
        needs = _apply_tool_rules(runner)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return await _refuse(runner, error)
    if needs is not None and not runner.simulated:
        # Its guards come before its request, and no wait inside another call may win meanwhile.
        runner.asker.enter_race()
    while True:
        if runner.state is not None and is_unknown_write(runner.state):
            if (ruling := await Recovery(runner).recover()) is not None:
                return ruling
        elif runner.sends and not await runner.back_off():
            if runner.pending.cut is Cut.ABANDONED and runner.call.effect is not Effect.WRITE:
                await runner.report_outcome(e.CallUnknown(runner.call.id, Cut.ABANDONED))
            return m.Parked()
        if (sampling := runner.step_pass.assignment.sampling) is None or runner.simulated:
            ruling = await _send_once(runner, needs)
        else:
            send = partial(_send_once, runner, needs)
            ruling = await paid_from(sampling.purse, runner, send)
        if isinstance(ruling, m.Edited):  # The answer came after this pass had begun.
            runner.state = ruling.state
            return await _send_until_answered(runner)
        if ruling is not None:
            return ruling


async def _send_once(runner: ToolRunner, needs: RequestKind | None) -> m.Ruling | None:
    """`None` if the call is to be tried again."""
    if runner.reserve is not NO_COST:
        runner.pending.has_reserve, runner.pending.proposed_at = True, loop.now()
    try:
        ruling = await _propose(runner, needs)
    except Refusal as refusal:
        return await _refuse(runner, refusal)
    runner.pending.proposed_at = None
    if isinstance(ruling, Leased):
        assert isinstance(ruling.grant, m.Granted)
        runner.leased_until, ruling = ruling.until, ruling.grant
    if not isinstance(ruling, m.Granted):
        return ruling
    recorded = await runner.execute(ruling)
    if has_outcome(recorded.state) and not recorded.overrun:
        return recorded
    may_retry = recorded.state.status is CallStatus.FAILED or is_unknown_write(recorded.state)
    return None if may_retry and not recorded.overrun else m.Parked()


async def _propose(runner: ToolRunner, needs: RequestKind | None) -> m.Ruling:
    """Ask the planner for the call. It grants a write only once the intent is on disk."""
    if runner.pending.is_stopped:
        return m.Parked()
    reply: Reply[m.Ruling] = Reply()
    token, call, arguments = runner.step_pass.token, runner.call, runner.bound.arguments.data
    timeout_seconds, terms = runner.tool.spec.approval_timeout_seconds, NO_TERMS
    if timeout_seconds is not None and needs is not RequestKind.REPEAT:
        terms = Terms(as_microseconds(timeout_seconds))
    editable = editable_types(runner.site, runner.bound) if needs else None
    proposal = m.ProposeCall(
        token,
        call,
        arguments,
        runner.reserve,
        needs,
        reply,
        runner.lease_us,
        runner.repeats,
        editable=editable,
        edit=runner.bound.edit,
        terms=terms,
        once=runner.once,
    )
    if runner.step_pass.assignment.sampling and (editor := runner.site.editor):
        proposal = evolve(proposal, defaulted=frozenset(editor.defaulted(loads(arguments))))
    await runner.site.tell_planner(proposal)
    key_wait = None
    while isinstance(ruling := await proposal.reply.wait(), Withheld | m.Claimed):
        proposal = evolve(proposal, reply=Reply())
        following: m.ToPlanner | None
        if isinstance(ruling, Withheld):
            withheld = read_event(ruling.refusal)
            assert isinstance(withheld, e.IntentWithheld)
            following = m.TakeBack(proposal, withheld.reason)
        else:
            key_wait = key_wait or KeyWait(runner)
            if (following := await key_wait.after(ruling, proposal)) is None:
                return m.Parked()
        await runner.step_pass.services.planner.send(following)
    return ruling

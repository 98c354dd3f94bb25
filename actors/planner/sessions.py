"""Recording a read of a session, an append, `ctx.undo` or `ctx.keep`, whole and in one commit."""

from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.planner.scheduler import Scheduler
from affidavit.actors.planner.state import ActiveRun, Authority
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import MARKS, entropy_source
from affidavit.contracts.record.fold import WAIT, need_of
from affidavit.contracts.sessions import takes_turns
from affidavit.contracts.vocabulary import Effect, Mode


def use_session(scheduler: Scheduler, message: m.UseSession) -> None:
    """The intent and the receipt are stored together, so no append has an unknown outcome."""
    run, call, reply = scheduler.run, message.call, message.reply
    fold, by = run.fold, run.passes.get(message.token)
    if by is None or by.authority is not Authority.FULL:
        return reply.send(m.Parked())
    if call.id not in fold.calls:
        if fold.started.mode is Mode.REPLAY:
            return reply.send(m.Unrecorded())
        if message.appending and run.trial_deadline:  # An upgrade's trial has no turn.
            return reply.send(m.Parked())
        if not scheduler.allows_entropy(by, entropy_source(call)):
            return reply.send(m.Parked())
        shortfall = fold.accounts[call.step].shortfall(_need(message.appending))
        if shortfall and call.tool not in MARKS:
            reply.send(m.Parked())
            return scheduler.exhaust(shortfall)
        run.log.emit(e.CallIntent(call))
        if message.appending is not None:
            _append(run, message.appending, message.token)
        run.log.emit(e.CallReceipt(call.id, message.result))
    if call.effect is not Effect.WRITE:
        return reply.send(m.Recorded(fold.calls[call.id]))
    run.log.acknowledge(reply, m.Recorded(fold.calls[call.id]), sm.Durability.WRITTEN)


def _need(appending: m.Appending | None) -> dict[str, int]:
    need = dict(WAIT)
    for item in appending.items if appending else ():
        for dimension, amount in need_of(item).items():
            need[dimension] = need.get(dimension, 0) + amount
    return need


def _append(run: ActiveRun, appending: m.Appending, token: m.Token) -> None:
    started = run.fold.started
    assert started.session is not None
    private = not takes_turns(started)
    # Only this run can have appended since the store was asked, since it has the session's turn.
    number = run.fold.seq if private else max(appending.length, run.session_length)
    run.session_length = number + 1
    for item in appending.items:
        run.log.emit(item)
    refs = tuple(item.value for item in appending.items)
    run.log.emit(
        e.SessionAppended(
            started.session, token.step, number, refs, appending.replace, token.visibility, private
        )
    )

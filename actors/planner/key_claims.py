"""The gate's part in `once_per`: claiming a call's key, and acting on who turns out to hold it."""

from attrs import evolve

from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.planner.log import RunLog
from affidavit.contracts.once.changes import (
    given_up,
    is_being_undone,
    is_reused_outside,
    keys_partly_undone_by,
    keys_undone_by,
)
from affidavit.contracts.once.table import DENIER, Lookup, Next, next_for, why_denied
from affidavit.contracts.payloads import Payload
from affidavit.contracts.phrases import listed
from affidavit.contracts.record import events as e
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.details import detail_of
from affidavit.contracts.vocabulary import CallStatus, Mode, RequestKind


def unclaimed_key(log: RunLog, message: m.ProposeCall) -> str | None:
    """A key that the call needs, and isn't known to hold now."""
    fold, call = log.fold, message.call
    # A write of unknown outcome keeps what it held, and nothing may answer it but its own outcome.
    if fold.started.mode is Mode.DRY_RUN or call.id in fold.unknown_writes:
        return None
    claims = fold.claims.get(call.id, {})
    keys = keys_undone_by(fold, call) + keys_partly_undone_by(fold, call)
    keys += [message.once.key] if message.once else []
    return next((k for k in keys if k not in claims or claims[k].seq not in message.won), None)


def claim(log: RunLog, message: m.ProposeCall, key: str, *, needs_approval: bool) -> None:
    """The call's task waits for the store's answer, and brings it back in `KeyFound`."""
    fold, call, once = log.fold, message.call, message.once
    if once is None or once.key != key:
        asked = (s.answer for s in fold.requests.values() if _is_about(s.request, call, key))
        ordered = any(answer and answer.granted for answer in asked)
        partly = key in keys_partly_undone_by(fold, call)
        event = e.KeyClaimed(key, call.id, call.step, undoing=True, ordered=ordered, partly=partly)
    else:
        for earlier in list(fold.claims.get(call.id, {}).values()):
            if earlier.event.key != key and not earlier.event.undoing:  # An edit has changed it.
                log.emit(given_up(earlier))
        visibility = fold.steps[call.step].started.visibility
        event = e.KeyClaimed(key, call.id, call.step, once.arguments, needs_approval, visibility)
    log.emit(event)
    found: Reply[Lookup | None] = Reply()
    log.outbox.recorder.append(sm.FindKey(fold.tenant, key, found, for_undo=event.undoing))
    log.outbox.stalls.note(fold.key, found)
    message.reply.send(m.Claimed(event, fold.seq, found))


def act_on(log: RunLog, answer: m.KeyFound, undoing: m.Undoing | None) -> m.ProposeCall | None:
    """Give the call its ruling, or else give the proposal with which it goes on."""
    message, claim, row = answer.proposal, answer.claim, answer.found.holder
    fold, call = log.fold, message.call
    following = next_for(answer.found, fold.run_id, call, claim)
    # The store tells only other runs' reuses from the writer's own, so these are settled here.
    if following is Next.REUSE and is_being_undone(fold, claim.key, since=answer.seq):
        following = Next.CLAIM_AGAIN
    elif following is Next.GO and undoing and claim.undoing and not claim.ordered:
        following = Next.ASK if is_reused_outside(fold, claim.key, undoing.flow) else following
    match following:
        case Next.GO:
            in_doubt = message.key_in_doubt or (answer.found.restored and not claim.undoing)
            return evolve(message, won=(*message.won, answer.seq), key_in_doubt=in_doubt)
        case Next.CLAIM_AGAIN:
            return message
        case Next.REUSE:
            assert answer.result is not None
            if answer.found.restored:
                summary = f"This store is a backup. The original may have undone {call.tool} since."
                log.note([e.Warned("store.restored", summary)])
            log.outbox.offer(fold.key, (answer.result,))
            log.emit(e.CallReused(_reused(log, answer, answer.result)))
            log.acknowledge(message.reply, m.Recorded(fold.calls[call.id]), sm.Durability.WRITTEN)
        case Next.DENY:
            reason = Payload.of(bytes(detail_of(why_denied(answer.found, claim) or "")))
            log.outbox.offer(fold.key, (reason,))
            log.emit(e.CallDenied(call, DENIER, reason.ref))
            message.reply.send(m.Recorded(fold.calls[call.id]))
        case Next.WAIT:
            why = f"run {row.run_id} holds it"
            log.ask(RequestKind.ONCE, call.step, call, why=why, key=claim.key)
            message.reply.send(m.Parked())
        case Next.ASK:
            why = f"{_reuser(answer.found)} has reused the result of its write"
            log.ask(RequestKind.UNDO, call.step, call, why=why, key=claim.key)
            message.reply.send(m.Parked())
        case Next.REFUSE:
            message.reply.fail(
                Refusal(
                    "once.nested",
                    f"{call.tool} was called inside the call that holds its once_per key, so it "
                    "was not sent. It would wait for ever. Give the inner write another key.",
                )
            )
    return None


def _reuser(found: Lookup) -> str:
    if not found.holder.reused:
        return "another flow of this run"
    # There is no name if its events have been dropped for an archive.
    return f"another run ({listed(found.reusers, most=3)})" if found.reusers else "another run"


def _reused(log: RunLog, answer: m.KeyFound, result: Payload) -> e.CallState:
    message, row, now_us = answer.proposal, answer.found.holder, log.now_us()
    before = log.fold.calls.get(message.call.id)
    return e.CallState(
        message.call,
        CallStatus.RETURNED,
        attempt=0,
        opened=0,
        started_us=now_us,
        ended_us=now_us,
        result=result.ref,
        approved=before is not None and before.approved,
        by=row.by,
        source=f"{row.writer}:{answer.claim.key}",
        edited=message.edit.arguments.ref if message.edit else None,
        once_key=answer.claim.key,
        reused_from=row.writer,
    )


def _is_about(request: e.RequestOpened, call: e.Call, key: str) -> bool:
    return request.once_key == key and request.call is not None and request.call.id == call.id

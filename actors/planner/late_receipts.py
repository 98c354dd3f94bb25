"""What a run makes of a write's receipt from a host that had lost the run."""

from attrs import evolve

from affidavit.actors.planner.log import RunLog
from affidavit.actors.redaction import redaction_warnings
from affidavit.contracts.names import lineage, step_name
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record import events as e
from affidavit.contracts.secrets.details import cut, detail_of
from affidavit.contracts.vocabulary import CallStatus, Effect, Visibility


def admit(log: RunLog, receipt: e.CallReceipt, payloads: tuple[Payload, ...]) -> bool:
    """Whether the caller is to record it as the write's outcome. If it is too late, this warns."""
    fold = log.fold
    if (state := fold.calls.get(receipt.id)) is None or state.call.effect is not Effect.WRITE:
        return False
    call = state.call
    if state.status is CallStatus.UNKNOWN or _would_be_sent_again(log, state):
        log.outbox.offer(fold.key, payloads)
        where = f"a result of {call.tool} in step {step_name(call.step)!r}"
        log.note(redaction_warnings(where, payloads))
        if state.status is CallStatus.VOID:
            _overrule(log, state)
        return True
    if state.resent or state.result != receipt.result:
        _warn_of_second_result(log, call, payloads[0])
    return False


def _would_be_sent_again(log: RunLog, state: e.CallState) -> bool:
    """It was said not to have happened, and its step has yet to act on that."""
    is_void = state.status is CallStatus.VOID and state.tries > 0
    return is_void and not any(map(log.fold.is_over, lineage(state.call.step)))


def _overrule(log: RunLog, state: e.CallState) -> None:
    """Claim again the `once_per` keys that it let go, so that its receipt settles them."""
    fold, call = log.fold, state.call
    summary = (
        f"The write with {call.tool} ({call.id[:8]}) was said not to have happened, but returned "
        "on a host that lost this run. It was not sent again."
    )
    log.note([e.Warned("call.late_receipt", summary)])
    for key, claim in list(fold.let_go.get(call.id, {}).items()):
        if key not in fold.claims.get(call.id, {}):
            log.emit(evolve(claim, needs_approval=False))


def _warn_of_second_result(log: RunLog, call: e.Call, result: Payload) -> None:
    """A warning is shown to every operator, so it has the result only if its step's are."""
    is_shown = log.fold.steps[call.step].started.visibility == Visibility.OPERATOR
    said = Payload.of(bytes(detail_of(cut(result.data.decode()) if is_shown else "(withheld)")))
    log.outbox.offer(log.fold.key, (said,))
    summary = f"A call to {call.tool} also returned on a host that lost this run."
    log.note([e.Warned("call.late_receipt", summary, said.ref)])

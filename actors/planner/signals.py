"""Recording a signal for a run, which keeps it until a step receives it."""

from affidavit.actors.planner.log import RunLog
from affidavit.contracts.limits import MAX_UNRECEIVED_SIGNALS
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record import events as e
from affidavit.contracts.record.requests import Signal
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import Mode, Status


def record_signal(
    log: RunLog, signal: Signal, payloads: tuple[Payload, ...], *, is_ending: bool
) -> None:
    """A paused run that waits for it becomes due."""
    fold, now_us = log.fold, log.now_us()
    if is_ending or fold.status.sealed:
        raise Refusal("run.sealed", f"Run {fold.run_id} has ended, and takes no signals.")
    if fold.started.mode is Mode.REPLAY:
        raise Refusal("run.conflict", f"Run {fold.run_id} is a replay, and takes no signals.")
    if sum(map(len, fold.unreceived.values())) >= MAX_UNRECEIVED_SIGNALS:
        raise Refusal(
            "run.limit",
            f"Run {fold.run_id} has {MAX_UNRECEIVED_SIGNALS:,} signals that it has yet to receive, "
            "which is the limit. Resume it, and send this one again.",
        )
    log.outbox.offer(fold.key, payloads)
    log.emit(e.SignalSent(signal.id, signal.name, signal.value, now_us), now_us)
    log.note(signal.warnings)
    is_due = fold.due_us is not None and fold.due_us <= now_us
    if fold.status is Status.RUNNING or fold.divergence or is_due:
        return
    if any(request.signal == signal.name for request in fold.pending()):
        log.emit(e.RunPaused(fold.status, due_us=now_us))

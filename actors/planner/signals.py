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
    if fold.started.mode.reruns:
        what = "a replay" if fold.started.mode is Mode.REPLAY else "a sample"
        raise Refusal("run.conflict", f"Run {fold.run_id} is {what}, and takes no signals.")
    if sum(map(len, fold.unreceived.values())) >= MAX_UNRECEIVED_SIGNALS:
        raise Refusal(
            "run.limit",
            f"Run {fold.run_id} has {MAX_UNRECEIVED_SIGNALS:,} signals that it has yet to receive, "
            "which is the limit. Resume it, and send this one again.",
        )
    log.outbox.offer(fold.key, payloads)
    log.emit(e.SignalSent(signal.id, signal.name, signal.value, now_us), now_us)
    log.note(signal.warnings)
    if any(request.signal == signal.name for request in fold.pending()):
        make_due(log)


def warn_of_unreceived(log: RunLog) -> None:
    """The run is about to be sealed. Their senders were told that these signals had been taken."""
    for name, signals in log.fold.unreceived.items():
        if signals:
            summary = f"The run ended without receiving {len(signals)} of its signals {name!r}."
            log.note([e.Warned("signal.unreceived", summary)])


def make_due(log: RunLog) -> None:
    """If the run is parked, record that it can go on."""
    fold, now_us = log.fold, log.now_us()
    is_due = fold.due_us is not None and fold.due_us <= now_us
    if not (fold.status is Status.RUNNING or fold.status.sealed or fold.divergence or is_due):
        log.emit(e.RunPaused(fold.status, due_us=now_us))


def take_from_session(log: RunLog, signal: str) -> None:
    """A session's signal becomes the run's own only in the commit in which it is received."""
    if signal not in log.fold.signals:
        log.emit(e.SessionReceived(signal))
        log.emit(next(each for each in log.session_signals if each.id == signal))

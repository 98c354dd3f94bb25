"""Which event may follow which: the state machines of a run, a step and a call, as tables."""

from collections.abc import Mapping

from affidavit.contracts.record import events as e
from affidavit.contracts.vocabulary import CallStatus as C
from affidavit.contracts.vocabulary import Status, StepStatus


class IllegalEvent(Exception):
    """An event that the run's state rules out: a fault in the runtime, or a forged record."""


ONLY_WHILE_RUNNING: frozenset[type[e.Event]] = frozenset(
    {
        e.StepStarted,
        e.StepFinished,
        e.StepFailed,
        e.StepSuspended,
        e.ChildStarted,
        e.ChildEnded,
        e.CallIntent,
        e.CallDenied,
        e.CallRefused,
        e.CallReused,
        e.CallInherited,
        e.ArtifactMade,
        e.EvidenceGiven,
        e.SessionQueued,
        e.SessionAppended,
    }
)

STEP_FROM: Mapping[type[e.Event], frozenset[StepStatus | None]] = {
    e.StepStarted: frozenset({None, StepStatus.SUSPENDED, StepStatus.RETRYING}),
    e.StepFinished: frozenset({StepStatus.RUNNING}),
    e.StepFailed: frozenset({StepStatus.RUNNING}),
    e.StepSuspended: frozenset({StepStatus.RUNNING}),
}

# No row leads from `returned`: a call with a receipt is never sent again.
CALL_FROM: Mapping[type[e.Event], frozenset[C | None]] = {
    e.CallIntent: frozenset({None, C.REQUESTED, C.FAILED, C.UNKNOWN, C.VOID}),
    e.CallWithheld: frozenset({C.SENT}),
    e.CallReceipt: frozenset({C.SENT, C.UNKNOWN, C.VOID}),
    e.CallFailed: frozenset({C.SENT, C.UNKNOWN}),
    e.CallUnknown: frozenset({C.SENT, C.FAILED}),
    e.CallVoid: frozenset({C.SENT, C.UNKNOWN}),
    e.CallDenied: frozenset({None, C.REQUESTED, C.FAILED, C.UNKNOWN, C.VOID}),
    e.CallRefused: frozenset({None, C.REQUESTED, C.FAILED, C.UNKNOWN, C.VOID}),
    e.CallReused: frozenset({None, C.REQUESTED, C.FAILED, C.VOID}),
}

_NOT_IN: Mapping[Status, frozenset[type[e.Event]]] = {
    Status.RUNNING: frozenset({e.RunStarted, e.RunResumed}),
    Status.WAITING: ONLY_WHILE_RUNNING | {e.RunStarted},
    Status.INTERRUPTED: ONLY_WHILE_RUNNING | {e.RunStarted},
}
"""What can't happen in a run of each status. In a sealed one, nothing can."""


def check_run(status: Status, event: e.Event) -> None:
    if status not in _NOT_IN or type(event) in _NOT_IN[status]:
        raise IllegalEvent(f"{event.kind} can't happen in a run that is {status}")


def check_step(status: StepStatus | None, event: e.Event) -> None:
    if status not in STEP_FROM[type(event)]:
        raise IllegalEvent(f"{event.kind} can't happen to a step that is {status or 'unstarted'}")


def check_call(status: C | None, event: e.Event) -> None:
    if status not in CALL_FROM[type(event)]:
        raise IllegalEvent(f"{event.kind} can't happen to a call that is {status or 'unsent'}")

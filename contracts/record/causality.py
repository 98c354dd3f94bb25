"""Each event's causal parents, and whether a trace is whole enough to be finalized."""

from collections.abc import Callable
from typing import Any

from affidavit.contracts.names import ROOT, join, parent
from affidavit.contracts.record import events as e


class Causality:
    """Follows one run's events, remembering the latest about each flow, step, call and request."""

    __slots__ = ("_finished", "_latest", "_open_calls", "_open_steps", "_seq")

    def __init__(self) -> None:
        self._seq = 0
        self._latest: dict[str, int] = {}
        self._finished: dict[str, int] = {}
        self._open_steps: set[str] = set()
        self._open_calls: set[str] = set()

    def note(self, event: e.Event) -> list[int]:
        """Take the run's next event, and give the sequence numbers of its causes."""
        self._seq += 1
        return _RULES.get(type(event), Causality._note_other)(self, event)

    def _start_step(self, event: e.StepStarted) -> list[int]:
        self._open_steps.add(event.step)
        flow = parent(event.step)
        earlier = self._outputs(flow, event.sources) or self._after(flow)
        return earlier + self._continue(event.step)

    def _finish_step(self, event: e.StepFinished) -> list[int]:
        self._finished[event.step] = self._seq
        return self._end_step(event)

    def _end_step(self, event: e.StepFinished | e.StepFailed | e.StepSuspended) -> list[int]:
        self._open_steps.discard(event.step)
        return self._continue(event.step)

    def _send(self, event: e.CallIntent) -> list[int]:
        self._open_calls.add(event.call.id)
        return self._ask(event)

    def _ask(self, event: e.CallIntent | e.CallDenied | e.CallRefused | e.CallLeft) -> list[int]:
        return self._after(event.call.step) + self._continue("/" + event.call.id)

    def _end_call(
        self, event: e.CallReceipt | e.CallFailed | e.CallUnknown | e.CallVoid | e.CallWithheld
    ) -> list[int]:
        self._open_calls.discard(event.id)
        return self._continue("/" + event.id)

    def _find(self, event: e.Found) -> list[int]:
        return self._outputs(event.flow, event.targets) or self._after(event.flow)

    def _begin(self, event: e.RunStarted | e.RunResumed) -> list[int]:
        self._latest[ROOT] = self._seq
        return [self._seq - 1] if self._seq > 1 else []

    def _follow(self, event: e.Event) -> list[int]:
        return [self._seq - 1]

    def _note_other(self, event: e.Event) -> list[int]:
        match event:
            case e.CallReused():
                return self._after(event.state.call.step)
            case e.Drawn() | e.ArtifactMade() | e.EvidenceGiven() | e.WorkerUsed():
                return self._after(event.step) or self._after(ROOT)
            case e.RequestOpened() | e.RequestAnswered() | e.RequestWithdrawn():
                return self._request(event)
            case e.ChildStarted():
                return self._after(event.step) + self._continue(event.flow)
            case e.RunPaused():
                self._open_steps.clear()
        return self._follow(event)

    def problems(self) -> tuple[str, ...]:
        """What began in the trace and never ended."""
        return (
            *(f"step {step!r} has no recorded end" for step in sorted(self._open_steps)),
            *(f"call {call} has no recorded outcome" for call in sorted(self._open_calls)),
        )

    def _request(
        self, event: e.RequestOpened | e.RequestAnswered | e.RequestWithdrawn
    ) -> list[int]:
        causes = self._continue("//" + event.id)
        if not isinstance(event, e.RequestOpened):
            return causes
        about_call = self._continue("/" + event.call.id) if event.call else []
        return about_call or self._after(event.step or ROOT)

    def _outputs(self, flow: str, names: tuple[str, ...]) -> list[int]:
        return [seq for name in names if (seq := self._finished.get(join(flow, name)))]

    def _after(self, subject: str) -> list[int]:
        return [self._latest[subject]] if subject in self._latest else []

    def _continue(self, subject: str) -> list[int]:
        latest = self._latest.get(subject)
        self._latest[subject] = self._seq
        return [] if latest is None else [latest]


_RULES: dict[type, Callable[[Causality, Any], list[int]]] = {
    e.StepStarted: Causality._start_step,
    e.StepFinished: Causality._finish_step,
    **dict.fromkeys((e.StepFailed, e.StepSuspended), Causality._end_step),
    e.CallIntent: Causality._send,
    **dict.fromkeys((e.CallDenied, e.CallRefused, e.CallLeft), Causality._ask),
    **dict.fromkeys((e.CallReceipt, e.CallFailed, e.CallUnknown, e.CallVoid), Causality._end_call),
    e.CallWithheld: Causality._end_call,
    e.Found: Causality._find,
    **dict.fromkeys((e.RunStarted, e.RunResumed), Causality._begin),
    **dict.fromkeys((e.RunFinalized, e.RunSealed), Causality._follow),
}
"""For the events of which most runs are made, since `match` tries its cases one by one."""

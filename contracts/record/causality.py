"""Each event's causal parents, and whether a trace is whole enough to be finalized."""

from affidavit.contracts.names import ROOT, join, parent
from affidavit.contracts.record import events as e


class Causality:
    """Follows one run's events, remembering the latest about each flow, step, call and request."""

    def __init__(self) -> None:
        self._seq = 0
        self._latest: dict[str, int] = {}
        self._finished: dict[str, int] = {}
        self._open_steps: set[str] = set()
        self._open_calls: set[str] = set()

    def note(self, event: e.Event) -> list[int]:
        """Take the run's next event, and give the sequence numbers of its causes."""
        self._seq += 1
        match event:
            case e.StepStarted():
                self._open_steps.add(event.step)
                flow = parent(event.step)
                earlier = self._outputs(flow, event.sources) or self._after(flow)
                return earlier + self._continue(event.step)
            case e.StepFinished() | e.StepFailed() | e.StepSuspended():
                self._open_steps.discard(event.step)
                if isinstance(event, e.StepFinished):
                    self._finished[event.step] = self._seq
                return self._continue(event.step)
            case e.CallIntent() | e.CallDenied() | e.CallRefused() | e.CallLeft():
                if isinstance(event, e.CallIntent):
                    self._open_calls.add(event.call.id)
                return self._after(event.call.step) + self._continue("/" + event.call.id)
            case e.CallReceipt() | e.CallFailed() | e.CallUnknown() | e.CallVoid():
                self._open_calls.discard(event.id)
                return self._continue("/" + event.id)
            case e.CallReused():
                return self._after(event.state.call.step)
            case e.Drawn() | e.ArtifactMade() | e.EvidenceGiven() | e.WorkerUsed():
                return self._after(event.step) or self._after(ROOT)
            case e.RequestOpened() | e.RequestAnswered():
                return self._request(event)
            case e.Found():
                return self._outputs(event.flow, event.targets) or self._after(event.flow)
            case e.ChildStarted():
                return self._after(event.step) + self._continue(event.flow)
            case e.RunStarted() | e.RunResumed():
                self._latest[ROOT] = self._seq
                return [self._seq - 1] if self._seq > 1 else []
            case e.RunPaused():
                self._open_steps.clear()
        return [self._seq - 1]

    def problems(self) -> tuple[str, ...]:
        """What began in the trace and never ended."""
        return (
            *(f"step {step!r} has no recorded end" for step in sorted(self._open_steps)),
            *(f"call {call} has no recorded outcome" for call in sorted(self._open_calls)),
        )

    def _request(self, event: e.RequestOpened | e.RequestAnswered) -> list[int]:
        causes = self._continue("//" + event.id)
        if isinstance(event, e.RequestAnswered):
            return causes
        about_call = self._continue("/" + event.call.id) if event.call else []
        return about_call or self._after(event.step or ROOT)

    def _outputs(self, flow: str, names: tuple[str, ...]) -> list[int]:
        return [seq for name in names if (seq := self._finished.get(join(flow, name)))]

    def _after(self, subject: str) -> list[int]:
        return [self._latest[subject]] if subject in self._latest else []

    def _continue(self, subject: str) -> list[int]:
        causes = self._after(subject)
        self._latest[subject] = self._seq
        return causes

"""Telling a host's logs and traces what happens. Nothing here can change a run."""

import logging
from collections.abc import Mapping, Sequence
from typing import Protocol

from affidavit.contracts.names import RunKey
from affidavit.contracts.record import events as e

log = logging.getLogger("affidavit")
log.addHandler(logging.NullHandler())


class Instrument(Protocol):
    """Its methods are called on the event loop, and must not block."""

    def began(self, tenant: str, run_id: str, started: e.RunStarted, at_us: int) -> None:
        """A run starts or resumes. This is called in the context of whoever asked for that."""

    def happened(self, tenant: str, run_id: str, event: e.Event, at_us: int) -> None:
        """An event is on its way to the store. It holds no user's value."""

    def entered(self, run: RunKey, subject: str) -> None:
        """Called in the context of a step's or tool's code, with its path or call id."""

    def content(self, run: RunKey, call_id: str, part: str, data: bytes) -> None:
        """A call's `arguments` or `result` as redacted JSON, unless its step is hidden."""


class Instruments:
    """All of a runtime's, as one that can't raise."""

    def __init__(self, instruments: Sequence[Instrument] = ()) -> None:
        self._instruments = tuple(instruments)

    def tell(self, method: str, *arguments: object) -> None:
        for instrument in self._instruments:
            try:
                getattr(instrument, method)(*arguments)
            except Exception:
                log.exception("An instrument failed in %s", method)

    def happened(
        self, tenant: str, run_id: str, event: e.Event, at_us: int, calls: Mapping[str, e.CallState]
    ) -> None:
        level = _LEVELS.get(type(event), logging.DEBUG)
        if log.isEnabledFor(level):
            about = {"affidavit_tenant": tenant, "affidavit_run": run_id, "affidavit_event": event}
            log.log(level, "run %s: %s %s", run_id, event.kind, _summary(event, calls), extra=about)
        if self._instruments:
            self.tell("happened", tenant, run_id, event, at_us)


_LEVELS: dict[type, int] = {
    **dict.fromkeys((e.RunStarted, e.RunResumed, e.RunPaused, e.RunSealed), logging.INFO),
    **dict.fromkeys((e.RequestOpened, e.RequestAnswered), logging.INFO),
    **dict.fromkeys((e.Warned, e.FlowStopped, e.CallUnknown), logging.WARNING),
}


def _summary(event: e.Event, calls: Mapping[str, e.CallState]) -> str:
    match event:
        case e.RunStarted():
            return f"{event.flow.name} ({event.mode})"
        case e.RunPaused() | e.RunSealed():
            return event.status
        case e.FlowStopped():
            return event.stop.summary
        case e.Warned():
            return event.summary
        case e.CallIntent() | e.CallDenied():
            return f"{event.call.tool} {event.call.id}"
    if state := calls.get(getattr(event, "id", "")):
        return f"{state.call.tool} {state.call.id}"
    return str(getattr(event, "id", None) or getattr(event, "step", None) or "")

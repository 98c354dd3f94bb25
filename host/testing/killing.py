"""Killing a runtime at a call boundary, in this process.

A killed process keeps exactly the commits that its store had written. So a crash here falls just
before or just after one commit, and the store takes none from then on.
"""

import errno
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from typing import Any, NoReturn

from attrs import frozen

from affidavit.contracts.plans.program import Tool
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Effect
from affidavit.testing.writes import Execution, Writes

_OUTCOMES = (e.CallReceipt.kind, e.CallFailed.kind, e.CallUnknown.kind)
_IN_FLIGHT_SECONDS = 1.0


class CrashBoundary(StrEnum):
    BEFORE_INTENT = "before the intent"
    AFTER_INTENT = "after the intent"
    AFTER_EFFECT = "after the effect"
    AFTER_RECEIPT = "after the receipt"


_LOSES_ITS_COMMIT = (CrashBoundary.BEFORE_INTENT, CrashBoundary.AFTER_EFFECT)


@frozen
class CrashPoint:
    step: str
    tool: str
    number: int
    """Counts this step's sends of this tool, from 1."""
    boundary: CrashBoundary

    def __str__(self) -> str:
        return f"{self.boundary} of {self.tool} #{self.number} in step {self.step!r}"


class Killer:
    """Watches one run at a time, and kills its runtime once, at the target."""

    def __init__(self) -> None:
        self.dead = False
        self.aim(None)

    def aim(self, target: CrashPoint | None) -> None:
        self._target = target
        self.passed: list[CrashPoint] = []
        self.writes = Writes()
        self._calls: dict[str, dict[str, Any]] = {}
        self._requests: dict[str, str] = {}
        self._counts: Counter[tuple[str, str, CrashBoundary]] = Counter()

    def executions_for(self, request_id: str) -> list[Execution]:
        call_id = self._requests[request_id]
        return [one for one in self.writes.executions if one.call_id == call_id]

    def run_tool(self, tool: Tool, call: e.Call, invoke: Callable[[], Any]) -> Any:
        return self.writes.execute(tool, call, invoke) if call.effect is Effect.WRITE else invoke()

    def commit(self, entries: Sequence[Entry], write: Callable[[], None]) -> None:
        if self.dead:
            raise _crashed()
        bodies: list[tuple[str, Any]] = [(one.kind, loads(one.body.encode())) for one in entries]
        points = [point for kind, body in bodies for point in self._points(kind, body)]
        self.passed += points
        if self._target is not None and self._target in points:
            if self._target.boundary not in _LOSES_ITS_COMMIT:
                write()
            self._die()
        write()
        intents = (body["call"] for kind, body in bodies if kind == e.CallIntent.kind)
        self.writes.release(call["id"] for call in intents if call["effect"] == Effect.WRITE)

    def _die(self) -> NoReturn:
        """Other writes in flight reach the world, as requests already on the wire would."""
        self.dead, self._target = True, None
        self.writes.wait_for_released(_IN_FLIGHT_SECONDS)
        raise _crashed()

    def _points(self, kind: str, body: Any) -> Iterator[CrashPoint]:
        if kind == e.CallIntent.kind:
            call = self._calls[body["call"]["id"]] = body["call"]
            boundaries = (CrashBoundary.BEFORE_INTENT, CrashBoundary.AFTER_INTENT)
        elif kind in _OUTCOMES and body["id"] in self._calls:
            call = self._calls[body["id"]]
            boundaries = (CrashBoundary.AFTER_EFFECT, CrashBoundary.AFTER_RECEIPT)
        else:
            if kind == e.RequestOpened.kind and "call" in body:
                self._requests[body["id"]] = body["call"]["id"]
            return
        for boundary in boundaries:
            key = (call["step"], call["tool"], boundary)
            self._counts[key] += 1
            yield CrashPoint(call["step"], call["tool"], self._counts[key], boundary)


def _crashed() -> OSError:
    return OSError(errno.EIO, "The test has crashed this runtime")

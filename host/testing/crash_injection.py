"""Crashing a runtime at a call boundary, in this process.

A killed process keeps exactly the commits that its store had written. So a crash here falls just
before or just after one commit, and the store takes none from then on.
"""

import errno
import inspect
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from enum import StrEnum
from typing import Any, NoReturn

from attrs import define, frozen

from affidavit.actors.usercode.errors.payloads import says_nothing_happened, unwrap_group
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import OWN_CALLS
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.events import Call
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Effect

_OUTCOMES = (e.CallReceipt.kind, e.CallFailed.kind, e.CallUnknown.kind)
_IN_FLIGHT_SECONDS = 1.0


@define
class Execution:
    """One entry into a write tool's code."""

    call_id: str
    step: str
    tool: Tool
    happened: bool | None = None
    """`None` if it was cut short, or raised an error that proves nothing."""
    result: Any = None
    ended: bool = False


class Writes:
    """What became of each execution of a write tool in one run, before its crash and after."""

    def __init__(self) -> None:
        self.executions: list[Execution] = []
        self._changed = threading.Condition()
        self._released: set[str] = set()
        """Writes whose intent is on record, and whose code hasn't ended."""

    def repeated(self) -> list[Execution]:
        """Writes that were sent again after taking effect, by tools that don't allow it."""
        by_call = defaultdict(list)
        for one in self.executions:
            if one.happened and not one.tool.spec.idempotent:
                by_call[one.call_id].append(one)
        return [sends[0] for sends in by_call.values() if len(sends) > 1]

    def counts(self) -> dict[str, int]:
        """How many distinct writes took effect, by tool."""
        calls = {one.call_id: one.tool.spec.name for one in self.executions if one.happened}
        return dict(sorted(Counter(calls.values()).items()))

    def release(self, call_ids: Iterable[str]) -> None:
        with self._changed:
            self._released.update(call_ids)

    def wait_for_released(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._released, seconds)
            self._released.clear()

    def execute(self, tool: Tool, call: Call, invoke: Callable[[], Any]) -> Any:
        execution = Execution(call.id, call.step, tool)
        self.executions.append(execution)
        if tool.streams:
            return self._streamed(execution, invoke)
        try:
            result = invoke()
        except BaseException as error:
            self._end(execution, error)
            raise
        if inspect.iscoroutine(result):
            return self._awaited(execution, result)
        execution.result = result
        self._end(execution, None)
        return result

    async def _awaited(self, execution: Execution, pending: Awaitable[Any]) -> Any:
        with self._ending(execution):
            execution.result = await pending
        return execution.result

    async def _streamed(
        self, execution: Execution, invoke: Callable[[], Any]
    ) -> AsyncGenerator[Any, None]:
        execution.result = []
        with self._ending(execution):
            async with aclosing(invoke()) as chunks:
                async for chunk in chunks:
                    execution.result.append(chunk)
                    yield chunk

    @contextmanager
    def _ending(self, execution: Execution) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._end(execution, error)
            raise
        self._end(execution, None)

    def _end(self, execution: Execution, error: BaseException | None) -> None:
        if error is None:
            execution.happened = True
        elif says_nothing_happened(unwrap_group(error), execution.tool.raises):
            execution.happened = False
        with self._changed:
            execution.ended = True
            self._released.discard(execution.call_id)
            self._changed.notify_all()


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


class CrashInjector:
    """Notes the crash points that a run passes, and crashes its runtime at the target."""

    def __init__(self) -> None:
        self.dead = False
        self.begin_run(None)

    def begin_run(self, target: CrashPoint | None) -> None:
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
        writes = (call for call in intents if call["effect"] == Effect.WRITE)
        self.writes.release(call["id"] for call in writes if call["tool"] not in OWN_CALLS)

    def _die(self) -> NoReturn:
        """Crash, once other writes in flight have landed, as requests on the wire would."""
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

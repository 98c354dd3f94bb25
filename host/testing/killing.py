"""Killing a runtime at a call boundary, in this process, and watching what its writes do.

A killed process keeps exactly the commits that its store had written. So a crash here falls just
before or just after one commit, and the store takes none from then on.
"""

import inspect
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from enum import StrEnum
from functools import cache, partial
from typing import Any

from attrs import define, frozen

from affidavit.actors.executors.attempt import current_place
from affidavit.actors.executors.calls.binding import Bound
from affidavit.actors.usercode.errors import is_copy, sole
from affidavit.contracts.calls import ToolError
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Effect
from affidavit.storage.store import Store

_OUTCOMES = (e.CallReceipt.kind, e.CallFailed.kind, e.CallUnknown.kind)
_IN_FLIGHT_SECONDS = 1.0


class Boundary(StrEnum):
    BEFORE_INTENT = "before the intent"
    AFTER_INTENT = "after the intent"
    AFTER_EFFECT = "after the effect"
    AFTER_RECEIPT = "after the receipt"


_LOSES_ITS_COMMIT = (Boundary.BEFORE_INTENT, Boundary.AFTER_EFFECT)


@frozen
class Point:
    step: str
    tool: str
    number: int
    """Counts this step's sends of this tool, from 1."""
    boundary: Boundary

    def __str__(self) -> str:
        return f"{self.boundary} of {self.tool} #{self.number} in step {self.step!r}"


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


class Killer:
    """Watches one run at a time, and kills its runtime once, at the target."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self.dead = False
        self.aim(None)

    def aim(self, target: Point | None) -> None:
        self._target = target
        self.passed: list[Point] = []
        self.executions: list[Execution] = []
        self._calls: dict[str, dict[str, Any]] = {}
        self._requests: dict[str, str] = {}
        self._counts: Counter[tuple[str, str, Boundary]] = Counter()
        self._released: set[str] = set()
        """Writes whose intent is on record, and whose code hasn't ended."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Runtimes opened in this block, and no others, are its own."""
        _install()
        token = _killer.set(self)
        try:
            yield
        finally:
            _killer.reset(token)

    def executions_for(self, request_id: str) -> list[Execution]:
        return [one for one in self.executions if one.call_id == self._requests[request_id]]

    def repeated(self) -> list[Execution]:
        """Writes that were sent again after taking effect, by tools that don't allow it."""
        by_call = defaultdict(list)
        for one in self.executions:
            if one.happened and not one.tool.spec.idempotent:
                by_call[one.call_id].append(one)
        return [sends[0] for sends in by_call.values() if len(sends) > 1]

    def writes(self) -> dict[str, int]:
        """How many distinct writes took effect, by tool."""
        calls = {one.call_id: one.tool.spec.name for one in self.executions if one.happened}
        return dict(sorted(Counter(calls.values()).items()))

    def commit(self, entries: Sequence[Entry], write: Callable[[], None]) -> None:
        if not self.dead:
            bodies: list[tuple[str, Any]] = [
                (one.kind, loads(one.body.encode())) for one in entries
            ]
            points = [point for kind, body in bodies for point in self._points(kind, body)]
            self.passed += points
            target = self._target if self._target in points else None
            if target is None or target.boundary not in _LOSES_ITS_COMMIT:
                write()
            if target is None:
                return self._release(bodies)
            self._die()
        raise Refusal("store.io", "The test has crashed this runtime.")

    def _points(self, kind: str, body: Any) -> Iterator[Point]:
        if kind == e.CallIntent.kind:
            call = self._calls[body["call"]["id"]] = body["call"]
            boundaries = (Boundary.BEFORE_INTENT, Boundary.AFTER_INTENT)
        elif kind in _OUTCOMES and body["id"] in self._calls:
            call = self._calls[body["id"]]
            boundaries = (Boundary.AFTER_EFFECT, Boundary.AFTER_RECEIPT)
        else:
            if kind == e.RequestOpened.kind and "call" in body:
                self._requests[body["id"]] = body["call"]["id"]
            return
        for boundary in boundaries:
            key = (call["step"], call["tool"], boundary)
            self._counts[key] += 1
            yield Point(call["step"], call["tool"], self._counts[key], boundary)

    def _release(self, bodies: list[tuple[str, Any]]) -> None:
        with self._changed:
            for kind, body in bodies:
                if kind == e.CallIntent.kind and body["call"]["effect"] == Effect.WRITE:
                    self._released.add(body["call"]["id"])

    def _die(self) -> None:
        """Other writes in flight reach the world, as requests already on the wire would."""
        self.dead, self._target = True, None
        with self._changed:
            self._changed.wait_for(lambda: not self._released, _IN_FLIGHT_SECONDS)
            self._released.clear()

    def execute(self, tool: Tool, invoke: Callable[[], Any]) -> Any:
        place = current_place.get()
        assert place is not None and place.call is not None
        execution = Execution(place.call.id, place.call.step, tool)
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
        elif isinstance(sole(error), (ToolError, *execution.tool.raises)):
            execution.happened = None if is_copy(sole(error)) else False
        with self._changed:
            execution.ended = True
            self._released.discard(execution.call_id)
            self._changed.notify_all()


_killer: ContextVar[Killer | None] = ContextVar("affidavit_killer", default=None)


@cache
def _install() -> None:
    """Wraps the two places where a runtime touches the world. Unwatched ones pass through."""
    write, is_quick, invocation = Store.write, Store.is_quick, Bound.invocation

    def watched_write(store: Store, entries: Sequence[Entry], *args: Any, **kwargs: Any) -> None:
        commit = partial(write, store, entries, *args, **kwargs)
        killer = _killer.get()
        return commit() if killer is None else killer.commit(entries, commit)

    def watched_is_quick(store: Store, *args: Any) -> bool:
        # A crash waits for the writes in flight, so it must not come on the event loop.
        return _killer.get() is None and is_quick(store, *args)

    def watched_invocation(bound: Bound, context: object) -> Callable[[], Any]:
        invoke, killer = invocation(bound, context), _killer.get()
        if killer is None or bound.tool.spec.effect is not Effect.WRITE:
            return invoke
        return partial(killer.execute, bound.tool, invoke)

    Store.write = watched_write  # type: ignore[method-assign, assignment]
    Store.is_quick = watched_is_quick  # type: ignore[method-assign, assignment]
    Bound.invocation = watched_invocation  # type: ignore[method-assign, assignment]

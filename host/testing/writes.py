"""Watching the code of write tools: which began, and which took effect."""

import inspect
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from attrs import define

from affidavit.actors.executors.site import current_site
from affidavit.actors.usercode.errors import says_nothing_happened, sole
from affidavit.contracts.plans.program import Tool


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
    """Those of one run, before its crash and after."""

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

    def execute(self, tool: Tool, invoke: Callable[[], Any]) -> Any:
        place = current_site.get()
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
        elif says_nothing_happened(sole(error), execution.tool.raises):
            execution.happened = False
        with self._changed:
            execution.ended = True
            self._released.discard(execution.call_id)
            self._changed.notify_all()

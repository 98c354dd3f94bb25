"""Running users' code so that whatever it does, it ends one piece of work and never an actor."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeAlias

import anyio
from attrs import frozen

from affidavit.actors.mail import loop
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.actors.usercode.errors.writer import safe_text
from affidavit.contracts.refusals import Refusal

CLEAN_UP_SECONDS = 1.0
"""How long asyncio code may take to clean up after its one cancellation."""


@frozen
class Value:
    value: Any


@frozen
class Error:
    error: BaseException


@frozen
class Cancelled:
    late: "Future[Value | Error] | None" = None
    """Set if the code could not be stopped, or finished anyway. It gives the real outcome."""
    started: bool = True


Outcome: TypeAlias = Value | Error | Cancelled


async def wait_for_late(late: "Future[Value | Error]") -> Value | Error:
    """Any thread may set `late`. A cancellation leaves it to go on."""
    if not late.done():
        await loop.until_done(late)
    return late.result()


class Containment:
    """Each actor that runs users' code has one, with threads of its own."""

    def __init__(self, max_threads: int) -> None:
        self._threads = anyio.CapacityLimiter(max_threads)
        self._tool_threads = anyio.CapacityLimiter(max_threads)
        self._spare_threads = anyio.CapacityLimiter(math.inf)
        self._asyncio_loop = None if loop.on_trio() else asyncio.get_running_loop()
        self._stragglers: set[asyncio.Task[Any]] = set()

    def run(
        self, work: Callable[[], Any], canceller: Canceller, *, is_async: bool, depth: int = 0
    ) -> Awaitable[Outcome]:
        """Run `work` under the cancel scope of `canceller`, which holds its deadline.

        Work at each `depth` has its own threads, since its caller may hold the last of another's.
        The depth of a step is 0 and of its tools 1. Deeper work is bounded by those above it.
        """
        if canceller.cancelled or canceller.expired:
            return _not_started()
        if not is_async:
            return self._in_thread(work, canceller, depth)
        if self._asyncio_loop is not None:
            return self._in_asyncio_task(work, canceller, self._asyncio_loop)
        return self._in_trio_scope(work, canceller)

    async def _in_trio_scope(
        self, work: Callable[[], Awaitable[Any]], canceller: Canceller
    ) -> Outcome:
        """The code runs inside the cancel scope, and gets `trio.Cancelled` at each checkpoint."""
        with canceller.scope() as scope:
            try:
                running = work()
                del work  # Or all code in flight would hold the partials that began it.
                return Value(await running)
            except BaseException as error:
                if _is_ours(error):
                    raise
                return Cancelled(_done(Error(error))) if scope.cancel_called else Error(error)
        return Cancelled()

    async def _in_thread(
        self, work: Callable[[], Any], canceller: Canceller, depth: int
    ) -> Outcome:
        """Only the wait for the thread is inside the cancel scope, since no thread can be stopped.

        The thread is left to run, and any call that it then makes is refused.
        """
        future: Future[Value | Error] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(Value(work()))
                except BaseException as error:
                    future.set_result(Error(error))

        canceller.track(future)
        limiter = (self._threads, self._tool_threads, self._spare_threads)[min(depth, 2)]
        with canceller.scope() as scope:
            await anyio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=limiter)
        if scope.cancelled_caught:
            return Cancelled(started=False) if future.cancel() else Cancelled(future)
        outcome = future.result()
        if isinstance(outcome, Value) and inspect.iscoroutine(outcome.value):
            # A plain function that wraps an async one, such as a lambda.
            rest = await self.run(lambda: outcome.value, canceller, is_async=True)
            if isinstance(rest, Cancelled) and not rest.started:
                outcome.value.close()
                return Cancelled()
            return rest
        return outcome

    async def _in_asyncio_task(
        self,
        work: Callable[[], Awaitable[Any]],
        canceller: Canceller,
        on: asyncio.AbstractEventLoop,
    ) -> Outcome:
        """The wait for the code is inside the cancel scope, and passes it on as `task.cancel()`.

        asyncio libraries expect one cancellation and then await their clean-up, which an anyio
        scope around the code would cancel too. A second cancellation follows after
        `CLEAN_UP_SECONDS`.
        """
        code = _AsyncioCode()
        task = on.create_task(code.run(work))
        del work  # Or all code in flight would hold the partials that began it.
        try:
            await asyncio.sleep(0)  # Code that never waits has ended by now, and needs no scope.
            if code.outcome is None:
                code.ended = loop.new_event()
                with canceller.scope_or(code.ended.set):
                    await code.ended.wait()
            if code.outcome is not None:
                return code.outcome
        finally:
            if code.outcome is None:
                code.late = Future()
                code.late.set_running_or_notify_cancel()
                canceller.track(code.late)
                task.cancel()
                self._stragglers.add(task)
                task.add_done_callback(self._stragglers.discard)
        future = code.late
        assert future is not None
        with anyio.move_on_after(CLEAN_UP_SECONDS):
            await asyncio.wait([task])
        if task.cancelled() and not future.done():  # It may have ended with a cancel pending.
            future.set_result(Error(asyncio.CancelledError()))
            return Cancelled(started=False)
        if not task.done():
            task.cancel()
        elif isinstance(late := future.result(), Error) and _is_ours(late.error):
            return Cancelled()
        return Cancelled(future)


class _AsyncioCode:
    """Code in an asyncio task, and who is to hear of its outcome."""

    outcome: Value | Error | None = None
    ended: "loop.Event | None" = None
    late: "Future[Value | Error] | None" = None

    async def run(self, work: Callable[[], Awaitable[Any]]) -> None:
        try:
            running = work()
            del work
            self.outcome = Value(await running)
        except BaseException as error:
            self.outcome = Error(error)
        if self.ended is not None:
            self.ended.set()
        if self.late is not None:
            self.late.set_result(self.outcome)


async def _not_started() -> Outcome:
    return Cancelled(started=False)


def _done(outcome: Value | Error) -> "Future[Value | Error]":
    future: Future[Value | Error] = Future()
    future.set_result(outcome)
    return future


def _is_ours(error: BaseException) -> bool:
    """Whether `error` is a cancellation or a Ctrl-C, which must reach whoever is responsible."""
    ours = (anyio.get_cancelled_exc_class(), KeyboardInterrupt)
    if isinstance(error, BaseExceptionGroup):
        return error.split(ours)[1] is None
    return isinstance(error, ours)


_SIGNS = {
    "asyncio": ("no running event loop", "There is no current event loop", "unrecognized yield"),
    "trio": ("must be called from async context", "Task got bad yield"),
}
_LONGEST_CHAIN = 50


def wrong_loop(error: BaseException) -> Refusal | None:
    """The refusal for an error that async code raised, if it only met the wrong loop."""
    running, needed = ("trio", "asyncio") if loop.on_trio() else ("asyncio", "trio")
    errors = [error]
    for each in errors:
        if isinstance(each, Refusal) and each.code == "backend.mismatch":
            return each
        if isinstance(each, RuntimeError | TypeError) and any(
            sign in safe_text(each) for sign in _SIGNS[needed]
        ):
            return Refusal(
                "backend.mismatch",
                f"The flow's code needs {needed}, and it is running on {running}. Give "
                f'--backend {needed} or backend="{needed}", or open the runtime under {needed}. '
                "In pytest, override the fixture affidavit_backend, or for an async test "
                "anyio_backend.",
            )
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        linked = (each.__cause__ or each.__context__, *members)
        if len(errors) < _LONGEST_CHAIN:
            errors += (inner for inner in linked if isinstance(inner, BaseException))
    return None

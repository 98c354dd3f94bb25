"""Whether a step has tasks that are working beside its calls, found by looking at the event loop.

A replay answers calls at once. It slows an answer down only if such a task could use the time.
"""

import asyncio
import gc
import sys
from collections.abc import Container, Iterator
from contextvars import Context
from traceback import walk_stack
from types import AsyncGeneratorType, FrameType
from typing import Any

from affidavit.actors.executors.call_site import CallSite, current_site
from affidavit.actors.executors.step_pass import PendingCall
from affidavit.actors.mail import loop

_WOKEN_BY_TASKS = (
    *("asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "anyio.streams.memory"),
    *("anyio._core._synchronization", "trio._sync", "trio._channel"),
)
_LOOPS = {"anyio", "asyncio", "trio", "threading", "queue", "contextlib"}
_ON_A_SOCKET = ("anyio._backends._asyncio", "receive"), ("anyio._backends._asyncio", "send")
"""These wait for an `asyncio.Event`, which no task sets."""
_TIMERS = "affidavit.actors.executors.matcher_driver", "affidavit.actors.executors.calls.rest"
_JOINING = {
    (loop.__name__, "wait"),
    ("asyncio.tasks", "wait_for"),
    ("asyncio.tasks", "_cancel_and_wait"),
    ("anyio._backends._asyncio", "__aexit__"),
    ("trio._core._run", "_nested_child_finished"),
}


def has_other_work(site: CallSite, callers: Container[object], *, in_threads: int) -> bool:
    """`callers` are the tasks that wait for a call. For each of `in_threads`, one more does."""
    me, busy = loop.current_task(), 0
    for task, context, frames in _trio_tasks() if loop.on_trio() else _asyncio_tasks():
        theirs = context.get(current_site) if context is not None else None
        if task is not me and theirs is not None and theirs.execution is site.execution:
            busy += not (task in callers or _is_idle(list(frames)))
    return busy > in_threads


def waits_for_a_task(tool: PendingCall) -> bool:
    """Whether a tool's own code, and no library of its, waits on an event, a queue or the like."""
    for _, context, frames in _trio_tasks() if loop.on_trio() else _asyncio_tasks():
        site = context.get(current_site) if context is not None else None
        if site is None or site.inside is not tool:
            continue
        if isinstance(thread := site.visit.main_task, int):
            top = sys._current_frames().get(thread)
            frames = reversed([frame for frame, _ in walk_stack(top)] if top else [])
        own: list[tuple[str, str]] = []
        for place in map(_place, frames):
            own = [] if place[0].startswith("affidavit.") else [*own, place]
        waits = any(at[0] in _WOKEN_BY_TASKS or at == ("threading", "wait") for at in own)
        packages = {module.partition(".")[0] for module, _ in own} - _LOOPS
        if waits and len(packages) == 1 and not any(at in _ON_A_SOCKET for at in own):
            return True
    return False


def _place(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__") or "", frame.f_code.co_name


def _is_idle(frames: list[FrameType]) -> bool:
    return any(map(_only_waits, frames)) and not any(_place(f) in _ON_A_SOCKET for f in frames)


def _only_waits(frame: FrameType) -> bool:
    module, name = _place(frame)
    if (module, name) == ("asyncio.tasks", "_wait"):
        return frame.f_locals.get("timeout") is None
    return module in (*_WOKEN_BY_TASKS, *_TIMERS) or (module, name) in _JOINING


def _trio_tasks() -> Iterator[tuple[object, Context | None, Iterator[FrameType]]]:
    import trio

    waiting = [trio.lowlevel.current_root_task()]
    while waiting and (task := waiting.pop()):
        waiting += (child for nursery in task.child_nurseries for child in nursery.child_tasks)
        yield task, task.context, _frames(task.coro)


def _asyncio_tasks() -> Iterator[tuple[object, Context | None, Iterator[FrameType]]]:
    for task in asyncio.all_tasks():
        awaited = getattr(task, "_fut_waiter", None)
        if not (isinstance(awaited, asyncio.Task) or hasattr(awaited, "_children")):  # A gather.
            # Before Python 3.12, a task has no `get_context`.
            contexts = (part for part in gc.get_referents(task) if type(part) is Context)
            yield task, next(contexts, None), _frames(task.get_coro())


def _frames(coroutine: Any) -> Iterator[FrameType]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await
    if type(coroutine).__name__ == "async_generator_asend":
        for stream in gc.get_referents(coroutine):
            if isinstance(stream, AsyncGeneratorType) and stream.ag_frame is not None:
                yield stream.ag_frame
                yield from _frames(stream.ag_await)

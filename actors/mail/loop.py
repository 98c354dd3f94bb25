"""The running event loop's primitives: trio's own on trio, and anyio's on asyncio.

anyio would serve for both, but its wrappers around trio add a quarter to the cost of a pure step.
The two mix freely, and code that isn't on every step's path uses anyio directly.

trio is imported only once it is running, since it takes a sixth of the package's import time.
"""

import asyncio
import math
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import anyio
import sniffio

if TYPE_CHECKING:
    import trio

Event: TypeAlias = "trio.Event | anyio.Event"
CancelScope: TypeAlias = "trio.CancelScope | anyio.CancelScope"


class TaskGroup(Protocol):
    def start_soon(self, work: Callable[..., Any], /, *arguments: Any) -> object: ...


def on_trio() -> bool:
    return sniffio.current_async_library() == "trio"


def backend() -> str:
    return "trio" if on_trio() else "asyncio"


def now() -> float:
    """As `anyio.current_time`."""
    if on_trio():
        import trio

        return trio.current_time()
    return asyncio.get_running_loop().time()


def library() -> ModuleType:
    """trio or anyio, which have the same names for events, scopes and channels' errors."""
    return sys.modules["trio"] if on_trio() else anyio


def new_event() -> Event:
    event: Event = library().Event()
    return event


def cancel_scope(deadline: float = math.inf) -> CancelScope:
    scope: CancelScope = library().CancelScope(deadline=deadline)
    return scope


def open_task_group() -> AbstractAsyncContextManager[TaskGroup]:
    if on_trio():
        import trio

        return trio.open_nursery()
    return anyio.create_task_group()


def open_memory_channel(size: int) -> tuple[Any, Any]:
    """Its sending end and its receiving end."""
    if on_trio():
        import trio

        return trio.open_memory_channel[Any](size)
    return anyio.create_memory_object_stream[Any](size)


def current_task() -> object:
    if on_trio():
        import trio

        return trio.lowlevel.current_task()
    return asyncio.current_task()


async def let_others_run(rounds: int) -> None:
    """So many rounds of the scheduler, or fewer if it shows that no other task is ready."""
    if on_trio():
        for _ in range(rounds):
            await anyio.lowlevel.checkpoint()
        return
    ready = getattr(asyncio.get_running_loop(), "_ready", True)  # uvloop doesn't show it.
    for _ in range(rounds):
        await asyncio.sleep(0)
        if not ready:
            return


def wait_of(task: object) -> object:
    """Something that stays the same for as long as `task` stays at one `await`."""
    return getattr(task, "_abort_func" if on_trio() else "_fut_waiter", None)


def from_thread() -> Callable[[Callable[[], object]], object]:
    """What any thread can call to have this loop run a function soon."""
    if on_trio():
        import trio

        return trio.lowlevel.current_trio_token().run_sync_soon
    call_soon = asyncio.get_running_loop().call_soon_threadsafe
    return lambda work: call_soon(_call_on_asyncio, work)


async def until_done(future: "Future[Any]") -> None:
    """Wait for a future that any thread may complete. A cancellation leaves it to go on."""
    done, soon = new_event(), from_thread()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            soon(done.set)

    future.add_done_callback(wake)
    await done.wait()


def _call_on_asyncio(work: Callable[[], object]) -> None:
    """anyio finds its loop by the current task, and a callback has none, so it must be told."""
    before, sniffio.thread_local.name = sniffio.thread_local.name, "asyncio"
    try:
        work()
    finally:
        sniffio.thread_local.name = before

"""The primitives that every step uses, taken straight from trio or asyncio.

anyio's forms of them cost two to three times as much, in wrappers and in work for the garbage
collector. These mix freely with anyio's, which the rest of the code uses.

trio is imported only once it is running, since it takes a sixth of the package's import time.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import anyio
import sniffio

if TYPE_CHECKING:
    import trio

Event: TypeAlias = "trio.Event | asyncio.Event"
CancelScope: TypeAlias = "trio.CancelScope | anyio.CancelScope"

_CANCEL_AGAIN_SECONDS = 0.01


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


def new_event() -> Event:
    if on_trio():
        import trio

        return trio.Event()
    return asyncio.Event()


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


def cancel_scope(deadline: float = math.inf) -> CancelScope:
    if on_trio():
        import trio

        return trio.CancelScope(deadline=deadline)
    return anyio.CancelScope(deadline=deadline)


def from_thread() -> Callable[[Callable[[], object]], object]:
    """What any thread can call to have this loop run a function soon."""
    if on_trio():
        import trio

        return trio.lowlevel.current_trio_token().run_sync_soon
    return asyncio.get_running_loop().call_soon_threadsafe


class Tasks(Protocol):
    def start_soon(self, work: Callable[..., Awaitable[object]], /, *arguments: Any) -> None: ...


def open_tasks() -> AbstractAsyncContextManager[Tasks]:
    """A task group for a block that ends only by cancellation or an error, its own or a task's."""
    if on_trio():
        import trio

        return trio.open_nursery()
    return _open_asyncio_tasks()


class _AsyncioTasks:
    def __init__(self, block: anyio.CancelScope) -> None:
        self.running: set[asyncio.Task[Any] | None] = set()
        self.errors: list[Exception] = []
        self._block = block
        self._loop = asyncio.get_running_loop()

    def start_soon(self, work: Callable[..., Awaitable[object]], /, *arguments: Any) -> None:
        self.running.add(self._loop.create_task(self._run(work, arguments)))

    async def _run(self, work: Callable[..., Awaitable[object]], arguments: Any) -> None:
        task = asyncio.current_task()
        try:
            await work(*arguments)
        except Exception as error:
            self.errors.append(error)
            self._block.cancel()
        finally:
            self.running.discard(task)
            del task


@asynccontextmanager
async def _open_asyncio_tasks() -> AsyncIterator[Tasks]:
    with anyio.CancelScope() as block:
        tasks = _AsyncioTasks(block)
        try:
            yield tasks
        finally:
            # asyncio can lose a cancellation that meets another, so one is not enough.
            with anyio.CancelScope(shield=True):
                while left := [task for task in tasks.running if task and task.cancel()]:
                    await asyncio.wait(left, timeout=_CANCEL_AGAIN_SECONDS)
    if tasks.errors:
        raise tasks.errors[0]

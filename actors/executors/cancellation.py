"""Cancellations that the runtime raises in users' code, or puts off."""

import asyncio

import anyio

from affidavit.actors.mail import loop


class Unwound(asyncio.CancelledError):
    """Ends a thread or stray task that was waiting in a call when its pass ended."""


def cancel_again(cancellation: BaseException) -> None:
    """Have it raised at the task's next `await`, unless the timeout behind it is left by then.

    Trio's scopes and anyio's do that by themselves. `asyncio` cancels only once.
    """
    task = None if loop.on_trio() else asyncio.current_task()
    if task is None:
        return
    requests = task.cancelling()

    def cancel() -> None:
        if not task.done() and task.cancelling() >= requests > 0:
            task.uncancel()
            task.cancel(*cancellation.args[:1])

    task.get_loop().call_soon(cancel)


async def raise_if_cancelled() -> None:
    """Raises a cancellation that was put off. With none, it lets no other task run."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    if not loop.on_trio() and (task := asyncio.current_task()) and task.cancelling():
        await asyncio.sleep(0)

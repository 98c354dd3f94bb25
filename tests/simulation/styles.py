"""How users write concurrency on trio, on asyncio and in threads, behind the same few verbs.

The simulated code is written once, as coroutines. In threads none of them ever suspends.
`form` is any number, and picks among the ways of writing the same thing.
"""

import asyncio
import inspect
from concurrent.futures import Future
from contextlib import aclosing, suppress
from contextvars import copy_context
from functools import partial
from threading import Thread

import anyio
import trio


class _OnLoop:
    blocks = False

    async def on_loop(self, work, *arguments):
        return await work(*arguments)

    async def sleep(self, seconds):
        await anyio.sleep(seconds)

    async def result(self, made):
        if inspect.iscoroutine(made):
            return await made
        async with aclosing(made):
            return [chunk async for chunk in made]

    async def map(self, ctx, work, items, limit):
        return await ctx.map(work, items, limit=limit)


class TrioStyle(_OnLoop):
    async def together(self, works, form=0):
        """An even `form` cancels the others when one fails."""
        async with trio.open_nursery() as tasks:
            for work in works:
                tasks.start_soon(work)

    async def within(self, seconds, work, form):
        """Cancels `work` if it takes longer."""
        with trio.move_on_after(seconds):
            await work()

    async def first(self, works, form):
        async def run(work):
            await work()
            tasks.cancel_scope.cancel()

        async with trio.open_nursery() as tasks:
            for work in works:
                tasks.start_soon(run, work)

    async def impatiently(self, seconds, work, then, form):
        """Stops waiting for `work` without cancelling it, does `then`, and waits for the rest."""
        ended = trio.Event()

        async def run():
            await work()
            ended.set()

        async with trio.open_nursery() as tasks:
            tasks.start_soon(run)
            with trio.move_on_after(seconds):
                await ended.wait()
            await then()


class AsyncioStyle(_OnLoop):
    async def together(self, works, form=0):
        if form % 2:
            await asyncio.gather(*(work() for work in works))
            return
        async with asyncio.TaskGroup() as tasks:
            for work in works:
                tasks.create_task(work())

    async def within(self, seconds, work, form):
        errors = []

        async def run():
            try:
                await work()
            except TimeoutError as of_a_tool:
                errors.append(of_a_tool)

        with suppress(TimeoutError):
            if form % 2:
                await asyncio.wait_for(run(), seconds)
            else:
                async with asyncio.timeout(seconds):
                    await run()
        if errors:
            raise errors[0]

    async def first(self, works, form):
        tasks = [asyncio.create_task(work()) for work in works]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks if form % 2 else ():
            if task in pending:
                task.cancel()
        for task in done:
            task.result()

    async def impatiently(self, seconds, work, then, form):
        task = asyncio.create_task(work())
        if form % 2:
            await asyncio.wait([task], timeout=seconds)
        else:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(task), seconds)
        await then()
        await task


class ThreadStyle:
    """For `def` steps and tools. It is made on the trio loop that keeps their time."""

    blocks = True

    def __init__(self):
        self._token = trio.lowlevel.current_trio_token()

    async def on_loop(self, work, *arguments):
        return trio.from_thread.run(work, *arguments, trio_token=self._token)

    async def sleep(self, seconds):
        await self.on_loop(trio.sleep, seconds)

    async def result(self, made):
        return made

    async def map(self, ctx, work, items, limit):
        def item(item):
            return to_the_end(work(item))

        return await self.on_loop(partial(ctx.map, item, items, limit=limit))

    async def together(self, works, form=0):
        futures = [_in_a_thread(work) for work in works]
        for error in [future.exception() for future in futures]:
            if error is not None:
                raise error

    async def within(self, seconds, work, form):
        await work()  # A thread can't be cancelled.

    async def first(self, works, form):
        futures = [_in_a_thread(work) for work in works]
        await self.on_loop(self._wait_for_one, futures, float("inf"))
        next(future for future in futures if future.done()).result()

    async def impatiently(self, seconds, work, then, form):
        future = _in_a_thread(work)
        await self.on_loop(self._wait_for_one, [future], seconds)
        await then()
        future.result()

    async def _wait_for_one(self, futures, seconds):
        ended = trio.Event()

        def wake(_):
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(ended.set)

        for future in futures:
            future.add_done_callback(wake)
        with trio.move_on_after(seconds):
            await ended.wait()


STYLES = {"trio": TrioStyle, "asyncio": AsyncioStyle, "threads": ThreadStyle}


def to_the_end(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("code that runs in a thread awaited the event loop")


def _in_a_thread(work):
    future = Future()

    def run():
        try:
            future.set_result(to_the_end(work()))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return future

"""How actors hear from each other: bounded inboxes, one-shot replies, and snapshots to send."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Generic, TypeAlias, TypeVar

import anyio

from affidavit.actors.mail import loop

T = TypeVar("T")
_Errors: TypeAlias = tuple[type[Exception], ...]

INBOX_SIZE = 1024


class InboxClosed(Exception):
    pass


class _AsyncioChannel(Generic[T]):
    """An `asyncio.Queue` as both ends of a memory channel, with the names of trio's.

    anyio's memory stream would add a quarter to the cost of a step.
    """

    def __init__(self) -> None:
        self._queue = asyncio.Queue[T](INBOX_SIZE)
        self._senders_waiting = 0
        self._closed = False
        self.receive, self.receive_nowait = self._queue.get, self._queue.get_nowait

    def send_nowait(self, message: T) -> None:
        if self._closed:
            raise InboxClosed
        if self._senders_waiting:
            raise asyncio.QueueFull
        self._queue.put_nowait(message)

    async def send(self, message: T) -> None:
        self._senders_waiting += 1
        try:
            if not self._queue.full():
                await asyncio.sleep(0)  # Those that waited for this room go first.
            await self._queue.put(message)
        finally:
            self._senders_waiting -= 1
        if self._closed:
            self.close()
            raise InboxClosed

    def close(self) -> None:
        """Making room wakes the senders that wait, and each of them does the same."""
        self._closed = True
        while not self._queue.empty():
            self._queue.get_nowait()


class Inbox(Generic[T]):
    """A bounded memory channel with one reader: trio's on trio, and a queue on asyncio.

    An actor's loop blocks only on inboxes that are further from the planner than its own, and
    everything that flows back is sent by a task or through a `Reply`. So full inboxes slow
    senders down but can't deadlock.
    """

    _sender: Any
    _receiver: Any
    _would_block: _Errors = asyncio.QueueFull, asyncio.QueueEmpty
    _closed: _Errors = ()

    def __init__(self) -> None:
        if loop.on_trio():
            import trio

            self._sender, self._receiver = trio.open_memory_channel[T](INBOX_SIZE)
            self._would_block = (trio.WouldBlock,)
            self._closed = trio.BrokenResourceError, trio.ClosedResourceError
        else:
            self._sender = self._receiver = _AsyncioChannel[T]()

    async def send(self, message: T) -> None:
        """Yields to the scheduler only when the inbox is full. If cancelled, nothing was sent.

        Raises `InboxClosed` once the actors have stopped.
        """
        try:
            try:
                self._sender.send_nowait(message)
            except self._would_block:
                await self._sender.send(message)
        except self._closed:
            raise InboxClosed from None

    def offer(self, message: T) -> bool:
        """As `send`, but false if the inbox is full."""
        try:
            self._sender.send_nowait(message)
        except self._would_block:
            return False
        except self._closed:
            raise InboxClosed from None
        return True

    async def receive_batch(self) -> list[T]:
        """Waits for a message, and gives it with those behind it. If cancelled, none is lost."""
        batch = [await self._receiver.receive()]
        try:
            while len(batch) < INBOX_SIZE:
                batch.append(self._receiver.receive_nowait())
        except self._would_block:
            pass
        return batch

    def __aiter__(self) -> AsyncIterator[list[T]]:
        return self

    def __anext__(self) -> Awaitable[list[T]]:
        return self.receive_batch()

    def close(self) -> None:
        self._sender.close()
        self._receiver.close()


class Reply(Generic[T]):
    """The way back for one answer, carried in the request. Only the first answer counts.

    Sending never blocks, so an actor can't be held up by a caller who has stopped waiting.
    """

    __slots__ = ("_arrival", "_error", "_value", "answered")
    _value: T

    def __init__(self) -> None:
        self.answered = False
        self._arrival: loop.Event | None = None
        self._error: BaseException | None = None

    def send(self, value: T) -> None:
        if not self.answered:
            self._value = value
            self._wake()

    def fail(self, error: BaseException) -> None:
        if not self.answered:
            self._error = error
            self._wake()

    async def wait(self) -> T:
        if self.answered:
            await anyio.lowlevel.checkpoint()
        else:
            if self._arrival is None:
                self._arrival = loop.new_event()
            await self._arrival.wait()
        if self._error is not None:
            raise self._error
        return self._value

    def peek(self) -> T | None:
        """The value, if one has been sent."""
        return self._value if self.answered and self._error is None else None

    def _wake(self) -> None:
        self.answered = True
        if self._arrival is not None:
            self._arrival.set()


class Snapshot(Generic[T]):
    """A mutable value in a form that a message can carry: it hands out only copies."""

    __slots__ = ("_copier", "_value")

    def __init__(self, value: T, copier: Callable[[T], T]) -> None:
        self._value, self._copier = copier(value), copier

    def copy(self) -> T:
        return self._copier(self._value)

"""How actors hear from each other: bounded inboxes, one-shot replies, and snapshots to send."""

from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar

import anyio

from affidavit.actors.mail import loop

T = TypeVar("T")

INBOX_SIZE = 1024


class InboxClosed(Exception):
    pass


class Inbox(Generic[T]):
    """A bounded memory channel with one reader: trio's on trio, and anyio's on asyncio.

    An actor's loop blocks only on inboxes that are further from the planner than its own, and
    everything that flows back is sent by a task or through a `Reply`. So full inboxes slow
    senders down but can't deadlock.
    """

    def __init__(self) -> None:
        self._library = loop.library()
        self._sender, self._receiver = loop.open_memory_channel(INBOX_SIZE)

    async def send(self, message: T) -> None:
        """Yields to the scheduler only when the inbox is full. If cancelled, nothing was sent.

        Raises `InboxClosed` once the actors have stopped.
        """
        try:
            try:
                self._sender.send_nowait(message)
            except self._library.WouldBlock:
                await self._sender.send(message)
        except (self._library.BrokenResourceError, self._library.ClosedResourceError):
            raise InboxClosed from None

    async def receive_batch(self) -> list[T]:
        """Waits for a message, and gives it with those behind it. If cancelled, none is lost."""
        batch = [await self._receiver.receive()]
        try:
            while len(batch) < INBOX_SIZE:
                batch.append(self._receiver.receive_nowait())
        except self._library.WouldBlock:
            pass
        return batch

    def __aiter__(self) -> AsyncIterator[list[T]]:
        return self

    async def __anext__(self) -> list[T]:
        return await self.receive_batch()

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
            self._arrival = self._arrival or loop.new_event()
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

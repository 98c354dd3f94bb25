"""How actors hear from each other: bounded inboxes, and one-shot replies."""

from collections.abc import AsyncIterator
from typing import Generic, TypeVar

import anyio

T = TypeVar("T")

INBOX_SIZE = 1024


class Inbox(Generic[T]):
    """A bounded memory channel with one reader.

    An actor's loop blocks only on inboxes that are further from the planner than its own, and
    everything that flows back is sent by a task or through a `Reply`. So full inboxes slow
    senders down but can't deadlock.
    """

    def __init__(self) -> None:
        self._sender, self._receiver = anyio.create_memory_object_stream[T](INBOX_SIZE)

    async def send(self, message: T) -> None:
        """Yields to the scheduler only when the inbox is full. If cancelled, nothing was sent."""
        try:
            self._sender.send_nowait(message)
        except anyio.WouldBlock:
            await self._sender.send(message)

    async def receive_batch(self) -> list[T]:
        """All that has arrived, or else the next message."""
        batch = [await self._receiver.receive()]
        try:
            while len(batch) < INBOX_SIZE:
                batch.append(self._receiver.receive_nowait())
        except anyio.WouldBlock:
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
    """A channel for one answer. Sending never blocks, and only the first answer counts."""

    __slots__ = ("_answered", "_error", "_value")
    _value: T

    def __init__(self) -> None:
        self._answered = anyio.Event()
        self._error: BaseException | None = None

    def send(self, value: T) -> None:
        if not self._answered.is_set():
            self._value = value
            self._answered.set()

    def fail(self, error: BaseException) -> None:
        if not self._answered.is_set():
            self._error = error
            self._answered.set()

    async def wait(self) -> T:
        await self._answered.wait()
        if self._error is not None:
            raise self._error
        return self._value

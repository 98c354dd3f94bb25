"""The runs that this runtime owns. Only a run's owner may add to its record or make its calls."""

import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

import anyio

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Inbox, Reply
from affidavit.contracts.names import RunKey
from affidavit.contracts.refusals import Refusal
from affidavit.storage.protocols import OwnLocks

Receive: TypeAlias = Callable[[], Awaitable[list[sm.Request]]]


class Ownership:
    """The first reader of the store actor's inbox: it acts on claims and releases.

    These never go to the process that holds the store, so that a run's lock dies with the process
    that runs it. Taking or dropping a lock doesn't wait, and is done on the loop.
    """

    def __init__(self, inbox: Inbox[sm.ToStore], locks: OwnLocks | None) -> None:
        """There are no `locks` where no other runtime can share the store."""
        self._inbox = inbox
        self._locks = locks
        # A run may be claimed again before its last release has taken effect.
        self._claims: Counter[RunKey] = Counter()
        # After `close`, the thread of a write that returns releases its run.
        self._mutex = threading.Lock()
        self._closed = False
        self.writes_at_shutdown, self._writes_at_shutdown = anyio.create_memory_object_stream[
            sm.StillExecuting
        ](1)
        """As they stop, the executors name here the writes whose runs must stay locked."""

    async def receive_batch(self) -> list[sm.Request]:
        """The messages that are for the store itself, in order, once there are some."""
        requests: list[sm.Request] = []
        while not requests:
            for message in await self._inbox.receive_batch():
                match message:
                    case sm.Commit():
                        requests.append(message)
                    case sm.ClaimNew():
                        self._claim(message.key)
                    case sm.Claim():
                        try:
                            self._claim(message.key)
                            now_us = time.monotonic_ns() // 1000
                            requests.append(sm.Load(message.key, message.reply, claimed_us=now_us))
                        except Refusal as refusal:
                            message.reply.fail(refusal)
                    case sm.Release():
                        if self._locks is not None:
                            # Any sooner, and the next owner would load too few events.
                            _once_written(requests, partial(self._release, message.key))
                    case _:
                        requests.append(message)
        return requests

    def close(self) -> None:
        """Release every run, each once the last of its writes has returned."""
        if self._closed:
            return
        with self.writes_at_shutdown, self._writes_at_shutdown:
            try:
                writes = self._writes_at_shutdown.receive_nowait().writes
            except anyio.WouldBlock:  # The executors never started.
                writes = ()
        self._closed = True
        if self._locks is None:
            return
        claimed, self._claims = self._claims, Counter(key for key, _ in writes)
        for key in claimed.keys() - self._claims.keys():
            self._locks.release(key)
        if not writes:
            self._locks.close()
        for key, outcome in writes:
            outcome.add_done_callback(lambda _, key=key: self._release(key))  # type: ignore[misc]

    def _claim(self, key: RunKey) -> None:
        if self._locks is None:
            return
        self._claims[key] += 1
        if not self._locks.acquire(key):
            raise sm.OwnedElsewhere(
                "run.busy",
                f"Another runtime owns run {key[1]} and isn't running it: one of its writes may "
                "still be executing there. Try again once that has ended.",
            )

    def _release(self, key: RunKey) -> None:
        assert self._locks is not None
        with self._mutex:
            self._claims[key] -= 1
            if not self._claims[key]:
                del self._claims[key]
                self._locks.release(key)
            if self._closed and not self._claims:
                self._locks.close()


class Releasing(Reply[None]):
    """A reply that releases a run when it is sent, so that no task has to wait for it."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def send(self, value: None) -> None:
        self._action()

    def fail(self, error: BaseException) -> None:
        raise error


def _once_written(requests: list[sm.Request], action: Callable[[], None]) -> None:
    """Have `action` called once all of `requests` is written, if possible by the last commit."""
    ack = sm.Ack(sm.Durability.WRITTEN, Releasing(action), None)
    if requests and isinstance(last := requests[-1], sm.Commit) and last.peer == sm.HOLDER:
        requests[-1] = sm.Commit(last.entries, (*last.acks, ack), last.payloads, last.again)
    else:
        requests.append(sm.Commit((), (ack,)))

"""A worker's line to its host: the claim, the lease, and requests with their replies."""

import asyncio
import itertools
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol

import anyio

from affidavit.actors.mail import loop
from affidavit.actors.usercode.cancellation import Unwound
from affidavit.contracts.values.jsontext import Json, dumps, loads

_RENEWALS_IN_A_LEASE = 5


class Wire(Protocol):
    """What a cluster gives a job. Calls block."""

    def send(self, message: bytes) -> None: ...

    def receive(self) -> list[bytes]:
        """Empty once the host is gone, or done with the job."""

    def lend_cpus(self, lending: bool) -> None: ...

    def end_process_in(self, seconds: float | None) -> None:
        """Whatever its threads are doing then. A later call replaces an earlier one."""


class Inbox:
    """What the host says about one request, for a thread or for a task on any loop."""

    def __init__(self) -> None:
        self._messages: deque[Json] = deque()
        self._wake: Callable[[], object] = lambda: None

    def put(self, message: Json) -> None:
        self._messages.append(message)
        with suppress(RuntimeError):  # The loop has closed.
            self._wake()

    def take_blocking(self, seconds: float | None = None) -> Json | None:
        arrival = threading.Event()
        self._wake = arrival.set
        return self._messages.popleft() if self._messages or arrival.wait(seconds) else None

    async def take(self) -> Json:
        while not self._messages:
            arrival = loop.new_event()
            self._wake = partial(loop.from_thread(), arrival.set)
            if not self._messages:
                await arrival.wait()
        return self._messages.popleft()


class Line:
    def __init__(self, wire: Wire, lease_seconds: float, *, writes: bool) -> None:
        self.on_stop: Callable[[], object] = lambda: None
        self.take_draws: Callable[[], Json] = list
        self.stopped = False
        self._wire = wire
        self._lease_seconds = lease_seconds
        self._writes = writes
        self._over = threading.Event()
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._grants = Inbox()
        self._inboxes: dict[int, Inbox] = {}

    def claim(self, environment: Json) -> Json | None:
        """What the host's grant holds. Without one, nothing may be done."""
        nonce, since = secrets.token_hex(16), time.monotonic()
        threading.Thread(target=self._listen, name="affidavit-line", daemon=True).start()
        self.send("claim", nonce, environment)
        grant = self._grants.take_blocking(self._lease_seconds)
        if grant is None or grant[:2] != ["grant", nonce] or not self._extend(since):
            return None
        if self._writes:
            threading.Thread(target=self._renew, name="affidavit-lease", daemon=True).start()
        return grant[2]

    def end(self, outcome: Json) -> None:
        self.send("end", outcome, self.take_draws())

    def close(self) -> None:
        with self._lock:
            self._over.set()
            self._wire.end_process_in(None)

    def send(self, *message: Json) -> None:
        with self._lock:
            self._wire.send(dumps(list(message)))

    def send_after_draws(self, *message: Json) -> None:
        """Nothing that depends on a draw is recorded without it."""
        with self._lock:
            if draws := self.take_draws():
                self.send("drew", draws)
            self.send(*message)

    @contextmanager
    def request(self, place: int, verb: str, given: Json) -> Iterator[tuple[int, Inbox]]:
        number, inbox = next(self._numbers), Inbox()
        with self._lock:
            if self.stopped or self._over.is_set():
                raise Unwound
            self._inboxes[number] = inbox
            self._wire.lend_cpus(True)
        try:
            self.send_after_draws("request", number, place, verb, given)
            yield number, inbox
        finally:
            with self._lock:
                del self._inboxes[number]
                self._wire.lend_cpus(bool(self._inboxes))

    def ask_blocking(self, place: int, verb: str, given: Json) -> Json:
        with self.request(place, verb, given) as (_, inbox):
            return answer_in(inbox.take_blocking())

    async def ask(self, place: int, verb: str, given: Json) -> Json:
        await anyio.lowlevel.checkpoint_if_cancelled()
        with self.request(place, verb, given) as (number, inbox):
            try:
                message = await inbox.take()
            except anyio.get_cancelled_exc_class():
                # If the call is over already, the caller must have its outcome, or it could take
                # a write that happened for one that didn't.
                if (message := await self.withdraw(number, inbox))[0] != "reply":
                    raise
            return answer_in(message)

    async def withdraw(self, number: int, inbox: Inbox) -> Json:
        self.send("withdraw", number)
        with anyio.CancelScope(shield=True):
            while True:
                with suppress(asyncio.CancelledError):
                    if (message := await inbox.take())[0] != "item":
                        return message

    def _listen(self) -> None:
        while batch := self._wire.receive():
            for message in map(loads, batch):
                match message:
                    case ["grant", *_]:
                        self._grants.put(message)
                    case ["renewed", since]:
                        self._extend(since)
                    case ["stop"]:
                        self._stop()
                    case [_, number, *_] if inbox := self._inboxes.get(number):
                        inbox.put(message)
        self._stop()

    def _stop(self) -> None:
        with self._lock:
            self.stopped = True
            with suppress(RuntimeError):  # The loop has closed.
                self.on_stop()
            for inbox in (self._grants, *self._inboxes.values()):
                inbox.put(["stop"])

    def _renew(self) -> None:
        while not self._over.wait(self._lease_seconds / _RENEWALS_IN_A_LEASE):
            self.send("renew", time.monotonic())

    def _extend(self, since: float) -> bool:
        """Counted from when this side asked, so it ends no later than the host believes."""
        left = since + self._lease_seconds - time.monotonic()
        with self._lock:
            if self._writes and left > 0 and not self._over.is_set():
                self._wire.end_process_in(left)
        return left > 0


def answer_in(message: Json) -> Json:
    if message[0] != "reply":
        raise Unwound
    return message[2]

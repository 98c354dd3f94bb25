"""A worker's connection to its host: the claim, the lease, and requests with their replies."""

import asyncio
import itertools
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import anyio

from affidavit.actors.mail import loop
from affidavit.actors.usercode.cancellation import Unwound
from affidavit.contracts.values.jsontext import Json, dumps, loads
from affidavit.workers.protocol import HostLink

_RENEWALS_IN_A_LEASE = 5


class _Replies:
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


class HostConnection:
    def __init__(self, link: HostLink, lease_seconds: float, *, writes: bool) -> None:
        self.on_stop: Callable[[], object] = lambda: None
        self.take_draws: Callable[[], Json] = list
        self.stopped = False
        self._link = link
        self._lease_seconds = lease_seconds
        self._writes = writes
        self._over = threading.Event()
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._grants = _Replies()
        self._replies: dict[int, _Replies] = {}

    def claim(self, environment: Json) -> Json | None:
        """Claim the job, and give what the host's grant holds. Without one, nothing may be done."""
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
            self._link.end_process_in(None)

    def send(self, *message: Json) -> None:
        with self._lock:
            self._link.send(dumps(list(message)))

    def send_after_draws(self, *message: Json) -> None:
        """Nothing that depends on a draw is recorded without it."""
        with self._lock:
            if draws := self.take_draws():
                self.send("drew", draws)
            self.send(*message)

    @contextmanager
    def request(self, site_number: int, verb: str, given: Json) -> Iterator[tuple[int, _Replies]]:
        number, replies = next(self._numbers), _Replies()
        with self._lock:
            if self.stopped or self._over.is_set():
                raise Unwound
            self._replies[number] = replies
            self._link.lend_cpus(True)
        try:
            self.send_after_draws("request", number, site_number, verb, given)
            yield number, replies
        finally:
            with self._lock:
                del self._replies[number]
                self._link.lend_cpus(bool(self._replies))

    def ask_blocking(self, site_number: int, verb: str, given: Json) -> Json:
        with self.request(site_number, verb, given) as (_, replies):
            return answer_in(replies.take_blocking())

    async def ask(self, site_number: int, verb: str, given: Json) -> Json:
        await anyio.lowlevel.checkpoint_if_cancelled()
        with self.request(site_number, verb, given) as (number, replies):
            try:
                message = await replies.take()
            except anyio.get_cancelled_exc_class():
                # If the call is over already, the caller must have its outcome, or it could take
                # a write that happened for one that didn't.
                if (message := await self.withdraw(number, replies))[0] != "reply":
                    raise
            return answer_in(message)

    async def withdraw(self, number: int, replies: _Replies) -> Json:
        self.send("withdraw", number)
        with anyio.CancelScope(shield=True):
            while True:
                with suppress(asyncio.CancelledError):
                    if (message := await replies.take())[0] != "item":
                        return message

    def _listen(self) -> None:
        while batch := self._link.receive():
            for message in map(loads, batch):
                match message:
                    case ["grant", *_]:
                        self._grants.put(message)
                    case ["renewed", since]:
                        self._extend(since)
                    case ["stop"]:
                        self._stop()
                    case [_, number, *_] if replies := self._replies.get(number):
                        replies.put(message)
        self._stop()

    def _stop(self) -> None:
        with self._lock:
            self.stopped = True
            with suppress(RuntimeError):  # The loop has closed.
                self.on_stop()
            for replies in (self._grants, *self._replies.values()):
                replies.put(["stop"])

    def _renew(self) -> None:
        while not self._over.wait(self._lease_seconds / _RENEWALS_IN_A_LEASE):
            self.send("renew", time.monotonic())

    def _extend(self, since: float) -> bool:
        """Extend the lease from when this side asked, so it never outlasts the host's count."""
        left = since + self._lease_seconds - time.monotonic()
        with self._lock:
            if self._writes and left > 0 and not self._over.is_set():
                self._link.end_process_in(left)
        return left > 0


def answer_in(message: Json) -> Json:
    if message[0] != "reply":
        raise Unwound
    return message[2]

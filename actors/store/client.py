"""Standing in for the store actor while another process holds the store."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from types import MappingProxyType

import anyio
from attrs import evolve

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import INBOX_SIZE, Inbox
from affidavit.actors.store.presence import LIVE_AFTER
from affidavit.actors.store.wire import PROTOCOL, Greeting, Hangup, Wire, fields_of, frame
from affidavit.contracts.refusals import Refusal


async def shake_hands(wire: Wire) -> Greeting:
    protocol, *rest = await wire.receive()
    if protocol != PROTOCOL:
        raise Refusal(
            "store.version",
            f"The store is held by a process that speaks protocol {protocol}, and this one speaks "
            f"{PROTOCOL}. Stop it first, or use the same version of Affidavit in both.",
        )
    await wire.send(frame(PROTOCOL))
    return Greeting(*rest)


class StoreClient:
    """Keeps each message until it is acknowledged, so that a new holder can be sent it again."""

    def __init__(self, inbox: Inbox[sm.ToStore]) -> None:
        self._inbox = inbox
        self._numbers = itertools.count(1)
        self._unacknowledged: dict[int, sm.ToStore] = {}
        self._kept: list[int] = []
        """Those of them that are payloads which no one waits for."""
        self._live: dict[str, str] = {}
        self._room = anyio.Event()

    def backlog(self) -> Iterator[sm.ToStore]:
        """What a new holder must be told, in order. The old one may have stored some of it."""
        yield sm.Attach(tuple(self._live.items()))
        messages, self._unacknowledged, self._kept = self._unacknowledged, {}, []
        for message in messages.values():
            yield evolve(message, again=True) if isinstance(message, sm.Commit) else message

    async def serve(self, wire: Wire) -> None:
        """Returns when the holder is gone."""
        first = [self._frame(message) for message in list(self.backlog())]
        async with wire, anyio.create_task_group() as tasks:
            tasks.start_soon(self._send, wire, first)
            with suppress(Hangup):
                while True:
                    self._deliver(*await wire.receive())
            tasks.cancel_scope.cancel()

    async def _send(self, wire: Wire, frames: list[bytes]) -> None:
        with suppress(Hangup):
            while True:
                await wire.send(*frames)
                while self._commits_in_flight() > INBOX_SIZE:
                    self._room = anyio.Event()
                    await self._room.wait()
                frames = [self._frame(message) for message in await self._inbox.receive_batch()]

    def _commits_in_flight(self) -> int:
        if len(self._unacknowledged) <= INBOX_SIZE:
            return 0
        return sum(isinstance(message, sm.Commit) for message in self._unacknowledged.values())

    def _frame(self, message: sm.ToStore) -> bytes:
        number, durability = next(self._numbers), sm.Durability.WRITTEN
        if isinstance(message, sm.Commit):
            durability = max((ack.durability for ack in message.acks), default=durability)
            for entry in message.entries:
                if LIVE_AFTER.get(entry.kind):
                    self._live[entry.run_id] = entry.tenant
                elif entry.kind in LIVE_AFTER:
                    self._live.pop(entry.run_id, None)
        silent = isinstance(message, sm.Keep) and message.reply is None
        try:
            data = frame(
                (0 if silent else number, type(message).__name__, fields_of(message), durability)
            )
        except Refusal as unsendable:
            # Events may depend on what no one waits for, so losing that must stop the runtime.
            if isinstance(message, sm.Keep) or (reply := getattr(message, "reply", None)) is None:
                raise
            reply.fail(unsendable)
            return b""
        if not isinstance(message, sm.Attach | sm.Done):
            self._unacknowledged[number] = message
        if silent:
            self._kept.append(number)
        return data

    def _deliver(self, number: int, refusal_code: str | None, value: object) -> None:
        message = self._unacknowledged.pop(number)
        self._room.set()
        if isinstance(message, sm.Commit):
            if refusal_code is not None:
                raise Refusal(refusal_code, str(value))
            # A commit is written after all that was sent before it.
            for earlier in itertools.takewhile(number.__gt__, self._kept):
                del self._unacknowledged[earlier]
            self._kept = [later for later in self._kept if later > number]
            for ack in message.acks:
                ack.reply.send(ack.value)
        elif (reply := getattr(message, "reply", None)) is not None and refusal_code is not None:
            reply.fail(Refusal(refusal_code, str(value)))
        elif reply is not None:
            reply.send(MappingProxyType(value) if isinstance(value, dict) else value)

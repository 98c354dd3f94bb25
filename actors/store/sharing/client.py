"""A client's store actor: it passes each request to the process that holds the store."""

import itertools
from collections.abc import Iterator
from contextlib import closing, suppress
from types import MappingProxyType
from typing import Any

import anyio
from attrs import evolve

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import INBOX_SIZE
from affidavit.actors.store.decisions import with_refusals
from affidavit.actors.store.ownership import Receive
from affidavit.actors.store.peers import LIVE_AFTER
from affidavit.actors.store.sharing.commit_frames import CommitFrame, decode_ack
from affidavit.actors.store.sharing.wire import (
    NO_REQUEST,
    PROTOCOL,
    Greeting,
    Hangup,
    Wire,
    answer_type,
    decoded,
    fields_of,
    fitting,
    refusal_of,
    request_problem,
    unreadable,
)
from affidavit.contracts.names import RunKey
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.refusals import Refusal

_ANSWER = tuple[int, str | None, Any]


async def shake_hands(wire: Wire, max_message_bytes: int) -> Greeting:
    protocol, greeting = await wire.receive(tuple[int, Any])
    if protocol != PROTOCOL:
        raise Refusal(
            "store.protocol",
            f"The store is held by a process that speaks protocol {protocol}, and this one speaks "
            f"{PROTOCOL}. Stop it first, or use the same version of Affidavit in both.",
        )
    holder = Greeting(*fitting(greeting, tuple[tuple[str, str] | None, bool, int]))
    await wire.send(wire.frame((PROTOCOL, max_message_bytes)))
    wire.max_bytes = min(max_message_bytes, holder.max_message_bytes)
    return holder


class StoreClient:
    """Keeps each message until it is acknowledged, so that a new holder can be sent it again."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._unacknowledged: dict[int, sm.Request] = {}
        self._live: dict[RunKey, None] = {}
        self._room: anyio.Event | None = None

    def backlog(self) -> Iterator[sm.Request]:
        """What a new holder must be told, in order. The old one may have stored some of it."""
        yield sm.Attach(tuple(self._live))
        messages, self._unacknowledged = self._unacknowledged, {}
        for message in messages.values():
            yield evolve(message, again=True) if isinstance(message, sm.Commit) else message

    async def serve(self, wire: Wire, receive: Receive) -> None:
        """Returns when the holder is gone."""
        with closing(wire):
            async with anyio.create_task_group() as tasks:
                backlog = self._frames(wire, list(self.backlog()))
                tasks.start_soon(self._send, wire, receive, backlog)
                with suppress(Hangup):
                    while True:
                        data = await wire.receive_bytes()
                        if (number := decode_ack(data)) is not None:
                            self._deliver(number, None, None)
                        else:
                            self._deliver(*decoded(data, _ANSWER))
                tasks.cancel_scope.cancel()

    async def _send(self, wire: Wire, receive: Receive, frames: bytes) -> None:
        while True:
            await wire.send(frames)
            while self._commits_in_flight() > INBOX_SIZE:
                self._room = anyio.Event()
                await self._room.wait()
            frames = self._frames(wire, await receive())

    def _commits_in_flight(self) -> int:
        if len(self._unacknowledged) <= INBOX_SIZE:
            return 0
        return sum(isinstance(message, sm.Commit) for message in self._unacknowledged.values())

    def _frames(self, wire: Wire, messages: list[sm.Request]) -> bytes:
        return b"".join([self._frame(wire, message) for message in messages])

    def _frame(self, wire: Wire, message: sm.Request) -> bytes:
        number = next(self._numbers)
        try:
            if isinstance(message, sm.Commit):
                self._follow(message)
                frame = _commit_frames(wire, number, message)
            elif isinstance(message, sm.Lookup) and (problem := request_problem(message)):
                raise Refusal("option.invalid", f"The store can't look that up: {problem}.")
            else:
                frame = wire.frame((number, type(message).__name__, fields_of(message)))
        except Refusal as unsendable:
            # A commit has no reply to fail, and later events depend on it, so the runtime stops.
            if (reply := getattr(message, "reply", None)) is None:
                raise
            reply.fail(unsendable)
            return b""
        if not isinstance(message, (sm.Attach, sm.Handled)):
            self._unacknowledged[number] = message
        return frame

    def _follow(self, commit: sm.Commit) -> None:
        for entry in commit.entries:
            if LIVE_AFTER.get(entry.kind):
                self._live[entry.tenant, entry.run_id] = None
            elif entry.kind in LIVE_AFTER:
                self._live.pop((entry.tenant, entry.run_id), None)

    def _deliver(self, number: int, refusal_code: str | None, value: object) -> None:
        refusal = None if refusal_code is None else refusal_of(refusal_code, str(value))
        if number == NO_REQUEST and refusal is not None:
            raise refusal
        if number not in self._unacknowledged:
            raise unreadable("it answers no request")
        message = self._unacknowledged.pop(number)
        if self._room is not None:
            self._room.set()
        if isinstance(message, sm.Commit):
            if refusal is not None:
                raise refusal
            refusals = () if value is None else fitting(value, tuple[Entry, ...])
            for ack in with_refusals(message, refusals).acks:
                ack.reply.send(ack.value)
        elif (reply := getattr(message, "reply", None)) is not None and refusal is not None:
            reply.fail(refusal)
        elif reply is not None:
            fitting(value, answer_type(message))
            reply.send(MappingProxyType(value) if isinstance(value, dict) else value)


def _commit_frames(wire: Wire, number: int, commit: sm.Commit) -> bytes:
    durability = max([ack.durability for ack in commit.acks], default=sm.Durability.WRITTEN)
    whole = CommitFrame(number, durability, commit.again, commit.entries, commit.payloads)
    if len(data := whole.encode()) <= wire.max_bytes:
        return wire.frame_bytes(data)
    # The limits promise only that each payload fits in a message.
    frames = [CommitFrame(NO_REQUEST, durability, False, (), [each]) for each in commit.payloads]
    frames.append(whole._replace(payloads=()))
    return b"".join([wire.frame_bytes(frame.encode()) for frame in frames])

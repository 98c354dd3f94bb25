"""The holder's end of the socket: it puts clients' requests in the store actor's inbox."""

import itertools
import socket
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import anyio
from attrs import astuple, evolve, fields_dict

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Inbox, Reply
from affidavit.actors.store.sharing.commit_frames import MARK, decode_commit, encode_ack
from affidavit.actors.store.sharing.wire import (
    MESSAGES,
    NO_REQUEST,
    PROTOCOL,
    Greeting,
    Hangup,
    Wire,
    decoded,
    refusal_of,
    request_problem,
    unreadable,
)
from affidavit.contracts.payloads import Payload
from affidavit.contracts.refusals import Refusal

_REQUEST = tuple[int, str, dict[str, Any]]
_REFUSAL_SECONDS = 1.0
"""How long a client has to read why its connection is being closed."""


class _RemoteReply(Reply[Any]):
    """A reply whose waiter is in another process."""

    def __init__(self, number: int, connection: "_Connection") -> None:
        self._number = number
        self._connection = connection

    def send(self, value: Any) -> None:
        try:
            answer = dict(value) if isinstance(value, Mapping) else value
            self._connection.put((self._number, None, answer))
        except Refusal as too_large:
            self.fail(too_large)

    def fail(self, error: BaseException) -> None:
        assert isinstance(error, Refusal)
        self._connection.put(_refused(self._number, error))


class _RemoteAck(_RemoteReply):
    def send(self, value: Any) -> None:
        if value is not None:  # The refusals of its intents.
            return super().send(value)
        self._connection.put_frame(self._connection.wire.frame_bytes(encode_ack(self._number)))


def _refused(number: int, refusal: Refusal) -> tuple[int, str, str]:
    """Short enough for any limit, though a message may quote what the peer sent."""
    return number, refusal.code, refusal.message[:4000]


async def serve_peers(
    listener: socket.socket, inbox: Inbox[sm.ToStore], greeting: Greeting
) -> None:
    peers = itertools.count(sm.HOLDER + 1)
    async with anyio.create_task_group() as tasks:
        while True:
            await anyio.wait_readable(listener)
            try:
                connection, _ = listener.accept()
            except OSError:
                await anyio.sleep(0.01)  # Out of descriptors, or the peer has gone already.
                continue
            tasks.start_soon(_serve_peer, connection, next(peers), inbox, greeting)


async def _serve_peer(
    connection: socket.socket, number: int, inbox: Inbox[sm.ToStore], greeting: Greeting
) -> None:
    with closing(Wire(connection)) as wire:
        await _Connection(wire, number, inbox).serve(greeting)
    await inbox.send(sm.Detach(number))


class _Connection:
    def __init__(self, wire: Wire, number: int, inbox: Inbox[sm.ToStore]) -> None:
        self.wire = wire
        self._number = number
        self._inbox = inbox
        self._has_unsent = anyio.Event()
        self._payloads: list[tuple[str, Payload]] = []

    async def serve(self, greeting: Greeting) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._send_unsent)
            try:
                await self._shake_hands(greeting)
                while True:
                    data = await self.wire.receive_bytes()
                    if not data.startswith(MARK):
                        await self._inbox.send(self._message(*decoded(data, _REQUEST)))
                    elif commit := self._commit(data):
                        await self._inbox.send(commit)
            except Hangup:
                pass
            except Refusal as refusal:
                # A peer that only saw the socket close would come back with the same message.
                self.put(_refused(NO_REQUEST, refusal))
            tasks.cancel_scope.cancel()
        with anyio.move_on_after(_REFUSAL_SECONDS):
            await self.wire.send()

    async def _shake_hands(self, greeting: Greeting) -> None:
        self.put((PROTOCOL, astuple(greeting, recurse=False)))
        protocol, max_message_bytes = await self.wire.receive(tuple[int, int])
        if protocol != PROTOCOL or max_message_bytes < self.wire.max_bytes:
            raise unreadable("its handshake is of another protocol")
        self.wire.max_bytes = min(max_message_bytes, greeting.max_message_bytes)

    def _commit(self, data: bytes) -> sm.Commit | None:
        """`None` for a frame that only brings a payload ahead."""
        frame = decode_commit(data)
        if frame is None or frame.number >= 2**53 or (frame.number == NO_REQUEST and frame.entries):
            raise unreadable("it is not a commit that the store can hold")
        self._payloads += frame.payloads
        if frame.number == NO_REQUEST:
            return None
        payloads, self._payloads = tuple(self._payloads), []
        ack = sm.Ack(frame.durability, _RemoteAck(frame.number, self), None)
        return sm.Commit(tuple(frame.entries), (ack,), payloads, frame.again, self._number)

    def _message(self, number: int, name: str, fields: dict[str, Any]) -> sm.Request:
        if (kind := MESSAGES.get(name)) is None or not 0 < number < 2**53:
            raise unreadable(f"its name ({name!r:.80}) or its number is no request's")
        declared = fields_dict(kind)
        own = {"peer": self._number, "reply": _RemoteReply(number, self)}
        try:
            message: sm.Request = kind(
                **fields, **{key: own[key] for key in own.keys() & declared.keys()}
            )
        except TypeError:
            raise unreadable(f"its fields are not those of {name}") from None
        if problem := request_problem(message):
            raise unreadable(problem)
        if isinstance(message, sm.Handled) and message.refusal is not None:
            known = refusal_of(*message.refusal)
            return evolve(message, refusal=(known.code, known.message))
        return message

    def put(self, reply: object) -> None:
        self.put_frame(self.wire.frame(reply))

    def put_frame(self, frame: bytes) -> None:
        """The store never waits for a slow peer. What is kept is bounded by what that has asked."""
        if not self.wire.send_nowait(frame):
            self._has_unsent.set()

    async def _send_unsent(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent = anyio.Event()
            await self.wire.send()

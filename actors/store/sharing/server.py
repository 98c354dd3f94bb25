"""The holder's end of the socket: it puts clients' requests in the store actor's inbox."""

import itertools
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import anyio
from attrs import astuple, evolve, fields_dict

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Inbox, Reply
from affidavit.actors.store.sharing.wire import (
    MESSAGES,
    NO_REQUEST,
    PAYLOAD,
    PROTOCOL,
    Greeting,
    Hangup,
    Wire,
    fitting,
    refusal_of,
    request_problem,
    unreadable,
)
from affidavit.contracts.payloads import Payload
from affidavit.contracts.refusals import Refusal

_REQUEST = tuple[int, str, dict[str, Any], sm.Durability]
_REFUSAL_SECONDS = 1.0
"""How long a client has to read why its connection is being closed."""


class _RemoteReply(Reply[Any]):
    """A reply whose waiter is in another process."""

    def __init__(self, number: int, put: Callable[[object], None]) -> None:
        self._number = number
        self._put = put

    def send(self, value: Any) -> None:
        try:
            self._put((self._number, None, dict(value) if isinstance(value, Mapping) else value))
        except Refusal as too_large:
            self.fail(too_large)

    def fail(self, error: BaseException) -> None:
        assert isinstance(error, Refusal)
        self._put(_refused(self._number, error))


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
    with connection:
        async with await Wire.over(connection) as wire:
            await _Connection(wire, number, inbox).serve(greeting)
    await inbox.send(sm.Detach(number))


class _Connection:
    def __init__(self, wire: Wire, number: int, inbox: Inbox[sm.ToStore]) -> None:
        self._wire = wire
        self._number = number
        self._inbox = inbox
        # Bounded by what the peer has asked, so the store never waits for a slow one.
        self._replies: list[bytes] = []
        self._more = anyio.Event()
        self._refused = False
        self._payloads: list[tuple[str, Payload]] = []

    async def serve(self, greeting: Greeting) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._send_replies)
            try:
                await self._shake_hands(greeting)
                while True:
                    number, name, fields, durability = await self._wire.receive(_REQUEST)
                    if name == PAYLOAD:
                        self._payloads.append(fitting(fields.get(PAYLOAD), tuple[str, Payload]))
                    else:
                        await self._inbox.send(self._message(number, name, fields, durability))
            except Hangup:
                tasks.cancel_scope.cancel()
            except Refusal as refusal:
                # A peer that only saw the socket close would come back with the same message.
                self._put(_refused(NO_REQUEST, refusal))
                self._refused = True
                tasks.cancel_scope.deadline = anyio.current_time() + _REFUSAL_SECONDS

    async def _shake_hands(self, greeting: Greeting) -> None:
        self._put((PROTOCOL, astuple(greeting, recurse=False)))
        protocol, max_message_bytes = await self._wire.receive(tuple[int, int])
        if protocol != PROTOCOL or max_message_bytes < self._wire.max_bytes:
            raise unreadable("its handshake is of another protocol")
        self._wire.max_bytes = min(max_message_bytes, greeting.max_message_bytes)

    def _message(
        self, number: int, name: str, fields: dict[str, Any], durability: sm.Durability
    ) -> sm.Request:
        if (kind := MESSAGES.get(name)) is None or not 0 < number < 2**53:
            raise unreadable(f"its name ({name!r:.80}) or its number is no request's")
        reply, declared = _RemoteReply(number, self._put), fields_dict(kind)
        own: dict[str, object] = {
            "peer": self._number,
            "reply": reply,
            "acks": (sm.Ack(durability, reply, None),),
            "payloads": tuple(self._payloads),
        }
        self._payloads.clear()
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

    def _put(self, reply: object) -> None:
        self._replies.append(self._wire.frame(reply))
        self._more.set()

    async def _send_replies(self) -> None:
        with suppress(Hangup):
            while self._replies or not self._refused:
                await self._more.wait()
                replies, self._replies, self._more = self._replies, [], anyio.Event()
                await self._wire.send(*replies)

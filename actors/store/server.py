"""Serving the store actor's messages to the other processes that have the store open."""

import itertools
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import anyio
from attrs import astuple, fields_dict

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Inbox, Reply
from affidavit.actors.store.wire import MESSAGES, PROTOCOL, Greeting, Hangup, Wire, frame
from affidavit.contracts.refusals import Refusal


class _Forwarded(Reply[Any]):
    """A reply whose waiter is in another process."""

    def __init__(self, number: int, put: Callable[[bytes], None]) -> None:
        self._number = number
        self._put = put

    def send(self, value: Any) -> None:
        try:
            self._put(
                frame((self._number, None, dict(value) if isinstance(value, Mapping) else value))
            )
        except Refusal as too_large:
            self.fail(too_large)

    def fail(self, error: BaseException) -> None:
        assert isinstance(error, Refusal)
        self._put(frame((self._number, error.code, error.message)))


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
            tasks.start_soon(_Peer(next(peers), inbox).serve, connection, greeting)


class _Peer:
    def __init__(self, number: int, inbox: Inbox[sm.ToStore]) -> None:
        self._number = number
        self._inbox = inbox
        # Bounded by what the peer has asked, so the store never waits for a slow one.
        self._replies: list[bytes] = []
        self._more = anyio.Event()

    async def serve(self, connection: socket.socket, greeting: Greeting) -> None:
        with connection:
            async with await Wire.over(connection) as wire, anyio.create_task_group() as tasks:
                with suppress(Hangup):
                    await wire.send(frame((PROTOCOL, *astuple(greeting, recurse=False))))
                    if await wire.receive() == PROTOCOL:
                        tasks.start_soon(self._send_replies, wire)
                        while True:
                            await self._inbox.send(self._message(await wire.receive()))
                tasks.cancel_scope.cancel()
        await self._inbox.send(sm.Detach(self._number))

    def _message(self, received: Any) -> sm.ToStore:
        try:
            number, name, fields, durability = received
            kind, reply = MESSAGES[name], _Forwarded(number, self._put)
            own: dict[str, object] = {"peer": self._number, "reply": reply if number else None}
            if kind is sm.Commit:
                own["acks"] = (sm.Ack(sm.Durability(durability), reply, None),)
            message: sm.ToStore = kind(
                **fields, **{k: v for k, v in own.items() if k in fields_dict(kind)}
            )
        except (KeyError, TypeError, ValueError):
            raise Hangup from None
        return message

    def _put(self, reply: bytes) -> None:
        self._replies.append(reply)
        self._more.set()

    async def _send_replies(self, wire: Wire) -> None:
        with suppress(Hangup):
            while True:
                await self._more.wait()
                replies, self._replies, self._more = self._replies, [], anyio.Event()
                await wire.send(*replies)

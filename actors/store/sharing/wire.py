"""The socket's format. Each frame is a length, then one value in the codec of payloads.

The holder begins with its protocol and a `Greeting`, and the client answers with its protocol and
size limit. A request is then its number, and its message's name and fields. An answer is that
number, then `None` and the value, or a refusal's code and text. Commits and their acknowledgements
have a form of their own, in `commit_frames`.

Only `MESSAGES` may be sent, with values of the `CARRIED` classes, and each side checks what it
reads against the annotations.
"""

import socket
import struct
from contextlib import suppress
from types import GenericAlias
from typing import Any, get_args, get_type_hints

import anyio
from attrs import asdict, fields, frozen

from affidavit.actors.mail import store_messages as sm
from affidavit.contracts.limits import how_to_raise
from affidavit.contracts.once.table import Holder, Lookup
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.events import QuotaRemoved, QuotaSet, SessionSignalled, Shortage
from affidavit.contracts.refusals import CODES, Refusal
from affidavit.contracts.results import AuditReport
from affidavit.contracts.summaries.listings import (
    Counted,
    DueSelection,
    Names,
    RequestSelection,
    Selection,
)
from affidavit.contracts.summaries.spending import Spending, SpendingSelection
from affidavit.contracts.values.codec import decode, encode
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.values.typecheck import mismatch
from affidavit.storage.locks import keep_from_forks
from affidavit.storage.maintenance import BackupReport, Erasure, ErasureReport, NextSeal, SealRange
from affidavit.storage.notices import Owed, OwedBatch
from affidavit.storage.protocols import Due, ForwardedRequest, NewSecret, Owing, QuotaTenants

PROTOCOL = 2
"""It rises with the store's format too, since each side reads the events that the other writes."""
_NOT_SENT = sm.Commit, sm.Tick, sm.Nudge, sm.CheckLease, sm.Detach
MESSAGES = {cls.__name__: cls for cls in get_args(sm.Request) if cls not in _NOT_SENT}
_SIGNATURES = {name: [*get_type_hints(method).values()] for name, method in sm.QUERIES.items()}
"""The annotation of each query's parameters, and last of its result."""

NO_REQUEST = 0
"""The number of a frame that has only a payload of the next commit, and of the refusal with which a
holder ends a connection."""

_LENGTH = struct.Struct(">I")
_HANDSHAKE_BYTES = 1 << 16
_RECEIVE_BYTES = 1 << 16
CARRIED = GenericAlias(
    tuple,
    (
        *(Entry, Payload, sm.Stored, ForwardedRequest, Due, NewSecret),
        *(DueSelection, RequestSelection, Owed, OwedBatch, Owing),
        *(AuditReport, Erasure, ErasureReport, BackupReport, Selection, Names),
        *(Counted, Spending, SpendingSelection),
        *(QuotaSet, QuotaRemoved, QuotaTenants, Shortage),
        *(Holder, Lookup),
        *(NextSeal, SealRange, SessionSignalled),
    ),
)


class Hangup(Exception):
    """The other side is gone."""


@frozen
class Greeting:
    """What a holder says first, after its protocol."""

    unwritable: tuple[str, str] | None
    """The code and message of why its store can't run anything."""
    own_payload_store: bool
    max_message_bytes: int


def fields_of(message: object) -> dict[str, Any]:
    """The fields to send. The holder makes its own replies, and knows who is asking."""
    values = asdict(message, recurse=False)  # type: ignore[arg-type]
    return {name: value for name, value in values.items() if name not in ("reply", "peer")}


def request_problem(message: sm.Request) -> str | None:
    """Where it doesn't fit its annotations, or a query those of the method that it names."""
    problem = mismatch(message, type(message))
    if problem or not isinstance(message, sm.Query):
        return problem
    if message.method not in _SIGNATURES:
        return f"{message.method!r:.80} is no query"
    *parameters, _ = _SIGNATURES[message.method]
    return mismatch(message.arguments, GenericAlias(tuple, tuple(parameters)))


def answer_type(message: sm.Request) -> Any:
    if isinstance(message, sm.Query):
        return _SIGNATURES[message.method][-1]
    return get_args(fields(type(message)).reply.type)[0]


def unreadable(why: object) -> Refusal:
    return Refusal(
        "store.protocol",
        f"A message between two processes that share the store can't be read: {why}. Use the same "
        "version of Affidavit in both.",
    )


def refusal_of(code: str, message: str) -> Refusal:
    """A refusal from the other side, which may be of a later version that has more codes."""
    return Refusal(code, message) if code in CODES else unreadable(f"{message} [{code}]")


def fitting(value: Any, annotation: Any) -> Any:
    """Refuse a value that doesn't fit. The codec rebuilds classes without checking their fields."""
    if problem := mismatch(value, annotation):
        raise unreadable(problem)
    return value


def decoded(data: bytes, annotation: Any) -> Any:
    try:
        value = decode(loads(data), CARRIED)
    except Refusal as malformed:
        raise unreadable(malformed.message.rstrip(".")) from None
    return fitting(value, annotation)


class Wire:
    """One connection. After `receive` has refused a frame, nothing more should be read.

    It uses the socket itself, so that sending what the socket has room for needs no task.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.max_bytes = _HANDSHAKE_BYTES
        """After the handshake, the lower of the two sides' limits."""
        connection.setblocking(False)
        self._socket = connection
        self._unsent = bytearray()
        self._unread = bytearray()
        self._forget = keep_from_forks(connection.fileno())

    def frame(self, value: object) -> bytes:
        try:
            return self.frame_bytes(dumps(encode(value, CARRIED)))
        except Refusal as refusal:
            raise Refusal("message.limit", refusal.message) from None

    def frame_bytes(self, data: bytes) -> bytes:
        self._check_size(len(data))
        return _LENGTH.pack(len(data)) + data

    def send_nowait(self, frames: bytes) -> bool:
        """False if some of it is left for `send`. A failure shows as a `Hangup` in `receive`."""
        self._unsent += frames
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            return False
        except OSError:
            self._unsent.clear()
            with suppress(OSError):  # Nothing may follow what was lost.
                self._socket.shutdown(socket.SHUT_WR)
        return True

    async def send(self, frames: bytes = b"") -> None:
        """Returns once these and all before them are sent. Only one task may wait here."""
        is_sent = self.send_nowait(frames)
        while not is_sent:
            await anyio.wait_writable(self._socket)
            is_sent = self.send_nowait(b"")

    async def receive(self, annotation: Any) -> Any:
        return decoded(await self.receive_bytes(), annotation)

    async def receive_bytes(self) -> bytes:
        unread = self._unread
        if len(unread) < _LENGTH.size:
            await self._read_until(_LENGTH.size)
        (length,) = _LENGTH.unpack_from(unread)
        self._check_size(length)
        if len(unread) < (end := _LENGTH.size + length):
            await self._read_until(end)
        data = bytes(memoryview(unread)[_LENGTH.size : end])
        del unread[:end]
        return data

    async def _read_until(self, size_bytes: int) -> None:
        while (missing := size_bytes - len(self._unread)) > 0:
            await anyio.wait_readable(self._socket)
            try:
                data = self._socket.recv(_RECEIVE_BYTES * (16 if missing > _RECEIVE_BYTES else 1))
            except BlockingIOError:
                continue
            except OSError:
                raise Hangup from None
            if not data:
                raise Hangup
            self._unread += data

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self.max_bytes:
            raise Refusal(
                "message.limit",
                f"A message of {size_bytes:,} bytes can't pass between two processes that share "
                f"the store, since the lower of their limits is {self.max_bytes:,}. "
                + how_to_raise("max_message_bytes"),
            )

    def close(self) -> None:
        """Only once no task is waiting for it."""
        self._forget()
        self._socket.close()

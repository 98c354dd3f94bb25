"""The socket's format. Each frame is a length, then one value in the codec of payloads.

The holder begins with its protocol and a `Greeting`, and the client answers with its protocol and
size limit. A request is then its number, its message's name and fields, and the durability that a
commit waits for. An answer is that number, then `None` and the value, or a refusal's code and text.

Only `MESSAGES` may be sent, with values of the `CARRIED` classes, and each side checks what it
reads against the annotations.
"""

import socket
import struct
from types import GenericAlias, TracebackType
from typing import Any, Self, get_args, get_type_hints

import anyio
from anyio.abc import UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from attrs import asdict, fields, frozen

from affidavit.actors.mail import store_messages as sm
from affidavit.contracts.limits import how_to_raise
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.refusals import CODES, Refusal
from affidavit.contracts.results import AuditReport
from affidavit.contracts.summaries.listings import Counted, Selection
from affidavit.contracts.values.codec import decode, encode
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.values.typecheck import mismatch
from affidavit.storage.locks import keep_from_forks
from affidavit.storage.maintenance import BackupReport, Erasure, ErasureReport, NextSeal, SealRange
from affidavit.storage.protocols import Answered, ForwardedRequest, NewSecret

PROTOCOL = 2
"""It rises with the store's format too, since each side reads the events that the other writes."""
MESSAGES = {cls.__name__: cls for cls in get_args(sm.Request) if cls not in (sm.Tick, sm.Detach)}
_SIGNATURES = {name: [*get_type_hints(method).values()] for name, method in sm.QUERIES.items()}
"""The annotation of each query's parameters, and last of its result."""

PAYLOAD = "payload"
"""The name of a frame that has one payload of the next commit."""
NO_REQUEST = 0
"""The number of such a frame, and of the refusal with which a holder ends a connection."""

_LENGTH = struct.Struct(">I")
_HANDSHAKE_BYTES = 1 << 16
CARRIED = GenericAlias(
    tuple,
    (
        *(Entry, Payload, sm.Stored, sm.Durability, ForwardedRequest, Answered, NewSecret),
        *(AuditReport, Erasure, ErasureReport, BackupReport, Selection, Counted),
        *(NextSeal, SealRange),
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
    """The fields to send. The holder makes its own replies, and payloads go in separate frames."""
    values = asdict(message, recurse=False)  # type: ignore[arg-type]
    apart = "reply", "acks", "peer", "payloads"
    return {name: value for name, value in values.items() if name not in apart}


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


class Wire:
    """One connection. After `receive` has refused a frame, nothing more should be read."""

    def __init__(self, stream: UNIXSocketStream, descriptor: int) -> None:
        self.max_bytes = _HANDSHAKE_BYTES
        """After the handshake, the lower of the two sides' limits."""
        self._stream = stream
        self._buffered = BufferedByteReceiveStream(stream)
        self._forget = keep_from_forks(descriptor)

    @classmethod
    async def over(cls, connection: socket.socket) -> Self:
        descriptor = connection.fileno()
        return cls(await UNIXSocketStream.from_socket(connection), descriptor)

    def frame(self, value: object) -> bytes:
        try:
            data = dumps(encode(value, CARRIED))
        except Refusal as refusal:
            raise Refusal("message.limit", refusal.message) from None
        self._check_size(len(data))
        return _LENGTH.pack(len(data)) + data

    async def send(self, *frames: bytes) -> None:
        try:
            await self._stream.send(b"".join(frames))
        except (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
            raise Hangup from None

    async def receive(self, annotation: Any) -> Any:
        try:
            (length,) = _LENGTH.unpack(await self._buffered.receive_exactly(_LENGTH.size))
            self._check_size(length)
            data = await self._buffered.receive_exactly(length)
        except (anyio.IncompleteRead, anyio.BrokenResourceError, OSError):
            raise Hangup from None
        try:
            value = decode(loads(data), CARRIED)
        except Refusal as malformed:
            raise unreadable(malformed.message.rstrip(".")) from None
        return fitting(value, annotation)

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self.max_bytes:
            raise Refusal(
                "message.limit",
                f"A message of {size_bytes:,} bytes can't pass between two processes that share "
                f"the store, since the lower of their limits is {self.max_bytes:,}. "
                + how_to_raise("max_message_bytes"),
            )

    async def aclose(self) -> None:
        self._forget()
        with anyio.CancelScope(shield=True):
            await self._stream.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self.aclose()

"""The store's messages on a socket: a length, then one value in the store's own codec."""

import socket
import struct
from types import GenericAlias, TracebackType
from typing import Any, Self, get_args

import anyio
from anyio.abc import UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from attrs import asdict, frozen

from affidavit.actors.mail import store_messages as sm
from affidavit.contracts.payloads import Payload
from affidavit.contracts.reading.activity import Counted
from affidavit.contracts.reading.selection import Selection
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import AuditReport
from affidavit.contracts.values.codec import decode, encode
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.storage.archive.spans import Holdings, Span
from affidavit.storage.keeping.orders import Erasure
from affidavit.storage.keeping.results import BackupReport, ErasureReport
from affidavit.storage.locks import keep_from_forks

PROTOCOL = 1
MAX_MESSAGE_BYTES = 2**30
MESSAGES = {cls.__name__: cls for cls in get_args(sm.ToStore) if cls not in (sm.Tick, sm.Detach)}

_LENGTH = struct.Struct(">I")
_CARRIED = GenericAlias(
    tuple,
    (
        *(Entry, Payload, sm.Stored, sm.Durability, sm.Errand, sm.Answered),
        *(AuditReport, Erasure, ErasureReport, BackupReport, Selection, Counted),
        *(Holdings, Span),
    ),
)


class Hangup(Exception):
    """The other side is gone, or sent what can't be read."""


@frozen
class Greeting:
    """What a holder says first, after its protocol."""

    unfit: tuple[str, str] | None
    """The code and message of why its store can't run anything."""
    own_payload_store: bool


def fields_of(message: object) -> dict[str, Any]:
    """All but what means something only in the sender's process."""
    fields = asdict(message, recurse=False)  # type: ignore[arg-type]
    return {name: value for name, value in fields.items() if name not in ("reply", "acks", "peer")}


def frame(value: object) -> bytes:
    data = dumps(encode(value, _CARRIED))
    if len(data) > MAX_MESSAGE_BYTES:
        raise Refusal(
            "store.io",
            f"A message of {len(data):,} bytes can't go to the process that holds the store. "
            f"The limit is {MAX_MESSAGE_BYTES:,}.",
        )
    return _LENGTH.pack(len(data)) + data


class Wire:
    def __init__(self, stream: UNIXSocketStream, descriptor: int) -> None:
        self._stream = stream
        self._buffered = BufferedByteReceiveStream(stream)
        self._forget = keep_from_forks(descriptor)

    @classmethod
    async def over(cls, connection: socket.socket) -> Self:
        descriptor = connection.fileno()
        return cls(await UNIXSocketStream.from_socket(connection), descriptor)

    async def send(self, *frames: bytes) -> None:
        try:
            await self._stream.send(b"".join(frames))
        except (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
            raise Hangup from None

    async def receive(self) -> Any:
        try:
            (length,) = _LENGTH.unpack(await self._buffered.receive_exactly(_LENGTH.size))
            if length > MAX_MESSAGE_BYTES:
                raise Hangup
            return decode(loads(await self._buffered.receive_exactly(length)), _CARRIED)
        except (anyio.IncompleteRead, anyio.BrokenResourceError, OSError, Refusal):
            raise Hangup from None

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

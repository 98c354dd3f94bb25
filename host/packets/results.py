"""What exporting and verifying a packet hand back."""

from datetime import datetime
from enum import StrEnum
from pathlib import Path

from attrs import frozen

from affidavit.contracts.payloads import Ref
from affidavit.contracts.vocabulary import Mode, Status
from affidavit.packets.layout import Holding


class Signature(StrEnum):
    UNSIGNED = "unsigned"
    UNCHECKED = "unchecked"
    """It has one, and no key was given to check it with."""
    TRUSTED = "trusted"
    UNTRUSTED = "untrusted"
    """The key that was given did not sign it, or it fails another check."""


@frozen(kw_only=True)
class PacketContents:
    tenant: str
    run_id: str
    flow: str
    mode: Mode
    status: Status
    """As last recorded: an open run says `running` even if its runtime has died."""
    sealed: bool
    warnings: tuple[str, ...]
    events: int
    replays: tuple[str, ...]
    judgments: tuple[str, ...]
    payloads: int
    withheld: tuple[Ref, ...]
    erased: tuple[Ref, ...]
    head: str
    """The store's at the time of export. It is an anchor for audits of that store."""
    exported_at: datetime
    signer: str | None
    """The id of the key that the packet names. Only verifying with that key proves it."""
    lacks: tuple[str, ...] = ()
    """What a replay needs and the packet doesn't hold. With any, that is `non_certifiable`."""


@frozen(kw_only=True)
class ExportReport:
    path: Path
    unpacked_bytes: int
    contents: PacketContents


@frozen(kw_only=True)
class Link:
    """One stop on the way from a verdict back to its sources."""

    id: str
    kind: str
    """`replay`, `judgment`, `decision`, `finding`, `evidence`, `artifact`, `step`, `call`,
    `passage`, `dataset`, or `outside` for an artifact of another run."""
    says: str
    rests_on: tuple[str, ...] = ()
    payload: Ref | None = None
    held: Holding | None = None


@frozen(kw_only=True)
class PacketReport:
    ok: bool
    signature: Signature
    problems: tuple[str, ...]
    notes: tuple[str, ...] = ()
    """What could not be checked."""
    contents: PacketContents | None = None
    """`None` unless it is `ok`: a packet that fails is evidence of nothing."""
    walk: tuple[Link, ...] = ()

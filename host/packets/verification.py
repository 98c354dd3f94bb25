"""Checking a packet, with no store and none of its flow's code."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from attrs import frozen

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import Json
from affidavit.defaults import PACKET_BYTES
from affidavit.packets import consistency
from affidavit.packets.bundle import RunBundle, chains_of
from affidavit.packets.container import (
    ATTESTATION,
    ENTRIES,
    GROUPS,
    INDEX,
    FilePath,
    checked_path,
    read_members,
    unreadable,
)
from affidavit.packets.evidence_chain import walk_back
from affidavit.packets.layout import (
    VERSION,
    Index,
    Tampered,
    is_readable,
    later_version,
    member_of,
    read_entries,
    read_index,
    read_json,
)
from affidavit.packets.results import PacketReport, Signature
from affidavit.packets.signatures import (
    DsseEnvelope,
    Key,
    TrustedKey,
    attests_another_index,
    load_trusted,
    read_envelope,
    statement_of,
    subject_of,
)
from affidavit.packets.writer import contents_of

MAX_PROBLEMS = 50
_LONGEST_PROBLEM_CHARACTERS = 500

# What the fold and the groups raise at events and payloads that no runtime wrote.
_FORGERY_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    AssertionError,
    ArithmeticError,
)


@frozen
class Verified:
    report: PacketReport
    bundle: RunBundle | None = None


def verify_packet(
    path: FilePath, *, key: Key | None = None, max_bytes: int = PACKET_BYTES
) -> PacketReport:
    """Check a packet. With a public `key`, it must have been signed by that key.

    Tampering is reported. A file that is no packet, or would unpack past `max_bytes`, is refused.
    """
    return read_packet(path, key, max_bytes).report


def read_packet(path: FilePath, key: Key | None, max_bytes: int) -> Verified:
    trusted = None if key is None else load_trusted(key)
    file = checked_path(path, "a packet")
    with suppress(MemoryError):  # The refusal is made once all that was read has been let go.
        return _PacketCheck(file, read_members(file, max_bytes), trusted).finish()
    raise Refusal(
        "packet.limit",
        f"{file} needs more memory than this process may have. If you trust it, verify it where "
        "there is more.",
    )


class _PacketCheck:
    def __init__(
        self, path: Path, members: Mapping[str, bytes], trusted: TrustedKey | None
    ) -> None:
        self._path = path
        self._members = members
        self._trusted = trusted
        self._problems: list[str] = []
        self._signature = Signature.UNSIGNED

    def finish(self) -> Verified:
        try:
            if verified := self._check_all():
                return verified
        except Tampered as fault:
            self._problems.append(str(fault))
        signature = self._signature
        if signature is Signature.TRUSTED:
            signature = Signature.UNTRUSTED
        problems = tuple(map(_one_line, self._problems[:MAX_PROBLEMS]))
        return Verified(PacketReport(ok=False, signature=signature, problems=problems))

    def _check_all(self) -> Verified | None:
        self._check_version()
        envelope = read_envelope(self._member(ATTESTATION))
        self._check_signature(envelope)
        statement = envelope.statement()
        index = self._index(statement)
        if index.signer and not envelope.signatures:
            self._problems.append("the packet was signed, and its signature has been stripped")
        self._problems += consistency.member_problems(index, self._members)
        try:
            return self._check_record(index, statement)
        except Refusal as refusal:
            # Its advice is about a store.
            raise Tampered(refusal.message.partition(" Audit the store")[0]) from None
        except (*_FORGERY_ERRORS, RecursionError) as error:
            raise Tampered(f"the entries and payloads contradict each other: {error!r}") from None

    def _check_version(self) -> None:
        """Refuse a packet of a later version, whose other rules can't be known.

        If the attestation is about another index, the version number was edited, and that is
        reported as tampering instead.
        """
        index, version = self._members[INDEX], None
        with suppress(Tampered):  # It is reported in its turn, after the signature.
            version = later_version(read_json(INDEX, index))
        if version and not attests_another_index(self._members.get(ATTESTATION, b""), index):
            raise Refusal(
                "packet.newer",
                f"{self._path} is a packet of version {version!s:.20}, and this Affidavit reads "
                f"only up to version {VERSION}. Upgrade Affidavit.",
            )

    def _member(self, name: str) -> bytes:
        if name not in self._members:
            raise Tampered(f"{name} is missing")
        return self._members[name]

    def _check_signature(self, envelope: DsseEnvelope) -> None:
        if not envelope.signatures:
            if self._trusted:
                self._problems.append("a key was given, and the packet has no signature")
        elif self._trusted is None:
            self._signature = Signature.UNCHECKED
        elif envelope.is_signed_by(self._trusted):
            self._signature = Signature.TRUSTED
        else:
            self._signature = Signature.UNTRUSTED
            self._problems.append(f"no signature is a valid one by key {self._trusted.id}")

    def _index(self, statement: Json) -> Index:
        data = self._members[INDEX]
        tree = read_json(INDEX, data)
        if not isinstance(statement, dict) or statement.get("subject") != subject_of(data):
            self._problems.append(f"{INDEX} is not the one that {ATTESTATION} names")
        if not is_readable(tree) and not self._problems:
            known = isinstance(tree, dict) and [tree.get("format"), tree.get("version")]
            why = f"its format is {known!r:.80}, and this Affidavit reads versions 1 to {VERSION}"
            raise unreadable(self._path, why)
        return read_index(tree)

    def _check_record(self, index: Index, statement: Json) -> Verified | None:
        chains = chains_of(read_entries(self._member(ENTRIES)))
        included = (ref for ref, held in index.payloads.items() if held == "included")
        bundle = RunBundle(chains, {ref: self._member(member_of(ref)) for ref in included})
        self._problems += consistency.scope_problems(index, bundle)
        self._problems += consistency.holding_problems(index, bundle)
        self._problems += consistency.group_problems(
            index, bundle, read_json(GROUPS, self._member(GROUPS))
        )
        self._problems += consistency.decision_problems(bundle)
        if not self._problems and statement != statement_of(
            self._members[INDEX], bundle.run, index.head
        ):
            self._problems.append(f"the statement in {ATTESTATION} is not what the entries say")
        if self._problems:
            return None
        report = PacketReport(
            ok=True,
            signature=self._signature,
            problems=(),
            notes=tuple(_notes(bundle, self._signature)),
            contents=contents_of(index, bundle),
            walk=walk_back(bundle, index.payloads),
        )
        return Verified(report, bundle)


def _one_line(problem: str) -> str:
    """It may quote the packet, which can hold terminal escapes, and text of any length."""
    text = problem[:_LONGEST_PROBLEM_CHARACTERS].replace("\n", " ")
    return text if text.isprintable() else ascii(text)[1:-1]


def _notes(bundle: RunBundle, signature: Signature) -> Iterator[str]:
    if signature is not Signature.TRUSTED:
        why = "It is not signed" if signature is Signature.UNSIGNED else "No key was given"
        yield f"{why}, so a rewrite of the whole packet would go unseen."
    if bundle.run.sealed is None:
        yield "The run was still open when it was exported, so it has no decision."
    elif bundle.run.started.flow.plan not in bundle.payloads:
        yield "Its plan was erased, so its status could not be checked against its findings."

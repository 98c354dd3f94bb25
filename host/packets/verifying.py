"""Checking a packet, with no store and none of its flow's code."""

from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path

from attrs import frozen

from affidavit.contracts.payloads import ref_of
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import Json
from affidavit.packets.anchors import HEAD
from affidavit.packets.deciding import decision_problems
from affidavit.packets.dossier import LINKED_MODES, Dossier, chains_of, refs_of
from affidavit.packets.file.attestation import Envelope, read_envelope, statement_of, subject_of
from affidavit.packets.file.container import (
    ATTESTATION,
    ENTRIES,
    GROUPS,
    INDEX,
    MAX_BYTES,
    read_members,
    unreadable,
)
from affidavit.packets.file.files import FilePath, checked_path
from affidavit.packets.file.layout import (
    FORMAT,
    VERSION,
    Index,
    Tampered,
    member_of,
    read_entries,
    read_index,
    read_json,
)
from affidavit.packets.file.signing import Key, Trusted, load_trusted
from affidavit.packets.groups import groups_of
from affidavit.packets.results import PacketReport, Signature
from affidavit.packets.visibility import visible_refs
from affidavit.packets.walking import walk_back
from affidavit.packets.writing import contents_of

MAX_PROBLEMS = 50

# What the fold and the groups raise at events and payloads that no runtime wrote.
_NONSENSE = (LookupError, TypeError, ValueError, AttributeError, AssertionError, ArithmeticError)


@frozen
class Verified:
    report: PacketReport
    dossier: Dossier | None = None


def verify_packet(
    path: FilePath, *, key: Key | None = None, max_bytes: int = MAX_BYTES
) -> PacketReport:
    """Check a packet. With a public `key`, it must have been signed by that key.

    Tampering is reported. A file that is no packet, or would unpack past `max_bytes`, is refused.
    """
    return read_packet(path, key, max_bytes).report


def read_packet(path: FilePath, key: Key | None, max_bytes: int) -> Verified:
    trusted = None if key is None else load_trusted(key)
    file = checked_path(path, "a packet")
    return _Examination(file, read_members(file, max_bytes), trusted).finish()


class _Examination:
    def __init__(self, path: Path, members: Mapping[str, bytes], trusted: Trusted | None) -> None:
        self._path = path
        self._members = members
        self._trusted = trusted
        self._problems: list[str] = []
        self._signature = Signature.UNSIGNED

    def finish(self) -> Verified:
        try:
            if verified := self._examine():
                return verified
        except Tampered as fault:
            self._problems.append(str(fault))
        signature = self._signature
        if signature is Signature.TRUSTED:
            signature = Signature.UNTRUSTED
        problems = tuple(self._problems[:MAX_PROBLEMS])
        return Verified(PacketReport(ok=False, signature=signature, problems=problems))

    def _examine(self) -> Verified | None:
        envelope = read_envelope(self._member(ATTESTATION))
        self._check_signature(envelope)
        statement = envelope.statement()
        index = self._index(statement)
        if index.signer and not envelope.signatures:
            self._problems.append("the packet was signed, and its signature has been stripped")
        self._problems += _member_problems(index, self._members)
        try:
            return self._examine_record(index, statement)
        except Refusal as refusal:
            # Its advice is about a store.
            raise Tampered(refusal.message.partition(" Audit the store")[0]) from None
        except (*_NONSENSE, RecursionError) as error:
            raise Tampered(f"the entries and payloads contradict each other: {error!r}") from None

    def _member(self, name: str) -> bytes:
        if name not in self._members:
            raise Tampered(f"{name} is missing")
        return self._members[name]

    def _check_signature(self, envelope: Envelope) -> None:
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
        known = isinstance(tree, dict) and [tree.get("format"), tree.get("version")]
        if known != [FORMAT, VERSION] and not self._problems:
            why = f"its format is {known!r:.80}, and this Affidavit reads only version {VERSION}"
            raise unreadable(self._path, why)
        return read_index(tree)

    def _examine_record(self, index: Index, statement: Json) -> Verified | None:
        chains = chains_of(read_entries(self._member(ENTRIES)))
        included = (ref for ref, held in index.payloads.items() if held == "included")
        dossier = Dossier(chains, {ref: self._member(member_of(ref)) for ref in included})
        self._problems += _scope_problems(index, dossier)
        self._problems += _holding_problems(index, dossier)
        self._problems += _group_problems(index, dossier, read_json(GROUPS, self._member(GROUPS)))
        self._problems += decision_problems(dossier)
        if not self._problems and statement != statement_of(
            self._members[INDEX], dossier.run, index.head
        ):
            self._problems.append(f"the statement in {ATTESTATION} is not what the entries say")
        if self._problems:
            return None
        report = PacketReport(
            ok=True,
            signature=self._signature,
            problems=(),
            notes=tuple(_notes(dossier, self._signature)),
            contents=contents_of(index, dossier),
            walk=walk_back(dossier, index.payloads),
        )
        return Verified(report, dossier)


def _member_problems(index: Index, members: Mapping[str, bytes]) -> Iterator[str]:
    for name in (ENTRIES, GROUPS):
        if name in members and sha256(members[name]).hexdigest() != index.files.get(name):
            yield f"{name} does not have the hash that {INDEX} gives it"
    payloads = {member_of(ref): ref for ref, held in index.payloads.items() if held == "included"}
    for name, data in members.items():
        if name in payloads and ref_of(data) != payloads[name]:
            yield f"payload {payloads[name]} was changed"
        elif name not in payloads and name not in (INDEX, ATTESTATION, ENTRIES, GROUPS):
            yield f"{name!r:.200} does not belong in the packet"


def _scope_problems(index: Index, dossier: Dossier) -> Iterator[str]:
    run, *linked = records = [chain.record for chain in dossier.chains]
    if (run.tenant, run.run_id) != (index.tenant, index.run_id) or run.started.mode in LINKED_MODES:
        yield f"the entries do not begin with the run that {INDEX} names"
    if len({record.run_id for record in records}) != len(records):
        yield "a record is there twice"
    for record in linked:
        belongs = (record.tenant, record.started.parent) == (run.tenant, run.run_id)
        if not belongs or record.started.mode not in LINKED_MODES:
            yield f"record {record.run_id} is not a replay or a judgment of the run"
    if not HEAD.fullmatch(index.head):
        yield f"{index.head!r:.160} is not the head of a store"


def _holding_problems(index: Index, dossier: Dossier) -> Iterator[str]:
    refs = set(refs_of(dossier.chains))
    for ref in sorted(refs - index.payloads.keys()):
        yield f"payload {ref} is not accounted for"
    for ref in sorted(index.payloads.keys() - refs):
        yield f"no entry refers to payload {ref!r:.80}"
    if withheld := {ref for ref, held in index.payloads.items() if held == "withheld"}:
        for ref in sorted(withheld & set().union(*map(visible_refs, dossier.chains))):
            yield f"payload {ref} is withheld, though an operator may see it"


def _group_problems(index: Index, dossier: Dossier, given: Json) -> Iterator[str]:
    derived = groups_of(dossier, index.head, index.payloads)
    if not isinstance(given, dict) or given.keys() != derived.keys():
        yield f"{GROUPS} does not have the eight groups"
        return
    for name, group in derived.items():
        if place := _first_difference(group, given[name], name):
            yield f"group {name!r} is not what the entries and payloads give, at {place}"


def _first_difference(derived: Json, given: Json, place: str) -> str | None:
    """Unlike `==`, it tells `true` from `1`."""
    if type(derived) is not type(given):
        return place
    if isinstance(derived, dict) and derived.keys() == given.keys():
        parts = [(part, given[key], f"{place}.{key}") for key, part in derived.items()]
    elif isinstance(derived, list) and len(derived) == len(given):
        parts = [(part, given[n], f"{place}[{n}]") for n, part in enumerate(derived)]
    else:
        return None if derived == given else place
    return next(filter(None, (_first_difference(*part) for part in parts)), None)


def _notes(dossier: Dossier, signature: Signature) -> Iterator[str]:
    if signature is not Signature.TRUSTED:
        why = "It is not signed" if signature is Signature.UNSIGNED else "No key was given"
        yield f"{why}, so a rewrite of the whole packet would go unseen."
    if dossier.run.sealed is None:
        yield "The run was still open when it was exported, so it has no decision."
    elif dossier.run.started.flow.plan not in dossier.payloads:
        yield "Its plan was erased, so its status could not be checked against its findings."

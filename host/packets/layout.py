"""The members of a packet: how each is written, and strictly read back."""

import json
from collections.abc import Iterable
from io import BytesIO
from typing import Any, Literal, TypeAlias

from attrs import asdict, frozen

from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.jsontext import Json, dumps
from affidavit.packets.container import ENTRIES, INDEX, PAYLOADS

FORMAT = "affidavit-packet"
VERSION = 2
"""That of new packets. Version 1 has the same layout, and fewer kinds of event."""

Holding: TypeAlias = Literal["included", "withheld", "erased"]
"""Whether a packet has a payload, or why not."""

_ENTRY_TYPES = [str, str, int, int, str, str, str]
_LATEST_US = 2**57


class Tampered(Exception):
    """A fault after which nothing more can be checked."""


@frozen(kw_only=True)
class Index:
    format: str
    version: int
    tenant: str
    run_id: str
    head: str
    """The store's, which starts with its id."""
    exported_at_us: int
    signer: str | None
    """The id of the key that signed, so that a stripped signature is missed."""
    files: dict[str, str]
    """The hashes of the entries and the groups. Payloads are named by theirs."""
    payloads: dict[Ref, Holding]


def member_of(ref: Ref) -> str:
    return PAYLOADS + ref.removeprefix("sha256:")


def write_json(tree: Json) -> bytes:
    return json.dumps(tree, indent=1).encode() + b"\n"


def read_json(name: str, data: bytes) -> Json:
    try:
        return json.loads(data.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise Tampered(f"{name} is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which of two equal keys counts."""
    if len(fields := dict(pairs)) != len(pairs):
        raise ValueError("an object has a key twice")
    return fields


def write_index(index: Index) -> bytes:
    return write_json(asdict(index))


def is_readable(tree: Json) -> bool:
    """Whether an index says that it is of this version or an earlier one."""
    match tree:
        case {"format": name, "version": version} if name == FORMAT and type(version) is int:
            return 1 <= version <= VERSION
    return False


def later_version(tree: Json) -> int | None:
    """The index's version, if it is later than ours. Every version keeps these two keys."""
    match tree:
        case {"format": name, "version": int(version)} if name == FORMAT and version > VERSION:
            return version
    return None


def read_index(tree: Json) -> Index:
    try:
        index: Index = structure(tree, Index)
    except Refusal as refusal:
        raise Tampered(f"{INDEX} is malformed: {refusal.problems[0].message}") from None
    if not 0 <= index.exported_at_us < _LATEST_US:
        raise Tampered(f"{INDEX} has a time of export that can't be")
    return index


def write_entries(entries: Iterable[Entry]) -> bytes:
    return b"".join(dumps(entry._asdict()) + b"\n" for entry in entries)


def read_entries(data: bytes) -> list[Entry]:
    entries = []
    for number, row in enumerate(BytesIO(data), 1):
        where = f"line {number} of {ENTRIES}"
        fields = read_json(where, row)
        if not (isinstance(fields, dict) and fields.keys() == set(Entry._fields)):
            raise Tampered(f"{where} is not an entry")
        if not _is_storable(entry := Entry(**fields)):
            raise Tampered(f"{where} has a field that no entry can have")
        entries.append(entry)
    if not entries:
        raise Tampered(f"{ENTRIES} is empty")
    return entries


def _is_storable(entry: Entry) -> bool:
    """Whether a store could hold it. A line break would let two entries share one hash."""
    if list(map(type, entry)) != _ENTRY_TYPES or not 0 <= entry.at_us < _LATEST_US:
        return False
    names = entry.tenant + entry.run_id + entry.kind + entry.hash
    encodable = entry.body.encode(errors="ignore").decode() == entry.body
    return names.isprintable() and encodable and "\n" not in entry.body

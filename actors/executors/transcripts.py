"""The long lists that some code has lately passed to tools, so that it pays only for new items."""

from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from types import GenericAlias
from typing import Any, NamedTuple

from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.record.arguments import stored_annotations
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.heads import Head, has_list, newest, next_head
from affidavit.contracts.values.jsontext import Json, canonical, digest, dumps, loads

SMALLEST_BYTES = 4096
"""Shorter arguments cost less to handle anew."""


class Transcript(NamedTuple):
    """The start of a list in a call's arguments, and what a redactor made of it."""

    tool: Tool
    redactor: Redactor
    given: Head
    stored: Head
    redactions: frozenset[str]
    picked: Head | None
    """That of what the tool's `identity` picked."""


def redacted(
    given: Head, earlier: Transcript | None, arguments: Payload, redactor: Redactor
) -> tuple[Head, frozenset[str]] | None:
    """The head as it is stored, and the rules that masked something in it.

    No rule looks past the text that it is given, so items are redacted alone as they are together.
    """
    if not arguments.redactions:
        return given, frozenset()
    if redactor.redact_tree(list(given.keys))[1]:
        return None
    stored, fired = Head(given.keys), frozenset[str]()
    if earlier and earlier.given.keys == given.keys:
        stored, fired = earlier.stored, earlier.redactions
    data, rules = redactor.redact(dumps(given.items[len(stored.items) :]))
    return (stored.extended(loads(data)), fired.union(rules)) if fired or rules else (given, fired)


def find(
    kept: list[Transcript], tool: Tool, redactor: Redactor, members: Mapping[str, Any]
) -> tuple[Transcript, dict[str, Any]] | None:
    """The one that these arguments go on from, and the arguments as it cuts them."""
    for transcript in kept:
        is_usable = transcript.tool is tool and transcript.redactor is redactor
        if is_usable and (cut := transcript.given.cut(members)) is not None:
            return transcript, cut
    return None


def keep(kept: list[Transcript], new: Transcript, in_place_of: Transcript | None) -> None:
    others = (old for old in kept if old is not in_place_of and old.redactor is new.redactor)
    kept[:] = newest([new, *others], attrgetter("given"))


def payload(cut: Json, earlier: Transcript, rules: tuple[str, ...]) -> Payload:
    """The whole of the arguments that `earlier` was cut from. `rules` fired in the rest."""
    head, fired = earlier.stored, tuple(sorted(earlier.redactions.union(rules)))
    return Payload(f"sha256:{head.hexdigest(cut, dumps)}", dumps(head.whole(cut)), fired)


def digest_of_picked(
    tool: Tool, value: object, head: Head | None, is_long: bool
) -> tuple[str, Head | None]:
    """Of what `identity` returned, which may hold a list that grows as the arguments' does."""
    annotation = GenericAlias(tuple, tuple(stored_annotations(tool).values()))
    if head and (cut := head.cut(value)) is not None:
        with suppress(Refusal):
            if has_list(tree := encode(cut, annotation), head):
                return head.hexdigest(tree, canonical), next_head(head, tree, len(dumps(tree)))
    tree = encode(value, annotation, path="identity")
    return digest(tree), next_head(None, tree, 0) if is_long else None

"""Entries as text: the lines that the journal and the socket carry, and a commit's list of them."""

import json
from collections.abc import Iterable, Sequence

from affidavit.contracts.record.chain import Entry

_ENTRY_LINES = len(Entry._fields)
_compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def entry_lines(entries: Sequence[Entry]) -> bytes:
    """A break leads each field."""
    text = "".join([f"\n{t}\n{r}\n{s}\n{a}\n{k}\n{b}\n{h}" for t, r, s, a, k, b, h in entries])
    if text.count("\n") != _ENTRY_LINES * len(entries):
        raise ValueError("A field of an entry holds a line break, so it can't be stored.")
    return text.encode()


def parse_entries(lines: Iterable[str]) -> list[Entry]:
    """Raises `ValueError` unless these are the lines of entries that the tables can hold."""
    entries = []
    for t, r, s, a, k, b, h in zip(*[iter(lines)] * _ENTRY_LINES, strict=True):
        seq, at_us = int(s), int(a)
        if abs(seq) >= 2**63 or abs(at_us) >= 2**63:
            raise ValueError("A number of an entry is too large.")
        entries.append(Entry(t, r, seq, at_us, k, b, h))
    return entries


def members(entries: Iterable[Entry]) -> str:
    """A commit's events as JSON rows of tenant, run, first and last `seq`.

    They let an audit name an event of which nothing else is left.
    """
    return _compact(spans(entry[:3] for entry in entries))


def spans(keys: Iterable[tuple[str, str, int]]) -> list[tuple[str, str, int, int]]:
    """Joins neighbours that are consecutive events of one run."""
    found: list[tuple[str, str, int, int]] = []
    following = None
    for tenant, run_id, seq in keys:
        first = found.pop()[2] if (tenant, run_id, seq) == following else seq
        found.append((tenant, run_id, first, seq))
        following = tenant, run_id, seq + 1
    return found

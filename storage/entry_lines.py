"""Entries as lines of text, as the journal and the socket carry them. A break leads each field."""

from collections.abc import Iterable, Sequence

from affidavit.contracts.record.chain import Entry

_ENTRY_LINES = len(Entry._fields)


def entry_lines(entries: Sequence[Entry]) -> bytes:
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

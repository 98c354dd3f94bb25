"""Events as they are stored, and the hashes that chain them."""

from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple


class Entry(NamedTuple):
    """One row of `events`. The hash covers the body's text exactly as it is stored."""

    tenant: str
    run_id: str
    seq: int
    """Counts from 1 within the run."""
    at_us: int
    kind: str
    body: str
    """JSON: the event's fields, and under `causes` the `seq` of each of its causal parents."""
    hash: str


def entry_hash(
    previous: str, tenant: str, run_id: str, seq: int, at_us: int, kind: str, body: str
) -> str:
    """`previous` is the hash of the run's previous entry, or empty for its first.

    No field can hold a line break, so the joined text has one reading.
    """
    text = f"{previous}\n{tenant}\n{run_id}\n{seq}\n{at_us}\n{kind}\n{body}"
    return sha256(text.encode()).hexdigest()


def commit_hash(previous: str, number: int, entry_hashes: Iterable[str]) -> str:
    """`previous` is the hash of the store's previous commit, or its id for commit 1."""
    return sha256("\n".join((previous, str(number), *entry_hashes)).encode()).hexdigest()


def link_problem(previous: Entry | None, entry: Entry) -> str | None:
    """Why `entry` can't follow `previous` in its run's chain, if it can't."""
    expected = previous.seq + 1 if previous else 1
    if entry.seq != expected:
        return (
            f"event {expected} of run {entry.run_id} is missing or out of place: "
            f"event {entry.seq} ({entry.kind}) stands there"
        )
    if entry_hash(previous.hash if previous else "", *entry[:6]) != entry.hash:
        return f"event {entry.seq} ({entry.kind}) of run {entry.run_id} was changed or moved"
    return None

"""Events as the stored entries of a hash chain, and a run's entries back as events."""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import NamedTuple, Protocol

from affidavit.contracts.record.events import EVENT_CLASSES, Event
from affidavit.contracts.record.fold import Fold, fold_events
from affidavit.contracts.record.transitions import IllegalEvent
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.converter import structure, unstructurer
from affidavit.contracts.values.jsontext import dumps_text, loads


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


class Link(Protocol):
    """All that the next entry needs of the one before it."""

    @property
    def seq(self) -> int: ...
    @property
    def hash(self) -> str: ...


def next_entry(
    previous: Link | None,
    tenant: str,
    run_id: str,
    event: Event,
    at_us: int,
    causes: Sequence[int],
) -> Entry:
    cls: type = type(event)
    fields = unstructurer(cls)(event)
    fields["causes"] = causes
    body = dumps_text(fields)
    seq, link = (previous.seq + 1, previous.hash) if previous else (1, "")
    digest = entry_hash(link, tenant, run_id, seq, at_us, event.kind, body)
    return Entry(tenant, run_id, seq, at_us, event.kind, body, digest)


def read_events(entries: Sequence[Entry]) -> tuple[tuple[Event, int], ...]:
    """A whole run's events and their times. Refuses a run whose chain is broken."""
    events = []
    previous = None
    for entry in entries:
        if problem := link_problem(previous, entry):
            raise _tampered(problem)
        events.append((read_event(entry), entry.at_us))
        previous = entry
    return tuple(events)


def read_event(entry: Entry) -> Event:
    try:
        fields = loads(entry.body)
        del fields["causes"]
        event: Event = structure(fields, EVENT_CLASSES[entry.kind])
    except (Refusal, KeyError, TypeError):
        raise _tampered(f"event {entry.seq} of run {entry.run_id} is malformed") from None
    return event


def fold_run(tenant: str, run_id: str, events: Sequence[tuple[Event, int]]) -> Fold:
    try:
        return fold_events(tenant, run_id, events)
    except (IllegalEvent, KeyError) as error:
        raise _tampered(f"the events of run {run_id} contradict each other: {error}") from None


def _tampered(problem: str) -> Refusal:
    return Refusal(
        "record.tampered",
        f"The record can't be trusted: {problem}. Audit the store, and restore it from a backup.",
    )

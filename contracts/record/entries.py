"""Turning events into chained entries, and a run's entries back into events."""

from collections.abc import Sequence

from affidavit.contracts.record.chain import Entry, entry_hash, link_problem
from affidavit.contracts.record.events import EVENT_CLASSES, Event
from affidavit.contracts.record.fold import Fold, fold_events
from affidavit.contracts.record.transitions import IllegalEvent
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.annotations.converter import structure, unstructure
from affidavit.contracts.values.jsontext import dumps, loads


def next_entry(
    previous: Entry | None,
    tenant: str,
    run_id: str,
    event: Event,
    at_us: int,
    causes: Sequence[int],
) -> Entry:
    fields = unstructure(event)
    fields["causes"] = causes
    body = dumps(fields).decode()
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
        try:
            fields = loads(entry.body)
            del fields["causes"]
            events.append((structure(fields, EVENT_CLASSES[entry.kind]), entry.at_us))
        except (Refusal, KeyError, TypeError):
            raise _tampered(f"event {entry.seq} of run {entry.run_id} is malformed") from None
        previous = entry
    return tuple(events)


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

"""The table `run_places`: where each flush put a run's events, and the payloads beside them.

It is only a hint, so no audit checks it. A reader that doesn't find there all that it needs looks
everywhere, and nothing that decides whether a call is sent reads it at all.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from affidavit.storage.local.tables.payloads import among, key_of
from affidavit.storage.sql import Connection


class Place(NamedTuple):
    """Positions in the two tables."""

    events: range
    payloads: range


NOWHERE = Place(range(0), range(0))


def rows_for(event_rows: Sequence[tuple[Any, ...]], payloads: range) -> list[tuple[int, ...]]:
    """A row for each run among these rows of `events`."""
    first = {row[2:4]: row[0] for row in reversed(event_rows)}
    last = {row[2:4]: row[0] for row in event_rows}
    return [
        (key_of(*run), first[run], last[run], payloads.start, payloads.stop - 1) for run in last
    ]


def around(connection: Connection, tenant: str, run_ids: Collection[str]) -> Place:
    """The smallest place that has all of these runs."""
    if not run_ids:
        return NOWHERE
    query = f"""
        SELECT min(first_event), max(last_event), min(first_payload), max(last_payload)
        FROM run_places WHERE {among("key", {key_of(tenant, run_id) for run_id in run_ids})}
    """
    [(first_event, last_event, first_payload, last_payload)] = connection.execute(query).fetchall()
    if first_event is None:
        return NOWHERE
    return Place(range(first_event, last_event + 1), range(first_payload, last_payload + 1))

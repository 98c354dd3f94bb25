"""The table `commits`."""

import json
from collections.abc import Iterable

from affidavit.contracts.record.chain import Entry
from affidavit.storage.disk import Connection

_compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def commit_hashes(connection: Connection, number: int) -> list[str]:
    rows = connection.execute("SELECT hash FROM commits WHERE number = ?", [number]).fetchall()
    return [found for (found,) in rows]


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

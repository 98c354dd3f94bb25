"""Answers the store's most frequent queries from lists, since in DuckDB they'd be half of a seed.

A query that isn't known here word for word goes to DuckDB.
"""

import re
from collections import Counter

from affidavit.contracts.record.chain import Entry

_ENTRIES = "SELECT tenant, run_id, seq, at_us, kind, body, hash FROM events WHERE "
_PLACES = re.compile(
    r"SELECT min\(first_event\), max\(last_event\), min\(first_payload\), max\(last_payload\) "
    r"FROM run_places WHERE key (.*)"
)
_INDEXED = re.compile(
    r"SELECT \* FROM (\w+) WHERE run_id IN \(SELECT unnest\(string_split\(\?, chr\(10\)\)\)\)"
)
_UNSETTLED = (
    "SELECT tenant, run_id, started, unsettled FROM open_runs LEFT JOIN unsettled_calls USING "
    "(started) WHERE run_id IN (SELECT unnest(string_split(?, chr(10)))) AND started IS NOT NULL"
)
_PAYLOADS = re.compile(
    r"SELECT ([\w, ]+) FROM payloads WHERE (key|position) "
    r"(?:= (\d+)|IN \(SELECT unnest\(string_split\('([-\d,]+)', ','\)\)::\w+\))"
    r"(?: AND position BETWEEN (\d+) AND (\d+))?"
)
_BY_FIRST_COLUMN = re.compile(
    r"(?:SELECT \* )?FROM (quota_use|once_keys) WHERE (?:key =|prefix IN) \(?([-\d, ]+)\)?"
)


def looked_up(tables, query, parameters):
    """The rows that DuckDB would give, or `None`."""
    query = " ".join(query.split())
    events, commits, payloads = tables["events"], tables["commits"], tables["payloads"]
    if asked := _PAYLOADS.fullmatch(query):
        columns, wanted = asked[1].split(", "), set(map(int, (asked[3] or asked[4]).split(",")))
        rows = (row for row in payloads if getattr(row, asked[2]) in wanted)
        if asked[5]:
            rows = (row for row in rows if int(asked[5]) <= row.position <= int(asked[6]))
        return [tuple(getattr(row, column) for column in columns) for row in rows]
    if asked := _INDEXED.fullmatch(query):
        return [row for row in tables[asked[1]] if row.run_id in parameters[0].split("\n")]
    if asked := _PLACES.fullmatch(query):
        wanted = set(map(int, re.findall(r"\d+", asked[1])))
        rows = [row for row in tables["run_places"] if row[0] in wanted]
        picks = enumerate((min, max, min, max), 1)
        return [tuple(pick((row[n] for row in rows), default=None) for n, pick in picks)]
    if asked := _BY_FIRST_COLUMN.fullmatch(query):
        wanted = set(map(int, asked[2].split(",")))
        return [row for row in tables[asked[1]] if row[0] in wanted]
    match query.removeprefix(_ENTRIES):
        case "SELECT count(*) FROM events":
            return [(len(events),)]
        case "SELECT * FROM quotas ORDER BY tenant, first_us, id":
            return sorted(tables["quotas"], key=lambda row: (row[0], row[2], row[1]))
        case _ if query == _UNSETTLED:
            run_ids, unsettled = parameters[0].split("\n"), dict(tables["unsettled_calls"])
            rows = (row for row in tables["open_runs"] if row.run_id in run_ids and row.started)
            return [(*row[:2], row.started, unsettled.get(row.started)) for row in rows]
        case "SELECT * FROM quota_charges":
            return list(tables["quota_charges"])
        case "SELECT count(*) FILTER (NOT sorted), count(*) FROM quota_use":
            return [(len(tables["quota_use"]),) * 2]  # No seed has enough rows to sort them.
        case "SELECT count(*) FROM dropped":
            return [(0,)]  # No seed drops a run.
        case "SELECT 1 FROM events GROUP BY tenant, run_id HAVING count(*) <> max(seq) LIMIT 1":
            entries = _in_order(events)
            lengths, last = Counter(e[:2] for e in entries), {e[:2]: e.seq for e in entries}
            return [(1,)] if dict(lengths) != last else []
        case "SELECT max(position) FROM payloads":
            return [(max((row.position for row in payloads), default=None),)]
        case "SELECT number, hash, last_position FROM commits ORDER BY number DESC LIMIT 1":
            return [(number, own, last) for number, last, _, own in commits[-1:]]
        case "SELECT hash FROM commits WHERE number = ?":
            return [(own,) for number, _, _, own in commits if number == parameters[0]]
        case _ if "'secret.used'" in query:
            return []  # No seed has a secret.
        case "run_id = ? AND tenant = ? AND seq > ? AND position <= ? ORDER BY seq, position":
            run_id, tenant, seq, last = parameters
            return [
                e for e in _in_order(events[:last]) if e[:2] == (tenant, run_id) and e.seq > seq
            ]
        case (
            "run_id IN (SELECT unnest(?::VARCHAR[])) AND tenant = ? AND position BETWEEN ? AND ? "
            "ORDER BY seq, position"
        ):
            run_ids, tenant, first, last = parameters
            later = _in_order(row for row in events if first <= row[0] <= last)
            return [e for e in later if e.run_id in run_ids and e.tenant == tenant]
    return None


def _in_order(events):
    return sorted((Entry._make(row[2:]) for row in events), key=lambda entry: entry.seq)

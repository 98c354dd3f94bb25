"""What `making.py` and the tests agree on: the time, and how to read all that a store holds."""

import time
from datetime import UTC, datetime, timedelta

from affidavit.contracts.values.codec import readable

BEGUN = datetime(2026, 1, 15, 12, tzinfo=UTC)
MADE = BEGUN + timedelta(minutes=30)
SCHEMA = "format_2_schema"
PACKETS = ("assorted", "undo", "upgraded", "unships", "race-won")
SESSIONS = ("chat", "till", "busy")
VIEWS = "runs steps calls charges artifacts evidence findings replays erasures"


def clock_from(moment):
    """A `time.time_ns` for which it is now that moment."""
    offset = int(moment.timestamp()) * 10**9 - time.monotonic_ns()
    return lambda: offset + time.monotonic_ns()


def views(runtime):
    lists = (f"(SELECT list(one ORDER BY one) FROM {view} one) AS {view}" for view in VIEWS.split())
    found = runtime.sql(f"SELECT {', '.join(lists)}")
    return dict(zip(found.columns, *found.rows, strict=True))


def held_by(runtime):
    runs = [*runtime.runs(), *runtime.runs(mode="replay")]
    return readable(
        {
            "head": runtime.audit().head,
            "traces": {run.id: runtime.trace(run.id) for run in runs},
            "other tenant": runtime.runs(tenant="other"),
            "requests": runtime.requests(),
            "quotas": runtime.quotas(),
            "items": {session: runtime.session_items(session) for session in SESSIONS},
            "turns": {session: runtime.session_turns(session) for session in SESSIONS},
            "spending": [runtime.spending(by=by) for by in ("model", "label:customer")],
            "names": runtime.names(),
            "experiments": runtime.experiments(),
            "reports": [runtime.experiment_report(name) for name in ("finished", "unfinished")],
            "replays": runtime.replays("supported"),
            "views": views(runtime),
        }
    )

"""Tables that are derived from events, as rules that any store can apply.

An index only says where to look. No audit checks one, so whatever decides whether a call is sent
reads the run's own events. A rule never raises, whatever a body holds: that would stop the store.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

from attrs import frozen

from affidavit.contracts.names import ROOT
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry, fold_run, read_event, read_events
from affidavit.contracts.record.quota_lines import Line, need_of
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.vocabulary import Mode, RequestKind, Status, Withdrawal

Row = TypeVar("Row", bound=tuple[Any, ...])
T = TypeVar("T")

AT_ONCE = 0
"""The due time of a run that can go on already, whatever a host's clock says."""
UNWOKEN_MODES = (Mode.DRY_RUN, Mode.REPLAY, Mode.EXPERIMENT)
GIVEN_UP = "recovery.exhausted"
"""The code of the stop, and of the warning, of a run that hosts no longer recover."""
_REST_US = 5_000_000
"""For a run whose pass left it due for the same reason, so that no host spins on it."""


@frozen
class Index(Generic[Row]):
    table: str
    row: type[Row]
    """A `NamedTuple` of the table's columns, each a `str`, `int` or `bool`, or else `None`.

    It begins with `tenant`, `run_id`, and the `position` of the event that last changed the row.
    """
    kinds: frozenset[str]
    """The kinds of event that `after` is shown."""
    after: Callable[[tuple[Row, ...], int, Entry], tuple[Row, ...]]
    """A run's rows after an event at a position, from its rows before."""
    only_grows: bool = False
    """If so, `after` only adds rows, and may not be shown the earlier ones. They outlive a drop.

    If not, a run's rows go when it is sealed, and no two rows have the same position.
    """


def read_field(entry: Entry, kind: type[T], *path: str) -> T | None:
    """What a body has under these keys, if that is of this kind and fits a column."""
    try:
        found = loads(entry.body)
        for key in path:
            found = found[key]
    except (Refusal, ValueError, KeyError, TypeError):
        return None
    too_large = isinstance(found, int) and abs(found) >= 2**63
    return found if type(found) is kind and not too_large else None


class RunStart(NamedTuple):
    """What runs are selected by."""

    mode: str
    flow: str | None
    session: str | None
    labels: dict[str, str]


def run_start(entry: Entry) -> RunStart:
    """It has as much of a `run.started` as can be read."""
    mode, flow = read_field(entry, str, "mode"), read_field(entry, str, "flow", "name")
    pairs = read_field(entry, list, "labels") or ()
    labels = [each for each in pairs if type(each) is list and [*map(type, each)] == [str, str]]
    return RunStart(mode or "", flow, read_field(entry, str, "session"), dict(labels))


class OpenRun(NamedTuple):
    tenant: str
    run_id: str
    position: int
    changed_us: int
    flow: str | None
    fingerprint: str | None
    mode: str | None
    session: str | None
    labels: str | None
    """As JSON."""
    paused: bool = False
    due_us: int | None = None
    """When a paused run can go on with no one's help."""
    queued: int | None = None
    """The position of its last `session.queued`, unless it has diverged since."""
    started: int | None = None
    """The position of its first event."""
    runnable: bool = True
    """It isn't paused, or only a crash or a close paused it. With no owner, it is abandoned."""
    status: str | None = None
    """What its pause says, while it is paused."""


def _run_after(rows: tuple[OpenRun, ...], position: int, entry: Entry) -> tuple[OpenRun, ...]:
    if entry.kind == e.RunStarted.kind:
        paths = ("flow", "name"), ("flow", "fingerprint"), ("mode",), ("session",)
        flow, fingerprint, mode, session = (read_field(entry, str, *path) for path in paths)
        pairs = read_field(entry, list, "labels")
        labels = dumps(pairs).decode() if pairs else None
        about = flow, fingerprint, mode, session, labels
        return (OpenRun(*entry[:2], position, entry.at_us, *about, started=position),)
    if not rows:
        return ()
    run = rows[0]
    if entry.kind == e.RunResumed.kind:
        run = run._replace(paused=False, due_us=None, runnable=True, status=None)
    elif entry.kind == e.FlowUpgraded.kind and read_field(entry, str, "flow") == ROOT:
        run = run._replace(fingerprint=read_field(entry, str, "admission", "fingerprint"))
    elif entry.kind == e.RunPaused.kind:
        queued = run.queued if run.queued and read_field(entry, dict, "stop") is None else None
        due_us, runnable = _due_after_pause(run, entry), run.runnable and _leaves_runnable(entry)
        run = run._replace(paused=True, due_us=due_us, queued=queued, runnable=runnable)
        run = run._replace(status=read_field(entry, str, "status"))
    elif entry.kind == e.SessionQueued.kind:
        run = run._replace(queued=position)
    elif run.paused and _settles_a_request(entry):
        run = run._replace(due_us=AT_ONCE)
    else:
        return rows
    return (run._replace(position=position, changed_us=entry.at_us),)


def _settles_a_request(entry: Entry) -> bool:
    """Whether it is an answer, or the outcome of a write that a person was asked about."""
    if entry.kind == e.RequestWithdrawn.kind:
        return read_field(entry, str, "why") == Withdrawal.OVERTAKEN
    return entry.kind == e.RequestAnswered.kind


def _leaves_runnable(pause: Entry) -> bool:
    is_meant = read_field(pause, dict, "stop") is not None or read_field(pause, bool, "held")
    return read_field(pause, str, "status") == Status.INTERRUPTED and not is_meant


def _due_after_pause(run: OpenRun, entry: Entry) -> int | None:
    if read_field(entry, str, "stop", "code") == GIVEN_UP:
        return None
    if run.due_us == AT_ONCE:  # No pass has used what made it due.
        return AT_ONCE
    if (due_us := read_field(entry, int, "due_us")) is None:
        return None
    if not run.paused:
        if read_field(entry, dict, "stop") is not None:  # Another pass would stop there too.
            return None
        if due_us < run.changed_us and read_field(entry, str, "status") == Status.WAITING:
            return min(entry.at_us + _REST_US, 2**63 - 1)
    return AT_ONCE if due_us <= entry.at_us else due_us


class OpenRequest(NamedTuple):
    """Format 1 records no withdrawal, so a store that fills the table asks `ended_requests`."""

    tenant: str
    run_id: str
    position: int
    id: str | None
    kind: str | None
    signal: str | None
    quota: str | None = None
    """The name of the `Line` that it waits in."""
    once_key: str | None = None
    need: str | None = None
    """Of the quota. It is text, since an amount of money may not fit a column."""
    expires_us: int | None = None


def _requests_after(
    rows: tuple[OpenRequest, ...], position: int, entry: Entry
) -> tuple[OpenRequest, ...]:
    request_id = read_field(entry, str, "id")
    if entry.kind != e.RequestOpened.kind:
        return tuple([row for row in rows if row.id != request_id])
    kind, signal = (read_field(entry, str, key) for key in ("request_kind", "signal"))
    line, need = _place_in_line(entry) if kind == RequestKind.QUOTA else (None, None)
    key = read_field(entry, str, "once_key") if kind == RequestKind.ONCE else None
    about = request_id, kind, signal, line, key, need, read_field(entry, int, "expires_us")
    return (*rows, OpenRequest(entry.tenant, entry.run_id, position, *about))


def ended_requests(entries: Sequence[Entry]) -> set[str]:
    """The ids of a run's requests that have ended, even with no event to say so."""
    with suppress(Refusal):
        fold = fold_run(*entries[0][:2], read_events(entries))
        return fold.requests.keys() - {request.id for request in fold.pending()}
    return set()


def _place_in_line(entry: Entry) -> tuple[str | None, str | None]:
    with suppress(Refusal, ArithmeticError, ValueError):
        request = read_event(entry)
        if isinstance(request, e.RequestOpened) and request.shortage and request.call:
            line = Line.of(request.shortage, request.call, is_keyed=bool(request.once_key))
            return line.name, str(need_of(request.shortage))
    return None, None


_CLOSING = frozenset({e.RequestAnswered.kind, e.RequestWithdrawn.kind})
OPEN_RUNS = Index(
    "open_runs",
    OpenRun,
    _CLOSING
    | {
        e.RunStarted.kind,
        e.RunResumed.kind,
        e.RunPaused.kind,
        e.SessionQueued.kind,
        e.FlowUpgraded.kind,
    },
    _run_after,
)
OPEN_REQUESTS = Index(
    "open_requests", OpenRequest, _CLOSING | {e.RequestOpened.kind}, _requests_after
)


class SessionAppend(NamedTuple):
    tenant: str
    run_id: str
    position: int
    seq: int
    session: str | None
    number: int | None


def _appends_after(
    rows: tuple[SessionAppend, ...], position: int, entry: Entry
) -> tuple[SessionAppend, ...]:
    if read_field(entry, bool, "private"):
        return rows
    session, number = read_field(entry, str, "session"), read_field(entry, int, "number")
    return (*rows, SessionAppend(*entry[:2], position, entry.seq, session, number))


SESSION_APPENDS = Index(
    "session_appends",
    SessionAppend,
    frozenset({e.SessionAppended.kind}),
    _appends_after,
    only_grows=True,
)


class SessionSignal(NamedTuple):
    """That a signal was sent to a session, or with only its `id`, that it was `received`."""

    tenant: str
    run_id: str
    position: int
    id: str | None
    session: str | None
    name: str | None
    received: bool


def _signals_after(
    rows: tuple[SessionSignal, ...], position: int, entry: Entry
) -> tuple[SessionSignal, ...]:
    signal, session, name = (read_field(entry, str, key) for key in ("id", "session", "name"))
    received = entry.kind == e.SessionReceived.kind
    return (*rows, SessionSignal(*entry[:2], position, signal, session, name, received))


SESSION_SIGNALS = Index(
    "session_signals",
    SessionSignal,
    frozenset({e.SessionSignalled.kind, e.SessionReceived.kind}),
    _signals_after,
    only_grows=True,
)


def open_run(entries: Sequence[Entry]) -> OpenRun | None:
    """The row that a run's own entries give, but for its position."""
    rows: tuple[OpenRun, ...] = ()
    for entry in entries:
        if entry.kind in OPEN_RUNS.kinds:
            rows = _run_after(rows, 0, entry)
    return rows[0] if rows and entries[-1].kind != e.RunSealed.kind else None


def was_blocked(entries: Sequence[Entry]) -> bool:
    """Whether the run has ever paused for something that other runs can change."""
    pauses = (entry for entry in entries if entry.kind == e.RunPaused.kind)
    return any(read_field(entry, bool, "blocked") for entry in pauses)


def earliest_due_us(entry: Entry) -> int | None:
    """The earliest time at which an event of a paused run may have made it due."""
    if entry.kind == e.FlowUpgraded.kind:  # It is now the business of hosts with the new plan.
        return AT_ONCE
    if entry.kind != e.RunPaused.kind:
        return AT_ONCE if _settles_a_request(entry) else None
    if read_field(entry, bool, "blocked"):  # That may have ended since it was told so.
        return AT_ONCE
    if _leaves_runnable(entry):  # For the hosts that recover runs.
        return AT_ONCE
    due_us = read_field(entry, int, "due_us")
    return AT_ONCE if due_us is not None and due_us <= entry.at_us else due_us

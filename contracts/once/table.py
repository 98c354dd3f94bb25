"""Who holds each key, as a fold of all runs' `key.claimed` and `key.changed` in the store's order.

The first claim of a free key takes it, and only its holder can change it after that. So a claim
can be made again after any crash, and a run that finds itself the holder stays so until it says.
"""

from collections.abc import Iterable
from enum import Enum, auto

from attrs import evolve, frozen

from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.calls import enclosing_calls
from affidavit.contracts.record.events import Call, Event, KeyChanged, KeyClaimed
from affidavit.contracts.vocabulary import KeyState, Visibility

KEY_KINDS = frozenset({KeyClaimed.kind, KeyChanged.kind})
DENIER = "once_per"
"""Who is said to have denied a call whose key is taken."""


@frozen
class Holder:
    """A key's row. The default is that of a key which no one has claimed."""

    state: str = KeyState.FREE.value
    run_id: str = ""
    call: str = ""
    """The call that may change it: the write, or the undo of that."""
    writer: str = ""
    """The run that made the write."""
    arguments: str = ""
    """Those with which a call may be given the result. Empty if only a part of the write stands."""
    result: Ref | None = None
    by: str | None = None
    visibility: str = Visibility.OPERATOR.value
    reused: bool = False
    """A run other than `writer` has been given the result."""
    awaited: bool = False
    """Some call has had to wait for this key, so a run may be parked on it."""

    @property
    def is_busy(self) -> bool:
        return self.state in (KeyState.HELD, KeyState.UNKNOWN)

    def is_held_by(self, run_id: str, call: str) -> bool:
        is_open = self.state not in (KeyState.FREE, KeyState.HAPPENED)
        return is_open and (self.run_id, self.call) == (run_id, call)


@frozen
class Lookup:
    holder: Holder
    live: bool = False
    """A runtime is running the holder's run."""
    erased: bool = False
    """The run that made the write was erased or dropped."""
    restored: bool = False
    """The store is a backup, which may lack keys that the original took since."""
    reusers: tuple[str, ...] = ()
    """The other runs that were given the result. Looked up only for an undo."""


def key_after(row: Holder, run_id: str, event: KeyClaimed | KeyChanged) -> Holder:
    is_own = row.is_held_by(run_id, event.call)
    if isinstance(event, KeyChanged):
        if not is_own:
            return row
        if event.state is KeyState.FREE:
            return Holder(awaited=row.awaited)
        if event.result is not None:
            row = evolve(row, result=event.result, by=event.by)
        arguments = "" if event.partial else row.arguments
        return evolve(row, state=event.state.value, arguments=arguments)
    if row.is_busy and not is_own:
        return evolve(row, awaited=True)
    if event.undoing:
        is_undoable = row.state == KeyState.HAPPENED and (event.ordered or not row.reused)
        if is_undoable:
            return evolve(row, state=KeyState.HELD.value, run_id=run_id, call=event.call)
        return row
    if is_own or row.state == KeyState.FREE:
        state = KeyState.ASKED if event.needs_approval else KeyState.HELD
        return Holder(
            state.value,
            run_id,
            event.call,
            run_id,
            event.arguments,
            visibility=str(event.visibility),
            awaited=row.awaited,
        )
    if row.state == KeyState.HAPPENED and run_id != row.writer and not _objection(row, event):
        return evolve(row, reused=True)
    return row


def reusers_of(events: Iterable[tuple[str, Event]]) -> tuple[str, ...]:
    """The other runs that were given the present write's result, from one key's events by run."""
    row, found = Holder(), dict[str, None]()
    for run_id, event in events:
        assert isinstance(event, KeyClaimed | KeyChanged)
        if key_after(evolve(row, reused=False), run_id, event).reused:
            found[run_id] = None
        if not (row := key_after(row, run_id, event)).reused:
            found.clear()
    return tuple(found)


class Next(Enum):
    """What a call does, given its key's row as it was at some time after its claim."""

    GO = auto()
    REUSE = auto()
    DENY = auto()
    WAIT = auto()
    REFUSE = auto()
    """It was made inside the call that holds the key, which can't end while it waits."""
    CLAIM_AGAIN = auto()
    """The key has changed since the claim."""
    ASK = auto()
    """It is an undo, and another run has reused the write."""


def next_for(found: Lookup, run_id: str, call: Call, claim: KeyClaimed) -> Next:
    row = found.holder
    if row.is_held_by(run_id, call.id):
        return Next.GO
    if row.is_busy:
        is_inside = row.run_id == run_id and row.call in enclosing_calls(call.path)
        return Next.REFUSE if is_inside else Next.WAIT
    if claim.undoing:
        if row.state != KeyState.HAPPENED:  # The write is no longer the key's.
            return Next.GO
        return Next.ASK if row.reused and not claim.ordered else Next.CLAIM_AGAIN
    if row.state == KeyState.FREE:
        return Next.CLAIM_AGAIN
    if why_denied(found, claim):
        return Next.DENY
    return Next.REUSE if row.reused or row.writer == run_id else Next.CLAIM_AGAIN


def why_denied(found: Lookup, claim: KeyClaimed) -> str | None:
    """For a key that awaits approval or has happened."""
    row = found.holder
    if row.state == KeyState.ASKED:
        return f"run {row.writer} has asked for the write with this key, which awaits approval"
    objection = _objection(row, claim) or (found.erased and "and its result was erased")
    return f"run {row.writer} has made the write with this key, {objection}" if objection else None


def _objection(row: Holder, claim: KeyClaimed) -> str | None:
    if not row.arguments:
        return "but a part of it was undone or never made"
    if row.arguments != claim.arguments:
        return "with other arguments"
    if Visibility.narrowest(row.visibility, claim.visibility) != claim.visibility:
        return "in a step whose results are more hidden than this one's"
    return None

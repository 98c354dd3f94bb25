"""A call as the matcher is told of it, and the actions that the matcher can order for it."""

from collections.abc import Callable, Collection, Hashable
from enum import Enum, auto
from heapq import heappop, heappush

from attrs import define, frozen

from affidavit.contracts.matching.history import RecordedCall
from affidavit.contracts.matching.recorded_order import Slot
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.events import Call
from affidavit.contracts.vocabulary import Effect


class Counts:
    """Numbers equal calls on one path. A map item that is run again counts from zero again."""

    __slots__ = ("_given_back", "_next")

    def __init__(self) -> None:
        self._next: dict[tuple[str, str], int] = {}
        self._given_back: dict[tuple[str, str], list[int]] = {}

    def take(self, name: str, digest: str = "") -> int:
        key = name, digest
        if given_back := self._given_back.get(key):
            return heappop(given_back)
        number = self._next.get(key, 0)
        self._next[key] = number + 1
        return number

    def peek(self, name: str, digest: str) -> int:
        """What `take` would give."""
        key = name, digest
        return (self._given_back.get(key) or [self._next.get(key, 0)])[0]

    def give_back(self, name: str, digest: str, number: int) -> None:
        """What is asked for again after a cancellation is the same work, under the same number."""
        heappush(self._given_back.setdefault((name, digest), []), number)


MAIN = "main"
"""The caller that is the step's or the tool's own task or thread."""


class Action(Enum):
    SEND = auto()
    """Make the call. Then report `fetched`, and `ready` or `park`."""
    RECALL = auto()
    """Read the recorded outcome. Then report `fetched` and `ready`."""
    DELIVER = auto()
    """Hand the outcome to the caller, and report `delivered`."""
    LET_CANCEL = auto()
    """Raise the caller's cancellation, which had been put off until its turn."""
    DIVERGE = auto()
    """Stop the pass. `against` is the recorded call that this one differs from, if any."""
    AMBIGUOUS = auto()
    """The record can't say whose method this is, or which reply a changed call takes. Stop."""
    PACE = auto()
    """Begin the replay of this step again, at the pace of the run."""


@frozen
class EndPass:
    """The decision that a call ends its pass, with `DIVERGE`, `AMBIGUOUS` or `PACE`."""

    action: Action
    against: Call | None = None


class Phase(Enum):
    HELD = auto()
    FETCHING = auto()
    READY = auto()
    DELIVERING = auto()
    REFUSED = auto()
    CLOSED = auto()


@frozen(eq=False)
class Receiver:
    """The object that a method is called on."""

    label: str
    """Digests of its attributes."""
    identity: int
    others: Callable[[], Collection[str]] = frozenset
    """The labels of the other objects of its class that exist. It is slow."""


@define(eq=False, kw_only=True)
class IncomingCall:
    """A call that running code is asking for. With no `effect`, it is a child flow or a map."""

    path: str
    counts: Counts
    tool: str
    digest: str
    effect: Effect | None
    caller: Hashable = MAIN
    arguments: Ref = ""
    bound: Ref | None = None
    """The values that the tool has bound, if it is a `partial`."""
    receiver: Receiver | None = None
    returns: str = ""
    undo: str = ""
    undoes: str = ""
    streams: bool = False
    repeatable: bool = False
    child_has_effects: bool = False
    """It is a child flow that can write or call a model."""
    items: tuple[str, ...] = ()
    """The paths of a map's items."""
    at_us: int = 0
    """How long the step's or tool's code had been running when it asked."""
    order_is_chance: bool = False
    """In a trial, callers that began together may ask in any order, as on trio or in threads."""

    # The matcher sets the rest.
    key: str = ""
    """The id of the call, or the path of the child flow or map."""
    call: Call | None = None
    counted: tuple[str, int] = ("", 0)
    """The digest and number that it took from `counts`."""
    phase: Phase = Phase.HELD
    recorded: RecordedCall | None = None
    from_record: bool = False
    """It is answered with its recorded outcome, and not sent."""
    slot: Slot | None = None
    """Its place in the recorded order, for as long as that says when it is answered."""
    ask_is_logged: bool = False
    """This pass's `TurnLog` has its `ASK` turn."""
    in_task_order: bool = False
    """Its task has repeated every call that it made before this one in the record."""
    reordered: bool = False
    """It is a map whose items were in another order in the run."""
    cancelled: bool = False
    """Its caller's cancellation is put off."""
    cancel_is_final: bool = False
    """The cancellation waits only for another caller to yield. No answer comes first."""
    held_by: Hashable = None
    duplicate_of: "IncomingCall | None" = None
    """The same write, which had yet to return when this one was asked for."""
    happened: bool = False
    """It returned."""
    against: Call | None = None
    pace_us: int = 0
    """In a replay or a fork, how long other work may go on before this is answered."""

"""A call as the matcher is told of it, and what the matcher can tell its driver to do with it."""

from collections.abc import Callable, Collection, Hashable
from enum import Enum, auto
from heapq import heappop, heappush

from attrs import define, frozen

from affidavit.contracts.matching.history import RecordedCall
from affidavit.contracts.matching.line import Slot
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.events import Call
from affidavit.contracts.vocabulary import Effect


class Counts:
    """Those of one visit to a path. A map item that is run again counts from zero again."""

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
"""The caller that is a body's own task or thread."""


class Move(Enum):
    SEND = auto()
    """Make the call, and report `ready` or `parked`."""
    RECALL = auto()
    """Fetch the outcome of `ticket.recorded`, and report `ready`."""
    DELIVER = auto()
    """Hand the outcome to the caller, and report `delivered`."""
    EXPOSE = auto()
    """The caller gave up here in the run. Let its cancellation through."""
    DIVERGE = auto()
    """The call stands against `ticket.against`, or in a replay against nothing. Stop the pass."""
    AMBIGUOUS = auto()
    """The record can't say which object a method was called on. Stop the pass."""
    PACE = auto()
    """Begin the replay of this step again, at the pace of the run."""


@frozen
class Stop:
    """A call that ends its pass, with `DIVERGE`, `AMBIGUOUS` or `PACE`."""

    move: Move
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
    itself: object = None
    """Held, so that no other object gets its `identity`."""


@define(eq=False, kw_only=True)
class Ticket:
    """One asking for a call. With no `effect`, it is for a child flow or a map."""

    path: str
    counts: Counts
    tool: str
    digest: str
    effect: Effect | None
    caller: Hashable = MAIN
    arguments: Ref = ""
    bound: Ref | None = None
    receiver: Receiver | None = None
    returns: str = ""
    streams: bool = False
    repeatable: bool = False
    acts: bool = False
    """It is a child flow that can write or call a model."""
    items: tuple[str, ...] = ()
    """The paths of a map's items."""
    at_us: int = 0
    """How long its body had been running."""

    # The matcher sets the rest.
    key: str = ""
    """The id of the call, or the path of the child flow or map."""
    call: Call | None = None
    counted: tuple[str, int] = ("", 0)
    phase: Phase = Phase.HELD
    recorded: RecordedCall | None = None
    stands: bool = False
    """Its recorded outcome is its answer."""
    slot: Slot | None = None
    admitted: bool = False
    """Its asking has a place in the order of this pass."""
    in_place: bool = False
    """What its task asked for before it in the run has been asked for again."""
    reordered: bool = False
    """It is a map whose items were in another order in the run."""
    cancelled: bool = False
    """Its caller's cancellation is put off."""
    unwanted: bool = False
    """That is only until the body has rested, and it gets nothing more."""
    held_by: Hashable = None
    twin: "Ticket | None" = None
    """The same write, which had yet to return when this one was asked for."""
    happened: bool = False
    against: Call | None = None
    pace_us: int = 0
    """In a replay or a fork, how long other work may go on before this is answered."""

"""What a store must add to `Store` when the store actors of many hosts write to it at once.

Each host follows the others' commits, and reads runs and keys as of its last `follow`. A host is
known by a random number, and owns runs under one lease, which a thread of its own keeps up.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from attrs import Factory, define

from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Payload
from affidavit.contracts.quotas.tally import Meter
from affidavit.contracts.record.chain import Entry
from affidavit.storage.protocols import OwnLocks, Store

Ceilings: TypeAlias = dict[tuple[Meter, int], int]
"""By meter and dimension, the most that may have been used before a commit."""


class Draft(NamedTuple):
    entries: Sequence[Entry]
    payloads: Sequence[tuple[str, Payload]]
    ceilings: Ceilings


class Running(NamedTuple):
    """A run that isn't paused, and that no one has taken from the host that was running it."""

    key: RunKey
    host: int
    session: str | None
    """Only if it has queued in that."""


class Roster(NamedTuple):
    hosts: Mapping[int, int]
    """Those whose lease hasn't lapsed, each with a number that is new after every lapse."""
    running: Sequence[Running]
    """In the order in which they queued."""


class Letter(NamedTuple):
    host: int
    """The sender of one that is read, and the recipient of one that is posted."""
    text: str
    life: int | None = None
    """If given, it is dropped unless the recipient still has this number in `Roster.hosts`."""


@define
class News:
    entries: list[tuple[int, Entry]] = Factory(list)
    """Each with its host, this one included, in the store's order."""
    changed: set[str] = Factory(set)
    """The ids of the watched runs that have had any entry."""
    roster: Roster | None = None
    """Set if it has changed by more than entries show. It is as of the last of `entries`."""
    lost: set[RunKey] = Factory(set)
    letters: list[Letter] = Factory(list)
    quotas_changed: bool = False
    """Another host has changed quotas or their counts, or a commit wasn't made."""
    was_erased: bool = False


class Fleet(Store, Protocol):
    """While its server is away, a call waits. It then does its work once, or not at all."""

    host: int

    @property
    def locks(self) -> OwnLocks:
        """A release is made with the next commit, or by `let_go`."""

    def subscribe(self, kinds: Collection[str], nudge: Callable[[], None]) -> None:
        """`News` will have entries of these kinds. Any thread may `nudge` when there is some."""

    def commit(self, draft: Draft) -> bool:
        """Add one commit durably, and take the leases of the runs that it starts.

        False if it wasn't made, because its host was out of date: one of its runs is lost, a quota
        has changed or passed a ceiling, or another host has made the same entry of the store's own.
        """

    def commit_briefly(self, draft: Draft) -> bool:
        """As `commit`, within a millisecond or two. If false, call `commit` with the same draft."""

    def watch(self, runs: Collection[RunKey]) -> None:
        """`News.changed` is about the runs that this collection has at the time."""

    def follow(self) -> None:
        """Catch up with every commit that was made before this call."""

    def take_news(self) -> News | None:
        """All that this host has learnt since it last asked. Doesn't block."""

    def claim(self, key: RunKey) -> bool | None:
        """Take a run's lease. True if its last owner's had lapsed, and `None` if that holds."""

    def evict(self, key: RunKey) -> None:
        """Take a run from an owner whose lease has lapsed, and leave it with none."""

    def is_lost(self, key: RunKey) -> bool:
        """Whether it was taken from this host, which has yet to release it. Doesn't block."""

    @property
    def has_lost_runs(self) -> bool: ...

    @property
    def leased_until(self) -> float:
        """By `time.time`. A run that is this host's at any time from now is so until then."""

    def renew(self) -> None:
        """Renew the lease now."""

    @property
    def has_releases(self) -> bool: ...

    def let_go(self) -> None:
        """Make the releases that no commit has made."""

    def await_followers(self) -> None:
        """Return once every other host has followed this one's commits, or in two seconds."""

    def post(self, letters: Sequence[Letter]) -> None:
        """Each is read at most once, in order."""

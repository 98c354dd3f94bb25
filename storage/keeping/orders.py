"""What an erasure is asked to do."""

from typing import TypeAlias

from attrs import frozen


@frozen
class OneRun:
    run_id: str
    may_be_dropped: bool = False
    """Such a run is refused, unless the erasure goes on to an archive."""


@frozen
class SealedBefore:
    at_us: int


@frozen
class EveryRun:
    pass


@frozen
class Archived:
    """Runs that an archive was just seen to hold whole. Their events go too."""

    location: str
    last_hashes: tuple[str, ...]
    """Of each run's last event, which stands for all of the run."""
    sealed_before_us: int


Wish: TypeAlias = OneRun | SealedBefore | EveryRun
"""What a person can ask to have erased."""
Choice: TypeAlias = Wish | Archived


@frozen
class Erasure:
    tenant: str
    choice: Choice
    by: str
    at_us: int

"""What an erasure is asked to do."""

from typing import TypeAlias

from attrs import frozen


@frozen
class OneRun:
    run_id: str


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


Choice: TypeAlias = OneRun | SealedBefore | EveryRun | Archived


@frozen
class Erasure:
    tenant: str
    choice: Choice
    by: str
    at_us: int

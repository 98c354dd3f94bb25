"""What sets a first pass, a resume, a retry, a fork and a replay apart."""

from attrs import frozen


@frozen(kw_only=True)
class Policy:
    """A first pass and a resume differ only in their history, and a fork in what it inherits."""

    attempt: int = 1
    """The record binds the order of this attempt. What failed in an earlier one is made anew."""
    sends: bool = True
    """False in a replay, which sends only the `fresh` tools."""
    fresh: frozenset[str] = frozenset()
    repeats: frozenset[str] = frozenset()
    """The ids of the writes that this fork, or one before it, was told to send again."""
    was_cut: bool = False
    """The replayed step was stopped, so the pass ends where its record does."""
    products: frozenset[str] = frozenset()
    """The paths of the artifacts and evidence that are part of that record."""
    paced: bool = False
    """Every answer takes as long as it did in the run."""
    may_pace_us: int = 0
    """How long a second, paced pass may take, to see whether a new write comes only of haste."""


ANOTHER_ATTEMPT = 0
"""The attempt of a tool's body and of a fork's parent, which is never the present one."""

"""Where callers wait while a runtime has `max_runs` runs in flight."""

from collections import OrderedDict
from typing import TypeAlias

from affidavit.actors.mail.channels import Reply

Claimant: TypeAlias = tuple[str, str | None]
"""A tenant, and a run's id if it has one yet."""


class AdmissionQueue:
    """Gives out places in order of arrival, before a caller's inputs are encoded.

    The planner enforces `max_runs` itself. This keeps the callers who wait for that small, and lets
    them withdraw.
    """

    def __init__(self, max_runs: int) -> None:
        self._free = max_runs
        self._asleep = 0
        self._places: dict[Claimant, int] = {}
        self._waiting: OrderedDict[Reply[None], Claimant] = OrderedDict()

    @property
    def is_full(self) -> bool:
        return self._free + self._asleep <= 0

    def has(self, claimant: Claimant) -> bool:
        return claimant in self._places

    def take(self, claimant: Claimant) -> None:
        self._free -= 1
        self._places[claimant] = self._places.get(claimant, 0) + 1

    async def wait(self, claimant: Claimant) -> None:
        """Take a place once those ahead have theirs. If this is cancelled, none is taken."""
        turn: Reply[None] = Reply()
        self._waiting[turn] = claimant
        try:
            await turn.wait()
        except BaseException:
            if self._waiting.pop(turn, None) is None:  # Its turn had just come.
                self.give_back(claimant)
            raise

    def give_back(self, claimant: Claimant) -> None:
        self._free += 1
        if others := self._places.pop(claimant) - 1:
            self._places[claimant] = others
        self._fill()

    def allow_for_sleepers(self, count: int) -> None:
        """So many runs only sleep. They keep their places, and as many more are given out."""
        self._asleep = count
        self._fill()

    def _fill(self) -> None:
        while self._waiting and not self.is_full:
            self._admit_next()

    def dismiss(self) -> None:
        """Let every caller go on, to find that the runtime has stopped."""
        while self._waiting:
            self._admit_next()

    def _admit_next(self) -> None:
        turn, claimant = self._waiting.popitem(last=False)
        self.take(claimant)
        turn.send(None)

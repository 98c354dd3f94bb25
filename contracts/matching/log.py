"""The turns that this pass takes, for the record."""

from collections.abc import Sequence

from affidavit.contracts.matching.line import is_branch
from affidavit.contracts.record.events import Turn
from affidavit.contracts.vocabulary import TurnKind


class TurnLog:
    def __init__(self, stored: Sequence[Turn], *, implied: bool, outdated: bool) -> None:
        """`outdated` says that the record has calls, and no turns of this attempt."""
        self.implied = implied
        """The calls' own events tell this order: the body's own task made them one at a time."""
        self.closed = False
        self._stored = stored
        self._turns: list[Turn] = []
        self._kept = 0
        """How many of the turns the record has."""
        self._in_step = True
        self._outdated = outdated

    def add(self, turn: Turn) -> None:
        if self.closed:
            return
        self._in_step &= self._kept < len(self._stored) and self._stored[self._kept] is turn
        self._kept += self._in_step
        self._turns.append(turn)

    def close(self, *, forget_leaving: bool = False) -> None:
        """A pass that is thrown away must not make the next one give up a call where it did.

        It does give up a map there, which it may then ask for again as the same work.
        """
        while forget_leaving and len(self._turns) > self._kept:
            last = self._turns[-1]
            if last.kind not in (TurnKind.LEAVE, TurnKind.DROP) or is_branch(last.key):
                break
            self._turns.pop()
        self.closed = True

    def take(self, *, ended: bool) -> tuple[int, tuple[Turn, ...]] | None:
        """Where the record's turns stop being this pass's, and those that follow from there."""
        start, cut_short = self._kept, ended and (self._outdated or self._kept < len(self._stored))
        if self.implied or (start == len(self._turns) and not cut_short):
            return None
        self._kept, self._stored, self._in_step = len(self._turns), (), False
        self._outdated = False
        return start, tuple(self._turns[start:])

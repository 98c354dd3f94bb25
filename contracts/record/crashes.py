"""Counting the recoveries of a run that came to nothing, from its record alone."""

from collections.abc import Sequence
from typing import NamedTuple

from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.indexes import GIVEN_UP, read_field
from affidavit.contracts.vocabulary import Effect, Status

MOST_WITHOUT_PROGRESS = 3
MOST_WITH_ONLY_READS = 10
"""A read is progress too. But one whose arguments vary is made anew by every pass, for ever."""
_PROGRESS = frozenset(
    {e.StepFinished.kind, e.ChildEnded.kind, e.RequestAnswered.kind, e.FlowUpgraded.kind}
)


class Crashes(NamedTuple):
    """How many times in a row an interrupted run was resumed, and its owner then died."""

    without_progress: int
    with_only_reads: int
    """These include the others."""
    resumed_us: int
    """When the last such pass began."""

    @property
    def stop(self) -> e.Stop | None:
        """Why it is not to be recovered again, if it isn't."""
        if self.without_progress >= MOST_WITHOUT_PROGRESS:
            how = f"{self.without_progress} times, and each time its process died with no progress"
        elif self.with_only_reads >= MOST_WITH_ONLY_READS:
            how = f"{self.with_only_reads} times, and each time its process died after only reads"
        else:
            return None
        summary = f"The run was recovered {how}. It may be the cause: fix that, and resume it"
        return e.Stop(Status.INTERRUPTED, GIVEN_UP, summary)


def crashes_of(entries: Sequence[Entry]) -> Crashes:
    """For a run that has no owner now. A pass that its owner paused, as by closing, ends a row."""
    stalled = reading = resumed_us = 0
    is_running, is_interrupted, reads = True, False, set[str | None]()
    for entry in entries:
        kind = entry.kind
        if kind == e.RunResumed.kind:
            is_running = True
            if is_interrupted:  # It counts, unless what follows clears it.
                stalled, reading, resumed_us = stalled + 1, reading + 1, entry.at_us
        elif kind == e.RunPaused.kind:
            if is_running and not read_field(entry, bool, "crashed"):
                stalled = reading = 0
            is_running = False
            is_interrupted = read_field(entry, str, "status") == Status.INTERRUPTED
        elif kind == e.CallIntent.kind and read_field(entry, str, "call", "effect") == Effect.READ:
            reads.add(read_field(entry, str, "call", "id"))
        elif kind == e.CallReceipt.kind and read_field(entry, str, "id") in reads:
            stalled = 0
        elif kind == e.CallReceipt.kind or kind in _PROGRESS:
            stalled = reading = 0
    return Crashes(stalled, reading, resumed_us)

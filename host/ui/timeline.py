"""Steps and calls on one time axis."""

from bisect import bisect_right
from collections.abc import Iterator
from datetime import datetime

import affidavit as af
from affidavit.ui.outline import CallRow, ChildRow, Row, StepRow

_THINNEST_PERCENT = 0.6
_LONG_PAUSE_SECONDS = 1.0

_Span = tuple[float, float]


class Axis:
    """A long pause, as for a person's answer, is drawn short, or all else would be slivers.

    What is in flight reaches to `now`.
    """

    def __init__(self, trace: af.Trace, now: datetime) -> None:
        self._now = now.timestamp()
        is_busy = any(step.status is af.StepStatus.RUNNING for step in trace.steps)
        since = trace.updated_at if is_busy and trace.updated_at else now
        self.unrecorded_seconds = max(0.0, (now - since).total_seconds())
        """How long it has been at work since its last event, where the record's count ends."""
        spans = sorted(span for step in trace.steps for span in self._spans(step))
        pauses, reach = [], spans[0][0] if spans else 0.0
        self._start = reach
        for start, end in spans:
            if start - reach > _LONG_PAUSE_SECONDS:
                pauses.append((start, start - reach))
            reach = max(reach, end)
        busy = reach - self._start - sum(length for _, length in pauses)
        self._ends, self._cuts = [end for end, _ in pauses], [0.0]
        for _, length in pauses:
            self._cuts.append(self._cuts[-1] + length - min(length, busy / 10))
        self.seconds = reach - self._start
        self.shortened = self._cuts[-1] > 0
        self._whole = self.seconds - self._cuts[-1] or 1.0

    def seconds_of(self, of: af.StepTrace | af.CallTrace | af.ChildTrace) -> float:
        if isinstance(of, af.CallTrace):
            is_out = of.status is af.CallStatus.SENT
            return max(0.0, self._now - of.started_at.timestamp()) if is_out else of.seconds
        return of.spent.seconds + (self.unrecorded_seconds if of.status == "running" else 0.0)

    def bar(self, row: Row) -> _Span | None:
        """Its left edge and width, in percent. A call that took another's outcome took no time."""
        match row:
            case CallRow() if not row.call.reused:
                return self._bar(*self._span(row.call))
            case StepRow():
                end = max(end for _, end in self._spans(row.step))
                return self._bar(row.step.started_at.timestamp(), end)
            case ChildRow():
                return self._bar(*self._span(row.child))
        return None

    def _span(self, of: af.StepTrace | af.CallTrace | af.ChildTrace) -> _Span:
        return (start := of.started_at.timestamp()), start + self.seconds_of(of)

    def _spans(self, step: af.StepTrace) -> Iterator[_Span]:
        yield self._span(step)
        yield from (self._span(call) for call in step.calls if not call.reused)

    def _bar(self, start: float, end: float) -> _Span:
        left, right = (
            (at - self._start - self._cuts[bisect_right(self._ends, at)]) / self._whole * 100
            for at in (start, end)
        )
        width = min(max(right - left, _THINNEST_PERCENT), 100)
        return round(max(0, min(left, 100 - width)), 2), round(width, 2)

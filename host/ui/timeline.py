"""Steps and calls on one time axis."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import affidavit as af

_THINNEST_PERCENT = 0.6
_LONG_PAUSE_SECONDS = 1.0


class Axis:
    """A long pause, as for a person's answer, is drawn short, or all else would be slivers."""

    def __init__(self, steps: Sequence[af.StepTrace]) -> None:
        spans = sorted(span for step in steps for span in _spans(step))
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

    def of_step(self, step: af.StepTrace) -> tuple[float, float]:
        return self._bar(step.started_at.timestamp(), max(end for _, end in _spans(step)))

    def of_call(self, call: af.CallTrace) -> tuple[float, float]:
        return self._bar(start := call.started_at.timestamp(), start + call.seconds)

    def _bar(self, start: float, end: float) -> tuple[float, float]:
        """Its left edge and width, in percent."""
        left, right = (
            (at - self._start - self._cuts[bisect_right(self._ends, at)]) / self._whole * 100
            for at in (start, end)
        )
        width = max(right - left, _THINNEST_PERCENT)
        return round(min(left, 100 - width), 2), round(width, 2)


def _spans(step: af.StepTrace) -> Iterator[tuple[float, float]]:
    yield (start := step.started_at.timestamp()), start + step.spent.seconds
    for call in step.calls:
        yield (start := call.started_at.timestamp()), start + call.seconds


def is_troubled(step: af.StepTrace, run: af.Run) -> bool:
    return step.status is not af.StepStatus.FINISHED or bool(
        run.failure and run.failure.step == step.id
    )

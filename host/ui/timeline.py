"""Steps and calls on one time axis, and those of two runs side by side."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby, zip_longest

from attrs import frozen

import affidavit as af
from affidavit.ui.conversations import ShownCall, shown_step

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


@frozen
class CallPair:
    left: ShownCall | None
    right: ShownCall | None

    @property
    def differs(self) -> bool:
        if self.left is None or self.right is None:
            return True
        a, b = self.left.call, self.right.call
        return (a.id, a.status, a.result, a.error) != (b.id, b.status, b.result, b.error)


@frozen
class StepPair:
    id: str
    left: af.StepTrace | None
    right: af.StepTrace | None

    def calls(self) -> Iterator[CallPair]:
        left, right = (shown_step(step).calls if step else [] for step in (self.left, self.right))
        ids = [each.call.id for each in left], [each.call.id for each in right]
        for _, a, a_end, b, b_end in SequenceMatcher(None, *ids, autojunk=False).get_opcodes():
            yield from (CallPair(*pair) for pair in zip_longest(left[a:a_end], right[b:b_end]))


def aligned_steps(
    a: af.Trace, b: af.Trace, differences: Sequence[af.Difference]
) -> list[tuple[bool, list[StepPair]]]:
    """Pair the steps of two runs, in stretches that are all alike or that all differ."""
    left, right = ({step.id: step for step in trace.steps} for trace in (a, b))
    differing = {difference.step for difference in differences} | (left.keys() ^ right.keys())
    pairs = (StepPair(name, left.get(name), right.get(name)) for name in left | right)
    return [(alike, [*each]) for alike, each in groupby(pairs, lambda p: p.id not in differing)]

"""The steps and calls of two runs, paired to be shown side by side."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby, zip_longest

from attrs import frozen

import affidavit as af
from affidavit.ui.conversations import ShownCall, shown_step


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

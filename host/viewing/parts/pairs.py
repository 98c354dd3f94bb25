"""Two runs' steps and calls, lined up."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby, zip_longest

from attrs import frozen

import affidavit as af
from affidavit.viewing.parts.timeline import Exchange, talk


@frozen
class CallPair:
    left: Exchange | None
    right: Exchange | None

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
        left, right = (talk(step).exchanges if step else [] for step in (self.left, self.right))
        ids = [each.call.id for each in left], [each.call.id for each in right]
        for _, a, a_end, b, b_end in SequenceMatcher(None, *ids, autojunk=False).get_opcodes():
            yield from (CallPair(*pair) for pair in zip_longest(left[a:a_end], right[b:b_end]))


def lined_up(
    a: af.Trace, b: af.Trace, differences: Sequence[af.Difference]
) -> list[tuple[bool, list[StepPair]]]:
    """In stretches of steps that are all alike, or that all differ."""
    left, right = ({step.id: step for step in trace.steps} for trace in (a, b))
    differing = {difference.step for difference in differences} | (left.keys() ^ right.keys())
    pairs = (StepPair(name, left.get(name), right.get(name)) for name in left | right)
    return [(alike, [*each]) for alike, each in groupby(pairs, lambda p: p.id not in differing)]

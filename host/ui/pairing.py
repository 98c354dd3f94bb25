"""The steps and calls of two runs, paired to be shown side by side."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TypeAlias

from attrs import frozen

import affidavit as af
from affidavit.ui.alignment import stretches

_Call: TypeAlias = af.CallTrace | af.ComparedCall
"""The second is one at which its step stopped, and which was never sent."""


@frozen
class CallPair:
    left: _Call | None
    right: _Call | None

    @property
    def made(self) -> tuple[af.CallTrace | None, af.CallTrace | None]:
        left, right = (c if isinstance(c, af.CallTrace) else None for c in (self.left, self.right))
        return left, right

    @property
    def differs(self) -> bool:
        a, b = self.made
        if a is None or b is None:
            return True
        fields = ("id", "status", "arguments", "result", "error")
        return any(getattr(a, name) != getattr(b, name) for name in fields)


@frozen
class StepPair:
    id: str
    left: af.StepTrace | None
    right: af.StepTrace | None
    stopped_at: tuple[af.ComparedCall | None, af.ComparedCall | None]

    def calls(self) -> Iterator[CallPair]:
        """By id, and those that are left by tool."""
        left, right = map(_asked_for, (self.left, self.right), self.stopped_at)
        for by_id in stretches([call.id for call in left], [call.id for call in right]):
            old, new = left[by_id.old], right[by_id.new]
            yield from _by_tool(old, new)


def _asked_for(step: af.StepTrace | None, stray: af.ComparedCall | None) -> list[_Call]:
    made: list[_Call] = [*step.calls] if step else []
    return [*made, stray] if stray else made


def _by_tool(left: Sequence[_Call], right: Sequence[_Call]) -> Iterator[CallPair]:
    """Each takes the first of its tool that is left, which for a replay is where it stopped."""
    waiting: dict[str, list[int]] = {}
    for place, call in reversed([*enumerate(left)]):
        waiting.setdefault(call.tool, []).append(place)
    done = 0
    for call in right:
        places = waiting.get(call.tool, [])
        while places and places[-1] < done:
            places.pop()
        if not places:
            yield CallPair(None, call)
            continue
        yield from (CallPair(skipped, None) for skipped in left[done : places[-1]])
        yield CallPair(left[places[-1]], call)
        done = places[-1] + 1
    yield from (CallPair(skipped, None) for skipped in left[done:])


def aligned_steps(
    a: af.Trace, b: af.Trace, differences: Sequence[af.Difference], diff: af.RunDiff
) -> list[tuple[bool, list[StepPair]]]:
    """Pair the steps of two runs, in stretches that are all alike or that all differ."""
    left, right = ({step.id: step for step in trace.steps} for trace in (a, b))
    old, new = ({c.step: c for c in diff.stopped_at.get(run, ())} for run in (diff.a, diff.b))
    differing = {difference.step for difference in differences} | (left.keys() ^ right.keys())
    pairs = (
        StepPair(name, left.get(name), right.get(name), (old.get(name), new.get(name)))
        for name in left | right
    )
    return [(alike, [*each]) for alike, each in groupby(pairs, lambda p: p.id not in differing)]

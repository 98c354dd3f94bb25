"""Percentiles of any number of times, in constant memory."""

import math
from collections import Counter

_RATIO = 1.02
_SHORTEST_SECONDS = 1e-6


class Latencies:
    """A percentile is at most 2% above the true one."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, seconds: float) -> None:
        self._counts[math.ceil(math.log(max(seconds, _SHORTEST_SECONDS), _RATIO))] += 1

    def percentile(self, percent: float) -> float:
        left = self._counts.total() * percent / 100
        for bucket in sorted(self._counts):
            left -= self._counts[bucket]
            if left <= 0:
                return _RATIO**bucket
        return 0.0

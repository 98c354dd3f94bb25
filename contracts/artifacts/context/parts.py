"""What is kept of a value, and what is not."""

from typing import Any

from attrs import evolve, frozen


@frozen
class Gap:
    """`count` of the `total` units at `path` are left out."""

    count: int
    total: int
    unit: str
    path: str = ""

    def under(self, segment: str) -> "Gap":
        return evolve(self, path=segment + self.path)


@frozen
class Part:
    value: Any
    size: int
    gaps: tuple[Gap, ...] = ()

"""A step's clock and randomness: the same after a resume, in a retry and in a replay."""

import random
import uuid
from collections.abc import Callable, Iterable
from hashlib import shake_256
from typing import Any, NoReturn

from affidavit.contracts.record.events import Drawn

CLOCK = "clock"
RANDOM = "random"
UUID = "uuid"


class Entropy:
    """Safe to use from threads. Draws are recorded only once an event could depend on them."""

    def __init__(
        self, seed: str, step: str, recorded: Iterable[Drawn], now_us: Callable[[], int]
    ) -> None:
        self._seed = seed
        self._step = step
        self._now_us = now_us
        self._readings: dict[tuple[str, int], int] = {}
        self._drawn: dict[tuple[str, str], int] = {}
        self._unsent: list[Drawn] = []
        self._unsent_counts: dict[tuple[str, str], int] = {}
        for draw in recorded:
            if draw.value is not None:
                self._readings[draw.path, draw.index] = draw.value
            else:
                self._drawn[draw.path, draw.source] = draw.index

    def clock_us(self, path: str, index: int) -> int:
        if (path, index) not in self._readings:
            value = self._readings[path, index] = self._now_us()
            self._unsent.append(Drawn(self._step, path, CLOCK, index, value))
        return self._readings[path, index]

    def bytes(self, size: int, path: str, source: str, index: int, key: str | None = None) -> bytes:
        """A function of the run's seed and the place, so it is the same on every Python."""
        self.note(path, source, index)
        place = f"{self._seed}\n{path}\n{source}\n{index if key is None else ascii(key)}"
        return shake_256(place.encode()).digest(size)

    def note(self, path: str, source: str, index: int) -> None:
        if index > self._drawn.get((path, source), -1):
            self._drawn[path, source] = self._unsent_counts[path, source] = index

    def uuid(self, path: str, index: int, key: str | None) -> uuid.UUID:
        source = UUID if key is None else f"{UUID}.keyed"
        return uuid.UUID(bytes=self.bytes(16, path, source, index, key), version=4)

    def take_unsent(self) -> tuple[Drawn, ...]:
        if not (self._unsent or self._unsent_counts):
            return ()
        draws = self._unsent[:]
        del self._unsent[: len(draws)]  # A thread may have added one meanwhile.
        while self._unsent_counts:
            (path, source), index = self._unsent_counts.popitem()
            draws.append(Drawn(self._step, path, source, index))
        return tuple(draws)


class RecordedRandom(random.Random):
    """A `random.Random` whose every method draws through `draw(size_in_bytes)`."""

    def __init__(self, draw: Callable[[int], bytes]) -> None:
        self._draw = draw
        self.gauss_next = None

    def getrandbits(self, k: int, /) -> int:
        if k < 0:
            raise ValueError("number of bits must be non-negative")
        return int.from_bytes(self._draw((k + 7) // 8)) >> (-k % 8)

    def random(self) -> float:
        return self.getrandbits(53) / 2**53

    def gauss(self, mu: float = 0.0, sigma: float = 1.0) -> float:
        # The inherited one keeps half of a draw for next time, which would cross paths.
        return self.normalvariate(mu, sigma)

    def _has_no_state(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("ctx.random follows from the run's own seed, and has no state to set.")

    seed = getstate = setstate = _has_no_state

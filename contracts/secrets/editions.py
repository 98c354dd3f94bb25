"""The default rules, by edition. A run keeps the edition that it began under.

Its ids and digests were made from what those rules left in the clear, so under others its later
passes would not match its record. To change what a default rule masks, add an edition.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.clues import Clue
from affidavit.contracts.secrets.credentials import (
    ANY_URL_PASSWORD,
    HEADERS,
    SETTINGS,
    URL_PASSWORD,
)
from affidavit.contracts.secrets.keys import KEYS
from affidavit.contracts.secrets.nested import NESTED
from affidavit.contracts.secrets.shapes import Family, compiled, word
from affidavit.contracts.secrets.tokens import TOKENS

_FAMILIES = {
    1: (KEYS, ANY_URL_PASSWORD),
    2: (KEYS, TOKENS, URL_PASSWORD, HEADERS, SETTINGS, NESTED),
}
LATEST_EDITION = max(_FAMILIES)

_WORD_START = re.compile(word("", 0))


class Edition:
    def __init__(self, families: tuple[Family, ...]) -> None:
        self.shapes = tuple(shape for family in families for shape in family.shapes)
        self._clues = _joined(clue for family in families for clue in family.clues)
        # Each is searched for alone: `re` is many times slower on an alternation than on a literal.
        self._unfinished = tuple(pair for family in families for pair in family.unfinished)
        self._cuts = _beginnings(p for family in families for p in family.prefixes)
        self._word_cuts = _beginnings(p for family in families for p in family.word_prefixes)
        self._longest_cut = max(map(len, self._cuts | self._word_cuts))

    def may_match(self, data: bytes) -> bool:
        """False only if no shape matches in `data`, which is text or JSON."""
        for clue in self._clues:  # noqa: SIM110 (a generator would double the time)
            if clue.is_in(data):
                return True
        return False

    def unfinished_at(self, text: str) -> int:
        """Where a match starts that more text could complete, else `len(text)`."""
        end = len(text)
        starts = [
            at
            for at in range(max(0, end - self._longest_cut), end)
            if (cut := text[at:]) in self._cuts
            or (cut in self._word_cuts and _WORD_START.match(text, at))
        ]
        starts += [
            match.start()
            for literal, pattern in self._unfinished
            if literal in text and (match := compiled(rf"{pattern}\Z").search(text))
        ]
        return min(starts, default=end)


@cache
def edition(number: int) -> Edition:
    if number not in _FAMILIES:
        raise Refusal(
            "store.newer",
            f"This run was redacted by edition {number} of the default rules, and this release "
            f"has editions 1 to {LATEST_EDITION}. Upgrade Affidavit.",
        )
    return Edition(_FAMILIES[number])


def _beginnings(prefixes: Iterable[str]) -> frozenset[str]:
    return frozenset(prefix[:length] for prefix in prefixes for length in range(1, len(prefix)))


def _joined(clues: Iterable[bytes]) -> tuple[Clue, ...]:
    """Those that start with the same byte share one pass over the data."""
    rests = defaultdict(list)
    for clue in clues:
        first = clue.removeprefix(b"\\")[:1]
        rests[first].append(clue.partition(first)[2])
    return tuple(Clue(first, b"|".join(each)) for first, each in rests.items())

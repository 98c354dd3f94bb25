"""Which parts of two sequences, or of two texts, are the same.

It isn't always the shortest edit, which takes quadratic time. It goes from each difference to the
nearest place at which the two agree again, so its cost is that of the text that it passes.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

_LINE = re.compile(r"[^\n]*\n+|[^\n]+")
# Scripts without spaces are compared by character, as is a run of letters too long to be a word.
_LETTER = r"(?:[^\W\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff]|[\u0300-\u036f])"
_WORD = re.compile(rf"{_LETTER}+(?:[-.:'@]{_LETTER}+)*|.", re.DOTALL)
_LONGEST_WORD = 40
_TOKENS_TO_AGREE = 6
_MOST_TOKENS_FOR_DIFFLIB = 48


class Stretch(NamedTuple):
    old: slice
    new: slice
    is_same: bool


class Piece(NamedTuple):
    old: str
    new: str


def stretches(old: Sequence[Hashable], new: Sequence[Hashable], agree: int = 1) -> list[Stretch]:
    """They cover both, in order. A difference lasts until `agree` items in a row are the same."""
    end = 0
    while end < min(len(old), len(new)) and old[-1 - end] == new[-1 - end]:
        end += 1
    a, b = tuple(old[: len(old) - end]), tuple(new[: len(new) - end])
    found, i, j = [], 0, 0
    while i < len(a) or j < len(b):
        same = 0
        while i + same < len(a) and j + same < len(b) and a[i + same] == b[j + same]:
            same += 1
        next_i, next_j = (i + same, j + same) if same else _next_agreement(a, b, i, j, agree)
        found.append(Stretch(slice(i, next_i), slice(j, next_j), same > 0))
        i, j = next_i, next_j
    return found + [Stretch(slice(i, len(old)), slice(j, len(new)), True)] * (end > 0)


def _next_agreement(
    a: tuple[Hashable, ...], b: tuple[Hashable, ...], i: int, j: int, agree: int
) -> tuple[int, int]:
    """It looks in a window that grows fourfold, so no further than a few times what it skips."""
    width = 8
    while True:
        starts = reversed(range(i, min(i + width, len(a) - agree + 1)))
        first = {a[at : at + agree]: at for at in starts}
        skips = [
            (start - i, at - j)
            for at in range(j, min(j + width, len(b) - agree + 1))
            if (start := first.get(b[at : at + agree])) is not None
        ]
        if skips:
            in_a, in_b = min(skips, key=lambda skip: (max(skip), sum(skip)))
            return i + in_a, j + in_b
        if i + width >= len(a) and j + width >= len(b):
            return len(a), len(b)
        width *= 4


def pieces(old: str, new: str) -> list[Piece]:
    """Both texts, cut so that each piece is the same on both sides or is a change of few words."""
    lines = _refined(_LINE.findall(old), _LINE.findall(new), 1, _words)
    found: list[list[Piece]] = []
    for piece in lines:
        if found and _is_same(found[-1][0]) == _is_same(piece):
            found[-1].append(piece)
        elif len(found) > 1 and found[-1] == [Piece(" ", " ")]:
            # Changed neighbours are one change.
            space = found.pop()
            found[-1] += [*space, piece]
        else:
            found.append([piece])
    return [Piece(*map("".join, zip(*each, strict=True))) for each in found]


def _is_same(piece: Piece) -> bool:
    return piece.old == piece.new


def _refined(
    old: list[str],
    new: list[str],
    agree: int,
    finer: Callable[[list[str], list[str]], Iterator[Piece]],
) -> Iterator[Piece]:
    for stretch in stretches(old, new, agree):
        before, after = old[stretch.old], new[stretch.new]
        if stretch.is_same or not (before and after):
            yield Piece("".join(before), "".join(after))
        else:
            yield from finer(before, after)


def _words(old: list[str], new: list[str]) -> Iterator[Piece]:
    before, after = (_tokens("".join(lines)) for lines in (old, new))
    return _refined(before, after, _TOKENS_TO_AGREE, _few_words)


def _tokens(text: str) -> list[str]:
    words = _WORD.findall(text)
    return [part for word in words for part in (word if len(word) > _LONGEST_WORD else [word])]


def _few_words(old: list[str], new: list[str]) -> Iterator[Piece]:
    if max(len(old), len(new)) > _MOST_TOKENS_FOR_DIFFLIB:
        yield Piece("".join(old), "".join(new))
        return
    for _, i, i_end, j, j_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        yield Piece("".join(old[i:i_end]), "".join(new[j:j_end]))

"""Which words of two values are marked, and what is folded."""

import random
from itertools import count

import pytest

from affidavit.ui import alignment
from affidavit.ui.marking import marked

PROSE = " ".join(f"word{number}" for number in range(6_000))
LETTERS = "".join(random.Random(1).choices("abcdefgh", k=30_000))


def changes(old, new):
    rows = [row for row in marked(old, new) if row.is_changed]
    sides = ([span for row in rows for span in getattr(row, side)] for side in ("old", "new"))
    return tuple([span.text for span in side if span.kind == "changed"] for side in sides)


def said(*texts):
    return {"messages": [{"role": "user", "content": text} for text in texts]}


CASES = {
    "one word": ("Be kind to all.", "Be rude to all.", ["kind"], ["rude"]),
    "an amount": ("It is 49.50.", "It is 48.50.", ["49.50"], ["48.50"]),
    "neighbours": ("a big red car", "a small blue car", ["big red"], ["small blue"]),
    "far apart": (
        PROSE,
        PROSE.replace("word7 ", "seven ").replace("word5000 ", ""),
        ["word7", " word5000"],
        ["seven"],
    ),
    "a space": ("a b", "a  b", [], ["·"]),
    "a tab": ("a b", "a\tb", ["·"], ["→"]),
    "a last line break": ("a", "a\n", [], ["↵\n"]),
    "a space that doesn't break": ("a b", "a\xa0b", ["·"], ["\\u00a0"]),
    "Chinese": ("请退还四十九元给客户", "请退还四十八元给客户", ["九"], ["八"]),
    "no spaces": (LETTERS, f"{LETTERS[:9]}X{LETTERS[9:25_000]}Y{LETTERS[25_000:]}", [], ["X", "Y"]),
    "in a message": (said("Hi", "Be kind"), said("Hi", "Be rude"), ["kind"], ["rude"]),
    "a message's line break": (said("a b"), said("a\nb"), ["·"], ["↵\n"]),
    "a new message": (
        said("a", "b", "c"),
        said("a", "new", "b", "c"),
        [],
        ['{\n      "role": "user"\n      "content": "new"\n    }'],
    ),
    "a new key": ({"a": 1}, {"b": 2, "a": 1}, [], ['"b": 2']),
    "the order of keys": ({"a": 1, "b": 2}, {"b": 2, "a": 1}, [], []),
    "a type": ([1, 1, 1], [True, 1.0, "1"], ["1", "1", "1"], ["true", "1.0", '"1"']),
}


@pytest.mark.parametrize("case", CASES)
def test_just_what_changed_is_marked(case):
    old, new, *wanted = CASES[case]
    assert changes(old, new) == tuple(wanted)


def test_a_fold_hides_no_change_and_no_argument():
    old = {"to": "ann", "body": PROSE, "cc": PROSE, "cents": 1}
    rows = marked(old, old | {"body": PROSE.replace("word3000 ", "other ")})
    in_view = "".join(span.text for row in rows for span in row.new if not span.is_folded)
    assert len(in_view) < 1_000
    assert all(text in in_view for text in ("word2999 other word3001", '"cc"', '"cents": 1'))


def test_the_pieces_of_any_two_texts_add_up_to_them():
    draw = random.Random(0)
    for _ in range(500):
        old, new = ("".join(draw.choices("ab \n字", k=draw.randrange(90))) for _ in "ab")
        found = alignment.pieces(old, new)
        assert ("".join(p.old for p in found), "".join(p.new for p in found)) == (old, new)


@pytest.mark.parametrize("kinds", [2, 50, 10**9])
def test_aligning_looks_at_each_item_only_a_few_times(kinds):
    looks, draw, size = count(), random.Random(0), 5_000

    class Item(int):
        def __hash__(self):
            next(looks)
            return int(self)

    old, new = ([Item(draw.randrange(kinds)) for _ in range(size)] for _ in "ab")
    alignment.stretches(old, new, agree=6)
    assert next(looks) < 100 * size

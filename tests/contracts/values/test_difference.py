from dataclasses import dataclass

import pytest

from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.difference import ABSENT, first_difference


@dataclass
class Cat:
    name: object


@dataclass
class Dog:
    name: object


def difference(one, other):
    return first_difference(encode(one, Cat | Dog), encode(other, Cat | Dog))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (Cat({1: 1, 2: 2}), Cat({2: 2, 1: 1})),
        (float("nan"), float("nan")),
    ],
)
def test_key_order_is_no_difference(one, other):
    assert difference(one, other) is None


@pytest.mark.parametrize(
    ("one", "other", "found"),
    [
        ([1, 2], [2, 1], ("$[0]", 1, 2)),
        ([1], [1.0], ("$[0]", 1, 1.0)),
        ([1], [True], ("$[0]", 1, True)),
        (0.0, -0.0, ("$", 0.0, -0.0)),
        ([1], (1,), ("$", [1], (1,))),
        ((1,), (1, None), ("$[1]", ABSENT, None)),
        ({"a": 1, "b": b"x"}, {"a": 1}, ("$.b", b"x", ABSENT)),
        ({"$a": 1}, {"$a": 1, "b": 2}, ("$.b", ABSENT, 2)),
        ({7: Cat(("a",))}, {7: Cat(("b",))}, ("$[7].name[0]", "a", "b")),
        ({"s": {1}}, {"s": {2}}, ("$.s", {1}, {2})),
        ([Cat(1)], [Dog(1)], ("$[0]", {"name": 1}, {"name": 1})),
    ],
)
def test_a_difference_is_given_in_the_users_terms(one, other, found):
    assert repr(difference(one, other)) == repr(found)

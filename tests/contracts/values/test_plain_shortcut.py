"""Plain JSON skips the encoder, and nobody can tell."""

from collections import OrderedDict
from enum import IntEnum, StrEnum
from typing import Any

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from affidavit.contracts.limits import Limits
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import encode, write
from affidavit.contracts.values.jsontext import dumps
from affidavit.contracts.values.typecheck import mismatch

LOWEST = Limits(max_payload_bytes=1024, max_nesting=16)


class Word(StrEnum):
    A = "a"


class Number(IntEnum):
    ONE = 1


class Text(str):
    pass


KEYS = st.sampled_from(["a", "b", "é", "$", "$tuple", "$float", "\ud800", "k" * 600])
LEAVES = st.one_of(
    KEYS,
    st.none(),
    st.booleans(),
    st.floats(),
    st.sampled_from([0, 2**53 - 1, 2**53, -(2**53), 2**64, 1.0, 0.5, b"a", (), (1,)]),
    st.sampled_from([Word.A, Number.ONE, Text("a"), OrderedDict(a=1)]),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(KEYS | st.sampled_from([1, None, Word.A, Text("c")]), inner, max_size=3)
    ),
    max_leaves=6,
)


def outcome(function, *arguments, **options):
    try:
        return repr(function(*arguments, **options))
    except Refusal as refusal:
        return refusal.problems


def written_by_the_encoder(value, limits):
    data = dumps(encode(value, limits=limits))
    if limits:
        limits.check_payload("$", len(data))
    return data


def nested(levels):
    return [nested(levels - 1)] if levels else 0


def assert_written_alike(value, limits):
    assert outcome(write, value, limits=limits) == outcome(written_by_the_encoder, value, limits)


@given(VALUES, st.sampled_from([None, LOWEST]))
@example({"a": "\ud800"}, None)
@example({"\ud800": 1, "b": 2}, None)
@example(["k" * 600] * 2, LOWEST)
@example([0] * 600, LOWEST)
def test_write_gives_the_bytes_or_the_refusal_of_the_encoder(value, limits):
    assert_written_alike(value, limits)


@pytest.mark.parametrize("levels", range(10, 18))
def test_the_lowest_limit_on_nesting_holds(levels):
    assert_written_alike(nested(levels), LOWEST)


def test_a_list_that_is_inside_itself_many_times_is_refused():
    circle = []
    circle += [circle] * 1000
    assert_written_alike(circle, None)


@given(VALUES, st.sampled_from([Any, str, int, float, bool, dict, list]))
def test_parts_of_a_simple_class_are_judged_as_any_others(value, part):
    if type(value) is list:
        assert (mismatch(value, list[part]) is None) == all(
            mismatch(item, part) is None for item in value
        )
    elif type(value) is dict:
        assert (mismatch(value, dict[str, part]) is None) == all(
            mismatch(key, str) is None and mismatch(item, part) is None
            for key, item in value.items()
        )

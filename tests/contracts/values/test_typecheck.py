# ruff: noqa: UP006, UP007, UP035, UP045
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Dict,
    Generic,
    List,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Optional,
    Protocol,
    Tuple,
    TypedDict,
    TypeVar,
    Union,
)

import attrs
import pydantic
import pytest
from typing_extensions import TypeAliasType

from affidavit.contracts.values.hints import describe
from affidavit.contracts.values.typecheck import assignable, mismatch

T = TypeVar("T")
UserId = NewType("UserId", int)
Nest = TypeAliasType("Nest", list["Nest | int"])


@dataclass
class Order:
    cents: int
    parent: "Order | None" = None


class Rush(Order):
    pass


@attrs.frozen
class Box(Generic[T]):
    item: T


class Page(pydantic.BaseModel, Generic[T]):
    item: T


class Row(TypedDict):
    id: int
    note: "NotRequired[str]"


class Named(TypedDict):
    name: str


class Pair(NamedTuple):
    a: int
    b: str


class Colour(StrEnum):
    RED = "red"


class Closer(Protocol):
    def close(self): ...


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        *((1, float), (None, None), (True, bool), (1, UserId), (1, Annotated[int, []])),
        *((None, Optional[int]), ("a", Literal["a"]), ({"id": 1}, Row), ((1, 2), Sequence[int])),
        *(({"a": [1]}, Mapping[str, list[float]]), ((), tuple[()]), ((1, 2), Tuple), ([[1]], Nest)),
        *((Rush(1), Order), (Box(1), Box[int]), (Page(item=1), Page[int]), (Colour.RED, str)),
        *((1, T), (1, Closer), (1, "Unresolved"), (Order("x"), object), (len, Callable[[], int])),
        *((Pair(1, "a"), tuple[int, str]), (Path(), Path), (iter("a"), Iterable[int])),
    ],
)
def test_a_conforming_value_passes(value, annotation):
    assert mismatch(value, annotation) is None


@pytest.mark.parametrize(
    ("value", "annotation", "message"),
    [
        (True, int, "$: expected int, got bool"),
        (True, float, "$: expected float, got bool"),
        (True, Literal[1], "$: expected Literal[1], got bool"),
        ("hunter2", int | None, "$: expected int | None, got str"),
        ("red", Colour, "$: expected Colour, got str"),
        ("1", UserId, "$: expected int, got str"),
        ({"a": [1, "x"]}, dict[str, list[int]] | None, "$.a[1]: expected int, got str"),
        ({1: 1}, Mapping[str, int], "$[<key>]: expected str, got int"),
        ({"x"}, set[int], "$[<member>]: expected int, got str"),
        ((1, 2), tuple[int], "$: expected tuple[int], got a tuple of length 2"),
        ((1, None), tuple[int, ...], "$[1]: expected int, got None"),
        ({}, Row, "$.id: expected int, but it is missing"),
        ({"id": 1, "note": 2}, Row, "$.note: expected str, got int"),
        (Order(1, Order(0.5)), Order, "$.parent.cents: expected int, got float"),
        (Box("x"), Box[int], "$.item: expected int, got str"),
        (Pair(1, 2), Pair, "$.b: expected str, got int"),
        (Pair(1, "a"), tuple[int, int], "$[1]: expected int, got str"),
        ([["x"]], Nest, "$[0][0]: expected int | list[Nest | int], got str"),
    ],
)
def test_a_mismatch_names_the_place_and_both_types(value, annotation, message):
    assert mismatch(value, annotation) == message


def test_checking_a_cycle_ends():
    order = Order(1)
    order.parent = order
    assert mismatch(order, Order) is None


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        *((Any, int), (int, Any), (T, int), (int, Closer), (int, float), (int, int | None)),
        *((dict, Row), (Row, dict), (Row, Mapping[str, Any]), (dict[str, Any], Row)),
        *((list, list[int]), (list[int], Sequence[float]), (tuple[int, int], tuple[int, ...])),
        *((Rush, Order), (Literal["a"], str), (Colour, str), (bool, Literal[True, False])),
        *((UserId, int), (Pair, tuple[int, str]), (Nest, Nest), (Nest, list), (None, int | None)),
        *((Page[int], Page), (dict[str, int], Iterable[str]), (Order, object)),
    ],
)
def test_an_annotation_that_may_fit_is_assignable(given, wanted):
    assert assignable(given, wanted)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        *((str, int), (float, int), (bool, int), (int | None, int), (None, str), (Order, dict)),
        *((list[str], list[int]), (dict[str, str], Mapping[str, int]), (Order, Rush), (Row, Named)),
        *((tuple[int], tuple[int, int]), (tuple[int, str], Sequence[int]), (list[int], tuple)),
        *((Literal["a", "b"], Literal["a"]), (str, Literal["a"]), (Row, dict[str, str])),
        *((Box[str], Box[int]), (Page[str], Page[int]), (Nest, list[int]), (dict, Order)),
    ],
)
def test_an_annotation_that_could_clearly_fail_is_not_assignable(given, wanted):
    assert not assignable(given, wanted)


@pytest.mark.parametrize(
    ("text", "spellings"),
    [
        ("Any", [Any]),
        ("None", [None, type(None)]),
        ("int | None", [Optional[int], int | None, Union[None, int]]),
        ("int | str", [Union[str, int], int | str]),
        ("list", [List, list]),
        ("tuple", [Tuple, tuple]),
        ("tuple[()]", [Tuple[()], tuple[()]]),
        ("tuple[Path, ...]", [Tuple[Path, ...], tuple[Path, ...]]),
        ("dict[str, list[Order]]", [Dict[str, List["Order"]], dict[str, list[Order]]]),
        ("int", [Annotated[int, object()], UserId]),
        ("Literal['a', Colour.RED]", [Literal[Colour.RED, "a"]]),
        ("Callable[[int], str]", [Callable[[int], str]]),
        ("Page[Order | None]", [Page[Optional[Order]]]),
        ("list[Nest | int]", [Nest]),
    ],
)
def test_every_spelling_of_a_type_has_one_description(text, spellings):
    assert {describe(spelling) for spelling in spellings} == {text}

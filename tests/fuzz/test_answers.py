"""What a person types becomes a value of the type that was asked for, or is refused."""

import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import pydantic
from hypothesis import given
from hypothesis import strategies as st
from typing_extensions import TypedDict

import affidavit as af
from affidavit.cli.inputs import _from_text
from affidavit.contracts.answers.expectations import Expected, Notation, Written
from affidavit.contracts.phrases import exact
from affidavit.contracts.values.codec import decode_plain, encode
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.values.typecheck import mismatch
from affidavit.ui.edits import _spelled
from tests.fuzz.desk import Refund
from tests.fuzz.documents import reshaped, retyped, typed


class Size(Enum):
    SMALL = 1
    LARGE = "1"


class Line(TypedDict):
    sku: str
    count: int


class Order(pydantic.BaseModel):
    lines: list[Line]
    total: Annotated[Decimal, pydantic.Field(gt=0, decimal_places=2)]


PLAIN = [
    *(int, float, bool, str, bytes, Decimal, UUID, date, datetime, time, timedelta, Any),
    *(int | None, int | str, Decimal | date, Literal["1", 1, True], list[int], list[Decimal]),
    *(dict[int, date], dict[float, Any], dict[Any, Any], list[list[float] | None], Line),
]
OTHER = [Size, Path, Order, Refund, set[Decimal], tuple[int, time], dict[tuple[int], Size]]
SAMPLES = [
    {"lines": [{"sku": "a", "count": 1}], "total": "1.50"},
    {"amount": "1.50", "due": "2025-01-31"},
    {"1": "2025-01-31"},
    [1, "09:00"],
    [[1.5], None],
]
texts = st.one_of(
    typed,
    reshaped(*SAMPLES).map(json.dumps),
    retyped(json.dumps(SAMPLES[0])).map(lambda data: data.decode(errors="surrogateescape")),
)


def accepted(annotation, written, replaces=None):
    """By the type as a store gives it back."""
    expected = Expected(None, loads(dumps(Expected.of(annotation).shape)))
    try:
        return loads(dumps(expected.accept(written, "answer", af.Limits(), replaces)))
    except af.Refusal as refusal:
        assert refusal.code.startswith(("answer.", "value.")) and len(refusal.message) < 2000
        refusal.message.encode()
        raise


OLD = st.sampled_from([None, Decimal(1), {1: date.min}, {(1, 2)}, (timedelta(1), b""), [{"a": 1}]])


@given(st.sampled_from([*PLAIN, *OTHER]), texts, st.sampled_from(Notation), OLD)
def test_an_answer_has_the_type_that_was_asked_for(annotation, text, notation, old):
    old = old if annotation is Any else None
    try:
        value = decode_plain(accepted(annotation, Written(text, notation), old))
    except af.Refusal:
        return
    if annotation in PLAIN:
        assert mismatch(value, annotation) is None
    if annotation in (int, Decimal):
        assert value == Decimal(text.strip().strip('"'))


@given(st.sampled_from([*PLAIN, *OTHER]), texts)
def test_an_input_has_the_type_of_its_parameter(annotation, text):
    try:
        value = _from_text(text, annotation)
    except af.Refusal:
        return
    assert mismatch(value, annotation) is None


showable = st.text() | typed.map(lambda text: text.encode(errors="ignore").decode())
VALUES = {
    str: showable.filter(str.strip),
    int: st.integers(),
    float: st.floats(allow_nan=False, allow_infinity=False),
    Decimal: st.decimals(-(10**30), 10**30),
    bytes: st.binary(min_size=1),
    datetime: st.datetimes().map(lambda when: when.replace(fold=0)),
    timedelta: st.timedeltas(timedelta(-9999), timedelta(9999)),
    dict[int, date]: st.dictionaries(st.integers(), st.dates(), max_size=2),
    list[str | None]: st.lists(st.none() | showable, max_size=2),
}


@given(st.one_of([st.tuples(st.just(kind), drawn) for kind, drawn in VALUES.items()]))
def test_an_argument_that_is_typed_as_the_viewer_shows_it_is_the_same_value(case):
    annotation, value = case
    editable = af.Editable(name="a", hint=Expected.of(annotation).hint, options=())
    tree = accepted(annotation, Written(*_spelled(value, editable)), value)
    assert tree == encode(value), exact(value)

import random
import tomllib
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum, IntEnum
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
    get_args,
    get_origin,
)
from uuid import UUID

import attrs
import pydantic
import pytest

import affidavit as af
from affidavit.contracts.budgets import Budget, Cost, Retry
from affidavit.contracts.plans.manifest import Manifest, Policy
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.record.events import EVENT_CLASSES, StepStarted
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.converter import structure, unstructure
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.vocabulary import Effect

T = TypeVar("T")


@dataclass
class Line:
    sku: Annotated[str, {"doc": "unhashable"}]
    parts: "list[Line]" = field(default_factory=list)


@dataclass
class Box(Generic[T]):
    item: T


class Row(TypedDict):
    day: date
    note: NotRequired[str]


class Pair(NamedTuple):
    a: int
    b: str = ""


class Level(IntEnum):
    LOW = 1


class Model(pydantic.BaseModel):
    lines: list[int]


def problems(data, annotation):
    with pytest.raises(Refusal) as refused:
        structure(data, annotation)
    assert {problem.code for problem in refused.value.problems} == {"value.malformed"}
    return [problem.message for problem in refused.value.problems]


@pytest.mark.parametrize(
    ("data", "annotation", "value"),
    [
        (1, float, 1.0),
        (1, float | int, 1),
        ("1", Decimal | str, "1"),
        ("0.50", Decimal, Decimal("0.50")),
        (2, Decimal | None, Decimal(2)),
        (None, None, None),
        (str(UUID(int=1)), UUID, UUID(int=1)),
        ("a/b", Path, Path("a/b")),
        ("2024-01-02T00:00:00Z", datetime, datetime(2024, 1, 2, tzinfo=UTC)),
        (tomllib.loads("day = 2024-01-02"), Row, {"day": date(2024, 1, 2)}),
        ("read", Effect, Effect.READ),
        (1, Level, Level.LOW),
        ("read", Literal[Effect.READ], Effect.READ),
        (1, Annotated[NewType("Id", int), []], 1),
        ([1, "a"], tuple[int, str], (1, "a")),
        ([1], frozenset[float], frozenset({1.0})),
        ([1], Pair, Pair(1)),
        ({"read": [1]}, dict[Effect, Any], {Effect.READ: [1]}),
        ({"sku": "a", "parts": [{"sku": "b"}]}, Line, Line("a", [Line("b")])),
        ({"item": "1"}, Line | Box[Decimal], Box(Decimal(1))),
        ({"lines": [1]}, Model, Model(lines=[1])),
    ],
)
def test_plain_data_becomes_the_annotated_type(data, annotation, value):
    assert repr(structure(data, annotation)) == repr(value)


@pytest.mark.parametrize(
    ("data", "annotation"),
    [
        *(("false", bool), (0, bool), ("1", int), (1.5, int), (1.0, int), (True, int), (1, str)),
        *((True, float), ("1", float), (10**400, float), (None, str), ("a", bytes), (1, None)),
        *(("ab", list), ("ab", list[str]), ({"a": 1}, tuple[str, ...]), ([["a", 1]], dict)),
        *((0.5, Decimal), (True, Decimal), ("x", Decimal), (1, UUID), ("x", UUID), (1, Path)),
        *((0, datetime), (datetime(2024, 1, 1), date), (True, Level), ("READ", Effect)),
        *((True, Literal[1]), ([1], tuple[int, int]), ("1", int | None), ([], int | str)),
        *(([], Line), ("a", Row), ([1, "a", 2], Pair), ({"item": "1"}, Box[int]), (1, Model)),
    ],
)
def test_nothing_is_coerced(data, annotation):
    (problem,) = problems(data, annotation)
    assert "expected" in problem or "should be" in problem


def test_every_fault_is_listed_with_its_path():
    data = {"nme": "a", "steps": [{"id": 1, "kind": "agnt"}], "budget": {"usd": 0.5}}
    assert problems(data, Manifest) == [
        "$.nme: unknown key 'nme'. Did you mean 'name'?",
        "$.name: this is required, but missing.",
        "$.steps[0].id: expected str, got int 1.",
        "$.steps[0].kind: expected one of 'step', 'retrieval', 'reasoning', 'agent', "
        "got str 'agnt'. Did you mean 'agent'?",
        "$.budget.usd: expected Decimal, got float 0.5. Put it in quotes, to keep it exact.",
    ]


def test_faults_inside_typed_dicts_models_and_unions_have_paths():
    found = problems([{"not": 1}, {"lines": ["x"]}, [1, "x"]], tuple[Row, Model, int | list[int]])
    paths = [problem.partition(":")[0] for problem in found]
    assert paths == ["$[0].not", "$[0].day", "$[1].lines[0]", "$[2][1]"]


def test_a_validators_refusal_keeps_its_message():
    with pytest.raises(Refusal) as own:
        Budget(steps=-1)
    assert problems({"name": "a", "budget": {"steps": -1}}, Manifest) == [
        f"$.budget: {own.value.message}"
    ]


def test_data_nested_past_the_stack_is_refused():
    data = {"sku": "a"}
    for _ in range(2000):
        data = {"sku": "a", "parts": [data]}
    assert "nested too deeply" in problems(data, Line)[0]


def test_defaults_are_left_out_and_the_rest_is_plain():
    event = StepStarted("a", sources=("b",), budget=Budget(usd="1E-7", on_exhaustion="wait"))
    assert repr(unstructure(event)) == repr(
        {"step": "a", "sources": ["b"], "budget": {"usd": "0.0000001", "on_exhaustion": "wait"}}
    )
    assert unstructure(Manifest(name="a")) == {"name": "a"}


VALIDATED = {
    Decimal: [Decimal(0), Decimal("0.000001"), Decimal("12.50")],
    af.Envelope: [af.Envelope(), af.Envelope(samples=3)],
    af.Determinism: [af.Determinism()],
    af.Remote: [af.Remote(), af.Remote(cpus=0, resources={"disk": 2})],
    Budget: [Budget(), Budget(seconds=1, usd="0.50", calls=0, on_exhaustion="wait")],
    Cost: [Cost(), Cost(tokens=0, usd=0), Cost(usd="1E-9")],
    Retry: [Retry(), Retry(1, backoff_seconds=2)],
    Policy: [Policy(), Policy(effects=()), Policy(effects="read", required_checks=["b", "a"])],
}


def example(rng, hint):
    arguments = get_args(hint)
    if hint in VALIDATED:
        return rng.choice(VALIDATED[hint])
    if get_origin(hint) is tuple:
        items = arguments[:1] * rng.randrange(3) if ... in arguments else arguments
        return tuple(example(rng, item) for item in items)
    if arguments:
        return example(rng, rng.choice(arguments))
    if attrs.has(hint):
        fields = [f for f in attrs.fields(hint) if f.default is attrs.NOTHING or rng.random() < 0.7]
        return hint(**{f.alias: example(rng, f.type) for f in fields})
    if issubclass(hint, Enum):
        return rng.choice(list(hint))
    scalars = {str: ["", "a"], int: [0, 1, 2**52], float: [0.5, 2.0], bool: [True, False]}
    return None if hint is type(None) else rng.choice(scalars[hint])


@pytest.mark.parametrize("cls", [*EVENT_CLASSES.values(), Plan])
def test_every_event_and_plan_round_trips(cls):
    rng = random.Random(5)
    for _ in range(40):
        value = example(rng, cls)
        assert repr(structure(loads(dumps(unstructure(value))), cls)) == repr(value)

import dataclasses
import gc
import subprocess
import sys
from dataclasses import dataclass, make_dataclass
from datetime import datetime
from enum import Enum, Flag, IntEnum, StrEnum, auto
from functools import cached_property
from typing import Annotated, Any, Final, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar

import attrs
import pydantic
import pytest
from typing_extensions import TypeAliasType

import affidavit as af
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import AnyLoaded, decode, decode_plain, encode
from affidavit.contracts.values.jsontext import dumps, loads

T = TypeVar("T")


@dataclass(frozen=True)
class Point:
    x: int
    y: int = 0


@dataclass
class Tree:
    at: "Final[Point]"
    children: "list[Tree]"
    unknown: "NotDefined" = None  # noqa: F821


@dataclass
class Box(Generic[T]):
    item: T


class Span(NamedTuple):
    start: Point
    length: int = 1


class Place(TypedDict):
    at: Point


class Colour(StrEnum):
    RED = auto()


class Access(Flag):
    READ = auto()
    WRITE = auto()


class Corner(Enum):
    ORIGIN = Point(0)


class Model(pydantic.BaseModel, extra="allow"):
    n: int
    when: datetime | None = None
    _note: str = "none"

    @pydantic.field_validator("n")
    @classmethod
    def doubled(cls, n):
        return n * 2


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Started(pydantic.BaseModel):
    def model_post_init(self, _):
        pass


class Numbers(pydantic.RootModel[list[int]]):
    pass


class NotedNumbers(Numbers):
    _note: str = "none"


@pydantic.dataclasses.dataclass
class Checked:
    at: Point


def stored(value, annotation, read_as=None):
    return decode(loads(dumps(encode(value, annotation))), read_as or annotation)


def refusal(function, *arguments):
    with pytest.raises(Refusal) as refused:
        function(*arguments)
    return refused.value


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        ({"a": [Point(1)]}, dict[str, list[Point | None]]),
        (Point(1), Annotated[Point, {"unhashable": []}]),
        (Point(1), NewType("Home", Point)),
        ([[Point(1)]], TypeAliasType("Nest", list["Nest | Point"])),  # noqa: F821
        ([Point(1)], TypeAliasType("Many", list[T], type_params=(T,))[Point]),
        (Point(1), TypeVar("Bound", bound=Point)),
        ({"at": Point(1)}, Place),
        (Tree(Point(1), [Tree(Point(2), [])]), Tree),
        (Box[Point](Point(1)), Box[Point]),
        (Span(Point(1)), Span),
        ({Point(1): {Point(2)}, Span(Point(3)): 0}, Span),
        (Colour.RED, Literal[Colour.RED]),
        ([Access.READ | Access.WRITE, Access(0), Access.READ], list[Access]),
        (Corner.ORIGIN, Corner),
        (Page[Point](items=[Point(1)]), Page[Point]),
        (Page(items=[Point(1)]), Page[Point]),
        (Started(), Started),
        (Numbers([1]), Numbers),
        (NotedNumbers([1]), Numbers),
        (Checked(Point(1)), Checked),
    ],
)
def test_typed_values_are_rebuilt_from_the_annotation(value, annotation):
    back = stored(value, annotation)
    assert (back, type(back), repr(back)) == (value, type(value), repr(value))


def test_the_stored_forms_name_no_module():
    point = {"$object": {"class": "Point", "fields": {"x": 1, "y": 0}}}
    assert encode([Span(Point(1)), Colour.RED], Span | Colour) == [
        {"$namedtuple": {"class": "Span", "fields": {"start": point, "length": 1}}},
        {"$enum": {"class": "Colour", "name": "RED", "value": "red"}},
    ]


@pytest.mark.parametrize("annotation", [Any, object, dict, tuple, str, Model])
@pytest.mark.parametrize("value", [Point(1), Span(0), Colour.RED])
def test_a_class_that_the_annotation_does_not_reach_is_refused(value, annotation):
    refused = refusal(encode, {"a": value}, annotation)
    assert refused.code == "value.unsupported"
    assert f"Annotate it with {type(value).__name__}" in refused.message


def test_a_class_that_is_gone_is_an_error_and_nothing_is_imported():
    tree = {"$object": {"class": "this", "fields": {}}}
    for gone in tree, encode(Point(1), Point):
        assert refusal(decode, gone, Model).code == "value.unrebuildable"
    assert "this" not in sys.modules


def test_two_classes_of_one_name_are_not_mistaken_for_each_other():
    twin, triplet = make_dataclass("Point", ["x", "y"]), make_dataclass("Point", [])
    twin.__module__ = triplet.__module__ = "elsewhere"
    both = [Point(1), twin(1, 2)]
    assert stored(both, list[Point | twin]) == both
    assert "another class" in refusal(encode, both[1], twin | triplet).message
    assert "another class" in refusal(encode, twin(1, 2), Point).message
    assert refusal(decode, encode(Point(1), Point), Point | twin).code == "value.unrebuildable"


def test_our_own_classes_are_stored_by_their_package_and_not_their_module():
    twin, ours = make_dataclass("Citation", []), af.Citation("hash", "quote")
    for annotation in (af.Citation | twin, AnyLoaded):
        assert encode(ours, annotation)["$object"]["class"] == "affidavit.Citation"
        assert stored(ours, annotation) == ours


@pytest.mark.slow
def test_a_new_process_takes_such_a_name_in_an_error_for_the_public_class():
    script = """
import affidavit as af, affidavit.contracts.record.events
from affidavit.actors.usercode.errors.classes import value_class
assert value_class("affidavit", "Call") is af.Call
assert value_class("affidavit", "Judgment") is af.Judgment
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_a_new_process_takes_such_a_name_for_the_public_class():
    values = [af.Call(tool="t", effect=af.Effect.READ, arguments={}), af.schemas.Change("1", "d")]
    script = """
import sys, affidavit as af, affidavit.schemas, affidavit.contracts.values.difference
from affidavit.contracts.values.codec import AnyLoaded, read
assert list(map(type, read(sys.argv[1].encode(), AnyLoaded))) == [af.Call, af.schemas.Change]
"""
    subprocess.run([sys.executable, "-c", script, dumps(encode(values, AnyLoaded))], check=True)


@pytest.mark.parametrize("decorate", [attrs.frozen, dataclass, dataclass(slots=True)])
def test_a_subclass_that_loads_later_is_found(decorate):
    class Shape:
        pass

    refusal(encode, Point(1), Shape)
    gc.disable()  # Keeps the class that adding slots discards.
    try:

        @decorate
        class Circle(Shape):
            radius: int

        assert stored(Circle(1), Shape) == Circle(1)
    finally:
        gc.enable()


def test_converters_and_post_init_do_not_run_again():
    @attrs.frozen(cache_hash=True)
    class Price:
        _cents: int = attrs.field(converter=lambda dollars: dollars * 100)

    @dataclass
    class Total:
        n: int
        unset: int = dataclasses.field(init=False)

        def __post_init__(self):
            self.n += 1
            self.history = [self.n]

    assert stored({Price(2)}, Price) == {Price(2)}
    assert vars(stored(Total(1), Total)) == {"n": 2, "history": [2]}


def test_a_model_keeps_what_was_given_its_extras_and_its_private_attributes():
    model = Model(n=1, other=(1, 2))
    model._note = "kept"
    back = stored(model, Model)
    assert back == model
    assert (back.n, back.other, back._note) == (2, (1, 2), "kept")
    assert back.model_dump(exclude_unset=True) == {"n": 2, "other": (1, 2)}


def test_an_offset_that_pydantic_parsed_comes_back_as_the_same_offset():
    model = Model(n=1, when="2024-01-01T00:00:00+02:00")
    assert stored(model, Model).when.isoformat() == "2024-01-01T00:00:00+02:00"


@pytest.mark.parametrize("decorate", [attrs.define, dataclass])
def test_a_cached_property_is_not_stored(decorate):
    @decorate
    class Client:
        n: int

        @cached_property
        def handle(self):
            return object()

    client = Client(1)
    assert client.handle is not stored(client, Client).handle
    assert encode(client, Client) == encode(Client(1), Client)


def test_state_that_cannot_be_stored_is_refused():
    @dataclass
    class Rows(list):
        name: str

    @dataclass(eq=False)
    class Key:
        parts: dict

    box = Box(1)
    box.lock = object()
    assert refusal(encode, box, Box).message.startswith("$.lock ")
    assert "plain list" in refusal(encode, Rows("a"), Rows).message
    assert "inside a key" in refusal(encode, {Key({}): 1}, Key).message


def test_a_new_field_takes_its_default():
    field = dataclasses.field(default_factory=list)
    defaults = {"z": attrs.field(factory=tuple, converter=list)}
    for later in (
        make_dataclass("Point", ["x", "y", ("z", list, field)]),
        attrs.make_class("Point", {"x": attrs.field(), "y": attrs.field(), **defaults}, slots=True),
        pydantic.create_model("Point", x=int, y=int, z=(list, [])),
    ):
        assert stored(Point(1, 2), Point, later) == later(x=1, y=2)


@pytest.mark.parametrize(
    "later",
    [
        make_dataclass("Point", ["x"]),
        make_dataclass("Point", ["x", "y", "z"]),
        pydantic.create_model("Point", x=int, y=int, z=int),
        NamedTuple("Point", [("x", int), ("y", int)]),
        Enum("Point", "x y"),
    ],
)
def test_a_class_that_no_longer_fits_is_refused(later):
    assert refusal(stored, Point(1), Point, later).code == "value.unrebuildable"


def test_a_renumbered_or_missing_enum_member_is_never_replaced():
    before = IntEnum("Level", "LOW HIGH")

    class Level(IntEnum):
        OTHER = 9

        @classmethod
        def _missing_(cls, _):
            return cls.OTHER

    for later in IntEnum("Level", "HIGH LOW"), Level:
        assert refusal(stored, before.HIGH, before, later).code == "value.unrebuildable"


def test_a_reader_with_no_annotations_gets_plain_data():
    value = [Span(Point(1)), Colour.RED, Model(n=1, other=2)]
    assert decode_plain(encode(value, Span | Colour | Model)) == [
        ({"x": 1, "y": 0}, 1),
        "red",
        {"n": 2, "when": None, "other": 2},
    ]


def test_a_reader_with_no_annotations_loses_no_key_or_member():
    keys = [Point(1), Point(2), (Point(1),), Access.READ, 1, Corner.ORIGIN]
    tree = encode([set(keys), dict.fromkeys(keys)], Access | Corner)
    assert [len(part) for part in decode_plain(tree)] == [6, 6]

"""The value codec: what it takes comes back exactly, and what it reads is a value or a refusal."""

import json
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from datetime import time, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag, IntEnum, auto
from hashlib import sha256
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Literal, NamedTuple, TypedDict
from zoneinfo import ZoneInfo

import attrs
import pydantic
import rfc8785
from hypothesis import example, given
from hypothesis import strategies as st

import affidavit as af
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.values.codec import decode, decode_plain, encode, read, readable, write
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.difference import changes
from affidavit.contracts.values.jsontext import canonical, digest, dumps, loads
from affidavit.contracts.values.stored.class_index import own_type
from affidavit.contracts.values.typecheck import mismatch


class Level(IntEnum):
    LOW = 1


class Suit(Enum):
    HEARTS = "1"
    SPADES = (1, 2.0)


class Access(Flag):
    READ = auto()
    WRITE = auto()


class Span(NamedTuple):
    start: Any
    end: Any = 0


@dataclass(frozen=True)
class Card:
    suit: Any
    rank: Any = 0


@attrs.define
class Box:
    item: Any


class Model(pydantic.BaseModel, extra="allow"):
    given: Any
    spare: Any = None


TYPED = Level | Suit | Access | Span | Card | Box | Model
KEY = "sk-" + "aB3dE5" * 5

texts = st.text(st.characters(exclude_categories=()), max_size=4) | st.sampled_from(
    ["1", "$map", "$tuple", "a\udc80", "\U00010000", "\uffff", KEY]
)
offsets = st.integers(-86_399, 86_399).map(lambda seconds: timedelta(seconds=seconds))
zones = st.one_of(
    st.none(),
    st.builds(timezone, offsets),
    st.builds(timezone, offsets, texts),
    st.sampled_from(["UTC", "Europe/Paris", "Australia/Lord_Howe"]).map(ZoneInfo),
)
paths = st.builds(
    lambda kind, parts: kind(*parts),
    st.sampled_from([Path, PurePosixPath, PureWindowsPath]),
    st.lists(st.text("/\\.:c?\udc80", max_size=5), max_size=3),
)
scalars = st.one_of(
    st.sampled_from([None, True, False, 0, 1, 1.0, 2**53, -(2**53) + 1, af.Secret("KEY")]),
    st.sampled_from([Level.LOW, *Suit, Access(0), Access.READ, Access.READ | Access.WRITE]),
    st.integers(),
    st.floats(),
    texts,
    st.binary(max_size=4),
    st.decimals().filter(lambda number: not number.is_snan()),
    st.uuids() | st.dates() | st.timedeltas(),
    st.times(timezones=zones) | st.datetimes(timezones=zones),
    paths,
)


def few(parts):
    return st.lists(parts, max_size=3)


keys = st.recursive(
    scalars,
    lambda inner: st.one_of(
        few(inner).map(tuple),
        few(inner).map(frozenset),
        st.builds(Span, inner, inner),
        st.builds(Card, inner, inner),
    ),
    max_leaves=3,
)
values = st.recursive(
    keys | st.binary(max_size=4).map(bytearray),
    lambda inner: st.one_of(
        few(inner),
        few(inner).map(tuple),
        few(keys).map(set),
        few(st.tuples(texts, inner)).map(dict),
        few(st.tuples(keys, inner)).map(dict),
        few(st.tuples(keys, inner)).map(OrderedDict),
        st.builds(Box, inner),
        st.builds(Model, given=inner) | st.builds(Model, given=st.none(), spare=inner, more=inner),
    ),
    max_leaves=6,
)

typed = st.sampled_from([Suit.SPADES, Span(1), {Card(1)}, {Span(1): 2}, Box(1), Model(given=1)])

WORDS = """$float $int $str $bytes $bytearray $decimal $uuid $date $time $datetime $timedelta $path
    $windowspath $tuple $set $frozenset $map $ordereddict $secret $withheld $enum $object
    $namedtuple class name value fields state unset extra private given at zone fold erased
    Level Suit Access Span Card Box Model LOW READ start suit item 1 1.0 [1] null 0x1 sNaN UTC
    2024-01-01T00:00:00 2024-01-01 01:00:00 __class__ __dict__ __pydantic_extra__"""
words = st.sampled_from([*WORDS.split(), KEY]) | st.text(max_size=3)
safe_integers = st.integers(-(2**53) + 1, 2**53 - 1)
trees = st.recursive(
    st.sampled_from([None, True, 0, 1, -1])
    | safe_integers
    | st.floats(allow_nan=False, allow_infinity=False)
    | words,
    lambda inner: few(inner) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)


def portrait(value, order=list):
    """All that `==` overlooks: types, signs, exponents, zones, and with `list`, key order."""

    def each(parts):
        return [portrait(part, order) for part in parts]

    match value:
        case dict():
            parts = order(map(repr, each(value.items())))
        case set() | frozenset():
            parts = sorted(map(repr, each(value)))
        case list() | tuple():
            parts = each(value)
        case Model():
            parts = each([vars(value), value.model_extra, value.model_fields_set])
        case Card() | Box():
            parts = each(getattr(value, name, ...) for name in ("suit", "rank", "item"))
        case _:
            parts = repr(value), getattr(value, "parts", None)
    return type(value).__name__, parts


def assert_alike_without_classes(plain, value):
    """A reader with no annotations loses no entry, and finds nothing in another's place."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        assert len(plain) == len(value)
    if isinstance(value, dict):
        assert_alike_without_classes(list(plain.values()), list(value.values()))
        for plain_key, key in zip(plain, value, strict=True):
            if not isinstance(plain_key, str):
                assert_alike_without_classes(plain_key, key)
    elif isinstance(value, list | tuple):
        for plain_item, item in zip(plain, value, strict=True):
            assert_alike_without_classes(plain_item, item)
    elif not isinstance(value, TYPED | set | frozenset):
        assert portrait(plain) == portrait(value)


def stored(value):
    """Its tree, or `None` for the few values that have none."""
    try:
        return loads(write(value, TYPED))
    except af.Refusal as refusal:
        assert "stored alike" in refusal.message or "as another path" in refusal.message
        return None


@given(values)
@example({Span("from", "to"): 0})
@example({"1": 0, Suit.SPADES: 1, '{"$tuple":[1,2]}': 2, (1, 2): 3})
@example(PureWindowsPath("//://"))
@example(PureWindowsPath("./c:a"))
@example(time(tzinfo=timezone(timedelta(0), KEY)))
@example(Model(given=0, more=Card(0)))
def test_a_value_comes_back_exactly_under_the_digest_of_its_canonical_form(value):
    if (tree := stored([value])) is None:
        return
    back = decode(tree, TYPED)
    assert portrait(back) == portrait([value])
    assert write(back, own_type(back)) == dumps(tree)
    assert digest(tree) == sha256(rfc8785.dumps(tree)).hexdigest()
    assert_alike_without_classes(decode_plain(tree), [value])
    json.dumps(readable(back), allow_nan=False, ensure_ascii=False).encode()

    masked, _ = Redactor().redact(dumps(tree))
    assert KEY.encode() not in masked
    read(masked, TYPED)


@given(values, st.data())
def test_digests_and_differences_tell_values_apart_by_all_but_key_order(one, data):
    turned = [type(one)(reversed(one.items()))] if isinstance(one, dict) else []
    other = data.draw(values) if data.draw(st.booleans()) else [one, *turned][-1]
    if (first := stored([one])) and (second := stored([other])):
        same = portrait(one, sorted) == portrait(other, sorted)
        assert (digest(first) == digest(second)) is same
        assert (not list(changes(first, second))) is same


@given(trees)
def test_canonical_json_agrees_with_another_implementation(tree):
    assert canonical(tree) == rfc8785.dumps(tree)


def places(tree):
    if isinstance(tree, dict | list):
        for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from places(tree[key])


@st.composite
def damaged(draw):
    """A sound tree, and a copy with parts replaced, renamed, removed or added."""
    sound = stored([draw(values), draw(typed)]) or [0]
    tree = loads(dumps(sound))
    for _ in range(draw(st.integers(1, 3))):
        found = list(places(tree)) or [(tree, None)]
        holder, key = found[draw(st.integers(0, len(found) - 1))]
        parts = [dumps(holder[key]) for holder, key in places(sound)]
        other = draw(trees) if draw(st.booleans()) else loads(draw(st.sampled_from(parts)))
        match draw(st.sampled_from(["replace", "rename", "remove", "add"])), holder:
            case "rename", dict():
                name = draw(words) if draw(st.booleans()) else canonical(other).decode()
                holder[name] = holder.pop(key)
            case "add", dict():
                holder[draw(words)] = other
            case "replace", _ if key is not None:
                holder[key] = other
            case "remove", _ if key is not None:
                del holder[key]
            case _:
                holder.append(other)
    return sound, tree


def assert_read_or_refused(tree, sound):
    for reader in (
        lambda: readable(decode_plain(tree)),
        lambda: readable(decode(tree)),
        lambda: list(changes(sound, tree)),
    ):
        try:
            reader()
        except af.Refusal as refusal:
            assert refusal.code in ("value.malformed", "value.unrebuildable")
    masked, _ = Redactor().redact(dumps(tree))
    try:
        value = decode(tree, TYPED)
    except af.Refusal as refusal:
        assert refusal.code in ("value.malformed", "value.unrebuildable")
        return
    read(masked, TYPED)
    readable(value)
    mismatch(value, list[TYPED])
    with suppress(af.Refusal):  # What was withheld can't be stored again.
        assert portrait(read(write(value, TYPED), TYPED)) == portrait(value)


@given(damaged())
def test_a_damaged_tree_is_read_or_refused(pair):
    sound, tree = pair
    assert_read_or_refused(tree, sound)


@given(trees)
@example([KEY, {"$object": {"class": "Model", "fields": {}, "extra": 1, "given": []}}])
@example([KEY, {"$object": {"class": "Model", "fields": {}, "given": [{}]}}])
def test_any_tree_is_read_or_refused(tree):
    assert_read_or_refused(tree, {"$tuple": []})


@given(few(trees), st.integers(0, 200), st.integers(0, 2), st.binary(max_size=2) | words)
def test_spliced_bytes_are_read_or_refused(tree, at, cut, junk):
    sound = dumps(tree)
    at %= len(sound)
    spliced = sound[:at] + (junk.encode() if isinstance(junk, str) else junk) + sound[at + cut :]
    with suppress(af.Refusal):
        read(spliced, TYPED)


class Row(TypedDict):
    name: str
    start: Decimal | None


@attrs.frozen
class Order:
    at: list[Span]
    item: Literal["1", 1] = 1


PLAIN_TYPES = [
    *(int, float, bool, str, Decimal, Level, Suit, Card, Model, Row, Order, Span),
    *(list[int | str], set[Any], tuple[int, ...], tuple[int, str], dict[str, Level | None]),
]


@given(trees, st.sampled_from(PLAIN_TYPES))
def test_plain_data_becomes_its_annotation_or_is_refused(tree, annotation):
    try:
        value = structure(tree, annotation)
    except af.Refusal as refusal:
        assert refusal.code == "value.malformed"
    else:
        assert mismatch(value, annotation) is None
        encode(value, annotation)

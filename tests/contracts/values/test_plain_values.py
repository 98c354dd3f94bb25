import copy
import decimal
import json
import math
import random
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
import rfc8785

from affidavit.contracts.limits import DEEPEST_NESTING
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import decode, decode_plain, encode, readable
from affidavit.contracts.values.difference import first_difference
from affidavit.contracts.values.jsontext import canonical, digest, dumps, loads
from affidavit.contracts.values.stored import encoder

PARIS = ZoneInfo("Europe/Paris")
SCALARS = [
    *(None, True, False, 0, 1, 2**53 - 1, 2**53, 2**53 + 1, -(2**64), 10**5000),
    *(0.0, -0.0, 1.0, 0.1, -1e-300, 1e22, 5e-324, math.nan, math.inf, -math.inf),
    *("", "1", "$int", "a\x00b", "\U0001f600", "\ud83d\ude00", "a\udc80b", b"", b"\x00\xff"),
    *map(Decimal, ["1", "1.0", "-0", "1E+30", "NaN", "-Infinity", "0." + "3" * 60]),
    *(UUID(int=7), date.min, timedelta.min, timedelta.max, timedelta(microseconds=-1)),
    *(time(1, 2), time(1, 2, fold=1), time(1, 2, tzinfo=PARIS), time(1, 2, 3, 4, tzinfo=UTC)),
    *(datetime.max, datetime(2024, 1, 1), datetime(2024, 1, 1, fold=1)),
    *(datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=fold) for fold in (0, 1)),
    datetime(2024, 3, 31, 2, 30, tzinfo=PARIS),
    datetime(2024, 1, 1, tzinfo=UTC),
    datetime(2024, 1, 1, tzinfo=ZoneInfo("UTC")),
    datetime(2024, 1, 1, tzinfo=timezone(-timedelta(hours=3, seconds=7))),
    datetime(2024, 1, 1, tzinfo=timezone(timedelta(0), "GMT")),
    *(Path("a/b"), Path("\udcff"), PurePosixPath("a/b"), PureWindowsPath("C:/a")),
]


class Suit(Enum):
    HEARTS = 1


class Pair(NamedTuple):
    left: object
    right: object


@dataclass(frozen=True)
class Card:
    suit: Suit
    pair: Pair


def any_key(rng, depth):
    if depth > 3 or rng.random() < 0.7:
        return rng.choice(SCALARS)
    return rng.choice([tuple, frozenset])(any_key(rng, depth + 1) for _ in range(rng.randrange(3)))


def any_value(rng, depth=0):
    size = range(rng.randrange(4))
    match rng.randrange(8) if depth < 4 else 0:
        case 0 | 1:
            return any_key(rng, depth)
        case 2:
            return bytearray(rng.randbytes(len(size)))
        case 3:
            return rng.choice([list, tuple])(any_value(rng, depth + 1) for _ in size)
        case 4:
            return {any_key(rng, depth) for _ in size}
        case 5:
            names = ["z", "a", "$map", "$tuple", "\u00e9"]
            return {rng.choice(names): any_value(rng, depth + 1) for _ in size}
    kind = rng.choice([dict, OrderedDict])
    return kind((any_key(rng, depth), any_value(rng, depth + 1)) for _ in size)


def portrait(value):
    """Everything that `==` overlooks: types, key order, signs, exponents, folds and zones."""
    if isinstance(value, dict):
        return type(value), [(portrait(key), portrait(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [portrait(item) for item in value]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(portrait(member)) for member in value)
    return type(value), hex(value) if type(value) is int else repr(value)


def levels(tree):
    if not isinstance(tree, dict | list):
        return 0
    return 1 + max(map(levels, tree.values() if isinstance(tree, dict) else tree), default=0)


def stored(value):
    return decode(loads(dumps(encode(value))))


def refusal(function, *arguments, **options):
    with pytest.raises(Refusal) as refused:
        function(*arguments, **options)
    return refused.value


def test_values_come_back_exactly():
    rng = random.Random(3)
    for value in [*SCALARS, *(any_value(rng) for _ in range(2000))]:
        assert portrait(stored(value)) == portrait(value)
        tree = encode(value)
        assert portrait(decode_plain(tree)) == portrait(value)
        assert canonical(tree) == rfc8785.dumps(tree)
        assert first_difference(tree, encode(stored(value))) is None
        json.dumps(readable(value), allow_nan=False, ensure_ascii=False).encode()


def test_values_that_differ_have_different_digests():
    values = [*SCALARS, [], (), set(), frozenset(), {}, OrderedDict(), {1: 0}, {"1": 0}]
    values += [bytearray(), {"$float": "1.0"}]
    assert len({digest(encode(value)) for value in values}) == len(values)


def test_the_stored_forms_do_not_change():
    value = [1.0, 2**64, "a\udc80", b"hi", (1,), {2, 10}, {1: 2}, {"$ref": 1}, Decimal("0.50")]
    value += [datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1), timedelta(1, 2, 3), Path("a")]
    assert encode(value) == [
        {"$float": "1.0"},
        {"$int": "0x10000000000000000"},
        {"$str": ["a", 0xDC80]},
        {"$bytes": "aGk="},
        {"$tuple": [1]},
        {"$set": [10, 2]},
        {"$map": {"1": 2}},
        {"$map": {'"$ref"': 1}},
        {"$decimal": "0.50"},
        {"$datetime": {"at": "2024-10-27T02:30:00", "zone": "Europe/Paris", "fold": 1}},
        {"$timedelta": [1, 2, 3]},
        {"$path": "a"},
    ]


def test_plain_json_stays_plain_and_nothing_mutable_is_shared():
    value = {"b": [1, 0.5, None, {"$a": True, "$b": "\u00e9"}], "a": {}}
    tree = encode(value)
    assert dumps(tree) == dumps(value)
    value["b"].clear()
    decode(tree)["b"].clear()
    assert len(tree["b"]) == 4


def test_key_order_is_stored_but_not_digested_for_any_keys():
    one, other = encode({2: "a", (1,): "b"}), encode({(1,): "b", 2: "a"})
    assert dumps(one) != dumps(other)
    assert digest(one) == digest(other)


def test_an_integer_wider_than_64_bits_is_stored_exactly():
    assert stored({"hash": 2**256 - 1}) == {"hash": 2**256 - 1}


def test_a_set_of_pairs_comes_back_as_a_set_of_tuples():
    assert stored({(1, 2), (3, 4)}) == {(1, 2), (3, 4)}


def test_nul_round_trips_and_is_escaped_in_the_stored_bytes():
    assert stored({"a\x00": "b\x00"}) == {"a\x00": "b\x00"}
    assert b"\x00" not in dumps(encode({"a\x00": "b\x00"}))


def test_the_hosts_decimal_context_changes_nothing():
    with decimal.localcontext(prec=2, capitals=0, traps=[]):
        assert encode(Decimal("1.2345E+30")) == {"$decimal": "1.2345E+30"}
        assert refusal(decode, {"$decimal": "junk"}).code == "value.malformed"


class Token(str):
    pass


class Elsewhere(tzinfo):
    def utcoffset(self, _):
        return timedelta(0)


@pytest.mark.parametrize(
    ("part", "named"),
    [
        (Token("hunter2"), "Token"),
        (defaultdict(lambda: 1, hunter2=2), "defaultdict"),
        (type("Tally", (Counter,), {})(["hunter2"]), "Tally"),
        (ValueError("hunter2"), "ValueError"),
        (iter(["hunter2"]), "list_iterator"),
        (Card, "type"),
        (datetime(2024, 1, 1, tzinfo=Elsewhere()), "Elsewhere"),
        (time(tzinfo=timezone(timedelta(microseconds=1))), "fraction"),
        ({float("nan"): 1, float("nan"): 2}, "float keys"),
    ],
)
def test_a_refusal_gives_the_path_and_type_but_never_the_value(part, named):
    refused = refusal(encode, {"items": [0, 1, {"when": part}]})
    assert refused.code == "value.unsupported"
    assert refused.message.startswith("$.items[2].when ")
    assert named in refused.message
    assert "hunter2" not in refused.message


def test_a_path_starts_where_the_caller_says_and_escapes_odd_keys():
    refused = refusal(encode, {"a\x1b": {7: {Token("x")}}}, path="order")
    assert refused.message.startswith("order['a\\x1b'][7][<member>] ")


@pytest.mark.parametrize(
    "wrap", [lambda v: [v], lambda v: (v,), lambda v: {1: v}, lambda v: Pair(v, 0)]
)
def test_whatever_depth_is_accepted_can_be_written_inside_another_object(wrap):
    value, tree = time(tzinfo=timezone(timedelta(0), "\ud800")), None
    with pytest.raises(Refusal, match=f"{DEEPEST_NESTING} levels"):
        for _ in range(DEEPEST_NESTING):
            tree = encode(value := wrap(value), Pair)
    assert first_difference(tree, loads(dumps([[[[[tree]]]]]))[0][0][0][0][0]) is None
    assert wrap(decode(loads(canonical(tree)), Pair)) == value
    assert DEEPEST_NESTING - 3 <= levels(tree) <= DEEPEST_NESTING
    assert readable(value)


def test_a_cycle_is_refused_in_a_short_message():
    cycle = {}
    cycle["a"] = cycle["b"] = [cycle, cycle]
    message = refusal(encode, cycle).message
    assert "inside itself" in message
    assert len(message) < 300
    assert readable(cycle) == {"a": ["...", "..."], "b": ["...", "..."]}


def test_shared_references_cannot_blow_up(monkeypatch):
    monkeypatch.setattr(encoder, "MAX_ITEMS", 1000)
    value = []
    for _ in range(60):
        value = [value, value]
    assert "1,000 items" in refusal(encode, value).message


@pytest.mark.parametrize(
    "tree",
    [
        *({"$nope": 1}, {"$int": 1}, {"$int": "1_0"}, {"$float": " 1.0"}, {"$bytes": "a!Gk="}),
        *({"$tuple": "ab"}, {"$set": [1, 1]}, {"$set": [[]]}, {"$map": {"{": 1}}, {"$map": []}),
        *({"$map": {"1": 1, "true": 2}}, {"$date": "20240101"}, {"$timedelta": [1]}),
        *({"$datetime": "2024-01-01"}, {"$time": {"at": "01:00:00", "zone": "../x"}}),
        *({"$object": {"class": "Card"}}, {"$enum": {"class": "Suit"}}, {"$str": [-1]}),
        *({"$uuid": None}, {"$path": ["a", None]}, math.nan, (1,), {1: 2}, b""),
    ],
    ids=repr,
)
def test_a_damaged_tree_is_refused_with_its_path(tree):
    for refused in refusal(decode, {"a": [tree]}, Card), refusal(decode_plain, {"a": [tree]}):
        assert refused.code == "value.malformed"
        assert "$.a[0]" in refused.message


def test_a_time_zone_that_is_not_installed_is_not_replaced():
    tree = {"$datetime": {"at": "2024-01-01T00:00:00", "zone": "Mars/Olympus"}}
    assert refusal(decode, tree).code == "value.unrebuildable"


def places(tree):
    if isinstance(tree, dict | list):
        for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from places(tree[key])


def test_random_damage_raises_nothing_but_a_refusal():
    rng = random.Random(4)
    junk = [None, True, -1, 10**30, 0.5, "", "x", "Card", "Pair", "Suit", [], [[]], {}, {"$set": 1}]
    names = ["$object", "$namedtuple", "$enum", "$map", "$set", "$time", "state", "unset", "extra"]
    codes = Counter()
    for _ in range(3000):
        card = Card(Suit.HEARTS, Pair(any_key(rng, 2), 1))
        sound = encode([any_value(rng, 2), card, {card}, {card: 1}], Card)
        tree = copy.deepcopy(sound)
        holder, key = rng.choice(list(places(tree)))
        if isinstance(holder, dict) and rng.random() < 0.4:
            holder[rng.choice(names)] = holder.pop(key)
        else:
            holder[key] = rng.choice(junk)
        for read, other in (decode, [Card]), (decode_plain, []), (first_difference, [sound]):
            try:
                read(tree, *other)
            except Refusal as refused:
                codes[refused.code] += 1
    assert set(codes) == {"value.malformed", "value.unrebuildable"}


def test_readable_gives_plain_json():
    value = {
        "card": Card(Suit.HEARTS, Pair(b"hi", {10, 2})),
        "usd": Decimal("1E-7"),
        "at": datetime(2024, 1, 1, tzinfo=UTC),
        "rest": (math.inf, 2**80, Path("a"), timedelta(seconds=-90.5), timedelta(0), object()),
        1: "number",
        "1": "text",
    }
    assert readable(value) == {
        "card": {"suit": 1, "pair": ["aGk=", [2, 10]]},
        "usd": "0.0000001",
        "at": "2024-01-01T00:00:00+00:00",
        "rest": ["inf", 2**80, "a", "-PT90.5S", "PT0S", "<object>"],
        "1": "number",
        "1'": "text",
    }

import hashlib
import json
import math
import random
import struct

import pytest
import rfc8785

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import canonical, digest, dumps, loads

ALPHABET = 'ab$1 \x00\x1f\x7f"\\/\n\u00e9\u2028\ufb33\uffff\U00010000\U0001f600'


def any_double(rng):
    while not math.isfinite(number := struct.unpack("d", rng.randbytes(8))[0]):
        pass
    return number


def any_json(rng, depth=0):
    def text():
        return "".join(rng.choices(rng.choice([ALPHABET, "abAB1"]), k=rng.randrange(4)))

    match rng.randrange(7 if depth < 4 else 5):
        case 0:
            return rng.choice([None, True, False, 0.0, -0.0])
        case 1:
            return rng.randint(-(2**53) + 1, 2**53 - 1) >> rng.randrange(53)
        case 2:
            return round(rng.uniform(-9, 9), rng.randrange(4)) * 10.0 ** rng.randint(-9, 23)
        case 3 | 4:
            return text()
        case 5:
            return [any_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    return {text(): any_json(rng, depth + 1) for _ in range(rng.randrange(5))}


@pytest.mark.parametrize("name", ["arrays", "french", "structures", "unicode", "values", "weird"])
def test_canonical_form_matches_the_published_vectors(public_data, name):
    folder = public_data / "canonical-json"
    given = loads((folder / f"{name}.input.json").read_bytes())
    assert canonical(given) == (folder / f"{name}.output.json").read_bytes()


def test_canonical_form_agrees_with_another_implementation():
    rng = random.Random(1)
    for _ in range(5000):
        tree = any_json(rng)
        assert canonical(tree) == rfc8785.dumps(tree)


def test_doubles_are_spelled_as_ecmascript_spells_them():
    rng = random.Random(2)
    powers = [10.0**exponent for exponent in range(-25, 25)]
    edges = [math.nextafter(power, to) for power in powers for to in (0, power, math.inf)]
    for number in [*edges, 5e-324, *(any_double(rng) for _ in range(10_000))]:
        assert canonical([number, -number]) == rfc8785.dumps([number, -number])
        assert loads(dumps(number)) == number


def test_an_integer_past_the_safe_range_is_canonical_as_a_double():
    assert (
        canonical([2**53, 10**21, -(2**68)]) == b"[9007199254740992,1e+21,-295147905179352830000]"
    )


@pytest.mark.parametrize(
    "tree", [math.nan, [math.inf], {1: 2}, "\ud800", {"\ud800": 1}, b"", {1}, [10**400]]
)
def test_what_is_not_json_has_no_canonical_form(tree):
    with pytest.raises(Refusal) as refused:
        canonical(tree)
    assert refused.value.code == "value.unsupported"


def test_stored_bytes_keep_key_order_and_the_digest_ignores_it():
    assert dumps({"b": 1, "a": [2]}) == b'{"b":1,"a":[2]}'
    assert digest({"b": 1, "a": (2,)}) == hashlib.sha256(b'{"a":[2],"b":1}').hexdigest()
    assert json.loads(dumps("\x00")) == "\x00"


@pytest.mark.parametrize("text", [b"", b"{", b"NaN", b"1e999", b'"\xff"', "\ud800", b"[" * 5000])
def test_text_that_is_not_json_is_refused(text):
    with pytest.raises(Refusal) as refused:
        loads(text)
    assert refused.value.code == "value.malformed"

from dataclasses import dataclass

import pytest

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import decode, decode_plain, encode, readable
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.values.placeholders import Secret, Withheld, withheld_bytes
from affidavit.contracts.values.typecheck import assignable, mismatch

KEY = Secret("KEY")


@dataclass(frozen=True)
class Login:
    user: str
    password: str


@pytest.mark.parametrize("annotation", [str, int, Secret, Login])
def test_a_secret_is_stored_by_name_under_any_annotation(annotation):
    assert encode(KEY, annotation) == {"$secret": "KEY"} == readable(KEY)
    assert decode({"$secret": "KEY"}, annotation) == KEY == decode_plain({"$secret": "KEY"})


def test_reveal_reaches_a_secret_at_any_depth():
    def value(secret):
        return [Login("ann", secret), {secret: (secret, {secret})}]

    annotation = list[Login | dict]
    assert decode(encode(value(KEY), annotation), annotation, reveal=str.lower) == value("key")


def test_data_that_looks_like_a_secret_is_not_revealed():
    forged = {"$secret": "KEY"}
    assert decode(encode(forged), reveal=str.lower) == forged


def test_what_reveal_raises_reaches_the_caller():
    with pytest.raises(KeyError):
        decode(encode([KEY]), reveal={}.__getitem__)


def test_a_secret_fits_where_text_is_wanted_and_nowhere_else():
    assert mismatch({"a": Login("ann", KEY)}, dict[str, Login]) is None
    assert mismatch(KEY, str | None) is None
    assert mismatch(KEY, int) == "$: expected int, got Secret"
    assert assignable(Secret, str)
    assert not assignable(str, Secret)


def test_a_secret_shows_its_name_but_cannot_be_formatted_into_text():
    assert str(KEY) == repr(KEY) == "Secret('KEY')"
    with pytest.raises(TypeError, match="Pass it to the tool"):
        f"Bearer {KEY}"


@pytest.mark.parametrize("name", ["", "a\nb", None, b"KEY"])
def test_a_secrets_name_is_one_line_of_text(name):
    with pytest.raises(Refusal, match="can't name a secret"):
        Secret(name)


@pytest.mark.parametrize("reason", ["erased", "flow", "secret"])
def test_a_withheld_value_can_be_read_but_not_stored(reason):
    tree = loads(withheld_bytes(reason))
    assert decode(tree, Login) == decode_plain(tree) == Withheld(reason)
    assert readable(Withheld(reason)) == {"$withheld": reason}
    with pytest.raises(Refusal, match=rf"\$\[0\] can't be stored.*\({reason}\)"):
        encode([Withheld(reason)], list[Withheld])


@pytest.mark.parametrize("tree", [{"$secret": 1}, {"$secret": ""}, {"$withheld": "why"}])
def test_a_damaged_placeholder_is_refused(tree):
    with pytest.raises(Refusal) as caught:
        decode(tree)
    assert caught.value.code == "value.malformed"

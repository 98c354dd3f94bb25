"""Redaction takes linear time, even for a text that keeps starting what could be a secret."""

import timeit
from functools import partial

from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.values.jsontext import dumps
from limits import Figure

UNITS = (
    *("eyJ-", "eyJaaaaaaaa.", "hf_", "SG.", "glpat-", "Bearer ", "Basic aaaa", "\\"),
    *("Authorization=", "api-key:", "?key=", "&key=1&", "host=a ", "password=", ";pwd={"),
    *("password='", "host=a password=b ", "a=b;pwd=c;", "://a:"),
    *("%3Fkey%3D", "%3A%2F%2Fa%3A", "%253Fkey%253D1%2526"),
)
KEY = "sk-proj-" + "Ab1" * 16
"""With it, the text gets past the quick test that clears most payloads."""


def _redact(redactor, text):
    if not redactor.redact(dumps(text))[1]:
        raise AssertionError("The key was not masked.")
    redactor.defaults.unfinished_at(text)


def _seconds_a_character(unit, length):
    text = f"{KEY} {unit * (length // len(unit))} é\n"
    return min(timeit.repeat(partial(_redact, Redactor(), text), number=1, repeat=3)) / length


def near_misses(share, *_):
    length = round(200_000 * share)
    growth, unit = max(
        (_seconds_a_character(unit, length) / _seconds_a_character(unit, length // 10), unit)
        for unit in UNITS
    )
    yield Figure(f"A character of {length:,}, to one of a tenth: {unit!r}", growth, "x", 2)

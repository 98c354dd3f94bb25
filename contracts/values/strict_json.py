"""Reading JSON that comes from outside: typed by a person, or saved in a file.

`json` alone takes the last of a repeated key, reads 1e999 as infinity, and has no limit on depth.
Here each is refused with its path. Stored JSON is our own, and `jsontext` reads it faster.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from affidavit.contracts.limits import DEEPEST_NESTING
from affidavit.contracts.values.locations import Fault, segment

LONGEST_NUMBER = 3000
"""In digits. Python can still print a number of that length."""
TOO_DEEP = f"This is nested too deeply. It can have {DEEPEST_NESTING} levels."
TOO_LONG = f"A number has more than {LONGEST_NUMBER:,} digits. Put it in quotes."

_INTEGER_BOUND = 10**LONGEST_NUMBER


class Unreadable(Fault, ValueError):
    """What `json` would accept and we don't. Like `json`'s own error, it is a `ValueError`."""

    def __str__(self) -> str:
        return self.reason.removesuffix(".")


def parse_json(text: str | bytes, fraction: Callable[[str], object] = float) -> Any:
    """One value, with no NaN or infinity. `fraction` reads each number that isn't whole."""
    try:
        return checked(json.loads(text, parse_constant=_not_a_number, **_hooks(fraction)))
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None


def parse_json_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends.

    This is for what programs write. Python's own `json` writes NaN, so that is let through.
    """
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None
    return checked(value), end


def checked(value: Any, depth: int = 0) -> Any:
    """`value`, unless it is too deep, or has a number that is too long or a hook's refusal.

    A parser's hook doesn't know its path, so it returns its refusal, and this raises it.
    """
    if isinstance(value, Unreadable):
        raise value
    if type(value) is int and abs(value) >= _INTEGER_BOUND:
        raise Unreadable(TOO_LONG)
    if isinstance(value, dict | list):
        if depth == DEEPEST_NESTING:
            raise Unreadable(TOO_DEEP)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            try:
                checked(item, depth + 1)
            except Unreadable as fault:
                raise fault.under(segment(key)) from None
    return value


def read_fraction(read: Callable[[str], object], text: str) -> object:
    """The `parse_float` hook, for `tomllib` too, where `inf` may be written."""
    if len(text) > LONGEST_NUMBER:
        return Unreadable(TOO_LONG)
    if text.endswith("inf") or not math.isinf(float(text)):
        with suppress(ArithmeticError):
            return read(text)
    return Unreadable(f"The number {text:.40} is out of range. Put it in quotes.")


def _hooks(fraction: Callable[[str], object]) -> dict[str, Any]:
    parse_float = partial(read_fraction, fraction)
    return {"object_pairs_hook": _object, "parse_int": _integer, "parse_float": parse_float}


def _object(pairs: list[tuple[str, Any]]) -> object:
    """With a repeated key, a rule could see another value than the tool or the author did."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            return Unreadable(f"The key {key!r:.80} appears twice. Keep one.")
        found[key] = value
    return found


def _integer(text: str) -> object:
    return Unreadable(TOO_LONG) if len(text) > LONGEST_NUMBER else int(text)


def _not_a_number(word: str) -> Unreadable:
    return Unreadable(f"{word} is not a JSON number. Give a finite one.")


_DECODER = json.JSONDecoder(**_hooks(float))

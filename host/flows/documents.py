"""The JSON and TOML files that a person names: manifests, inputs, policies and observed work.

All are read within `max_import_bytes`, and what a parser alone would let through, or would choke
on, is refused with its place.
"""

import json
import math
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from affidavit.contracts.limits import DEEPEST_NESTING, Limits, how_to_raise
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.locations import Fault, segment

LONGEST_NUMBER = 3000
"""In characters. Even in hexadecimal, Python can still print a number of that length."""

_CHUNK_BYTES = 1 << 20
_TOO_DEEP = f"This is nested too deeply. A file can have {DEEPEST_NESTING} levels."
_TOO_LONG = f"A number has more than {LONGEST_NUMBER:,} digits. Put it in quotes."
_NOT_SPACE = re.compile(r"\S")
_TOML_STRING = r""""(?:[^"\\\n]++|\\.)*+"?|'[^'\n]*+'?"""
_TOML_TOKEN = re.compile(
    rf"(?P<deep>(?:\.[ \t]*+(?:[\w-]++|{_TOML_STRING})[ \t]*+){{{DEEPEST_NESTING}}})"
    rf"|(?P<long>\w{{{LONGEST_NUMBER + 1}}})|\w++|#[^\n]*+"
    r'|"""(?:[^"\\]++|\\.|""?(?!"))*+"{0,5}'
    r"|\'\'\'(?:[^']++|''?(?!'))*+'{0,5}"
    rf"|{_TOML_STRING}",
    re.DOTALL,
)


def read_file(file: str | os.PathLike[str], limits: Limits, code: str) -> bytes:
    """A regular file that is too large is refused unread. A pipe is read up to the limit."""
    name, most = os.fspath(file), limits.max_import_bytes
    chunks = []
    try:
        with open(os.path.expanduser(name), "rb") as stream:
            size, read = os.fstat(stream.fileno()).st_size, 0
            while max(size, read) <= most and (chunk := stream.read(_CHUNK_BYTES)):
                chunks.append(chunk)
                read += len(chunk)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise Refusal(code, f"Can't read {name or 'a file with no name'}: {cause}.") from None
    if max(size, read) > most:
        chunks.clear()  # The refusal's traceback would keep them.
        advice = how_to_raise("max_import_bytes")
        raise Refusal("file.limit", f"{name} is larger than the limit of {most:,} bytes. {advice}")
    return b"".join(chunks)


def read_table(
    file: str | os.PathLike[str],
    limits: Limits,
    code: str,
    *,
    example: str,
    called: str | None = None,
    fraction: Callable[[str], object] = float,
) -> dict[str, Any]:
    """The one object in a file: TOML if its name ends in .toml, and otherwise JSON."""
    name, data = called or os.fspath(file), read_file(file, limits, code)
    with _parsing(name, code):
        if name.lower().endswith(".toml"):
            table = _toml(data.decode("utf-8-sig"), fraction)
        else:
            table = json.loads(data, parse_constant=_no_constant, **_hooks(fraction))
        _check(table)
    if not isinstance(table, dict):
        raise Refusal(code, f"{name} must hold one object, such as {example}.")
    return table


def json_lines(name: str, data: bytes, code: str) -> Iterator[tuple[str, Any]]:
    """Each JSON value with its place. A JSON file is JSON Lines with one long line.

    Programs write these, and Python's own `json` writes NaN, so that is let through.
    """
    with _parsing(name, code):
        text = data.decode("utf-8-sig")
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start, place = found.start(), f"{name}, line {line}"
        with _parsing(place, code):
            value, end = _DECODER.raw_decode(text, start)
            _check(value)
        yield place, value


def unquoted(value: object) -> Any:
    """The object or list that a text spells in JSON, read as a file's is. All else stays."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError, Fault):
            _check(spelled := _DECODER.decode(value))
            return spelled
    return value


@contextmanager
def _parsing(place: str, code: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        message = f"{place}, line {line}: This is not UTF-8 text. Save it as UTF-8, uncompressed."
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        cut = "" if error.doc[error.pos :].strip() else " The file seems to be cut short."
        message = f"{place}: This is not valid JSON: {cause}.{cut}"
    except tomllib.TOMLDecodeError as error:
        message = f"{place}: This is not valid TOML: {error}."
    except RecursionError:
        message = f"{place}: {_TOO_DEEP}"
    except Fault as fault:
        path = fault.path("").removeprefix(".")
        message = f"{place}, {path}: {fault.reason}" if path else f"{place}: {fault.reason}"
    else:
        return
    raise Refusal(code, message)


def _toml(text: str, fraction: Callable[[str], object]) -> Any:
    # tomllib takes quadratic memory for a dotted key, and a hundred bytes for each digit.
    for token in _TOML_TOKEN.finditer(text):
        if token.lastgroup:
            line = text.count("\n", 0, token.start()) + 1
            cause = _TOO_DEEP if token.lastgroup == "deep" else _TOO_LONG
            raise Fault(cause).under(f"line {line}")
    return tomllib.loads(text, parse_float=partial(_fraction, fraction))


def _check(value: object, depth: int = 0) -> None:
    """Raise the first fault that a hook left in a value's place, since no hook knows its path."""
    if isinstance(value, Fault):
        raise value
    if isinstance(value, dict | list):
        if depth == DEEPEST_NESTING:
            raise Fault(_TOO_DEEP)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            try:
                _check(item, depth + 1)
            except Fault as fault:
                raise fault.under(segment(key)) from None


def _hooks(fraction: Callable[[str], object]) -> dict[str, Any]:
    read_fraction = partial(_fraction, fraction)
    return {"object_pairs_hook": _object, "parse_int": _whole, "parse_float": read_fraction}


def _object(pairs: list[tuple[str, Any]]) -> object:
    """With a repeated key, a rule could see another value than the tool or the author did."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            return Fault(f"The key {key!r:.80} appears twice. Keep one.")
        found[key] = value
    return found


def _whole(text: str) -> object:
    return Fault(_TOO_LONG) if len(text) > LONGEST_NUMBER else int(text)


def _fraction(read: Callable[[str], object], text: str) -> object:
    if len(text) > LONGEST_NUMBER:
        return Fault(_TOO_LONG)
    if text.endswith("inf") or not math.isinf(float(text)):
        with suppress(ArithmeticError):
            return read(text)
    return Fault(f"The number {text:.40} is out of range. Put it in quotes.")


def _no_constant(word: str) -> Fault:
    return Fault(f"{word} is not a JSON number. Give a finite one.")


_DECODER = json.JSONDecoder(**_hooks(float))

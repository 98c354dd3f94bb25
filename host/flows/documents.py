"""The JSON and TOML files that a person names: manifests, inputs, policies and observed work.

All are read within `max_import_bytes`. A refusal names the file, the line or key, and the cause.
"""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from affidavit.contracts.limits import DEEPEST_NESTING, Limits, how_to_raise
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.strict_json import (
    TOO_DEEP,
    TOO_LONG,
    Unreadable,
    checked,
    parse_json,
    parse_json_at,
    read_fraction,
)

_CHUNK_BYTES = 1 << 20
_NOT_SPACE = re.compile(r"\S")
_TOML_POSITION = re.compile(r"\(at line (\d+), column (\d+)\)$")
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]++|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_TOML_EXCESS = re.compile(
    rf"(?P<deep>(?:^[ \t]*+\[*+|[{{,])(?:{_KEY_PART}\.){{{DEEPEST_NESTING + 1}}})"
    r"|(?P<long>[=\[,]\s*+[+-]?\d[\da-fA-Fxo_.+-]{100000})"
    # Strings and comments may hold anything. One that is left open is for `tomllib` to refuse.
    r'''|"""(?:[^"\\]++|\\[\s\S]|"(?!""))*+"*+|"(?:[^"\\\n]++|\\.)*+"?'''
    r"|'''(?:[^']++|'(?!''))*+'*+|'[^'\n]*+'?|#.*",
    re.MULTILINE,
)
"""A key with more dotted parts than `max_nesting` allows, or a number far too long. `tomllib` takes
gigabytes for 100 kB of such a key, and a hundred bytes for each digit, so without this search those
limits would give no quick refusal."""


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
            table = parse_json(data, fraction)
    if not isinstance(table, dict):
        raise Refusal(code, f"{name} must hold one object, such as {example}.")
    return table


def json_lines(name: str, data: bytes, code: str) -> Iterator[tuple[str, Any]]:
    """Each JSON value with its place. A JSON file is JSON Lines with one long line."""
    with _parsing(name, code):
        text = data.decode("utf-8-sig")
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start, place = found.start(), f"{name}, line {line}"
        with _parsing(place, code):
            value, end = parse_json_at(text, start)
        yield place, value


def unquoted(value: object) -> Any:
    """The object or list that a text spells in JSON, read as a file's is. All else stays."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        text = value.strip()
        with suppress(ValueError):
            spelled, end = parse_json_at(text, 0)
            return spelled if end == len(text) else value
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
        rest = error.doc[error.pos :]
        clue = _found(rest[0]) if rest.strip() else " The file seems to be cut short."
        message = f"{place}: This is not valid JSON: {cause}.{clue}"
    except Unreadable as fault:
        path = fault.path("").removeprefix(".")
        message = f"{place}, {path}: {fault.reason}" if path else f"{place}: {fault.reason}"
    else:
        return
    raise Refusal(code, message)


def _toml(text: str, fraction: Callable[[str], object]) -> Any:
    for found in _TOML_EXCESS.finditer(text):
        if found.lastgroup:
            line = text.count("\n", 0, found.start()) + 1
            raise Unreadable(TOO_DEEP if found["deep"] else TOO_LONG).under(f"line {line}")
    try:
        table = tomllib.loads(text, parse_float=partial(read_fraction, fraction))
    except tomllib.TOMLDecodeError as error:
        at, lines = _TOML_POSITION.search(str(error)), re.split("\r?\n", text)
        clue = _found(lines[int(at[1]) - 1][int(at[2]) - 1 :][:1]) if at else ""
        raise Unreadable(f"This is not valid TOML: {error}.{clue}") from None
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None
    except ValueError:  # From `int`, which takes 4,300 digits.
        raise Unreadable(TOO_LONG) from None
    return checked(table)


def _found(character: str) -> str:
    """A no-break space or a curly quote is hard to see, so the character is spelled out."""
    return f" The character there is {character!a}." if character.strip(" \n") else ""

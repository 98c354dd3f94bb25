"""Writing and reading large JSON a slice at a time, with the same result as in one go."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from affidavit.contracts.values.bulk import SLICE, is_large, joined, slices

_Dumps = Callable[[Any], bytes]
_Loads = Callable[[bytes], Any]

_TEXT = rb'"(?:[^"\\]++|\\.)*+"'
_NESTED = rb"(?!)"
for _ in range(8):
    _NESTED = rb'[\[{](?:[^"\[\]{}]++|%b|%b)*+[\]}]' % (_TEXT, _NESTED)
_ITEM = rb'(?:[^"\[\]{},]++|%b|%b)++(?=[,\]}])' % (_TEXT, _NESTED)
_ITEMS = re.compile(rb"%b(?:,%b)*+" % (_ITEM, _ITEM))
"""Whole items of a list or an object. This only finds where to cut: the parser checks them."""
_CHARACTERS = re.compile(rb'(?:[^"\\]++|\\u.{4}|\\[^u])++')
_FIRST_GROUP = 64


def written(tree: Any, dumps: _Dumps) -> Iterator[bytes]:
    if not is_large(tree) or type(tree) not in (str, list, dict):
        yield dumps(tree)
    elif type(tree) is str:
        yield b'"'
        yield from (dumps(piece)[1:-1] for piece in slices(tree))
        yield b'"'
    else:
        is_list = type(tree) is list
        items, separator = iter(tree if is_list else tree.items()), b""
        yield b"[" if is_list else b"{"
        while group := list(islice(items, _FIRST_GROUP)):
            yield separator
            yield from _members(group, type(tree), dumps)
            separator = b","
        yield b"]" if is_list else b"}"


def _members(group: list[Any], kind: type, dumps: _Dumps) -> Iterator[bytes]:
    if not is_large(part := kind(group)):
        yield dumps(part)[1:-1]
        return
    for index, item in enumerate(group):
        yield b"," if index else b""
        if kind is dict:
            yield dumps(item[0]) + b":"
        yield from written(item[1] if kind is dict else item, dumps)


def read(data: bytes, loads: _Loads) -> Any:
    """Raises `ValueError` or `IndexError` unless `data` is one compact text, list or object."""
    tree, end = _large(data, 0, loads)
    if end != len(data):
        raise ValueError("something follows the value")
    return tree


def _large(data: bytes, start: int, loads: _Loads) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends."""
    opening = data[start : start + 1]
    if opening == b'"':
        return _text(data, start + 1, loads)
    closing = b"]" if opening == b"[" else b"}"
    tree, end = loads(opening + closing), start
    while end == start or data[end : end + 1] == b",":
        if items := _ITEMS.match(data, end + 1, end + SLICE):
            more, end = loads(opening + items[0] + closing), items.end()
        elif opening == b"[":
            item, end = _large(data, end + 1, loads)
            more = [item]
        else:
            key, end = _large(data, end + 1, loads)
            if type(key) is not str or data[end : end + 1] != b":":
                raise ValueError("a member has no name")
            item, end = _large(data, end + 1, loads)
            more = {key: item}
        if not more:
            raise ValueError("an item is blank")
        (tree.extend if opening == b"[" else tree.update)(more)
    if data[end : end + 1] != closing:
        raise ValueError("a bracket is not closed")
    return tree, end + 1


def _text(data: bytes, at: int, loads: _Loads) -> tuple[str, int]:
    def pieces() -> Iterator[str]:
        nonlocal at
        while characters := _CHARACTERS.match(data, at, at + SLICE):
            end = characters.end()
            while data[end] & 0xC0 == 0x80 and end > characters.end() - 3:  # Inside a character.
                end -= 1
            if end <= at:
                break
            yield loads(b'"%b"' % data[at:end])
            at = end

    text = joined(pieces())
    if data[at : at + 1] != b'"':
        raise ValueError("a text is not closed")
    return text, at + 1

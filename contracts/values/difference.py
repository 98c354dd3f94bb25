"""Where two stored values first differ."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from affidavit.contracts.values.jsontext import Json, canonical, loads
from affidavit.contracts.values.locations import joined, segment
from affidavit.contracts.values.stored.decoding import decode_plain, tag_of
from affidavit.contracts.values.stored.instances import VALUE_SECTIONS

ABSENT = "<absent>"
"""Stands for the side that has nothing at the path."""

_NOTHING: Any = object()

_Found: TypeAlias = tuple[list[str], Json, Json]
_Parts: TypeAlias = dict[object, tuple[object, Json]]
"""Each part of a container by what identifies it, with its key as the user knows it."""


def first_difference(recorded: Json, replayed: Json) -> tuple[str, object, object] | None:
    """The path and both sides there, or `None` if the trees differ in key order at most."""
    if _alike(recorded, replayed):
        return None
    for tree in (recorded, replayed):
        decode_plain(tree)  # Refuses a damaged tree, so that the walk can trust its shape.
    trail, one, other = _descend(recorded, replayed)
    return joined("$", trail), _shown(one), _shown(other)


def _shown(tree: Json) -> object:
    return ABSENT if tree is _NOTHING else decode_plain(tree)


def _alike(one: Json, other: Json) -> bool:
    if type(one) is not type(other):
        return False
    if type(one) is dict:
        return one.keys() == other.keys() and all(map(_alike, one.values(), map(other.get, one)))
    if type(one) is list:
        return len(one) == len(other) and all(map(_alike, one, other))
    return bool(one == other)


def _descend(one: Json, other: Json) -> _Found:
    """Follows the first part that differs, for as long as both are the same kind of container."""
    trail = []
    while (kind := _kind(one)) is not None and kind == _kind(other):
        for key, left, right in _paired(_parts(one), _parts(other)):
            if not _alike(left, right):
                trail.append(segment(key))
                one, other = left, right
                break
        else:
            break
    return trail, one, other


def _kind(tree: Json) -> object:
    tag = tag_of(tree)
    if tag in ("$object", "$namedtuple"):
        return tag, tree[tag]["class"]
    if tag == "$map":
        return dict
    if tag is None:
        return type(tree) if type(tree) in (dict, list) else None
    return tag if tag in ("$tuple", "$ordereddict") else None


def _parts(tree: Json) -> _Parts:
    tag = tag_of(tree)
    body = tree if tag is None else tree[tag]
    if type(body) is list:
        return {index: (index, item) for index, item in enumerate(body)}
    if tag is None:
        return {canonical(key).decode(): (key, item) for key, item in body.items()}
    if tag in ("$map", "$ordereddict"):
        return {text: (decode_plain(loads(text)), item) for text, item in body.items()}
    return {
        (section, name): (name, item)
        for section in VALUE_SECTIONS
        for name, item in body.get(section, {}).items()
    }


def _paired(one: _Parts, other: _Parts) -> Iterator[tuple[object, Json, Json]]:
    for identity, (key, item) in one.items():
        yield key, item, other[identity][1] if identity in other else _NOTHING
    for identity, (key, item) in other.items():
        if identity not in one:
            yield key, _NOTHING, item

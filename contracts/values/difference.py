"""Where two stored values differ."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from attrs import frozen

from affidavit.contracts.values.jsontext import Json, canonical, loads
from affidavit.contracts.values.locations import joined, segment
from affidavit.contracts.values.stored import library
from affidavit.contracts.values.stored.decoder import decode_plain, tag_of
from affidavit.contracts.values.stored.instances import VALUE_SECTIONS

ABSENT = "<absent>"
"""Stands for the side that has nothing at the path."""

_NOTHING: Any = object()

_Found: TypeAlias = tuple[tuple[object, ...], Json, Json]
_Parts: TypeAlias = dict[object, tuple[object, Json]]
"""Each part of a container by what identifies it, with its key as the user knows it."""


@frozen
class Change:
    """One place at which two values differ, with what each has there."""

    trail: tuple[object, ...]
    """The keys and indexes that lead to it."""
    before: object
    after: object

    @property
    def path(self) -> str:
        return joined("$", [segment(key) for key in self.trail])


def changes(recorded: Json, replayed: Json) -> Iterator[Change]:
    """Each innermost place that differs, in the recorded order. Key order is no difference."""
    if _alike(recorded, replayed):
        return
    for tree in (recorded, replayed):
        decode_plain(tree)  # Refuses a damaged tree, so that the walk can trust its shape.
    pending: list[_Found] = [((), recorded, replayed)]
    while pending:
        trail, one, other = pending.pop()
        if inner := _differing_parts(one, other):
            pending += (((*trail, key), left, right) for key, left, right in reversed(inner))
        else:
            yield Change(trail, _shown(one), _shown(other))


def first_difference(recorded: Json, replayed: Json) -> tuple[str, object, object] | None:
    """The path and both sides there, or `None` if the trees differ in key order at most."""
    first = next(changes(recorded, replayed), None)
    return None if first is None else (first.path, first.before, first.after)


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


def _differing_parts(one: Json, other: Json) -> list[tuple[object, Json, Json]]:
    """Empty unless both are the same kind of container."""
    if tag_of(one) == tag_of(other) == library.TAG:
        left, right = one[library.TAG], other[library.TAG]
        is_same_kind = _alike(left | {"value": None}, right | {"value": None})
        return _differing_parts(left["value"], right["value"]) if is_same_kind else []
    if (kind := _kind(one)) is None or kind != _kind(other):
        return []
    return [part for part in _paired(_parts(one), _parts(other)) if not _alike(*part[1:])]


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

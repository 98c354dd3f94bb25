"""How an edited argument, once its classes have built it, is not what the person approved."""

from collections.abc import Iterator, Mapping
from typing import Any

from affidavit.contracts.phrases import exact, shortened
from affidavit.contracts.values import hints
from affidavit.contracts.values.display import readable
from affidavit.contracts.values.locations import segment

_SEQUENCES = (list, tuple)
_PLAIN = (str, int, float, bool, dict, *_SEQUENCES, set, frozenset)


def surprise(name: str, asked: Any, entered: Any, built: Any) -> str | None:
    """A value that the person neither entered nor was shown, or a type that was lost unseen."""
    old, given, sent = (dict(_leaves(name, readable(each))) for each in (asked, entered, built))
    renamed = {leaf for place, leaf in given.items() if place not in sent}  # As by an alias.
    known = set(map(str, renamed))
    for place, leaf in sent.items():
        if place in given:
            is_meant = leaf == given[place] or str(leaf) == str(given[place])
        else:
            is_meant = leaf in (None, old.get(place)) or str(leaf) in known or leaf in renamed
        if not is_meant:
            value = shortened(exact(leaf))
            return f"Its class would make {place} {value}. If that is meant, enter it so."
    return next(_lost_types(name, asked, entered, built), None)


def _leaves(place: str, tree: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict | list):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(place + segment(key), part)
    else:
        yield place, tree


def _lost_types(place: str, asked: Any, entered: Any, built: Any) -> Iterator[str]:
    old, given, new = map(_parts, (asked, entered, built))
    if type(asked) not in (*_PLAIN, type(built)) and asked is not None and built is not None:
        # Two classes with the same fields are spelled alike, so only an instance can choose.
        is_guessed = new and old.keys() == new.keys() and type(entered) is not type(built)
        if (type(built) in _PLAIN and not isinstance(asked, Mapping)) or is_guessed:
            was, now = (hints.describe(type(each)) for each in (asked, built))
            yield f"{place} is a {was}, and the edit would make it a {now}."
    for key in filter(old.__contains__, new):
        yield from _lost_types(place + segment(key), old[key], given.get(key), new[key])


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if hints.has_fields(type(value)):
        return {name: getattr(value, name, None) for name in hints.field_names(type(value))}
    return dict(enumerate(value)) if isinstance(value, _SEQUENCES) else {}

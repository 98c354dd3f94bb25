"""Rewriting the text in a stored tree, so that the tree can still be decoded."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable
from datetime import timezone
from typing import TypeAlias

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import Json, canonical, loads
from affidavit.contracts.values.locations import Fault
from affidavit.contracts.values.stored import library, scalars
from affidavit.contracts.values.stored.decoder import decode_plain, is_names, tag_of

Trail: TypeAlias = tuple[Hashable, ...]
"""The keys and indexes that lead to a text."""

_PATHS = ("$path", "$posixpath", "$windowspath")

# Providers interleave the items of these lists in a stream, and say in `index` which one goes on.
_INTERLEAVED = frozenset({"choices", "tool_calls", "candidates"})


class Rewriter(ABC):
    """Visits each text in a fixed order. What a subclass leaves alone comes back equal."""

    bytes_as = "utf-8"

    @abstractmethod
    def text(self, text: str, path: Trail) -> str: ...

    def key(self, tree: Json, number: int) -> Json:
        """A key or a set's member. A `number` above 1 asks for another result than before."""
        return tree

    def tree(self, tree: Json, path: Trail = ()) -> Json:
        kind = type(tree)
        if kind is str:
            return self.text(tree, path)
        if kind is list:
            if path and path[-1] in _INTERLEAVED:
                return [self.tree(item, (*path, _index(item, at))) for at, item in enumerate(tree)]
            return [self.tree(item, (*path, at)) for at, item in enumerate(tree)]
        if kind is not dict:
            return tree
        if tag := tag_of(tree):
            try:
                return self._tagged(tag, tree[tag], path)
            except (Fault, Refusal):
                pass  # Plain data that only looks like a tag.
        return self._entries(tree, self._distinct(tree), path)

    def _tagged(self, tag: str, body: Json, path: Trail) -> Json:
        if tag in scalars.BY_TAG:
            return self._scalar(scalars.BY_TAG[tag], body, path)
        match tag, body:
            case ("$tuple", list()) | ("$secret", str()):
                return {tag: self.tree(body, path)}
            case "$withheld", "erased" | "flow" | "secret":
                return {tag: body}
            case "$set" | "$frozenset", list():
                members = self._distinct(body)
                return {tag: body if members == body else sorted(members, key=canonical)}
            case "$map" | "$ordereddict", dict():
                keys = [canonical(key).decode() for key in self._distinct(map(loads, body))]
                return {tag: self._entries(body, keys, path)}
            case "$enum", {"class": str(), "value": value}:
                rewritten = self.tree(value, path)  # No member has the new value.
                return {tag: body} if rewritten == value else rewritten
            case "$object" | "$namedtuple", {"class": str(), "fields": dict()}:
                return {tag: {name: self._section(body, name, path) for name in body}}
            case library.TAG, {"class": str(label), "value": _} if label in library.BY_LABEL:
                return self._converted(library.BY_LABEL[label], body, path)
        raise Fault("it is not a stored form")

    def _converted(
        self, conversion: library.Conversion, body: dict[str, Json], path: Trail
    ) -> Json:
        """A class that can't hold a mask, such as an IP address, gives way to its plain value."""
        value = self.tree(body["value"], path)
        if value != body["value"]:
            try:
                conversion.rebuilt(decode_plain(value), body.get("details"))
            except Fault:
                return value
        return {library.TAG: body | {"value": value}}

    def _scalar(self, form: scalars.Form, body: Json, path: Trail) -> Json:
        value = scalars.read(form, body)
        if isinstance(value, bytes | bytearray):
            text = self.text(value.decode(self.bytes_as, "surrogateescape"), (*path, bytes))
            return {form.tag: form.write(text.encode(self.bytes_as, "surrogateescape"))}
        if type(body) is dict and "name" in body:  # A time whose offset has a name.
            zone = timezone(value.utcoffset(), self.text(value.tzname(), path))
            return {form.tag: form.write(value.replace(tzinfo=zone))}
        if form.tag not in ("$str", "$uuid", *_PATHS):
            return {form.tag: body}
        text = self.text(str(value), path)
        if text == str(value):
            return {form.tag: body}
        if form.tag in _PATHS or not scalars.is_unicode(text):
            return {form.tag: form.write(form.kind(text))}
        return text

    def _section(self, body: dict[str, Json], name: str, path: Trail) -> Json:
        """Names that the class declares stay, or it couldn't be rebuilt. Extras are data."""
        match name, body[name]:
            case "fields" | "state" | "private", dict(content):
                return self._entries(content, content, path)
            case "extra", dict(content):
                return self._entries(content, self._distinct(content), path)
            case "given", names if is_names(names) and type(extra := body.get("extra", {})) is dict:
                renamed = dict(zip(extra, self._distinct(extra), strict=True))
                return sorted(renamed.get(name, name) for name in names)
            case "class" | "unset", content:
                return content
        return self.tree(body[name], path)

    def _entries(self, tree: dict[str, Json], keys: Iterable[str], path: Trail) -> Json:
        pairs = zip(keys, tree.items(), strict=True)
        return {new: self.tree(item, (*path, old)) for new, (old, item) in pairs}

    def _distinct(self, keys: Iterable[Json]) -> list[Json]:
        """The keys rewritten, with no two alike. Their order doesn't decide which is numbered."""
        old = list(keys)
        new = [self.key(key, 1) for key in old]
        if new == old:
            return old
        taken = {canonical(key) for key, same in zip(old, new, strict=True) if key == same}
        numbers: Counter[bytes] = Counter()
        for at in sorted(range(len(old)), key=lambda at: canonical(old[at])):
            if new[at] != old[at]:
                plain = canonical(new[at])
                while (spelled := canonical(new[at])) in taken:
                    numbers[plain] += 1
                    new[at] = self.key(old[at], numbers[plain] + 1)
                taken.add(spelled)
        return new


def _index(item: Json, position: int) -> int:
    if tag_of(item) == "$object" and type(item["$object"]) is dict:
        item = item["$object"].get("fields")
    index = item.get("index") if type(item) is dict else None
    return index if type(index) is int else position

"""From a stored tree back to a value, with or without the classes that it was made of."""

from collections import OrderedDict
from collections.abc import Callable, Container
from enum import Enum, Flag
from math import isfinite
from typing import Any

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.hints import describe
from affidavit.contracts.values.jsontext import Json, canonical, loads
from affidavit.contracts.values.locations import KEY, MEMBER, Fault, Unfit, segment
from affidavit.contracts.values.placeholders import REASONS, Secret, Withheld
from affidavit.contracts.values.stored import instances, library, scalars
from affidavit.contracts.values.stored.class_index import classes_named
from affidavit.contracts.values.stored.instances import NAME_SECTIONS, VALUE_SECTIONS

_AS_THEY_ARE = frozenset({str, int, bool, type(None)})


def decode(tree: Json, annotation: Any = Any, *, reveal: Callable[[str], str] | None = None) -> Any:
    """A fresh copy of the value that `tree` stores. Its classes come from `annotation`.

    With `reveal`, each `Secret` becomes `reveal(name)`, and what that raises passes through.
    """
    return _run(_Decoder(annotation, reveal), tree)


def decode_plain(tree: Json) -> Any:
    """As `decode`, with objects as dicts, enums as their values and named tuples as tuples."""
    return _run(_PlainDecoder(Any), tree)


def tag_of(tree: Json) -> str | None:
    if type(tree) is dict and len(tree) == 1:
        (key,) = tree
        if type(key) is str and key.startswith("$"):
            return key
    return None


def _run(decoder: "_Decoder", tree: Json) -> Any:
    try:
        return decoder.value(tree)
    except Unfit as fault:
        message = f"The stored value can't be rebuilt at {fault.path()}: {fault.reason}."
        raise Refusal("value.unrebuildable", message) from None
    except Fault as fault:
        where, reason = fault.path(), fault.reason
    except RecursionError:
        where, reason = "$", "it is nested too deeply"
    raise Refusal(
        "value.malformed", f"The stored value is damaged at {where}: {reason}. Audit the store."
    )


class _Decoder:
    __slots__ = ("annotation", "reveal")

    def __init__(self, annotation: Any, reveal: Callable[[str], str] | None = None) -> None:
        self.annotation = annotation
        self.reveal = reveal

    def value(self, tree: Json) -> Any:
        kind = type(tree)
        if kind is dict:
            if len(tree) == 1 and (tag := tag_of(tree)):
                return self.tagged(tag, tree[tag])
            return self.named(tree)
        if kind is list:
            return self.items(tree)
        if kind in _AS_THEY_ARE or (kind is float and isfinite(tree)):
            return tree
        raise Fault(f"this {kind.__name__} is not JSON")

    def tagged(self, tag: str, body: Json) -> Any:
        if form := scalars.BY_TAG.get(tag):
            return scalars.read(form, body)
        match tag, body:
            case "$tuple", list():
                return tuple(self.items(body))
            case "$set", list():
                return self.members(body)
            case "$frozenset", list():
                return frozenset(self.members(body))
            case "$map", dict():
                return self.entries(body)
            case "$ordereddict", dict():
                return OrderedDict(self.entries(body))
            case "$secret", str() if body and body.isprintable():
                return Secret(body) if self.reveal is None else self.reveal(body)
            case "$withheld", _ if body in REASONS:
                return Withheld(body)
            case "$enum", {"class": str(cls), "name": str() | None as name, "value": value, **rest}:
                if not rest:
                    return self.member(cls, name, self.value(value))
            case "$object" | "$namedtuple", {"class": str(cls), "fields": dict()}:
                return self.instance(tag, cls, self.sections(body))
            case library.TAG, {"class": str(label), "value": value, **rest}:
                if label in library.BY_LABEL and rest.keys() <= {"details"}:
                    conversion = library.BY_LABEL[label]
                    return self.converted(conversion, self.value(value), rest.get("details"))
        raise Fault(f"{tag!r:.40} is not a known tag, or has the wrong content")

    def items(self, tree: list[Json]) -> list[Any]:
        items: list[Any] = []
        try:
            for item in tree:
                items.append(item if type(item) in _AS_THEY_ARE else self.value(item))
        except Fault as fault:
            fault.under(segment(len(items)))
            raise
        return items

    def named(self, tree: dict[str, Json]) -> dict[str, Any]:
        mapping = {}
        try:
            for key, item in tree.items():
                if type(key) is not str:
                    raise Fault("its key is not a string")
                mapping[key] = item if type(item) in _AS_THEY_ARE else self.value(item)
        except Fault as fault:
            fault.under(segment(key))
            raise
        return mapping

    def members(self, body: list[Json]) -> set[Any]:
        members: set[Any] = set()
        try:
            for tree in body:
                members.add(self.distinct(tree, members))
        except Fault as fault:
            fault.under(MEMBER)
            raise
        return members

    def entries(self, body: dict[str, Json]) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        for text, item in body.items():
            try:
                key = self.key(_parsed(text), mapping)
            except Fault as fault:
                fault.under(KEY)
                raise
            try:
                mapping[key] = self.value(item)
            except Fault as fault:
                fault.under(segment(key))
                raise
        return mapping

    def key(self, tree: Json, others: Container[Any]) -> Any:
        return self.distinct(tree, others)

    def distinct(self, tree: Json, others: Container[Any]) -> Any:
        """A key or a set member, which must not displace one of the `others`."""
        value = self.value(tree)
        if (clash := _clash(value, others)) is None:
            return value
        raise Unfit(clash) if _holds_class(tree) else Fault(clash)

    def sections(self, body: dict[str, Json]) -> dict[str, Any]:
        sections: dict[str, Any] = {}
        for section, content in body.items():
            if section in VALUE_SECTIONS and type(content) is dict:
                sections[section] = self.named(content)
            elif section in NAME_SECTIONS and is_names(content):
                sections[section] = content
            elif section != "class":
                raise Fault(f"an object's {section!r:.40} is unknown, or has the wrong content")
        return sections

    def member(self, class_name: str, name: str | None, value: Any) -> Any:
        cls = self.lookup(class_name)
        if not issubclass(cls, Enum):
            raise Unfit(f"{class_name} is no longer an enum")
        # Calling an enum could reach `_missing_`, and a value alone could have been renumbered.
        try:
            member = cls.__members__.get(name or "")
            if member is None and issubclass(cls, Flag):
                member = cls(value)
                member = member if member._name_ == name else None
            if member is not None and _same(member._value_, value):
                return member
        except Exception:  # Comparing values and combining flags may run users' code.
            pass
        raise Unfit(f"{class_name} no longer has the member {name!r:.60} with the stored value")

    def instance(self, tag: str, class_name: str, sections: dict[str, Any]) -> Any:
        cls = self.lookup(class_name)
        layout = instances.layout_of(cls)
        if layout is None or issubclass(cls, Enum) or layout.tag != tag:
            raise Unfit(f"{class_name} is no longer the kind of class that it was")
        return instances.put_together(layout, sections)

    def converted(self, conversion: library.Conversion, value: Any, details: Json) -> Any:
        return conversion.rebuilt(value, details)

    def lookup(self, name: str) -> Any:
        found = classes_named(name, self.annotation)
        if len(found) == 1:
            return found[0]
        raise Unfit(
            f"it is of type {name!r:.80}, and the annotation {describe(self.annotation)} reaches "
            f"{'several classes' if found else 'no class'} of that name. Annotate it with its class"
        )


class _PlainDecoder(_Decoder):
    dropped_a_class = False
    named_tuples = 0

    def member(self, class_name: str, name: str | None, value: Any) -> Any:
        self.dropped_a_class = True
        return value

    def instance(self, tag: str, class_name: str, sections: dict[str, Any]) -> Any:
        self.dropped_a_class = True
        if tag == "$namedtuple":
            self.named_tuples += 1
            return tuple(sections["fields"].values())
        return sections["fields"] | sections.get("extra", {})

    def converted(self, conversion: library.Conversion, value: Any, details: Json) -> Any:
        self.dropped_a_class = True
        return value

    def key(self, tree: Json, others: Container[Any]) -> Any:
        """A key's fields are stored sorted, so only its class knows a named tuple's order."""
        before = self.named_tuples
        value = self.distinct(tree, others)
        return value if self.named_tuples == before else _as_text(tree, others)

    def distinct(self, tree: Json, others: Container[Any]) -> Any:
        """What can't be a key without its class stands as its canonical text instead."""
        value = self.value(tree)
        if (clash := _clash(value, others)) is None:
            return value
        if not self.dropped_a_class:
            raise Fault(clash)
        return _as_text(tree, others)


def _as_text(tree: Json, others: Container[Any]) -> str:
    try:
        text = canonical(tree).decode()
    except Refusal:
        raise Fault("it is not JSON") from None
    while text in others:
        text += "'"
    return text


def _clash(value: Any, others: Container[Any]) -> str | None:
    try:
        hash(value)  # `in` alone would accept a set.
        return "it equals another" if value in others else None
    except Exception:  # `__hash__` and `__eq__` may be users' code.
        return "it can't be hashed"


def _parsed(text: str) -> Json:
    try:
        return loads(text)
    except Refusal:
        raise Fault("it is not JSON text") from None


def is_names(content: Json) -> bool:
    return type(content) is list and all(type(name) is str for name in content)


def _same(one: Any, other: Any) -> bool:
    return type(one) is type(other) and (one == other or (one != one and other != other))


def _holds_class(tree: Json) -> bool:
    tag = tag_of(tree)
    if tag in ("$tuple", "$frozenset"):
        return any(map(_holds_class, tree[tag]))
    return tag in ("$object", "$namedtuple", "$enum", library.TAG)

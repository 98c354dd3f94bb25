"""From a value to a JSON tree from which it can be rebuilt exactly."""

from collections import OrderedDict
from collections.abc import Iterable
from enum import Enum, auto
from math import inf, isfinite
from typing import Any

from affidavit.contracts.limits import DEEPEST_NESTING, MAX_ITEMS, Limits, how_to_raise
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.hints import describe
from affidavit.contracts.values.jsontext import MAX_SAFE_INTEGER, Json, canonical
from affidavit.contracts.values.locations import KEY, MEMBER, Fault, segment
from affidavit.contracts.values.placeholders import Secret, Withheld
from affidavit.contracts.values.stored import instances, library, scalars
from affidavit.contracts.values.stored.class_index import (
    classes_named,
    holds_messages,
    longer_name,
    reaches_all,
    whole_name,
)
from affidavit.contracts.values.stored.scalars import is_unicode

_SCALAR_DEPTH = 3  # The most that the tagged form of a scalar takes.
_BUILTINS = (dict, list, tuple, set, frozenset, *scalars.BY_TYPE)


class Forms(Enum):
    """Which stored forms `encode` may use."""

    ALL = auto()
    CLEAR = auto()
    """With the values of pydantic's secret types. Such a tree is handed on, and never stored."""
    BASIC = auto()
    """Only those that format 1 has. Ids leave out a default or a map's item that has no such form,
    and must be the same in every release."""


def encode(
    value: object,
    annotation: Any = Any,
    *,
    path: str = "$",
    limits: Limits | None = None,
    forms: Forms = Forms.ALL,
) -> Json:
    """A fresh tree for `value`. `annotation` must reach the class of each typed part.

    With `limits`, a value that is plainly too large is refused before it is copied. The exact
    size is known only once the tree is written.
    """
    try:
        return _Encoder(annotation, limits, MAX_ITEMS, forms).value(value, 0)
    except Fault as fault:
        code = "value.limit" if isinstance(fault, _PastLimit) else "value.unsupported"
        where, reason = fault.path(path), fault.reason
    except RecursionError:
        code = "value.limit"
        where, reason = path, "it is nested too deeply for the stack that is left. Flatten it"
    raise Refusal(code, f"{where} can't be stored: {reason}.")


class _PastLimit(Fault):
    pass


class _Encoder:
    """`depth` is always the number of JSON levels around the part in hand."""

    __slots__ = ("annotation", "bytes_left", "forms", "levels", "limits", "room", "secrets")

    def __init__(self, annotation: Any, limits: Limits | None, room: int, forms: Forms) -> None:
        self.annotation = annotation
        self.forms = forms
        self.secrets = 0
        self.limits = limits
        self.room = room
        self.levels = limits.max_nesting if limits else DEEPEST_NESTING
        self.bytes_left = limits.max_payload_bytes if limits else inf

    def value(self, value: Any, depth: int) -> Json:
        kind = type(value)
        if kind is dict:
            return self.mapping(value, depth)
        if kind is str:
            self.spend(len(value))
            if value.isascii() or is_unicode(value):
                return value
        elif kind is int:
            if -MAX_SAFE_INTEGER <= value <= MAX_SAFE_INTEGER:
                return value
        elif kind is list:
            return self.items(value, depth + 1)
        elif (
            value is None
            or kind is bool
            or (kind is float and isfinite(value) and not value.is_integer())
        ):
            return value
        return self.tagged(value, kind, depth)

    def tagged(self, value: Any, kind: Any, depth: int) -> Json:
        if form := scalars.BY_TYPE.get(kind):
            if kind is bytes or kind is bytearray:
                self.spend(len(value) * 4 // 3)
                return {form.tag: form.write(value)}
            body = form.write(value)
            self.spend(len(body) if type(body) is str else 0)
            return {form.tag: body}
        if kind is tuple:
            return {"$tuple": self.items(value, depth + 2)}
        if kind is set or kind is frozenset:
            return {f"${kind.__name__}": self.members(value, depth + 2)}
        if kind is OrderedDict and not vars(value):
            return {"$ordereddict": self.entries(value, depth + 2)}
        if isinstance(value, Secret):
            return {"$secret": value.name}
        if isinstance(value, Withheld):
            raise Fault(
                f"it only stands in for a value that is withheld ({value.reason}). "
                "Leave it out, or supply the value itself"
            )
        if isinstance(value, Enum):
            return self.member(value, depth)
        if layout := instances.layout_of(kind):
            return self.instance(value, layout, depth)
        if self.forms is not Forms.BASIC and (conversion := library.conversion_of(kind)):
            return self.converted(value, conversion, depth)
        raise _unsupported(kind)

    def converted(self, instance: object, conversion: library.Conversion, depth: int) -> Json:
        self.enter((instance,), depth + 2)
        value, details = conversion.take_apart(instance)
        if conversion.is_secret:
            self.secrets += 1
            value = value if self.forms is Forms.CLEAR else library.masked_secret(value)
        body = {"class": conversion.label, "value": self.value(value, depth + 2)}
        return {library.TAG: body if details is None else body | {"details": details}}

    def comparable(self, value: object, depth: int) -> Json:
        """A key or a set's member."""
        before = self.secrets
        tree = self.value(value, depth)
        if self.secrets > before:
            raise Fault("it holds a secret, whose value isn't kept to tell it by. Use a list")
        return tree

    def spend(self, size_bytes: int) -> None:
        self.bytes_left -= size_bytes
        if self.bytes_left < 0 and self.limits:
            raise _PastLimit(self.limits.past_payload())

    def enter(self, container: Any, depth: int) -> None:
        self.room -= len(container)
        if depth > self.levels - _SCALAR_DEPTH:
            lowered = (
                f". {how_to_raise('max_nesting')[:-1]}" if self.levels < DEEPEST_NESTING else ""
            )
            raise _PastLimit(
                f"this {type(container).__name__} is inside itself, or takes the value past "
                f"{self.levels} levels. Break the cycle, or flatten it{lowered}"
            )
        if self.room < 0:
            raise _PastLimit(
                f"this {type(container).__name__} takes the value past {MAX_ITEMS:,} items, "
                "counting a shared part each time. Split it, or store it as bytes"
            )

    def items(self, items: Iterable[Any], depth: int) -> list[Json]:
        self.enter(items, depth)
        tree: list[Json] = []
        try:
            for item in items:
                tree.append(
                    self.mapping(item, depth) if type(item) is dict else self.value(item, depth)
                )
        except Fault as fault:
            fault.under(segment(len(tree)))
            raise
        return tree

    def members(self, members: Iterable[Any], depth: int) -> list[Json]:
        self.enter(members, depth)
        try:
            return sorted([self.comparable(member, depth) for member in members], key=canonical)
        except Fault as fault:
            fault.under(MEMBER)
            raise

    def mapping(self, mapping: dict[Any, Any], depth: int) -> Json:
        for key in mapping:
            if type(key) is not str or not (key.isascii() or is_unicode(key)):
                return {"$map": self.entries(mapping, depth + 2)}
        if len(mapping) == 1 and key.startswith("$"):
            return {"$map": self.entries(mapping, depth + 2)}
        return self.named(mapping, depth + 1)

    def named(self, mapping: dict[str, Any], depth: int) -> dict[str, Json]:
        self.enter(mapping, depth)
        tree = dict(mapping)
        try:
            for key, item in tree.items():
                # Most values are short texts and numbers, for which a call would cost the most.
                kind = type(item)
                if kind is str and item.isascii():
                    self.bytes_left -= len(key) + len(item)
                elif kind is int and abs(item) <= MAX_SAFE_INTEGER:
                    self.bytes_left -= len(key)
                else:
                    self.spend(len(key))
                    tree[key] = self.value(item, depth)
                    continue
                if self.bytes_left < 0:
                    self.spend(0)
        except Fault as fault:
            fault.under(segment(key))
            raise
        return tree

    def entries(self, mapping: dict[Any, Any], depth: int) -> dict[str, Json]:
        self.enter(mapping, depth)
        tree = {}
        for key, item in mapping.items():
            text = self.key(key, depth)
            if text in tree:
                kind = type(key).__name__
                raise Fault(f"two of its {kind} keys would be stored alike. Use distinct keys")
            try:
                tree[text] = self.value(item, depth)
            except Fault as fault:
                fault.under(segment(key))
                raise
        return tree

    def key(self, key: object, depth: int) -> str:
        encoder = _KeyEncoder(self.annotation, self.limits, self.room, self.forms)
        try:
            tree = encoder.comparable(key, depth)
        except Fault as fault:
            fault.under(KEY)
            raise
        self.room = encoder.room
        text = canonical(tree).decode()
        self.spend(len(text))
        return text

    def member(self, member: Enum, depth: int) -> Json:
        name = self.reached(type(member), type(member).__name__)
        self.enter((member,), depth + 2)
        value = self.value(member._value_, depth + 2)
        return {"$enum": {"class": name, "name": member._name_, "value": value}}

    def instance(self, instance: object, layout: instances.Layout, depth: int) -> Json:
        body: dict[str, Json] = {"class": self.reached(layout.cls, layout.name)}
        for section, content in instances.take_apart(instance, layout).items():
            if not all(type(name) is str and is_unicode(name) for name in content):
                raise Fault(f"this {layout.name} has an attribute whose name is not text")
            is_names = section in instances.NAME_SECTIONS
            body[section] = content if is_names else self.named(content, depth + 3)
        return {layout.tag: body}

    def reached(self, cls: type, name: str) -> str:
        if reaches_all(self.annotation):
            return whole_name(cls)
        found = classes_named(name, self.annotation, cls)
        if not found and holds_messages(self.annotation):
            return whole_name(cls)
        if not found:
            raise Fault(
                f"it is of type {name}, which the annotation {describe(self.annotation)} doesn't "
                f"reach, so it could not be rebuilt. Annotate it with {name}, or use plain data"
            )
        if found == [cls]:
            return name
        if self.forms is not Forms.BASIC and (longer := longer_name(cls, self.annotation)):
            return longer
        raise Fault(
            f"it is of type {name}, and the annotation {describe(self.annotation)} reaches "
            "another class of that name. Rename one, or annotate it with this one alone"
        )


class _KeyEncoder(_Encoder):
    """A key is stored as canonical text, which would lose the order of a dict inside it."""

    __slots__ = ()

    def mapping(self, mapping: dict[Any, Any], depth: int) -> Json:
        raise Fault("it is a dict inside a key. Use a key that holds no dict")

    entries = mapping


def _unsupported(kind: type) -> Fault:
    for base in kind.__mro__:
        if base in _BUILTINS:
            return Fault(
                f"it is of type {kind.__name__}, which would come back as a plain "
                f"{base.__name__}. Convert it to one"
            )
    return Fault(
        f"it is of type {kind.__name__}, which has no stored form. Use plain data, or an "
        "annotated dataclass, attrs class or pydantic model"
    )

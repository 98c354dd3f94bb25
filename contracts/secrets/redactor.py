"""Masking the secrets in a payload or a text."""

import json
import re
from base64 import b64decode
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from itertools import combinations
from types import MappingProxyType
from typing import Self
from urllib.parse import quote, quote_plus

from attrs import field, frozen

from affidavit.contracts.payloads import Payload, Ref, ref_of
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.details import Detail, bounded
from affidavit.contracts.secrets.editions import LATEST_EDITION, edition
from affidavit.contracts.secrets.rewriter import Rewriter, Trail
from affidavit.contracts.secrets.rules import (
    MASK,
    DefaultRule,
    RedactionRule,
    Span,
    masked,
    stored_bytes,
)
from affidavit.contracts.values.jsontext import Json, dumps, loads
from affidavit.contracts.values.stored import library

MIN_LENGTH = 8
"""A shorter value would turn up in ordinary text, and its masks would give it away."""

_MAX_NESTING = 6
_MOST_LATE_SECRETS = 4
"""With more in one value, it is tried only with all of them unknown."""


@frozen
class Registered:
    """A secret whose value is known, with each way in which escaping could spell it."""

    label: str
    spellings: tuple[str, ...] = field(repr=False)
    clue: bytes = field(repr=False)
    """A part that every spelling has, and that JSON leaves as it is."""

    @classmethod
    def of(cls, name: str, value: str) -> Self:
        _check(name, value)
        value = value.strip()  # A value read from a file ends in a newline, and is used without.
        label = re.sub("[^A-Za-z0-9_.-]", "_", name)[:64]
        clue = max(re.findall("[A-Za-z0-9]+", value), key=len, default="")
        return cls("secret" if value in label else label, _spellings(value), clue.encode())

    def spans(self, text: str) -> Iterator[Span]:
        for spelling in self.spellings:
            end = 0
            while (start := text.find(spelling, end)) >= 0:
                end = start + len(spelling)
                yield Span(start, end, self.label)


def _check(name: object, value: object) -> None:
    if not isinstance(name, str) or not name:
        fault = f"A secret's name is empty, or is not text ({type(name).__name__}). Name it"
    elif not isinstance(value, str):
        fault = f"The secret {name!r} is of type {type(value).__name__}. Give its value as a str"
    elif not value.strip():
        fault = f"The secret {name!r} is empty. Give it a value"
    elif len(value.strip()) < MIN_LENGTH:
        fault = (
            f"The secret {name!r} has fewer than {MIN_LENGTH} characters, so masking it would "
            "damage ordinary text. Use a longer one, or have the tool read it by itself"
        )
    else:
        return
    raise Refusal("option.invalid", f"{fault}.")


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


_ESCAPES: tuple[Callable[[str], str], ...] = (
    _json,
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text)[1:-1].replace("/", r"\/"),  # PHP's JSON.
    lambda text: re.sub("[<>&]", lambda m: rf"\u{ord(m[0]):04x}", _json(text)),  # Go's.
    lambda text: repr(text)[1:-1],
    lambda text: repr(text + '"')[1:-2],  # Beside a double quote, `repr` escapes single ones.
    lambda text: repr(_utf8(text))[2:-1],
    lambda text: quote(_utf8(text)),
    lambda text: quote(_utf8(text), safe=""),
    lambda text: quote(_utf8(text), safe="!*'()"),  # JavaScript's encodeURIComponent.
    lambda text: quote_plus(_utf8(text)),
    lambda text: re.sub("%..", lambda m: m[0].lower(), quote(_utf8(text), safe="")),
)


def _spellings(value: str) -> tuple[str, ...]:
    """Any two escapes, then JSON in JSON. Most keys have one spelling, since none alters them."""
    found = {value}
    for _ in range(2):
        found |= {escape(text) for text in found for escape in _ESCAPES}
    for _ in range(_MAX_NESTING - 2):
        found |= set(map(_json, found))
    found.add(_utf8(value).decode("latin-1"))  # As a stream of bytes is read.
    return tuple(sorted(found))


_NO_SECRETS: Mapping[str, str] = MappingProxyType({})


class Redactor:
    """The default rules, a user's `rules`, and the values of `secrets`. It never changes."""

    __slots__ = ("_clues", "_known", "_labels", "_registered", "_rules", "defaults")

    def __init__(
        self, rules: Sequence[RedactionRule] = (), secrets: Mapping[str, str] = _NO_SECRETS
    ) -> None:
        self._rules = _checked(rules)
        self.defaults = edition(LATEST_EDITION)
        registered = [Registered.of(name, value) for name, value in secrets.items()]
        self._learn(dict(zip(secrets.items(), registered, strict=True)))

    def _learn(self, known: dict[tuple[str, str], Registered]) -> None:
        self._known = known
        self._registered = tuple(known[pair] for pair in sorted(known))
        self._clues = tuple({secret.clue for secret in self._registered})
        self._labels = {secret.label for secret in self._registered} | {library.SECRET_LABEL}
        self._labels |= {rule.name for rule in self._rules}
        self._labels |= {rule.name for rule in self.defaults.rules}

    @property
    def rules(self) -> tuple[RedactionRule, ...]:
        """Those beyond the defaults."""
        return self._rules

    @property
    def registered(self) -> tuple[Registered, ...]:
        return self._registered

    def with_secret(self, name: str, value: str) -> Self:
        """One that masks `value` too. An earlier value of that name stays masked."""
        if isinstance(value, str) and (name, value) in self._known:
            return self
        secret = Registered.of(name, value)
        wider = copy(self)
        wider._learn(self._known | {(name, value): secret})
        return wider

    def of_edition(self, number: int) -> Self:
        """One with the default rules that a run began under."""
        if (defaults := edition(number)) is self.defaults:
            return self
        other = copy(self)
        other.defaults = defaults
        return other

    def pack(self, content: bytes | Payload) -> Payload:
        """`content` as it is to be stored. A clean payload is given back, and not hashed again."""
        if isinstance(content, Detail):
            data, rules = self.redact(bytes(content))
            return Payload(ref_of(data := bounded(data)), data, rules)
        data, rules = self.redact(content.data if isinstance(content, Payload) else content)
        if isinstance(content, Payload) and not rules:
            return content
        return Payload(ref_of(data), data, rules)

    def earlier_forms(self, content: bytes) -> dict[Ref, Self]:
        """By what each would have stored, the redactors that lack some secrets in `content`.

        A secret is known only from its first use, so a record can hold its value from before then.
        A later pass must make the same payload of it, or it would no longer match that record.
        """
        labels = {secret.label for secret in self._registered}
        found = sorted(labels.intersection(self.redact(bytes(content))[1])) if labels else []
        sizes = range(1, len(found) + 1) if len(found) <= _MOST_LATE_SECRETS else [len(found)]
        forms = {}
        for unknown in (each for size in sizes for each in combinations(found, size)):
            earlier = copy(self)
            earlier._learn({k: v for k, v in self._known.items() if v.label not in unknown})
            forms[earlier.pack(content).ref] = earlier
        return forms

    def pack_as_recorded(self, content: bytes | Payload, recorded: Collection[Ref]) -> Payload:
        """As `pack`, unless `recorded` has only one of the content's `earlier_forms`."""
        payload = self.pack(content)
        if recorded and payload.redactions and payload.ref not in recorded:
            data = content.data if isinstance(content, Payload) else content
            for ref, earlier in self.earlier_forms(data).items():
                if ref in recorded:
                    return earlier.pack(content)
        return payload

    def redact(self, data: bytes) -> tuple[bytes, tuple[str, ...]]:
        """A payload's JSON with its secrets masked, and the names on the new masks.

        Clean `data` is returned itself. It is spelled as `dumps` spells it.
        """
        if not (self._rules or self._suspects(data)):
            hidden = stored_bytes(data)
            # A header's name is a clue only with what follows it.
            if not (hidden and self._suspects(b":".join([*hidden, b""]))):
                return data, ()
        tree, fired = self.redact_tree(loads(data))
        return (dumps(tree), fired) if fired else (data, ())

    def redact_tree(self, tree: Json) -> tuple[Json, tuple[str, ...]]:
        masker = _Masker(self, set())
        rewritten = masker.tree(tree)
        return (rewritten, tuple(sorted(masker.fired))) if masker.fired else (tree, ())

    def redact_text(self, text: str) -> tuple[str, tuple[str, ...]]:
        masker = _Masker(self, set())
        return masker.text(text, ()), tuple(sorted(masker.fired))

    def spans(self, text: str) -> list[Span]:
        """What to mask in `text`, in order and without overlaps. Our own masks are left out."""
        finders: Sequence[Registered | RedactionRule | DefaultRule] = self._rules
        if self._suspects(text.encode(errors="surrogatepass")):
            finders = (*self._registered, *self._rules, *self.defaults.rules)
        found = [span for finder in finders for span in finder.spans(text)]
        if not found:
            return found
        masks = [mask for mask in MASK.finditer(text) if mask[1] in self._labels]
        return list(_merged(part for span in found for part in _outside(span, masks)))

    def _suspects(self, data: bytes) -> bool:
        for clue in self._clues:
            if data.find(clue) >= 0:  # `in` first tries its operand as an int, which is slow.
                return True
        return self.defaults.may_match(data)


_HEADER = "authorization"
_HEADER_NAME = re.compile(r"(?i)(?:authorization|-key|-token)\Z")
"""A dict's entry or a pair that has such a name is read as a header's line."""


def _header(tree: Json) -> str | None:
    """The name of such a header, if `tree` is one, as text or as bytes."""
    match tree:
        case {"$bytes": str(encoded)} | {"$bytearray": str(encoded)}:
            with suppress(ValueError):  # Data that only looks like the tag.
                return _header(b64decode(encoded).decode("latin-1"))
        case str() if _HEADER_NAME.search(tree):
            return tree
    return None


def _header_at(path: Trail) -> str | None:
    """The header whose value is there."""
    match path[:-1] if path and path[-1] is bytes else path:
        case (*_, str(key)) if key.endswith(('"', '"}')):  # The keys of a `$map` are JSON.
            with suppress(Refusal):
                return _header(loads(key))
        case (*_, str(key)):
            return _header(key)
    return None


class _Masker(Rewriter):
    def __init__(self, redactor: Redactor, fired: set[str], number: int = 1) -> None:
        self.redactor = redactor
        self.fired = fired
        self.number = number

    def tree(self, tree: Json, path: Trail = ()) -> Json:
        match tree:
            case [name, value] if header := _header(name):
                return [self.tree(name, (*path, 0)), self.tree(value, (*path, header))]
        return super().tree(tree, path)

    def text(self, text: str, path: Trail) -> str:
        if name := _header_at(path):
            line, at = f"{name}: {text}", len(name) + 2
            spans = [s for s in self.redactor.spans(line) if s.start >= at and s.name == _HEADER]
            self.fired.update(span.name for span in spans)
            text = masked(line, spans, self.number)[at:]
        # A mask ends a word, which can bring a neighbour to match. Each round leaves less text.
        while spans := self.redactor.spans(text):
            self.fired.update(span.name for span in spans)
            text = masked(text, spans, self.number)
        return text

    def key(self, tree: Json, number: int) -> Json:
        return (self if number == 1 else _Masker(self.redactor, self.fired, number)).tree(tree)


def _outside(span: Span, masks: list[re.Match[str]]) -> Iterator[Span]:
    start, end, name = span
    at = bisect_right(masks, start, key=re.Match.end)
    while at < len(masks) and masks[at].start() < end:
        if start < masks[at].start():
            yield Span(start, masks[at].start(), name)
        start = masks[at].end()
        at += 1
    if start < end:
        yield Span(start, end, name)


def _merged(spans: Iterable[Span]) -> Iterator[Span]:
    """Overlapping spans become one, named for the earliest, then the longest, then the first."""
    last = None
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if last and span.start < last.end:
            last = last._replace(end=max(last.end, span.end))
            continue
        if last:
            yield last
        last = span
    if last:
        yield last


def _checked(rules: object) -> tuple[RedactionRule, ...]:
    given = tuple(rules) if isinstance(rules, Iterable) else None
    if given is None or not all(isinstance(rule, RedactionRule) for rule in given):
        raise Refusal(
            "option.invalid",
            "The redaction rules are not a list of rules. "
            "Give [af.RedactionRule(name, pattern), ...].",
        )
    return given

"""Two values as rows of text side by side, with changes marked and long likenesses folded."""

import json
import re
from collections.abc import Iterator
from itertools import groupby, zip_longest
from typing import Any, Literal, NamedTuple

from attrs import define, field

from affidavit.contracts.phrases import exact
from affidavit.contracts.values.display import readable
from affidavit.contracts.values.placeholders import Withheld
from affidavit.ui.alignment import Piece, pieces, stretches

_CONTEXT = 90
"""How many characters stay in view at each end of a fold."""
_LONG_SAME, _LONG_CHANGE = 400, 2_000
_MOST_KEYS_APART = 40
_ESCAPE = re.compile(r"\\(.)")
_SPACE = re.compile(r"\s")
_SIGNS = {" ": "·", "\t": "→", "\n": "↵\n"}
_ABSENT: Any = object()


class Span(NamedTuple):
    text: str
    kind: Literal["same", "changed"]
    is_folded: bool = False


@define
class Row:
    """Whole lines that belong side by side."""

    old: list[Span] = field(factory=list)
    new: list[Span] = field(factory=list)
    is_changed: bool = False


def marked(old: Any, new: Any) -> list[Row]:
    """Two texts are shown as they are, and all else much as JSON, with texts in lines."""
    if isinstance(old, str) and isinstance(new, str):
        return _rows(iter(pieces(old, new)))
    if isinstance(old, Withheld) or isinstance(new, Withheld):
        return _rows(iter([Piece(exact(old), exact(new))]))
    return _rows(_compared(readable(old), readable(new), ""))


def whole(value: Any) -> str:
    """As `marked` spells it."""
    if isinstance(value, str | Withheld):
        return value if isinstance(value, str) else exact(value)
    return _spelled(readable(value), "")


def _spelled(tree: Any, indent: str) -> str:
    """Without commas, since the one that a new last member brings would read as a change."""
    text = json.dumps(tree, ensure_ascii=False, indent=2, separators=("", ": "))
    text = text.replace("\n", "\n" + indent)
    return _ESCAPE.sub(lambda match: {"n": "\n", "t": "\t"}.get(match[1], match[0]), text)


def _key(tree: Any) -> str:
    """The order of keys is no difference, but 1, 1.0 and true are three values."""
    return "" if tree is _ABSENT else json.dumps(tree, sort_keys=True)


def _same(text: str) -> Piece:
    return Piece(text, text)


def _compared(old: Any, new: Any, indent: str) -> Iterator[Piece]:
    if isinstance(old, str) and isinstance(new, str):
        yield _same('"')
        for piece in pieces(old, new):
            yield Piece(*(_spelled(text, "")[1:-1] for text in piece))
        yield _same('"')
    elif isinstance(old, dict) and isinstance(new, dict) and old and new:
        names = ((name, f"{json.dumps(name, ensure_ascii=False)}: ") for name in old | new)
        members = [(label, old.get(n, _ABSENT), new.get(n, _ABSENT)) for n, label in names]
        yield from _members("{}", members, indent)
    elif isinstance(old, list) and isinstance(new, list) and old and new:
        members = [
            ("", *pair)
            for stretch in stretches([*map(_key, old)], [*map(_key, new)])
            for pair in zip_longest(old[stretch.old], new[stretch.new], fillvalue=_ABSENT)
        ]
        yield from _members("[]", members, indent)
    else:
        yield Piece(_spelled(old, indent), _spelled(new, indent))


def _members(brackets: str, members: list[tuple[str, Any, Any]], indent: str) -> Iterator[Piece]:
    inner = indent + "  "
    # A fold never spans two of a call's arguments, so that each stays in view.
    apart = not indent and brackets == "{}" and len(members) <= _MOST_KEYS_APART
    yield _same(brackets[0] + "\n")
    for is_same, group in groupby(members, lambda member: _key(member[1]) == _key(member[2])):
        if is_same:
            lines = [f"{inner}{label}{_spelled(old, inner)}\n" for label, old, _ in group]
            yield from map(_same, lines if apart else ["".join(lines)])
            continue
        for label, *sides in group:
            if any(side is _ABSENT for side in sides):
                texts = ("" if s is _ABSENT else label + _spelled(s, inner) for s in sides)
                yield from (_same(inner), Piece(*texts), _same("\n"))
            else:
                yield _same(inner + label)
                yield from _compared(sides[0], sides[1], inner)
                yield _same("\n")
    yield _same(indent + brackets[1])


def _rows(found: Iterator[Piece]) -> list[Row]:
    """A changed row has just the lines that changed, so that the two sides stay level."""
    rows, line = [Row()], Row()

    def end_line() -> None:
        if rows[-1].is_changed or line.is_changed:
            rows.append(Row(is_changed=line.is_changed))
        rows[-1].old += line.old
        rows[-1].new += line.new

    for old, new in found:
        if old != new:
            line.is_changed = True
            is_space = old.split() == new.split()
            line.old += _folded(_visible(old, is_space), "changed")
            line.new += _folded(_visible(new, is_space), "changed")
            continue
        for span in _folded(old, "same"):
            for text in [span.text] if span.is_folded else re.findall(r".*\n|.+", span.text):
                line.old.append(part := span._replace(text=text))
                line.new.append(part)
                if text.endswith("\n") and not span.is_folded:
                    end_line()
                    line = Row()
    end_line()
    return [row for row in rows if row.old or row.new]


def _visible(text: str, is_space: bool) -> str:
    """White space gets a sign where it is all that changed. An unusual one always does."""

    def sign(match: re.Match[str]) -> str:
        if match[0] not in _SIGNS:
            return json.dumps(match[0])[1:-1]
        return _SIGNS[match[0]] if is_space else match[0]

    return _SPACE.sub(sign, text)


def _folded(text: str, kind: Literal["same", "changed"]) -> list[Span]:
    longest, kept = (_LONG_SAME, _CONTEXT) if kind == "same" else (_LONG_CHANGE, 5 * _CONTEXT)
    if len(text) <= longest:
        return [Span(text, kind)] if text else []
    return [Span(text[:kept], kind), Span(text[kept:-kept], kind, True), Span(text[-kept:], kind)]

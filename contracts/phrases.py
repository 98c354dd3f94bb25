"""Values and amounts as words for people."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from affidavit.contracts.budgets import DIMENSIONS, Budget
from affidavit.contracts.results import Answer
from affidavit.contracts.values.display import readable
from affidavit.contracts.values.placeholders import Withheld
from affidavit.contracts.vocabulary import RequestKind

PREVIEW_LENGTH = 100

_BEYOND_ASCII = re.compile("[^ -~]")

# Controls, format characters (the bidirectional ones among them), surrogates and line breaks.
_UNSAFE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


_ANSWERS = {
    RequestKind.APPROVAL: ("denied a call", "approved a call"),
    RequestKind.QUESTION: ("declined a question", "answered a question"),
    RequestKind.UNKNOWN_OUTCOME: ("said that a write did not happen", "said that a write happened"),
    RequestKind.REPEAT: ("gave a repeated write the first one's result", "let a write be repeated"),
    RequestKind.UNDO: ("left a write as it is", "had an undo sent"),
    RequestKind.BUDGET: ("refused to raise the budget", "raised the budget"),
    RequestKind.ESCALATION: ("decided against an escalated finding", "let a finding pass"),
}


def harmless(text: str, *, keep: str = "") -> str:
    """With each character that could hide or reorder others spelled out, except `keep`."""
    if text.isprintable():
        return text
    return _BEYOND_ASCII.sub(lambda m: m[0] if m[0] in keep else _escaped(m[0]), text)


def _escaped(character: str) -> str:
    """As JSON spells it, so that escaped JSON still means the same value."""
    if unicodedata.category(character) in _UNSAFE:
        return json.dumps(character)[1:-1]
    return character


def exact(value: Any, *, indent: int | None = None) -> str:
    """`value` as JSON text, never shortened."""
    if isinstance(value, Withheld):
        return "(erased)" if value.reason == "erased" else f"(withheld: {value.reason})"
    return json.dumps(readable(value), ensure_ascii=False, indent=indent)


def shortened(text: str, length: int = PREVIEW_LENGTH) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def cut_at_difference(old: str, new: str, length: int | None) -> tuple[str, str]:
    """Two long texts lose their common start first, so that what differs is still shown."""
    if length is None or max(len(old), len(new)) <= length:
        return old, new
    pairs = enumerate(zip(old, new, strict=False))
    common = next((at for at, (a, b) in pairs if a != b), min(len(old), len(new)))
    if common > length // 2:
        old, new = (f"…{text[common - length // 4 :]}" for text in (old, new))
    return shortened(old, length), shortened(new, length)


def short_hash(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


def keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={exact(value)}" for name, value in arguments.items())


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[str], *, most: int | None) -> str:
    every = list(names)
    shown = every[:most]
    rest = len(every) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def duration(seconds: float) -> str:
    if seconds < 0.001:
        return "<1 ms" if seconds else "0 s"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{round(seconds, 1):g} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 120:
        return f"{minutes} min" + (f" {rest} s" if rest else "")
    return f"{minutes // 60} h {minutes % 60} min"


def dollars(amount: Decimal) -> str:
    """Never rounded: a fraction of a cent is shown in full."""
    whole, _, fraction = f"{amount:,f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def amount(dimension: str, value: Any, *, unit: bool = True) -> str:
    match dimension:
        case "seconds":
            return duration(value)
        case "usd":
            return dollars(value)
        case "evidence" if unit:
            return counted(value, "evidence item")
        case _:
            noun = dimension.replace("_", " ").removesuffix("s")
            return counted(value, noun) if unit else f"{value:,}"


def limits(budget: Budget) -> str:
    values = {dimension: getattr(budget, dimension) for dimension in DIMENSIONS}
    return " · ".join(amount(name, value) for name, value in values.items() if value is not None)


def answer_words(kind: RequestKind, granted: bool) -> str:
    return _ANSWERS[kind][granted]


def answered(answer: Answer) -> str:
    return answer_words(answer.kind, answer.granted) + (" with edits" if answer.edited else "")

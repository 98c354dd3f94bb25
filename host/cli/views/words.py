"""Values as words. Any text that we didn't write passes through `line` or `paragraph`."""

import json
import unicodedata
from collections.abc import Iterable, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any, Protocol

from rich.text import Text

from affidavit.contracts.budgets import DIMENSIONS, Budget
from affidavit.contracts.values.codec import readable
from affidavit.contracts.values.placeholders import Withheld

PREVIEW_LENGTH = 100

# Controls, format characters (the bidirectional ones among them), surrogates and line breaks.
_UNSAFE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})

GOOD, BAD, OPEN, DOUBT = ("✓", "green"), ("✗", "red"), ("•", "yellow"), ("?", "magenta")
_LOOKS = {
    word: look
    for look, words in {
        GOOD: "accepted finished returned passed acceptable acceptable_with_warnings",
        BAD: "rejected failed cancelled denied unacceptable",
        DOUBT: "non_certifiable unknown error",
    }.items()
    for word in words.split()
}


class CommandLine(Protocol):
    def __call__(self, name: str, run_id: str, *options: str) -> str: ...


def _escaped(character: str) -> str:
    """As JSON spells it, so that escaped JSON still means the same value."""
    if unicodedata.category(character) in _UNSAFE:
        return json.dumps(character)[1:-1]
    return character


def line(text: str, style: str = "") -> Text:
    return Text(text if text.isprintable() else "".join(map(_escaped, text)), style)


def paragraph(text: str, style: str = "", *, indent: str = "") -> Text:
    """Like `line`, but keeping line breaks."""
    rows = text.rstrip("\n").split("\n")
    return Text("\n").join(line(indent + row if row else "", style) for row in rows)


def spaced(*parts: Text | None, between: str = "  ") -> Text:
    return Text(between).join(part for part in parts if part)


def mark(state: str) -> Text:
    """The sign of any status, result or verdict."""
    return Text(*_LOOKS.get(state, OPEN))


def status_word(state: str, style: str = "") -> Text:
    sign, colour = _LOOKS.get(state, OPEN)
    return Text(f"{sign} {state}", f"{style} {colour}".strip())


def exact(value: Any) -> str:
    if isinstance(value, Withheld):
        return "(erased)" if value.reason == "erased" else f"(withheld: {value.reason})"
    return json.dumps(readable(value), ensure_ascii=False)


def shortened(text: str, length: int = PREVIEW_LENGTH) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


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


def moment(at: datetime) -> str:
    return at.astimezone().strftime("%Y-%m-%d %H:%M:%S")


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

"""Text for the terminal. Any that we didn't write passes through `line` or `paragraph`."""

from datetime import datetime
from typing import Protocol

from rich.text import Text

from affidavit.contracts.reading.wording import harmless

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


def line(text: str, style: str = "") -> Text:
    return Text(harmless(text), style)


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


def moment(at: datetime) -> str:
    return at.astimezone().strftime("%Y-%m-%d %H:%M:%S")

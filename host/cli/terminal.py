"""The process's output streams, and text made safe for them. All that the CLI prints goes here."""

import json
import os
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from datetime import datetime
from typing import Protocol, TextIO

from rich.console import Console, RenderableType
from rich.text import Text

from affidavit.contracts.payloads import storable
from affidavit.contracts.phrases import harmless
from affidavit.contracts.refusals import Problem, Refusal
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.storage.addresses import without_passwords

UNLIMITED_WIDTH = 1_000_000
_DAMAGED = "A store in that state can only be read and audited."

GOOD, BAD, OPEN, DOUBT = ("✓", "green"), ("✗", "red"), ("•", "yellow"), ("?", "magenta")
_LOOKS = {
    word: look
    for look, words in {
        GOOD: "accepted finished returned passed acceptable acceptable_with_warnings same better",
        BAD: "rejected failed cancelled denied unacceptable worse changed",
        DOUBT: "non_certifiable unknown error unstable inconclusive",
    }.items()
    for word in words.split()
}


class CommandLine(Protocol):
    """Spells a command on a run of this store and tenant, ready to paste into a shell."""

    def __call__(self, name: str, run_id: str, *options: str) -> str: ...


def line(text: str, style: str = "") -> Text:
    """Text for one line, with its control characters spelled out."""
    return Text(harmless(text), style)


def paragraph(text: str, style: str = "", *, indent: str = "") -> Text:
    """Like `line`, but keeping line breaks."""
    rows = text.rstrip("\n").split("\n")
    return Text("\n").join(line(indent + row if row else "", style) for row in rows)


def spaced(*parts: Text | None, between: str = "  ") -> Text:
    return Text(between).join(part for part in parts if part)


def table(rows: Sequence[Sequence[Text]], *, figures: Container[int] = ()) -> Iterator[Text]:
    """The columns numbered in `figures` are flush right.

    Not a rich table, which would cut or fold ids to fit and so spoil them for copying.
    """
    columns = list(zip(*rows, strict=True))
    for number, column in enumerate(columns):
        if number in figures or number < len(columns) - 1:
            width = max(cell.cell_len for cell in column)
            for cell in column:
                cell.align("right" if number in figures else "left", width)
    return map(Text("  ").join, rows)


def mark(state: str) -> Text:
    """The sign of any status, result or verdict."""
    return Text(*_LOOKS.get(state, OPEN))


def status_word(state: str, style: str = "") -> Text:
    sign, colour = _LOOKS.get(state, OPEN)
    return Text(f"{sign} {state}", f"{style} {colour}".strip())


def moment(at: datetime) -> str:
    return at.astimezone().strftime("%Y-%m-%d %H:%M:%S")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which here means that a run was rejected."""
        self.quiet = True


def _console(stream: TextIO) -> Console:
    return _Console(
        file=stream,
        markup=False,
        emoji=False,
        highlight=False,
        width=None if stream.isatty() else UNLIMITED_WIDTH,
    )


class Terminal:
    """Results go to standard output; progress, notes and refusals to standard error."""

    def __init__(self, streams: ExitStack) -> None:
        self._streams = streams
        self._json_descriptor: int | None = None
        self._out = _console(sys.stdout)
        self.errors = _console(sys.stderr)
        self.damage: Refusal | None = None
        """The damage to the store that has been warned of, if any."""
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]

    @property
    def wants_json(self) -> bool:
        return self._json_descriptor is not None

    def reserve_for_json(self) -> None:
        """Send all other output to standard error, a flow's own and its subprocesses' included."""
        if self.wants_json:
            return
        sys.stdout.flush()
        self._json_descriptor = os.dup(1)
        self._streams.callback(os.close, self._json_descriptor)
        self._streams.callback(os.dup2, self._json_descriptor, 1)
        os.dup2(2, 1)
        self._streams.enter_context(redirect_stdout(sys.stderr))

    def show_json(self, data: object) -> None:
        assert self._json_descriptor is not None
        with (
            suppress(BrokenPipeError),
            open(self._json_descriptor, "w", encoding="ascii", closefd=False) as stream,
        ):
            stream.write(json.dumps(data, indent=2) + "\n")

    def show(self, view: Iterable[RenderableType]) -> None:
        _print(self._out, view)

    def show_on_stderr(self, view: Iterable[RenderableType]) -> None:
        _print(self.errors, view)

    def note(self, message: str) -> None:
        self.show_on_stderr([paragraph(message)])

    def warn_of_damage(self, damage: Refusal) -> None:
        """Only once, though a command may open the store several times."""
        if self.damage is None:
            self.damage = damage
            self.note(f"Warning [{damage.code}]: {damage.message}")

    def refuse(self, refusal: Refusal) -> None:
        refusal = _masked(refusal)
        if self.wants_json:
            self.show_json(_refusal_data(refusal))
        has_code, message = len(refusal.problems) == 1, refusal.message
        if (damage := self.damage) and damage.code == refusal.code:
            # The warning has given the code, and usually the very same message.
            has_code, message = False, _DAMAGED if message == damage.message else message
        heading = Text(f"Refused [{refusal.code}]:" if has_code else "Refused:", "bold red")
        self.show_on_stderr([spaced(heading, paragraph(message), between=" ")])


def _masked(refusal: Refusal) -> Refusal:
    """It may quote what was typed, and a job's log is read by more people than its command."""
    redactor = Redactor()

    def masked(message: str) -> str:
        return redactor.redact_text(without_passwords(storable(message)))[0]

    problems = [Problem(problem.code, masked(problem.message)) for problem in refusal.problems]
    return Refusal(refusal.code, masked(refusal.message), problems)


def _refusal_data(refusal: Refusal) -> dict[str, object]:
    return {
        "code": refusal.code,
        "gate": refusal.gate,
        "category": refusal.category,
        "owner": refusal.owner,
        "message": refusal.message,
        "problems": [{"code": each.code, "message": each.message} for each in refusal.problems],
    }


def _print(console: Console, view: Iterable[RenderableType]) -> None:
    for part in view:
        # A line that the terminal wraps by itself can still be copied as one command.
        console.print(part, soft_wrap=isinstance(part, Text))

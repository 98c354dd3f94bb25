"""The process's output streams. Everything that the CLI prints goes through here."""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack, redirect_stdout, suppress
from typing import TextIO

from rich.console import Console, RenderableType
from rich.text import Text

from affidavit.cli.views.words import paragraph

UNLIMITED_WIDTH = 1_000_000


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
        reconfigure = getattr(sys.stdout, "reconfigure", None)
        if reconfigure:
            reconfigure(errors="backslashreplace")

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

    def complain(self, view: Iterable[RenderableType]) -> None:
        _print(self.errors, view)

    def note(self, message: str) -> None:
        self.complain([paragraph(message)])


def _print(console: Console, view: Iterable[RenderableType]) -> None:
    for part in view:
        # A line that the terminal wraps by itself can still be copied as one command.
        console.print(part, soft_wrap=isinstance(part, Text))

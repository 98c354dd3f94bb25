"""The entry point: it parses a command line, and turns whatever ends it into an exit status."""

import atexit
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import TYPE_CHECKING, NoReturn

import click

from affidavit.cli.exits import Exit
from affidavit.cli.syntax import COMMANDS
from affidavit.contracts.refusals import Refusal

if TYPE_CHECKING:
    from affidavit.cli.terminal import Terminal

_IDLE_THREAD_SECONDS = 1.0


class _InGivenOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    "affidavit",
    cls=_InGivenOrder,
    no_args_is_help=False,
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 success; 1 rejected, failed, cancelled, unacceptable, changed or "
    "tampered; 2 refused or misused; 3 non-certifiable or in doubt; 4 waiting or interrupted.",
)
@click.version_option(package_name="affidavit", message="%(prog)s %(version)s")
def cli() -> None:
    """Run agent flows under budgets and checks, with a record that you can audit and replay."""


def main() -> NoReturn:
    # The streams are never given back, so that not even an `atexit` print can follow the JSON.
    streams = ExitStack()
    status = invoke(sys.argv[1:], streams)
    _flush_quietly()
    if _has_abandoned_thread():
        atexit._run_exitfuncs()
        _flush_quietly()
        os._exit(status)
    sys.exit(status)


def invoke(arguments: Sequence[str], streams: ExitStack) -> int:
    """Carry out one command line. Closing `streams` undoes what it did to standard output."""
    terminal = cache(partial(_open_terminal, streams))
    try:
        with cli.make_context("affidavit", list(arguments), obj=terminal) as context:
            if not arguments:
                terminal().note(context.get_help())
                return Exit.REFUSED
            return int(cli.invoke(context))
    except click.exceptions.Exit as finished:
        return finished.exit_code
    except click.UsageError as misuse:
        # Parsing stopped, perhaps before it reached the flag.
        if "--json" in arguments:
            terminal().reserve_for_json()
        terminal().refuse(_as_refusal(misuse))
        return Exit.REFUSED
    except Refusal as refusal:
        terminal().refuse(refusal)
        return Exit.REFUSED
    except KeyboardInterrupt:
        terminal().note("Interrupted.")
        return Exit.OPEN
    except BrokenPipeError:
        return Exit.SUCCESS  # Only click's own help gets here: `Terminal` handles the rest.


def _open_terminal(streams: ExitStack) -> "Terminal":
    from affidavit.cli.terminal import Terminal  # Help and the version are printed without it.

    return Terminal(streams)


def _as_refusal(misuse: click.UsageError) -> Refusal:
    command = misuse.ctx.command_path if misuse.ctx else "affidavit"
    message = misuse.format_message()
    stop = "" if message.endswith((".", "?", "?)")) else "."
    return Refusal("option.invalid", f"{message}{stop} {_advice(misuse)}See `{command} --help`.")


def _advice(misuse: click.UsageError) -> str:
    if not isinstance(misuse, click.NoSuchOption):
        return ""
    if misuse.option_name[1:].isdigit():
        return "Give a negative number last, after `--`. "
    return "" if misuse.ctx and misuse.ctx.parent else "Options go after the command's name. "


def _has_abandoned_thread() -> bool:
    """Whether a plain `def` that was cut still runs, in a thread that Python would wait for.

    trio's threads are daemons, but those of anyio on asyncio are not. Idle ones are ending by now.
    """
    for thread in threading.enumerate():
        if thread.name == "AnyIO worker thread" and not thread.daemon:
            thread.join(_IDLE_THREAD_SECONDS)
            if thread.is_alive():
                return True
    return False


def _flush_quietly() -> None:
    """Python reports a closed pipe when it flushes at exit, unless nothing is left to write."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        try:
            stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

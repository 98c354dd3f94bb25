"""`stress`."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio
import click
from rich.live import Live

from affidavit.cli.exits import exit_if
from affidavit.cli.invocation import Invocation, Outcome, command, on_loop
from affidavit.cli.options import backend_option, finite, settle_option
from affidavit.cli.stress.load import Load, Shape
from affidavit.cli.stress.measuring import measure
from affidavit.cli.views.stress import progress_line, progress_view, stress_view
from affidavit.cli.watching import stop_on_signal
from affidavit.contracts.refusals import Refusal

_F = TypeVar("_F", bound=Callable[..., Any])

_LOG_SECONDS = 5


def _option(name: str, kind: Any, default: float, text: str) -> Callable[[_F], _F]:
    return click.option(
        name, type=kind, default=default, show_default=True, callback=finite, metavar="N", help=text
    )


@command("stress")
@_option("--runs", click.IntRange(1, 10**9), 1000, "How many runs in all.")
@_option("--concurrency", click.IntRange(1, 10**6), 100, "How many runs at once.")
@_option("--steps", click.IntRange(1, 10**5), 10, "Steps in a run. Each makes one write.")
@_option("--payload-bytes", click.IntRange(0, 2 * 10**8), 200, "The size of a write's result.")
@_option("--tool-seconds", click.FloatRange(0, 3600), 0, "How long a write takes.")
@_option("--failure-rate", click.FloatRange(0, 1), 0, "The share of steps that meet a failure.")
@_option("--seed", click.IntRange(0, 2**64), 0, "Of the failures and payloads.")
@backend_option
@settle_option
def stress(invocation: Invocation, **shape: Any) -> Outcome:
    """Measure this machine under a synthetic load.

    It makes a scratch store on the disk of --store, audits it, and removes it. Your own is not
    touched.
    """
    return on_loop(partial(_stress, invocation, Shape(**shape)), invocation.backend or "trio")


async def _stress(invocation: Invocation, shape: Shape) -> Outcome:
    with stop_on_signal(invocation) as scope, scope, _scratch(invocation.store) as folder:
        load = Load(shape)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_show_progress, invocation, load)
                report = await measure(load, Path(folder), invocation.runtime_options())
                tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            # A full disk, say, is refused to every run in flight.
            first: Exception = group
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from None
    if scope.cancelled_caught:
        raise KeyboardInterrupt
    return Outcome(report, stress_view(report), exit_if(ok=report.ok))


def _scratch(store: Path) -> "tempfile.TemporaryDirectory[str]":
    beside = next(folder for folder in store.resolve().parents or [store] if folder.is_dir())
    place = store if store.is_mount() else beside
    try:
        return tempfile.TemporaryDirectory(prefix=".affidavit-stress-", dir=place)
    except OSError as error:
        raise Refusal(
            "store.io",
            f"Can't make a scratch store in {place}: {error.strerror}. Choose another --store.",
        ) from None


async def _show_progress(invocation: Invocation, load: Load) -> None:
    console = invocation.terminal.errors
    if console.file.isatty():
        with Live(console=console, transient=True, auto_refresh=False) as live:
            while True:
                live.update(progress_view(load), refresh=True)
                await anyio.sleep(0.25)
    while True:
        invocation.terminal.note(progress_line(load))
        await anyio.sleep(_LOG_SECONDS)


COMMANDS = (stress,)

"""Seeing a run through to its end: live progress, Ctrl-C, and the report afterwards."""

import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import anyio
from rich.console import RenderableType
from rich.live import Live
from rich.spinner import Spinner

import affidavit as af
from affidavit.actors.mail.loop import from_thread
from affidavit.cli.exits import Exit, exit_for
from affidavit.cli.invocation import Invocation, Outcome
from affidavit.cli.views.runs.progress import Progress
from affidavit.cli.views.runs.requests import next_view
from affidavit.cli.views.runs.whole import run_view
from affidavit.contracts.results import Run, Trace
from affidavit.running.portal import running_backend

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STOPPING = "Stopping. Press Ctrl-C again to quit at once, which is also safe."
_QUITTING = b"\nQuit. Find the run with `affidavit list`, and go on with `affidavit resume RUN`.\n"
_SHOW_CURSOR = b"\x1b[?25h"


@contextmanager
def stop_on_signal(invocation: Invocation) -> Iterator[anyio.CancelScope]:
    """A scope, for the caller to enter, that the first Ctrl-C or SIGTERM cancels.

    A `KeyboardInterrupt` could land in a step and be taken for the step's own error. The second
    signal ends the process, as a crash would, even when a step is blocking the event loop.
    """
    scope = anyio.CancelScope()
    call_soon = from_thread()
    # The handler can't print: it may have interrupted code that holds the console's lock.
    notice = threading.Thread(target=invocation.terminal.note, args=[_STOPPING])

    def quit_now(*_: object) -> None:
        try:
            os.write(2, _QUITTING + (_SHOW_CURSOR if os.isatty(2) else b""))
        finally:
            os._exit(Exit.OPEN)

    def stop(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, quit_now)
        call_soon(scope.cancel)
        notice.start()

    previous = [signal.signal(number, stop) for number in _STOP_SIGNALS]
    try:
        yield scope
    finally:
        for number, handler in zip(_STOP_SIGNALS, previous, strict=True):
            signal.signal(number, handler)
        if notice.is_alive():
            notice.join()


@contextmanager
def interruptible(invocation: Invocation, doing: str, *, advice: str) -> Iterator[None]:
    """For work that names its run only at the end, so that there are no events to follow."""
    with (
        stop_on_signal(invocation) as scope,
        scope,
        _live(invocation, Spinner("dots", doing, style="yellow")),
    ):
        yield
    if scope.cancelled_caught:
        invocation.terminal.note(advice)
        raise KeyboardInterrupt


def _live(invocation: Invocation, view: RenderableType) -> AbstractContextManager[object]:
    console = invocation.terminal.errors
    if not console.file.isatty():
        return nullcontext()
    # rich sends redirected prints to standard error, which is only right for a terminal's.
    return Live(view, console=console, transient=True, redirect_stdout=sys.stdout.isatty())


async def _watch(invocation: Invocation, runtime: af.Runtime, run: Run) -> None:
    """Return when the run is sealed or paused, with live progress if someone is looking."""
    if invocation.terminal.errors.file.isatty():
        progress = Progress(run)
        with _live(invocation, progress):
            async for event in runtime.follow(run.id):
                progress.note(event)
    await runtime.wait(run.id)


async def see_through(
    invocation: Invocation,
    begin: Callable[[af.Runtime], Awaitable[Run]],
    *,
    everything: bool,
) -> Outcome:
    """Start a run with `begin`, and report it once it has ended, paused or been interrupted."""
    with stop_on_signal(invocation) as scope:
        async with invocation.runtime(create=True) as runtime:
            run = await begin(runtime)
            with scope:
                await _watch(invocation, runtime, run)
                trace = await runtime.trace(run.id)
    if scope.cancelled_caught:
        # Only closing the runtime interrupts the run, so its last state takes another look.
        async with invocation.runtime() as runtime:
            trace = await runtime.trace(run.id)
    return reported(invocation, trace, everything=everything)


def reported(invocation: Invocation, trace: Trace, *, everything: bool) -> Outcome:
    """Call it on the event loop that the run has just executed on."""
    tried = running_backend()
    if invocation.terminal.wants_json and not trace.run.status.sealed:
        invocation.terminal.complain(next_view(trace, invocation.command_line, tried))
    view = run_view(trace, invocation.command_line, everything=everything, tried=tried)
    return Outcome(trace.run, view, exit_for(trace.run.status, trace.run.mode))

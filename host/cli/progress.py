"""Following a run to its end from the command line: live progress, Ctrl-C, and the final report."""

import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import anyio
from rich.console import Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

import affidavit as af
from affidavit.actors.mail.loop import from_thread
from affidavit.cli.exits import Exit, exit_for
from affidavit.cli.invocation import Invocation, Outcome
from affidavit.cli.terminal import line, spaced
from affidavit.cli.views.detail import unsafe_view
from affidavit.cli.views.requests import next_view
from affidavit.cli.views.runs import run_view
from affidavit.contracts.phrases import counted
from affidavit.contracts.record import events
from affidavit.contracts.results import Run, RunEvent, Trace
from affidavit.runtime.portal import running_backend

STEPS_SHOWN = 6
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STOPPING = "Stopping. Press Ctrl-C again to quit at once, which is also safe."
_RESUMING = "Find the run with `affidavit list`, and go on with `affidavit resume RUN`."
_SHOW_CURSOR = b"\x1b[?25h"


class Progress:
    """The live view of a run. It is fed events on the event loop, and drawn from rich's thread."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._began = time.monotonic()
        self._spinner = Spinner("dots", style="yellow")
        self._lock = threading.Lock()
        self._seen: Counter[str] = Counter()
        self._latest_tools: dict[str, str] = {}

    def note(self, event: RunEvent) -> None:
        step = event.step or ""
        with self._lock:
            self._seen[event.kind] += 1
            match event.kind:
                case events.StepStarted.kind:
                    self._latest_tools[step] = ""
                case events.CallIntent.kind if step in self._latest_tools:
                    self._latest_tools[step] = event.tool or ""
                case events.StepFinished.kind | events.StepFailed.kind | events.StepSuspended.kind:
                    self._latest_tools.pop(step, None)
                case events.RunResumed.kind:
                    self._latest_tools.clear()

    def __rich__(self) -> RenderableType:
        with self._lock:
            running = list(self._latest_tools.items())
            steps, calls = self._seen[events.StepFinished.kind], self._seen[events.CallIntent.kind]
            calls -= self._seen[events.CallWithheld.kind]
        seconds = time.monotonic() - self._began
        tally = f"{counted(steps, 'step')} done · {counted(calls, 'call')} · {seconds:.0f} s"
        self._spinner.update(
            text=spaced(Text("running", "bold"), Text(tally), line(self._run.id, "dim"))
        )
        rows = [
            spaced(line(f"  {step}"), line(tool, "cyan")) for step, tool in running[:STEPS_SHOWN]
        ]
        if len(running) > STEPS_SHOWN:
            rows.append(Text(f"  … {counted(len(running) - STEPS_SHOWN, 'more step')}", "dim"))
        return Group(self._spinner, *unsafe_view(self._run), *rows)


@contextmanager
def stop_on_signal(invocation: Invocation, advice: str = _RESUMING) -> Iterator[anyio.CancelScope]:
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
            os.write(
                2, os.fsencode(f"\nQuit. {advice}\n") + (_SHOW_CURSOR if os.isatty(2) else b"")
            )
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
    """A spinner and Ctrl-C, for work that has no run id to follow until it ends."""
    with (
        stop_on_signal(invocation, advice) as scope,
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


async def run_and_report(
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
    return run_outcome(invocation, trace, everything=everything)


def run_outcome(invocation: Invocation, trace: Trace, *, everything: bool) -> Outcome:
    """The report on a run. Call it on the event loop that the run has just executed on."""
    tried = running_backend()
    if invocation.terminal.wants_json and not trace.run.status.sealed:
        invocation.terminal.show_on_stderr(next_view(trace, invocation.command_line, tried))
    view = run_view(trace, invocation.command_line, everything=everything, tried=tried)
    return Outcome(trace.run, view, exit_for(trace.run.status, trace.run.mode, trace.run.failure))

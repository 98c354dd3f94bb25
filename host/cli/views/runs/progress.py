"""A few live lines about a run in flight."""

import threading
import time
from collections import Counter

from rich.console import Group, RenderableType
from rich.spinner import Spinner
from rich.text import Text

from affidavit.cli.views.runs.modes import unsafe_view
from affidavit.cli.views.words import line, spaced
from affidavit.contracts.reading.wording import counted
from affidavit.contracts.record import events
from affidavit.contracts.results import Run, RunEvent

STEPS_SHOWN = 6


class Progress:
    """Fed events on the event loop, and drawn from rich's own thread."""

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

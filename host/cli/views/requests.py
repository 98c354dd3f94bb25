"""What an open run needs from a person, and the commands that give it."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import assert_never

from attrs import evolve
from rich.text import Text

from affidavit.cli.recorded_flows import is_local
from affidavit.cli.terminal import CommandLine, line, spaced
from affidavit.cli.views.detail import unsafe_view
from affidavit.contracts.names import step_name
from affidavit.contracts.phrases import exact
from affidavit.contracts.results import Request, Trace
from affidavit.contracts.vocabulary import Effect, Mode, RequestKind, Status
from affidavit.defaults import BACKENDS

_WITH_OPTIONAL_PARTS = (RequestKind.QUESTION, RequestKind.ESCALATION, RequestKind.QUOTA)
_NAMED_CALL = re.compile(r" \(([0-9a-f]{8})\)")
_CHOICES = {
    "--adopt": "To take its result for the call that differs, and send nothing:",
    "--repeat": "To send it again:",
    "--set-aside": "To leave it as it is, and let new writes be sent:",
}
_UNTYPED = """JSON, or else text: 42 is a number, and '"42"' is text"""


def answered_view(done: str, trace: Trace, command_line: CommandLine) -> Iterator[Text]:
    yield line(done, "bold")
    yield from unsafe_view(trace.run)
    if trace.run.status.sealed:
        yield line(f"The run is {trace.run.status}. {trace.run.reason}")
    yield from next_view(trace, command_line)


def signalled_view(name: str, trace: Trace, command_line: CommandLine) -> Iterator[Text]:
    """A wait that the signal has met stays open until the run goes on, but needs no other."""
    run = trace.run
    if run.due_at is not None and run.due_at <= datetime.now(UTC):
        unmet = (
            request
            for request in run.waiting_on
            if request.kind is not RequestKind.SIGNAL or request.arguments["name"] != name
        )
        trace = evolve(trace, run=evolve(run, waiting_on=tuple(unmet)))
    return answered_view(f"Run {run.id} has the signal {name!r}.", trace, command_line)


def next_view(trace: Trace, command_line: CommandLine, tried: str | None = None) -> Iterator[Text]:
    """`tried` is the event loop that this command executed the run on, if it did."""
    run = trace.run
    if run.status not in (Status.WAITING, Status.INTERRUPTED) or run.mode is Mode.REPLAY:
        return
    for request in run.waiting_on:
        yield Text()
        yield from request_view(request, run.id, command_line)
    flow = () if is_local(trace.origin) else ("--flow", trace.origin or "FLOW")
    yield Text()
    if run.failure and run.failure.code == "backend.mismatch":
        yield Text("Go on with the event loop that its code needs:")
        for backend in BACKENDS:
            if backend != tried:
                yield _command(command_line("resume", run.id, *flow, "--backend", backend))
        return
    if run.failure and run.failure.code == "resume.diverged":
        if write := _inherited_write(trace):
            yield Text("Fork again with any options that you gave before, and say what becomes of")
            yield Text(f"the recorded write {write}.")
            for option, meaning in _CHOICES.items():
                yield Text(meaning)
                yield _command(command_line("fork", run.id, *flow, option, write))
            yield Text("Or make the flow repeat its recorded calls, and go on with:")
        else:
            yield Text("If the code has changed, move the run to it:")
            yield _command(command_line("upgrade", trace.origin or "FLOW", "--run", run.id))
            yield Text("Make the flow repeat its recorded calls and resume, or go on as a new run:")
            yield _command(command_line("fork", run.id, *flow))
    else:
        yield Text("Then go on with:" if run.waiting_on else "Go on with:")
    yield _command(command_line("resume", run.id, *flow))


def _inherited_write(trace: Trace) -> str | None:
    """The start of the id of the write that a fork diverged at. Any later fork would stop there."""
    if trace.run.parent is None:
        return None
    named = _NAMED_CALL.search(trace.run.reason or "")
    if named is None:
        return None
    calls = (call for step in trace.steps for call in step.calls if call.id.startswith(named[1]))
    return named[1] if all(call.effect is Effect.WRITE for call in calls) else None


def request_view(request: Request, run_id: str, command_line: CommandLine) -> Iterator[Text]:
    title, answers = _wording(request)
    where = line(f"in step {step_name(request.step)}", "dim") if request.step else None
    yield spaced(line(title, "bold yellow"), where)
    # Whole and on one line each: a person must see exactly what they are deciding.
    for name, value in request.arguments.items():
        if value is not None or request.kind not in _WITH_OPTIONAL_PARTS:
            yield line(f"    {name} = {exact(value)}")
    if request.objection:
        asked = "It waits" if request.kind is RequestKind.ONCE else "Asked"
        yield line(f"  {asked}, because {request.objection}", "yellow")
    if request.expires_at is not None and request.kind is RequestKind.QUOTA:
        yield line(f"  The next period begins at {request.expires_at:%Y-%m-%d %H:%M} UTC", "dim")
    elif request.kind is RequestKind.QUOTA:
        yield line("  No new period will bring room. Raise or remove the quota:", "dim")
        yield _command(command_line("quota", "list"))
    elif request.expires_at is not None and request.kind is not RequestKind.TIMER:
        yield line(f"  Its deadline is {request.expires_at:%Y-%m-%d %H:%M:%S} UTC", "dim")
    if request.kind is RequestKind.SIGNAL:
        if request.hint:
            yield line(f"  The step expects {request.hint}", "dim")
        yield _command(command_line("signal", run_id, request.arguments["name"], "VALUE"))
    if any("VALUE" in answer for answer in answers):
        yield line(f"  VALUE is {request.hint or _UNTYPED}", "dim")
    for name, *options in answers:
        yield _command(command_line(name, run_id, "--request", request.id, *options))


def _wording(request: Request) -> tuple[str, list[tuple[str, ...]]]:
    match request.kind:
        case RequestKind.APPROVAL:
            return f"Waiting for approval to call {request.tool}", [("approve",), ("deny",)]
        case RequestKind.REPEAT:
            title = (
                f"Waiting to hear whether to repeat a call of {request.tool} that has happened: "
                "approve sends it again, deny gives it the first one's result"
            )
            return title, [("approve",), ("deny",)]
        case RequestKind.UNDO:
            title = (
                f"Waiting to hear whether to undo a write with {request.tool}: approve sends it, "
                "deny leaves the write as it is"
            )
            return title, [("approve",), ("deny",)]
        case RequestKind.QUESTION:
            return "Waiting for an answer", [("answer", "VALUE")]
        case RequestKind.UNKNOWN_OUTCOME:
            result = () if request.type == "None" else ("--result", "VALUE")
            return f"Waiting to hear whether this call of {request.tool} took effect", [
                ("resolve", "--happened", *result),
                ("resolve", "--not-happened"),
            ]
        case RequestKind.BUDGET:
            flag = "--" + str(request.arguments["dimension"]).replace("_", "-")
            return "Waiting for a larger budget", [("raise-budget", flag, "NEW_LIMIT")]
        case RequestKind.ESCALATION:
            title = "Waiting for a decision: approve lets this finding pass, deny rejects the run"
            return title, [("approve",), ("deny",)]
        case RequestKind.SIGNAL:
            return "Waiting for a signal", []
        case RequestKind.ONCE:
            return f"Waiting for the outcome of the first call of {request.tool} with this key", []
        case RequestKind.QUOTA:
            return f"Waiting for room in a quota to call {request.tool}", []
        case RequestKind.TIMER:
            return "Waiting for a time", []
        case _:
            assert_never(request.kind)


def _command(text: str) -> Text:
    return line(f"  {text}", "cyan")

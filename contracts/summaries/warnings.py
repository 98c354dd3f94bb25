"""What a `Run` warns of: its recorded warnings, and those that follow from its state."""

from collections.abc import Iterator, Mapping, Sequence

from affidavit.contracts.names import (
    ROOT,
    last_segment,
    parent,
    step_name,
    within,
)
from affidavit.contracts.payloads import Ref, read_detail
from affidavit.contracts.phrases import counted
from affidavit.contracts.record.calls import may_have_written
from affidavit.contracts.record.state import Record
from affidavit.contracts.results import Finding
from affidavit.contracts.vocabulary import (
    CallStatus,
    Mode,
    Status,
    Visibility,
)


def warnings_of(
    record: Record, flow: str, failed: Sequence[Finding], payloads: Mapping[Ref, bytes]
) -> Iterator[str]:
    for warning in record.warnings:
        if flow == ROOT or warning.code.startswith("mode."):
            said = read_detail(payloads, warning.detail, Visibility.OPERATOR)
            yield f"{warning.summary} {said}" if said else warning.summary
    yield from _finding_warnings(record, flow, failed)
    yield from _step_warnings(record, flow)
    yield from _call_warnings(record)


def _finding_warnings(record: Record, flow: str, failed: Sequence[Finding]) -> Iterator[str]:
    for asked in record.requests:
        request, answer = asked.request, asked.answer
        if request.rule and answer and answer.granted and within(request.account or ROOT, flow):
            yield f"{answer.by!r} let {request.rule!r} pass when it was escalated."
    accepted = record.flows[flow].status is Status.ACCEPTED
    for found in failed:
        if accepted or not found.blocking:
            said = f": {found.reason}" if found.reason else "."
            yield f"{found.engine.capitalize()} {found.rule!r} failed{said}"


def _step_warnings(record: Record, flow: str) -> Iterator[str]:
    for path, child in record.flows.items():
        if child.stop and path != flow and within(path, flow):
            yield f"Child flow {child.admission.name!r} stopped: {child.stop.summary}."
    for path, step in record.steps.items():
        if step.output and step.error and parent(path) == flow:
            failed = counted(step.started.attempt - 1, "failed attempt")
            yield f"Step {last_segment(path)!r} finished after {failed}."


def _call_warnings(record: Record) -> Iterator[str]:
    estimated, unrecorded = set(), set[tuple[str, str]]()
    for state in record.calls.values():
        call = state.call
        unrecorded.update((call.step, name) for name in call.unrecorded_tools)
        if state.estimated:
            estimated.add(call.tool)
        if state.status is CallStatus.DENIED:
            yield f"{state.by!r} denied a call to {call.tool} in step {step_name(call.step)!r}."
    for step, name in sorted(unrecorded):
        yield (
            f"Step {step_name(step)!r} gave a model the result of {name!r}, and no call was "
            "recorded for it. Make it an af.tool of that name, or if it is safe to run again, "
            "name it in govern(client, inline=[...])."
        )
    if estimated and record.started.mode is not Mode.OBSERVE:
        tools = ", ".join(sorted(estimated))
        yield f"The spend is an estimate: calls to {tools} of unknown cost are charged high."
    for inherited in record.inherited.values():
        call = inherited.state.call
        if may_have_written(inherited.state) and record.status.sealed:
            yield f"A write to {call.tool} ({call.id[:8]}), made before the fork, was not reused."

"""A record as a `Trace`."""

from collections.abc import Iterator, Mapping
from typing import Any

from affidavit.contracts.limits import moment
from affidavit.contracts.names import ROOT, last_segment, parent, within
from affidavit.contracts.payloads import Ref, read_detail, shown, withheld_for
from affidavit.contracts.plans.plan import Environment, read_plan
from affidavit.contracts.record.arguments import shown_arguments
from affidavit.contracts.record.calls import enclosing_calls
from affidavit.contracts.record.events import Admission, ArtifactMade, CallState
from affidavit.contracts.record.ledger import spent_of
from affidavit.contracts.record.state import Record, RequestState
from affidavit.contracts.results import Answer, CallTrace, ChildTrace, StepTrace, Trace, Upgrade
from affidavit.contracts.summaries.runs import (
    child_id,
    failure_of,
    finding_of,
    refs_of_run,
    run_of,
    status_of,
    stop_of,
    why_accepted,
)
from affidavit.contracts.values.codec import decode_plain
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import CallStatus, Effect, Status, StepStatus, Visibility


def refs_of_trace(record: Record, flow: str = ROOT) -> set[Ref]:
    refs: set[Ref | None] = {given.value for given in record.flows[flow].admission.inputs}
    refs |= {record.started.origin, *record.plans}
    refs |= {p.event.value for p in record.products.values() if isinstance(p.event, ArtifactMade)}
    refs |= {ref for step in record.steps.values() for ref in (step.error, step.output)}
    for state in record.calls.values():
        refs |= {state.call.arguments, state.call.bound, state.edited, state.result, state.error}
    return {ref for ref in refs if ref} | refs_of_run(record, flow)


def refs_to_show(record: Record, flow: str) -> set[Ref]:
    """All that `trace_of` reads. Some of it is for people, and no fork or judgment needs it."""
    refs: set[Ref | None] = {event.changes for event in record.upgrades.events}
    refs |= {_said_no(state) for state in record.requests}
    for path, child in record.flows.items():
        stop = stop_of(record, path)
        refs |= {stop.detail if stop else None, *(given.value for given in child.admission.inputs)}
        refs |= {found.reason for found in record.findings.get(path, ())}
    return {ref for ref in refs if ref} | refs_of_trace(record, flow)


def trace_of(record: Record, payloads: Mapping[Ref, bytes], *, flow: str, live: bool) -> Trace:
    ref = record.started.origin
    origin = decode_plain(loads(payloads[ref])) if ref else None
    return Trace(
        run=run_of(record, payloads, flow=flow, live=live),
        inputs=shown_inputs(record, payloads, flow),
        steps=tuple(_steps(record, payloads, live)),
        answers=tuple(_answers(record, payloads, flow)),
        origin=origin if isinstance(origin, str) else None,
        path=flow,
        children=tuple(_children(record, payloads, flow, live)),
        upgrades=tuple(_upgrades(record, payloads, flow)),
        experiment=record.experiment,
        updated_at=moment(record.at_us),
    )


def _plain(payloads: Mapping[Ref, bytes], ref: Ref, visibility: str) -> Any:
    return decode_plain(loads(shown(payloads, ref, visibility)))


def shown_inputs(record: Record, payloads: Mapping[Ref, bytes], flow: str = ROOT) -> dict[str, Any]:
    inputs = record.flows[flow].admission.inputs
    return {given.name: _plain(payloads, given.value, given.visibility) for given in inputs}


def _children(
    record: Record, payloads: Mapping[Ref, bytes], flow: str, live: bool
) -> Iterator[ChildTrace]:
    """Not by `run_of`, which would go through the whole record for each."""
    outputs: dict[str, dict[str, Any]] = {path: {} for path in record.flows if path != flow}
    for path, step in record.steps.items():
        if step.output and step.started.gives_output and parent(path) != flow:
            output = _plain(payloads, step.output, step.started.visibility)
            outputs[parent(path)][last_segment(path)] = output
    for path in sorted(outputs, key=lambda path: record.flows[path].opened):
        child, found = record.flows[path], record.findings.get(path, ())
        status, stop = status_of(record, path, live=live), stop_of(record, path)
        failure = failure_of(stop, payloads) if stop else None
        if failure is not None:
            reason = f"{failure.message.removesuffix('.')}."
        else:
            reason = why_accepted(found) if status is Status.ACCEPTED else "It has not ended."
        yield ChildTrace(
            id=child_id(record.run_id, path),
            flow=child.admission.name,
            path=path,
            step=child.step or "",
            status=status,
            reason=reason,
            failure=failure,
            inputs=shown_inputs(record, payloads, path),
            outputs=outputs[path],
            findings=tuple(finding_of(record, each, payloads) for each in found),
            spent=spent_of(record.spent[path]),
            started_at=moment(child.started_us),
        )


def _upgrades(record: Record, payloads: Mapping[Ref, bytes], flow: str) -> Iterator[Upgrade]:
    def version(admission: Admission) -> str | None:
        data = payloads[admission.plan]
        return None if withheld_for(loads(data)) else read_plan(data).manifest.version

    done = record.upgrades
    for event, had, at_us in zip(done.events, done.replaced, done.times_us, strict=True):
        if within(event.flow, flow):
            yield Upgrade(
                flow=event.admission.name,
                by=event.by,
                at=moment(at_us),
                old_fingerprint=had.fingerprint,
                new_fingerprint=event.admission.fingerprint,
                old_version=version(had),
                new_version=version(event.admission),
                changes=read_detail(payloads, event.changes, Visibility.OPERATOR) or None,
            )


def _steps(record: Record, payloads: Mapping[Ref, bytes], live: bool) -> Iterator[StepTrace]:
    calls: dict[str, list[CallState]] = {}
    for state in sorted(record.calls.values(), key=lambda state: state.opened):
        calls.setdefault(state.call.step, []).append(state)
    workers: dict[str, list[Environment]] = {}
    for used in record.workers:
        workers.setdefault(used.step, []).append(used.environment)
    for path, step in record.steps.items():
        visibility = step.started.visibility
        cut_by_crash = step.status is StepStatus.RUNNING and not live
        yield StepTrace(
            id=path,
            kind=step.started.step_kind,
            status=StepStatus.SUSPENDED if cut_by_crash else step.status,
            sources=step.started.sources,
            attempts=step.started.attempt,
            started_at=moment(step.started_us),
            spent=spent_of(record.spent[path]),
            error=read_detail(payloads, step.error, visibility),
            calls=tuple(
                _call(record, state, payloads, visibility, live) for state in calls.get(path, ())
            ),
            workers=tuple(workers.get(path, ())),
        )


def _said_no(state: RequestState) -> Ref | None:
    """The reason for a no. A denied repeat's value is the first write's result instead."""
    answer = state.answer
    return answer.value if answer and not (answer.granted or state.request.repeats) else None


def _answers(record: Record, payloads: Mapping[Ref, bytes], flow: str) -> Iterator[Answer]:
    for state in record.requests:
        request, call = state.request, state.request.call
        if state.answer and within(request.step or request.account or ROOT, flow):
            step = record.steps.get(request.step or ROOT)
            visibility = step.started.visibility if step else Visibility.OPERATOR
            yield Answer(
                request=request.id,
                kind=request.request_kind,
                by=state.answer.by,
                granted=state.answer.granted,
                at=moment(state.answered_us),
                edited=state.answer.edited is not None,
                step=request.step,
                tool=call.tool if call and call.effect is not Effect.WAIT else None,
                call=call.id if call else None,
                reason=read_detail(payloads, _said_no(state), visibility),
            )


def _source_run(record: Record, state: CallState) -> str | None:
    if state.source is None or state.reused_from:
        return state.reused_from or None
    return record.run_id if state.source == state.repeats else record.started.parent


def _call(
    record: Record, state: CallState, payloads: Mapping[Ref, bytes], visibility: str, live: bool
) -> CallTrace:
    call = state.call
    cut_by_crash = state.status is CallStatus.SENT and not live
    return CallTrace(
        id=call.id,
        path=call.path,
        tool=call.tool,
        effect=call.effect,
        status=CallStatus.UNKNOWN if cut_by_crash else state.status,
        arguments=shown_arguments(call, payloads, visibility, state.edited),
        requested_arguments=shown_arguments(call, payloads, visibility) if state.edited else None,
        result=_plain(payloads, state.result, visibility) if state.result else None,
        error=read_detail(payloads, state.error, visibility),
        cost=state.cost,
        estimated=state.estimated,
        tries=state.tries,
        by=state.by,
        reused=state.source is not None,
        source_run=_source_run(record, state),
        source_call=None if state.reused_from else state.source,
        reused_from=state.reused_from or None,
        undoes=call.undoes or None,
        undone=any(each in record.undos.undone for each in (call.id, *enclosing_calls(call.path))),
        started_at=moment(state.started_us),
        seconds=max(0, state.ended_us - state.started_us) / 10**6,
    )

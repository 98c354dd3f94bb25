"""A record as a `Trace`."""

from collections.abc import Iterator, Mapping

from affidavit.contracts.limits import moment
from affidavit.contracts.names import ROOT
from affidavit.contracts.payloads import Ref, read_detail, shown
from affidavit.contracts.plans.plan import Environment
from affidavit.contracts.record.arguments import read_result, shown_arguments
from affidavit.contracts.record.calls import enclosing_calls
from affidavit.contracts.record.events import ArtifactMade, CallState
from affidavit.contracts.record.ledger import spent_of
from affidavit.contracts.record.state import Record
from affidavit.contracts.results import Answer, CallTrace, StepTrace, Trace
from affidavit.contracts.summaries.runs import refs_of_run, run_of
from affidavit.contracts.values.codec import decode_plain
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import CallStatus, StepStatus


def refs_of_trace(record: Record, flow: str = ROOT) -> set[Ref]:
    refs: set[Ref | None] = {given.value for given in record.flows[flow].admission.inputs}
    refs |= {record.started.origin, *record.plans}
    refs |= {p.event.value for p in record.products.values() if isinstance(p.event, ArtifactMade)}
    refs |= {ref for step in record.steps.values() for ref in (step.error, step.output)}
    for state in record.calls.values():
        refs |= {state.call.arguments, state.call.bound, state.edited, state.result, state.error}
    return {ref for ref in refs if ref} | refs_of_run(record, flow)


def trace_of(record: Record, payloads: Mapping[Ref, bytes], *, flow: str, live: bool) -> Trace:
    ref = record.started.origin
    origin = decode_plain(loads(payloads[ref])) if ref else None
    return Trace(
        run=run_of(record, payloads, flow=flow, live=live),
        inputs={
            given.name: decode_plain(loads(shown(payloads, given.value, given.visibility)))
            for given in record.flows[flow].admission.inputs
        },
        steps=tuple(_steps(record, payloads, live)),
        answers=tuple(_answers(record)),
        origin=origin if isinstance(origin, str) else None,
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


def _answers(record: Record) -> Iterator[Answer]:
    for state in record.requests:
        if state.answer:
            yield Answer(
                request=state.request.id,
                kind=state.request.request_kind,
                by=state.answer.by,
                granted=state.answer.granted,
                at=moment(state.answered_us),
                edited=state.answer.edited is not None,
            )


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
        result=read_result(shown(payloads, state.result, visibility), None)
        if state.result
        else None,
        error=read_detail(payloads, state.error, visibility),
        cost=state.cost,
        estimated=state.estimated,
        tries=state.tries,
        by=state.by,
        reused=state.source is not None,
        reused_from=state.reused_from or None,
        undoes=call.undoes or None,
        undone=any(each in record.undos.undone for each in (call.id, *enclosing_calls(call.path))),
        started_at=moment(state.started_us),
        seconds=max(0, state.ended_us - state.started_us) / 10**6,
    )

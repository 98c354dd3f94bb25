"""Comparing a replay with its record, exactly. Timing, ids and step order are no difference."""

from collections.abc import Iterator, Mapping

from affidavit.contracts.artifacts.records import artifact_id
from affidavit.contracts.judging.differences import call_difference, counterpart, value_difference
from affidavit.contracts.judging.reports import Difference
from affidavit.contracts.names import ROOT, lineage, parent
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.calls import enclosing_calls, may_have_written
from affidavit.contracts.record.events import ArtifactMade, CallState, Found, Stop
from affidavit.contracts.record.state import Record, StepState
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import (
    CallStatus,
    Effect,
    Result,
    Status,
    StepStatus,
    Verdict,
    Visibility,
)

_ENDED = (StepStatus.FINISHED, StepStatus.FAILED)


def was_cut(step: StepState | None) -> bool:
    """Whether a stop kept a recorded step from ending, so that its record just runs out."""
    return step is not None and (step.timed_out or step.status not in _ENDED)


def refs_to_compare(source: Record, replay: Record) -> set[Ref]:
    """The payloads that `compare` may need: those that the two records don't share."""

    def refs(record: Record) -> Iterator[tuple[str, Ref | None]]:
        for path, step in record.steps.items():
            yield path, step.output or step.error
            yield "", step.stray.arguments if step.stray else None
        for call_id, state in record.calls.items():
            yield call_id, state.call.arguments

    return {ref for _, ref in set(refs(source)) ^ set(refs(replay)) if ref}


def compare(
    source: Record, replay: Record, objection: Stop | None, payloads: Mapping[Ref, bytes]
) -> tuple[Difference, ...]:
    """Every difference, earliest first. `objection` is what arbitration has against the replay."""
    found: list[Difference] = []
    unmatched = _unmatched(source, replay)
    ordered = sorted(source.steps, key=lambda path: source.steps[path].closed or float("inf"))
    for path in dict.fromkeys((*ordered, *replay.steps)):
        if enclosing_calls(path):
            continue  # No tool is executed, so neither is a child flow that one ran.
        differences = _step(path, source, replay, unmatched.get(path, []), payloads)
        sides = (
            side.steps[path].started.visibility for side in (source, replay) if path in side.steps
        )
        visibility = Visibility.narrowest(*sides)
        found += (_as_visible(difference, visibility) for difference in differences)
    found += _products(source, replay)
    found += _write_order(source, replay)
    found += _findings(source, replay)
    status = objection.status if objection else Status.ACCEPTED
    if status is not source.status and not found:
        why = f" ({objection.summary})" if objection else ""
        message = f"The run was {source.status}, and would now be {status}{why}"
        found.append(
            Difference(kind="status", message=message, recorded=source.status, replayed=status)
        )
    return tuple(found)


def verdict_of(source: Record, differences: tuple[Difference, ...], drifted: bool) -> Verdict:
    if differences:
        return Verdict.UNACCEPTABLE
    if source.status is Status.NON_CERTIFIABLE:
        return Verdict.NON_CERTIFIABLE
    return Verdict.ACCEPTABLE_WITH_WARNINGS if drifted else Verdict.ACCEPTABLE


def _as_visible(difference: Difference, visibility: Visibility) -> Difference:
    if visibility is Visibility.OPERATOR:
        return difference
    message = f"Step {difference.step!r} differs in a {difference.kind}, whose values are withheld"
    return Difference(kind=difference.kind, message=message, step=difference.step)


def _products(source: Record, replay: Record) -> Iterator[Difference]:
    """Artifacts and evidence are named for their content, so a change gives another path."""
    for record, other, what in (source, replay, "was not made"), (replay, source, "is new"):
        for path, product in record.products.items():
            step = product.event.step
            before, after = source.steps.get(step), replay.steps.get(step)
            if path in other.products or not (before and before.output and after and after.output):
                continue
            finished = record.steps[step].finished
            owner = source.run_id
            if finished and artifact_id(owner, path) in finished.cites:
                kind = "artifact" if isinstance(product.event, ArtifactMade) else "evidence"
                message = f"In step {step!r}, the {kind} {artifact_id(owner, path)} {what}"
                yield Difference(kind="artifact", message=message, step=step)


def _unmatched(source: Record, replay: Record) -> dict[str, list[CallState]]:
    """By step, the recorded calls that the replay owed and didn't make."""
    skipped = {
        call_id
        for step in source.steps.values()
        if step.finished
        for call_id in step.finished.skipped
    }
    unmatched: dict[str, list[CallState]] = {}
    for call_id, state in source.calls.items():
        if call_id in replay.calls or call_id in skipped or enclosing_calls(state.call.path):
            continue
        step = source.steps[state.call.step]
        seen = state.status in (CallStatus.RETURNED, CallStatus.FAILED, CallStatus.DENIED)
        wrote = state.status is CallStatus.RETURNED and state.call.effect is Effect.WRITE
        if wrote or (seen and state.final and state.attempt == step.started.attempt):
            unmatched.setdefault(state.call.step, []).append(state)
    return unmatched


def _step(
    path: str,
    source: Record,
    replay: Record,
    unmatched: list[CallState],
    payloads: Mapping[Ref, bytes],
) -> Iterator[Difference]:
    before, after = source.steps.get(path), replay.steps.get(path)
    if after and after.stray and (unmatched or not was_cut(before)):
        yield call_difference(after.stray, counterpart(after.stray, unmatched), payloads)
        return
    if after is None and _is_downstream(path, source, replay):
        return
    if unmatched:
        writes = [state for state in unmatched if state.call.effect is Effect.WRITE]
        for state in dict.fromkeys((min(unmatched, key=lambda state: state.opened), *writes)):
            yield call_difference(None, state.call, payloads)
    if was_cut(before):
        return
    if before is None or after is None or before.status is not after.status:
        was, now = (_outcome(side, payloads) for side in (before, after))
        message = f"Step {path!r} {was} in the record, and {now} in the replay"
        yield Difference(kind="step", message=message, step=path, recorded=was, replayed=now)
    elif before.output and after.output and before.output != after.output:
        subject = f"The output of step {path!r}"
        pair = payloads[before.output], payloads[after.output]
        if difference := value_difference("output", subject, path, *pair):
            yield difference
    elif not before.output and before.error != after.error:
        was, now = (_outcome(side, payloads) for side in (before, after))
        if was != now:
            message = f"Step {path!r} {was} in the record, and {now} in the replay"
            yield Difference(kind="step", message=message, step=path, recorded=was, replayed=now)


def _is_downstream(path: str, source: Record, replay: Record) -> bool:
    """Whether a step is absent only because one before it went wrong, which is reported."""

    def went_wrong(other: str) -> bool:
        before, after = source.steps.get(other), replay.steps.get(other)
        return bool(before and before.output and not (after and after.output))

    flow = parent(path)
    sources = (f"{flow}/{name}" if flow else name for name in source.steps[path].started.sources)
    return any(map(went_wrong, (*sources, *lineage(flow))))


def _outcome(step: StepState | None, payloads: Mapping[Ref, bytes]) -> str:
    if step is None:
        return "did not run"
    if step.status is StepStatus.FAILED and step.error and step.error in payloads:
        return f"failed with {loads(payloads[step.error])['message']}"
    return "finished" if step.status is StepStatus.FINISHED else "did not finish"


def _write_order(source: Record, replay: Record) -> Iterator[Difference]:
    """Writes on one path that followed each other in the record, and now come the other way."""
    latest: dict[str, CallState] = {}
    for state in sorted(replay.calls.values(), key=lambda state: state.closed):
        recorded = source.calls.get(state.call.id)
        if recorded is None or not may_have_written(state) or enclosing_calls(state.call.path):
            continue
        before = latest.get(state.call.path)
        if before is not None and 0 < recorded.closed < before.opened:
            call = state.call
            message = (
                f"In step {call.step!r}, {call.tool} ({call.id[:8]}) now follows "
                f"{before.call.tool} ({before.call.id[:8]}), which it preceded in the record"
            )
            yield Difference(kind="write", message=message, step=call.step, tool=call.tool)
        latest[state.call.path] = recorded


def _findings(source: Record, replay: Record) -> Iterator[Difference]:
    """Checks that now find otherwise. One that a stop kept from running has nothing to match."""
    stopped = {path for path, flow in source.flows.items() if flow.stop is not None}
    before, after = _results(source), _results(replay)
    for key in dict.fromkeys((*before, *after)):
        flow, engine, rule = key
        was, now = before.get(key), after.get(key)
        if enclosing_calls(flow) or was is now or {was, now} == {None, Result.PASSED}:
            continue
        if engine == "guard" and now is None:
            continue  # The call that it now lets through is reported, or is inside a tool.
        if was is None and not stopped.isdisjoint(lineage(flow)):
            continue
        message = f"Check {rule!r} {_said(was)} in the record, and {_said(now)} in the replay"
        step = flow if flow != ROOT else None
        yield Difference(kind="finding", message=message, step=step, recorded=was, replayed=now)


def _results(record: Record) -> dict[tuple[str, str, str], Result]:
    findings: list[Found] = [found for group in record.findings.values() for found in group]
    worst_last = sorted(findings, key=lambda found: found.result is not Result.PASSED)
    return {(found.flow, found.engine, found.rule): found.result for found in worst_last}


def _said(result: Result | None) -> str:
    return "did not run" if result is None else "crashed" if result is Result.ERROR else result

"""How one step or check differs between two records: its calls, artifacts, outcome and findings."""

from collections import Counter
from collections.abc import Iterable, Iterator

from attrs import evolve

from affidavit.contracts.artifacts.records import artifact_id
from affidavit.contracts.matching.differences import in_step
from affidavit.contracts.matching.history import is_own
from affidavit.contracts.names import ROOT, join, lineage, parent, step_name, within
from affidavit.contracts.record.events import ArtifactMade, EvidenceGiven, Found
from affidavit.contracts.record.state import StepState
from affidavit.contracts.verdicts.comparison.calls import call_differences
from affidavit.contracts.verdicts.comparison.pair import Pair, Side, as_visible, matched, was_cut
from affidavit.contracts.verdicts.reports import Difference
from affidavit.contracts.vocabulary import CallStatus, Result, StepStatus, TurnKind

MOST_OF_A_KIND = 20
"""How many differences of one kind are listed for a step."""

_Made = ArtifactMade | EvidenceGiven


def every_step(
    pair: Pair, steps: Iterable[tuple[StepState | None, StepState | None]]
) -> Iterator[Difference]:
    flows_seen = set()
    for before, after in steps:
        present = [step.started for step in (before, after) if step]
        old_flow, new_flow = parent(present[0].step), parent(present[-1].step)
        # A child flow's path holds a digest of its inputs.
        if old_flow != new_flow and old_flow not in flows_seen:
            flows_seen.add(old_flow)
            yield from input_differences(pair, old_flow, new_flow)
        levels = [started.visibility for started in present]
        for difference in _some_of_each_kind(_everything(pair, before, after)):
            yield as_visible(difference, levels)


def input_differences(pair: Pair, old_flow: str, new_flow: str) -> Iterator[Difference]:
    old, new = pair.old.record.flows[old_flow], pair.new.record.flows[new_flow]
    of_child = f" of the flow that {step_name(old.step)!r} runs" if old.step else ""
    for was, now in matched(old.admission.inputs, new.admission.inputs, lambda given: given.name):
        given = [side for side in (was, now) if side]
        name = given[0].name
        subject = f"Input {name!r}{of_child}"
        about = Difference(kind="input", message=subject, step=old.step, name=name)
        place = (join(pair.old.name_of(old_flow), name),)
        found: Iterable[Difference]
        if was and now:
            found = pair.values(about, place, was.value, now.value)
        else:
            said = ("is given" if side else "is not given" for side in (was, now))
            found = [pair.whole(evolve(about, message=pair.both(subject, *said)), place)]
        levels = [side.visibility for side in given]
        levels += (
            side.record.steps[flow.step].started.visibility
            for side, flow in ((pair.old, old), (pair.new, new))
            if flow.step
        )
        yield from (as_visible(difference, levels) for difference in found)


def _some_of_each_kind(found: Iterable[Difference]) -> Iterator[Difference]:
    seen: Counter[tuple[str, bool]] = Counter()
    for difference in found:
        seen[key := (difference.kind, difference.tolerated)] += 1
        if seen[key] <= MOST_OF_A_KIND:
            yield difference


def _everything(
    pair: Pair, before: StepState | None, after: StepState | None
) -> Iterator[Difference]:
    calls = call_differences(pair, before, after)
    if pair.is_replay and before and not after and _is_downstream(pair, before):
        if not pair.stalled:
            yield from (evolve(each, unreached=True) for each in calls if each.kind == "write")
        return
    if pair.is_replay and before and not after and (runner := _moved_on_from(pair, before)):
        yield from (each for each in calls if each.kind == "write" and runner.finished)
        return
    if after and after.stray and pair.left_old_code(path := after.started.step):
        message = f"{in_step(path)} the call to {after.stray.tool} is not in the record, "
        message += "which older code made before an upgrade"
        yield Difference(kind="evidence", message=message, step=path, tool=after.stray.tool)
        return
    if after and (path := after.started.step) in pair.stalled:
        yield from calls
        message = (
            f"Step {step_name(path)!r} could not finish: a fresh call didn't fit the flow's "
            "budget, or needed a person. Raise the budget, or make fewer tools fresh"
        )
        doubts = (s.doubt for p, s in pair.new.record.steps.items() if s.doubt and within(p, path))
        if any(pair.left_old_code(p) for p in pair.new.record.steps if within(p, path)):
            return
        yield Difference(kind="evidence", message=next(doubts, message), step=path)
        return
    if not (before and after):
        yield from _outcome(pair, before, after)
        yield from calls
        return
    explained = False
    for difference in calls:
        explained |= after.stray is not None and not difference.tolerated
        yield difference
    if explained or (pair.is_replay and was_cut(before)):
        return
    if before.finished and after.finished:
        yield from _products(pair, before, after)
    yield from _outcome(pair, before, after)


def _is_downstream(pair: Pair, step: StepState) -> bool:
    """Whether a step is absent only because one before it went wrong, which is reported."""

    def went_wrong(other: str) -> bool:
        before, after = pair.old.record.steps.get(other), pair.new.record.steps.get(other)
        return bool(before and before.output and not (after and after.output))

    flow = parent(step.started.step)
    sources = (join(flow, name) for name in step.started.sources)
    return any(map(went_wrong, (*sources, *lineage(flow))))


def _moved_on_from(pair: Pair, step: StepState) -> StepState | None:
    """The step whose earlier attempt ran this one's child flow, if its last attempt didn't."""
    record = pair.old.record
    for path in lineage(step.started.step):
        flow = record.flows.get(path)
        if flow and flow.step and is_own(parent(path), flow.step):
            runner, turns = record.steps[flow.step], pair.old.turns.get(flow.step)
            if (
                flow.attempt < runner.started.attempt
                and turns
                and (TurnKind.ASK, path) not in turns
            ):
                return runner
    return None


def _outcome(pair: Pair, before: StepState | None, after: StepState | None) -> Iterator[Difference]:
    step, side = (before, pair.old) if before else (after, pair.new)
    assert step is not None
    path = step.started.step
    if pair.is_replay and was_cut(before):
        return
    if step.started.judge:
        return  # What counts of a model judge is its finding.
    place, name = (side.name_of(path),), step_name(path)
    if before and after and before.output and after.output:
        about = Difference(kind="output", message=f"The output of step {name!r}", step=path)
        yield from pair.values(about, place, before.output, after.output)
    elif (was := _ending(pair, before)) != (now := _ending(pair, after)):
        message = pair.both(f"Step {name!r}", was, now)
        difference = Difference(kind="step", message=message, step=path, recorded=was, replayed=now)
        # How many child flows a step runs is part of what may differ. A failure never is.
        optional = parent(path) != ROOT and not (before and after) and step.finished
        yield pair.whole(difference, place if optional else None)


def _ending(pair: Pair, step: StepState | None) -> str:
    if step is None:
        return "did not run"
    if step.status is StepStatus.FAILED:
        return f"failed{pair.error_text(step.error)}"
    return "finished" if step.status is StepStatus.FINISHED else "did not finish"


def _products(pair: Pair, before: StepState, after: StepState) -> Iterator[Difference]:
    for was, now in matched(
        _made(pair.old, before),
        _made(pair.new, after),
        lambda made: made.path,
        lambda made: (_label(made), made.value if isinstance(made, ArtifactMade) else made.passed),
        _label,
    ):
        sides = [made for made in (was, now) if made]
        levels = [made.visibility for made in sides if isinstance(made, ArtifactMade)]
        yield from (as_visible(found, levels) for found in _product(pair, sides[0], was, now))


def _made(side: Side, step: StepState) -> list[_Made]:
    """What the pass that finished made. A replay names its artifacts as its source does."""
    assert step.finished is not None
    cited, record = set(step.finished.cites), side.record
    owners = [record.run_id, *filter(None, [record.started.parent])]
    events = (product.event for product in side.products.get(step.started.step, ()))
    return [e for e in events if any(artifact_id(owner, e.path) in cited for owner in owners)]


def _label(made: _Made) -> tuple[str, str]:
    if isinstance(made, ArtifactMade):
        return "artifact", made.name or made.schema
    return "evidence", made.evidence_kind


def _product(pair: Pair, made: _Made, was: _Made | None, now: _Made | None) -> Iterator[Difference]:
    what, name = _label(made)
    subject = f"{in_step(made.step)} the {what} {name!r}"
    about = Difference(kind="artifact", message=subject, step=made.step, name=name)
    place = (f"{what}:{name}",)
    if not (was and now):
        said = ("was made" if side else "was not made" for side in (was, now))
        yield pair.whole(evolve(about, message=pair.both(subject, *said)), place)
        return
    if was.path == now.path:
        return
    if isinstance(was, ArtifactMade) and isinstance(now, ArtifactMade):
        yield from pair.values(about, place, was.value, now.value)
    old, new = _description(pair, was), _description(pair, now)
    if changed := [field for field in old if old[field] != new[field]]:
        message = f"{subject} differs in its {' and '.join(changed)}"
        yield pair.whole(evolve(about, message=message), place)


def _description(pair: Pair, made: _Made) -> dict[str, object]:
    if isinstance(made, EvidenceGiven):
        return {
            "result": (made.passed, made.deterministic),
            "detail": made.detail,
            "artifacts": sorted(map(pair.without_ids, made.artifacts)),
        }
    return {
        "schema": (made.schema, made.schema_version),
        "sources": (sorted(map(pair.without_ids, made.sources)), bool(made.revises)),
        "scope": made.scope,
        "role": made.role,
        "visibility": made.visibility,
    }


def finding_differences(pair: Pair, *, relied_on: bool = False) -> Iterator[Difference]:
    """With `relied_on`, a change was tolerated as the checks hold, so a removed check counts."""
    flows = pair.old.record.flows
    stopped = {path for path, flow in flows.items() if flow.stop is not None}
    calls = pair.old.record.calls.values()
    inherited = {s.by for s in calls if s.status is CallStatus.DENIED and s.source is not None}
    for old, new in matched(
        _worst(pair, pair.old),
        _worst(pair, pair.new),
        lambda found: (found.flow, found.engine, found.rule),
        lambda found: (_owner(pair, found.flow), found.engine, found.rule),
    ):
        found = old or new
        assert found is not None
        was, now = (side.result if side else None for side in (old, new))
        dropped = relied_on and now is None and found.engine == "check" and not found.flow
        if was is now or ({was, now} == {None, Result.PASSED} and not dropped):
            continue
        if pair.stalled and now is None:
            continue
        if pair.is_replay and found.engine == "guard" and now is None:
            continue  # The call that it now lets through is reported, or is inside a tool.
        if pair.is_replay and found.engine == "guard" and was is None and found.rule in inherited:
            continue  # A fork took the refusal from its parent, and asked no guard.
        if pair.is_replay and was is None and not stopped.isdisjoint(lineage(found.flow)):
            continue  # A stop kept it from running, so there is nothing to match.
        yield Difference(
            kind="finding",
            message=pair.both(f"Check {found.rule!r}", _said(was), _said(now)),
            step=found.flow or None,
            name=found.rule,
            recorded=was,
            replayed=now,
        )


def _owner(pair: Pair, flow: str) -> str:
    return (pair.old if flow in pair.old.record.flows else pair.new).name_of(flow)


def _worst(pair: Pair, side: Side) -> list[Found]:
    findings = [f for group in side.record.findings.values() for f in group if pair.sees(f.flow)]
    worst_last = sorted(findings, key=lambda found: found.result is not Result.PASSED)
    return list({(found.flow, found.engine, found.rule): found for found in worst_last}.values())


def _said(result: Result | None) -> str:
    return "did not run" if result is None else "crashed" if result is Result.ERROR else result

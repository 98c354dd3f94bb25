"""The way from a packet's verdicts back to its source evidence."""

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import evolve

from affidavit.contracts.artifacts.records import (
    artifact_id,
    artifacts_of,
    declared_sources,
    evidence_of,
)
from affidavit.contracts.names import JUDGE_SEGMENT, ROOT, join
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.events import Found
from affidavit.contracts.record.state import Record
from affidavit.contracts.values.jsontext import Json, loads
from affidavit.contracts.vocabulary import Result, StepKind
from affidavit.packets.bundle import RunBundle
from affidavit.packets.layout import Holding
from affidavit.packets.results import Link

DECISION = "decision"


def walk_back(bundle: RunBundle, holdings: Mapping[Ref, Holding]) -> tuple[Link, ...]:
    """Breadth first, from the replays and judgments, or with none, from the run's decision."""
    verdicts = [_verdict(chain.record) for chain in bundle.chains[1:]]
    known = {link.id: link for link in _links(bundle)}
    way = [*verdicts, known[DECISION]]
    seen = {DECISION}
    for link in way:
        for source in link.rests_on:
            if source not in seen:
                seen.add(source)
                way.append(known.get(source) or _outside(source))
    return tuple(evolve(link, held=holdings.get(link.payload or "")) for link in way)


def _outside(source: str) -> Link:
    return Link(id=source, kind="outside", says="not in this packet: export its own run")


def _verdict(record: Record) -> Link:
    outcome, payload, mode = "stopped before it had a verdict", None, record.started.mode
    if judged := record.judged:
        outcome, payload = f"{judged.status} under another policy", judged.policy
    elif record.sealed and record.sealed.verdict:
        outcome, payload = str(record.sealed.verdict), record.sealed.report
    return Link(
        id=f"{mode}:{record.run_id}",
        kind=str(mode),
        says=outcome,
        rests_on=(DECISION,),
        payload=payload,
    )


def _links(bundle: RunBundle) -> Iterator[Link]:
    run = bundle.run
    findings = [found for flow in run.findings.values() for found in flow]
    grounds = [_finding(run, number, found) for number, found in enumerate(findings, 1)]
    grounds += _evidence(run)
    yield from grounds
    stop = run.flows[ROOT].stop or run.divergence
    yield Link(
        id=DECISION,
        kind=DECISION,
        says=f"{run.status}: {stop.summary}" if stop else str(run.status),
        rests_on=(*(link.id for link in grounds), *(_place(run, path) for path in run.steps)),
        payload=stop.detail if stop else None,
    )
    yield from _made(bundle)
    yield from _calls(run)
    yield from _datasets(bundle)


def _place(run: Record, path: str) -> str:
    return artifact_id(run.run_id, path)


def _finding(run: Record, number: int, found: Found) -> Link:
    paths = [join(found.flow, target) for target in found.targets]
    if (judge := join(found.flow, JUDGE_SEGMENT + found.rule)) in run.steps:
        paths.append(judge)
    return Link(
        id=f"finding:{number}",
        kind="finding",
        says=f"{found.engine} {found.rule!r}: {found.result}",
        rests_on=(
            *(_place(run, path) for path in paths),
            *(f"call:{call}" for call in found.calls if call in run.calls),
        ),
        payload=found.reason,
    )


def _evidence(run: Record) -> Iterator[Link]:
    for _, given in evidence_of(run):
        yield Link(
            id=_place(run, given.path),
            kind="evidence",
            says=f"{given.evidence_kind}: {Result.PASSED if given.passed else Result.FAILED}",
            rests_on=given.artifacts or (_place(run, given.step),),
            payload=given.detail,
        )


def _made(bundle: RunBundle) -> Iterator[Link]:
    """Artifacts, the passages that retrievals returned, and steps that gave no output."""
    run = bundle.run
    calls: dict[str, list[str]] = {}
    for state in sorted(run.calls.values(), key=lambda state: state.opened):
        calls.setdefault(_place(run, state.call.step), []).append(f"call:{state.call.id}")
    for artifact in artifacts_of(run):
        step = run.steps.get(artifact.step or "")
        retrieved = step is not None and step.started.step_kind is StepKind.RETRIEVAL
        data = bundle.payloads.get(artifact.content_hash) if retrieved else None
        passages = [_passage(part) for part in _passages(loads(data))] if data else []
        yield from passages
        sources = (*artifact.source_artifact_ids, *calls.get(artifact.id, ()))
        yield Link(
            id=artifact.id,
            kind="artifact",
            says=f"{artifact.scope} from {artifact.producer_role}",
            rests_on=tuple(dict.fromkeys((*sources, *(passage.id for passage in passages)))),
            payload=artifact.content_hash,
        )
    for path, step in run.steps.items():
        if step.finished is None or not step.started.gives_output:
            yield Link(
                id=_place(run, path),
                kind="step",
                says=f"{step.status}, {'as an undo' if step.started.undoes else 'with no output'}",
                rests_on=(*declared_sources(run, path), *calls.get(_place(run, path), ())),
                payload=step.error,
            )


def _calls(run: Record) -> Iterator[Link]:
    for state in run.calls.values():
        by = f", decided by {state.by!r}" if state.by else ""
        undone = ", and undone" if state.call.id in run.undos.undone else ""
        write = state.call.undoes
        yield Link(
            id=f"call:{state.call.id}",
            kind="call",
            says=f"{state.call.effect} {state.call.tool}: {state.status}{by}{undone}",
            rests_on=(f"call:{write}",) if write in run.calls else (),
            payload=state.result or state.error,
        )


def _passages(tree: Json) -> Iterator[Mapping[str, Any]]:
    stack = [tree]
    while stack:
        match stack.pop():
            case {"dataset": str(), "location": str(), "hash": str()} as passage:
                yield passage
            case dict(fields):
                stack += reversed(fields.values())
            case list(items):
                stack += reversed(items)


def _passage(part: Mapping[str, Any]) -> Link:
    return Link(
        id=f"passage:{part['dataset']}:{part['location']}:{part['hash'][:12]}",
        kind="passage",
        says=f"text with hash {part['hash']}",
        rests_on=(f"dataset:{part['dataset']}",),
    )


def _datasets(bundle: RunBundle) -> Iterator[Link]:
    for ref in dict.fromkeys(flow.admission.plan for flow in bundle.run.flows.values()):
        plan = bundle.plan(ref)
        for dataset in plan.manifest.datasets if plan else ():
            says = f"version {dataset.version}, pinned by hash {dataset.hash}"
            yield Link(id=f"dataset:{dataset.id}", kind="dataset", says=says)

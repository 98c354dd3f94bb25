"""Artifacts, evidence and lineage as hosts and steps see them, read from a run's state."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Protocol

from attrs import asdict, field, frozen

from affidavit.contracts.added_fields import ADDED
from affidavit.contracts.limits import moment
from affidavit.contracts.names import CHILD_MARK, join, last_segment, parent, step_name
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.events import ArtifactMade, EvidenceGiven, Input, RunStarted, Warned
from affidavit.contracts.record.state import FlowState, Product, Record, StepState
from affidavit.contracts.vocabulary import Mode, Scope, Status, Visibility


@frozen(kw_only=True)
class ArtifactRecord:
    """All that is known of an artifact but its content. It never changes."""

    id: str
    name: str | None
    schema: str
    schema_version: int
    producer_role: str
    run_id: str
    step: str | None
    """The step that produced it, or for a child flow's input, the step that ran the child."""
    tenant: str
    scope: Scope
    position: int
    """The sequence number of the event that recorded it."""
    source_artifact_ids: tuple[str, ...]
    revises: str | None
    content_hash: Ref
    size_bytes: int
    created_at: datetime
    visibility: Visibility


@frozen(kw_only=True)
class Artifact(ArtifactRecord):
    """Its `payload` is an `af.Withheld` for a reader who may not see it, or once it is erased."""

    payload: Any
    narrative: str | None = None
    """For the operator. No step can read it, and it decides nothing."""


@frozen(kw_only=True)
class Evidence:
    id: str
    kind: str
    deterministic: bool
    passed: bool
    artifact_ids: tuple[str, ...]
    detail: str | None
    run_id: str
    step: str
    tenant: str
    position: int
    created_at: datetime


class RunState(Protocol):
    """What a live `Fold` and a frozen `Record` both have."""

    @property
    def tenant(self) -> str: ...
    @property
    def run_id(self) -> str: ...
    @property
    def started(self) -> RunStarted: ...
    @property
    def flows(self) -> Mapping[str, FlowState]: ...
    @property
    def steps(self) -> Mapping[str, StepState]: ...
    @property
    def products(self) -> Mapping[str, Product]: ...


def artifact_id(run_id: str, path: str) -> str:
    return f"{run_id}{CHILD_MARK}{path}"


def split_id(artifact: str) -> tuple[str, str]:
    run_id, _, path = artifact.partition(CHILD_MARK)
    return run_id, path


def artifact_run_id(run_id: str, started: RunStarted) -> str:
    """The run id in the ids of a run's artifacts: its own, or its source's if it reruns one."""
    return started.parent if started.mode.reruns and started.parent else run_id


def not_live(artifact: str, mode: Mode) -> list[Warned]:
    """A warning for a run that builds on what was simulated, observed or made unsafely."""
    summary = f"Artifact {artifact} comes from a run whose mode was {mode}, not live."
    return [] if mode is Mode.LIVE else [Warned("artifact.not_live", summary)]


def with_payload(record: ArtifactRecord, payload: object, narrative: str | None = None) -> Artifact:
    return Artifact(**asdict(record, recurse=False), payload=payload, narrative=narrative)


def declared_sources(run: RunState, step: str) -> tuple[str, ...]:
    """The ids of the outputs and inputs that a step depends on."""
    flow, owner = parent(step), artifact_run_id(run.run_id, run.started)
    inputs = {given.name for given in run.flows[flow].admission.inputs}
    paths = (join(flow, name) for name in run.steps[step].started.sources)
    return tuple(
        artifact_id(owner, path)
        for path in paths
        if path in run.steps or last_segment(path) in inputs
    )


def artifact_at(run: RunState, path: str) -> ArtifactRecord | None:
    if step := run.steps.get(path):
        return _output(run, path, step)
    if (product := run.products.get(path)) and isinstance(product.event, ArtifactMade):
        return _made(run, product, product.event)
    flow = run.flows.get(parent(path))
    for given in flow.admission.inputs if flow else ():
        if flow and given.name == last_segment(path):
            return _input(run, path, flow, given)
    return None


def artifacts_of(run: RunState) -> list[ArtifactRecord]:
    inputs = (join(p, i.name) for p, flow in run.flows.items() for i in flow.admission.inputs)
    found = (artifact_at(run, path) for path in (*inputs, *run.steps, *run.products))
    return sorted(filter(None, found), key=lambda record: record.position)


def evidence_of(run: RunState) -> Iterator[tuple[Product, EvidenceGiven]]:
    for product in run.products.values():
        if isinstance(product.event, EvidenceGiven):
            yield product, product.event


def as_evidence(
    tenant: str, run_id: str, product: Product, event: EvidenceGiven, detail: str | None
) -> Evidence:
    return Evidence(
        id=artifact_id(run_id, event.path),
        kind=event.evidence_kind,
        deterministic=event.deterministic,
        passed=event.passed,
        artifact_ids=event.artifacts,
        detail=detail,
        run_id=run_id,
        step=event.step,
        tenant=tenant,
        position=product.seq,
        created_at=moment(product.at_us),
    )


def _identity(run: RunState, path: str, seq: int, at_us: int) -> dict[str, Any]:
    owner = artifact_run_id(run.run_id, run.started)
    return {
        "id": artifact_id(owner, path),
        "run_id": owner,
        "tenant": run.tenant,
        "position": seq,
        "created_at": moment(at_us),
    }


def _role(step: StepState) -> str:
    return step.started.role or step.started.step_kind.value


def _output(run: RunState, path: str, step: StepState) -> ArtifactRecord | None:
    finished = step.finished
    if finished is None or not step.started.gives_output:
        return None
    evidence = {p for p in (split_id(i)[1] for i in finished.cites) if _is_evidence(run, p)}
    cites = (cited for cited in finished.cites if split_id(cited)[1] not in evidence)
    return ArtifactRecord(
        **_identity(run, path, step.closed, step.ended_us),
        name=last_segment(path),
        schema=finished.schema,
        schema_version=finished.schema_version,
        producer_role=_role(step),
        step=path,
        scope=Scope.OUTPUT,
        source_artifact_ids=tuple(dict.fromkeys((*declared_sources(run, path), *cites))),
        revises=None,
        content_hash=finished.output,
        size_bytes=finished.size,
        visibility=Visibility(step.started.visibility),
    )


def _is_evidence(run: RunState, path: str) -> bool:
    return path in run.products and isinstance(run.products[path].event, EvidenceGiven)


def _made(run: RunState, product: Product, event: ArtifactMade) -> ArtifactRecord:
    declared = () if event.scope is Scope.CONTEXT else declared_sources(run, event.step)
    return ArtifactRecord(
        **_identity(run, event.path, product.seq, product.at_us),
        name=event.name,
        schema=event.schema,
        schema_version=event.schema_version,
        producer_role=event.role or _role(run.steps[event.step]),
        step=event.step,
        scope=event.scope,
        source_artifact_ids=tuple(dict.fromkeys((*declared, *event.sources))),
        revises=event.revises,
        content_hash=event.value,
        size_bytes=event.size,
        visibility=Visibility(event.visibility),
    )


def _input(run: RunState, path: str, flow: FlowState, given: Input) -> ArtifactRecord:
    caller = run.steps.get(flow.step or "")
    sources = declared_sources(run, flow.step) if caller and flow.step else ()
    return ArtifactRecord(
        **_identity(run, path, flow.opened, flow.started_us),
        name=given.name,
        schema=given.schema,
        schema_version=given.schema_version,
        producer_role=_role(caller) if caller else "host",
        step=flow.step,
        scope=Scope.INPUT,
        source_artifact_ids=tuple(dict.fromkeys((*sources, *filter(None, [given.source])))),
        revises=None,
        content_hash=given.value,
        size_bytes=given.size,
        visibility=Visibility(given.visibility),
    )


@frozen(kw_only=True)
class Consumer:
    run_id: str
    step: str | None
    artifact_id: str | None
    """What it made from the artifact, or `None` if its step gave no output."""


@frozen(kw_only=True)
class Stale:
    artifact_id: str
    revised_by: tuple[str, ...]


@frozen(kw_only=True)
class Origin:
    """A place in a dataset that a retrieval among the artifact's ancestors returned."""

    dataset: str
    location: str
    hash: str
    artifact_id: str
    cited: bool
    """A claim among the artifact's ancestors quotes it."""
    text: str = field(default="", metadata=ADDED)
    start: int | None = field(default=None, metadata=ADDED)
    """Where `text` begins at `location`, in bytes."""
    quotes: tuple[str, ...] = field(default=(), metadata=ADDED)
    """What those claims quote from it, whether or not that is in `text`."""


@frozen(kw_only=True)
class Lineage:
    artifact: Artifact
    reason: str
    """Why it exists, in a sentence."""
    run_status: Status
    sources: tuple[ArtifactRecord, ...]
    ancestors: tuple[ArtifactRecord, ...]
    """Its sources, theirs, and so on across runs, nearest first."""
    origins: tuple[Origin, ...]
    consumers: tuple[Consumer, ...]
    evidence: tuple[Evidence, ...]
    revised_by: tuple[str, ...]
    stale: tuple[Stale, ...]
    """Ancestors that have been revised since, other than on the way to this artifact."""


def consumers_in(record: Record, artifact: str) -> Iterator[Consumer]:
    for made in artifacts_of(record):
        if artifact in made.source_artifact_ids:
            yield Consumer(run_id=record.run_id, step=made.step, artifact_id=made.id)
    for path, step in record.steps.items():
        if step.finished is None and artifact in declared_sources(record, path):
            yield Consumer(run_id=record.run_id, step=path, artifact_id=None)


def stale_among(
    line: Iterable[ArtifactRecord], revisions: dict[str, list[str]]
) -> tuple[Stale, ...]:
    """`line` is an artifact and then its ancestors. `revisions` maps an id to those revising it."""
    records = list(line)
    own = {record.id for record in records}
    newer = {r.id: [i for i in revisions.get(r.id, ()) if i not in own] for r in records[1:]}
    return tuple(Stale(artifact_id=old, revised_by=tuple(ids)) for old, ids in newer.items() if ids)


def reason_for(artifact: ArtifactRecord, flow: str) -> str:
    run = f"run {artifact.run_id} of flow {flow!r}"
    maker = f"step {step_name(artifact.step or '')!r} ({artifact.producer_role}) in {run}"
    if artifact.revises:
        return f"It is a revision of {artifact.revises}, made by {maker}."
    match artifact.scope:
        case Scope.INPUT if artifact.step is None:
            return f"The host gave it as input {artifact.name!r} to {run}."
        case Scope.INPUT:
            return f"It is input {artifact.name!r} of a child flow that was run by {maker}."
        case Scope.OUTPUT:
            return f"It is the output of {maker}."
        case Scope.SESSION:
            return f"It is an item that was appended to the run's session by {maker}."
        case Scope.CONTEXT:
            return f"It is a context that was compiled for {maker}."
    return f"It was made along the way by {maker}."

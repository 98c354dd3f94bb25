"""Why an artifact exists: who produced it, from what, and what consumed it."""

from collections.abc import Iterable, Iterator

from attrs import frozen

from affidavit.contracts.artifacts.records import (
    Artifact,
    ArtifactRecord,
    Evidence,
    artifacts_of,
    declared_sources,
)
from affidavit.contracts.record.state import Record
from affidavit.contracts.vocabulary import Scope, Status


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
    maker = f"step {artifact.step!r} ({artifact.producer_role}) in {run}"
    if artifact.revises:
        return f"It is a revision of {artifact.revises}, made by {maker}."
    match artifact.scope:
        case Scope.INPUT if artifact.step is None:
            return f"The host gave it as input {artifact.name!r} to {run}."
        case Scope.INPUT:
            return f"It is input {artifact.name!r} of a child flow that was run by {maker}."
        case Scope.OUTPUT:
            return f"It is the output of {maker}."
        case Scope.CONTEXT:
            return f"It is a context that was compiled for {maker}."
    return f"It was made along the way by {maker}."

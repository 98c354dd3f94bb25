"""Following artifacts to their sources and consumers, across runs."""

from collections.abc import Mapping
from typing import Any

from affidavit.contracts.artifacts.origins import origins_of
from affidavit.contracts.artifacts.records import (
    Artifact,
    ArtifactRecord,
    Evidence,
    Lineage,
    Origin,
    artifact_at,
    artifacts_of,
    as_evidence,
    consumers_in,
    evidence_of,
    reason_for,
    split_id,
    stale_among,
    with_payload,
)
from affidavit.contracts.payloads import Ref, read_detail, shown
from affidavit.contracts.record.events import ArtifactMade
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.values.codec import decode, decode_plain
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Mode, Scope, Status, StepKind, Visibility
from affidavit.runtime.reader import FoldedRun, Reader, folded


class LineageReader:
    """Reads a tenant's artifacts for one question, and each run only once."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._runs: dict[str, FoldedRun] = {}

    async def artifact(self, artifact_id: str, annotation: Any = None) -> Artifact:
        record = await self._record(artifact_id)
        told = _narrative(self._runs[record.run_id].record, record)
        payloads = await self._reader.checked_payloads({record.content_hash, *filter(None, [told])})
        return _read(record, told, payloads, annotation)

    async def artifacts(self, run: Record) -> list[Artifact]:
        records = [(record, _narrative(run, record)) for record in artifacts_of(run)]
        refs = {ref for record, told in records for ref in (record.content_hash, told) if ref}
        payloads = await self._reader.checked_payloads(refs)
        return [_read(record, told, payloads, None) for record, told in records]

    def mode_of(self, artifact_id: str) -> Mode:
        """The mode of the run that made an artifact, which must have been read already."""
        return self._runs[split_id(artifact_id)[0]].record.started.mode

    async def evidence(self, run: Record, about: str | None) -> list[Evidence]:
        given = [(p, e) for p, e in evidence_of(run) if about is None or about in e.artifacts]
        payloads = await self._reader.payloads(event.detail for _, event in given if event.detail)
        return [
            as_evidence(
                run.tenant,
                run.run_id,
                product,
                event,
                read_detail(payloads, event.detail, run.steps[event.step].started.visibility),
            )
            for product, event in given
        ]

    async def revisions(self, ids: list[str]) -> dict[str, list[str]]:
        """By id, the artifacts that revise these, in any run."""
        runs = {split_id(artifact)[0] for artifact in ids}
        await self._load(*runs, *await self._reader.citing_runs(ids))
        revisions: dict[str, list[str]] = {}
        for found in self._runs.values():
            for path, product in found.record.products.items():
                if isinstance(product.event, ArtifactMade) and product.event.revises:
                    revision = artifact_at(found.record, path)
                    assert revision is not None
                    revisions.setdefault(product.event.revises, []).append(revision.id)
        return revisions

    async def why(self, artifact_id: str) -> Lineage:
        artifact = await self.artifact(artifact_id)
        line: list[ArtifactRecord] = [artifact]
        seen = {artifact.id}
        for record in line:
            sources = [source for source in record.source_artifact_ids if source not in seen]
            seen.update(sources)
            line += [await self._record(source) for source in sources]
        revisions = await self.revisions([record.id for record in line])
        runs = [found.record for found in self._runs.values()]
        home = self._runs[artifact.run_id]
        interrupted = home.record.status is Status.RUNNING and not home.live
        return Lineage(
            artifact=artifact,
            reason=reason_for(artifact, home.record.started.flow.name),
            run_status=Status.INTERRUPTED if interrupted else home.record.status,
            sources=tuple(r for r in line if r.id in artifact.source_artifact_ids),
            ancestors=tuple(line[1:]),
            origins=await self._origins(line),
            consumers=tuple(found for run in runs for found in consumers_in(run, artifact.id)),
            evidence=tuple([e for run in runs for e in await self.evidence(run, artifact.id)]),
            revised_by=tuple(revisions.get(artifact.id, ())),
            stale=stale_among(line, revisions),
        )

    async def _load(self, *run_ids: str) -> None:
        wanted = [run_id for run_id in dict.fromkeys(run_ids) if run_id not in self._runs]
        for stored in await self._reader.still_stored(wanted) if wanted else ():
            self._runs[stored.entries[0].run_id] = folded(stored)

    async def _record(self, artifact_id: str) -> ArtifactRecord:
        readable = isinstance(artifact_id, str) and artifact_id.isprintable()
        run_id, path = split_id(artifact_id if readable else "")
        await self._load(run_id)
        found = self._runs.get(run_id)
        record = artifact_at(found.record, path) if found else None
        if record is None or record.id != artifact_id:
            known = [record.id for record in artifacts_of(found.record)] if found else []
            raise Refusal(
                "artifact.unknown",
                f"Tenant {self._reader.tenant!r} has no artifact {artifact_id!r}. An id is "
                f"RUN~STEP or RUN~INPUT.{suggestion(str(artifact_id), known)}",
            )
        return record

    async def _origins(self, line: list[ArtifactRecord]) -> tuple[Origin, ...]:
        """The dataset passages that the retrieval steps among these artifacts returned.

        One is `cited` if a reasoning step's output quotes it. No narrative is searched.
        """

        def outputs(kind: StepKind) -> list[ArtifactRecord]:
            return [
                record
                for record in line
                if record.scope is Scope.OUTPUT
                and record.visibility is Visibility.OPERATOR
                and self._runs[record.run_id].record.steps[record.step or ""].started.step_kind
                is kind
            ]

        retrievals, reasonings = outputs(StepKind.RETRIEVAL), outputs(StepKind.REASONING)
        payloads = await self._reader.payloads(r.content_hash for r in (*retrievals, *reasonings))

        def output(record: ArtifactRecord) -> object:
            return decode_plain(loads(payloads[record.content_hash]))

        return origins_of([(r.id, output(r)) for r in retrievals], map(output, reasonings))


def _narrative(run: Record, record: ArtifactRecord) -> Ref | None:
    product = run.products.get(split_id(record.id)[1])
    return product.event.narrative if product and isinstance(product.event, ArtifactMade) else None


def _read(
    record: ArtifactRecord, told: Ref | None, payloads: Mapping[Ref, bytes], annotation: Any
) -> Artifact:
    tree = loads(shown(payloads, record.content_hash, record.visibility))
    value = decode_plain(tree) if annotation is None else decode(tree, annotation)
    return with_payload(record, value, read_detail(payloads, told, record.visibility))

"""An artifact: why it exists, the tree of its sources, and what came of it."""

from collections import deque
from collections.abc import Iterator, Mapping

from rich.console import RenderableType
from rich.text import Text
from rich.tree import Tree

from affidavit.cli.terminal import line, mark, moment, paragraph, spaced, status_word
from affidavit.cli.views.detail import Brevity, unsafe_view
from affidavit.contracts.artifacts.records import (
    ArtifactRecord,
    Consumer,
    Evidence,
    Lineage,
    Origin,
)
from affidavit.contracts.names import step_name
from affidavit.contracts.phrases import counted, exact, short_hash
from affidavit.contracts.results import Run
from affidavit.contracts.vocabulary import Mode, Status, Visibility

DEEPEST = 8
"""Sources further back than this are listed flat, since a tree would run off the terminal."""


def lineage_view(
    lineage: Lineage, runs: Mapping[str, Run], *, everything: bool
) -> Iterator[RenderableType]:
    """`runs` holds the artifact's own run and those of its ancestors."""
    artifact, detail = lineage.artifact, Brevity(everything)
    yield line(artifact.id, "bold")
    yield paragraph(lineage.reason, indent="  ")
    mode = Text(f"{runs[artifact.run_id].mode} run:")
    yield spaced(Text(" "), mode, status_word(lineage.run_status), between=" ")
    for run in runs.values():
        yield from unsafe_view(run, named=True)
    if lineage.revised_by:
        yield line(f"  It was revised by {', '.join(lineage.revised_by)}.", "yellow")
    for stale in lineage.stale:
        newer = ", ".join(stale.revised_by)
        yield line(f"  Stale: its source {stale.artifact_id} was revised by {newer}.", "yellow")
    yield Text()
    yield _tree(lineage, runs, detail)
    if detail.left_out:
        yield Text("For all of it, add --all.", "dim")


def artifact_row(record: ArtifactRecord, *more: str) -> Text:
    notes = [
        record.scope,
        f"by {record.producer_role}",
        f"{record.schema} v{record.schema_version}",
        counted(record.size_bytes, "byte"),
        "" if record.visibility is Visibility.OPERATOR else f"visibility {record.visibility}",
        *more,
    ]
    return spaced(line(record.id), line(" · ".join(filter(None, notes)), "dim"))


def _tree(lineage: Lineage, runs: Mapping[str, Run], detail: Brevity) -> Tree:
    artifact = lineage.artifact
    made = (moment(artifact.created_at), f"hash {short_hash(artifact.content_hash)}")
    tree = Tree(artifact_row(artifact, *made), guide_style="dim")
    tree.add(line(f"= {detail.cut(exact(artifact.payload), 400)}"))
    if artifact.narrative:
        tree.add(spaced(Text("narrative", "bold"), line(detail.cut(artifact.narrative, 400))))
    if lineage.ancestors:
        _add_sources(tree.add(Text("made from", "bold")), lineage, runs, detail)
    if lineage.origins:
        branch = tree.add(Text("retrieved from", "bold"))
        detail.add_some(branch, lineage.origins, "passage", _origin, urgent=lambda o: o.cited)
    if lineage.evidence:
        detail.add_some(
            tree.add(Text("evidence", "bold")),
            lineage.evidence,
            "evidence item",
            lambda evidence: _evidence(evidence, detail),
            urgent=lambda evidence: not evidence.passed,
        )
    if lineage.consumers:
        branch = tree.add(Text("consumed by", "bold"))
        detail.add_some(branch, lineage.consumers, "consumer", _consumer)
    return tree


def _add_sources(branch: Tree, lineage: Lineage, runs: Mapping[str, Run], detail: Brevity) -> None:
    """Each ancestor appears once, under the nearest artifact that was made from it."""

    def row(record: ArtifactRecord) -> Text:
        run = runs[record.run_id]
        sound = run.mode is Mode.LIVE and run.status is Status.ACCEPTED
        noted = not sound and run.id != lineage.artifact.run_id
        return artifact_row(record, f"{run.mode} run, {run.status}" if noted else "")

    unplaced = {record.id: record for record in lineage.ancestors}
    waiting: deque[tuple[ArtifactRecord, Tree, int]] = deque([(lineage.artifact, branch, 1)])
    while waiting:
        made, node, depth = waiting.popleft()
        sources = [unplaced.pop(name) for name in made.source_artifact_ids if name in unplaced]
        shown = detail.add_some(node, sources, "source", row)
        if depth < DEEPEST:
            waiting += ((source, twig, depth + 1) for source, twig in shown)
    if unplaced:
        further = branch.add(Text("further back", "dim"))
        detail.add_some(further, list(unplaced.values()), "source", row)


def _origin(origin: Origin) -> Text:
    return spaced(
        line(f"{origin.dataset}: {origin.location}"),
        Text("cited", "green") if origin.cited else None,
        line(f"hash {short_hash(origin.hash)} · in {origin.artifact_id}", "dim"),
    )


def _evidence(evidence: Evidence, detail: Brevity) -> Text:
    notes = [evidence.id, "" if evidence.deterministic else "not deterministic"]
    return spaced(
        spaced(mark("passed" if evidence.passed else "failed"), line(evidence.kind), between=" "),
        line(" · ".join(filter(None, notes)), "dim"),
        line(detail.cut(evidence.detail or "", 400)),
    )


def _consumer(consumer: Consumer) -> Text:
    step = step_name(consumer.step or "")
    unfinished = f"step {step} of run {consumer.run_id}, which gave no output"
    return line(consumer.artifact_id or unfinished)

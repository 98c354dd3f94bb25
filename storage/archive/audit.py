"""Auditing all that an archive holds for a tenant, and finding a run in it."""

from collections.abc import Iterator

from affidavit.contracts.names import CHILD_MARK
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import AuditReport
from affidavit.storage.archive import parquet
from affidavit.storage.archive.batches import Amendments, checked_contents
from affidavit.storage.archive.index import ArchiveIndex, Batch, Damaged, reaching, tenant_folder
from affidavit.storage.audits import MOST_PROBLEMS, Anchor
from affidavit.storage.buckets import Bucket


def indexes_in(bucket: Bucket, tenant: str) -> list[ArchiveIndex]:
    if not (indexes := ArchiveIndex.all_in(bucket, tenant)):
        raise Refusal(
            "archive.missing",
            f"{bucket.location} has no archive of tenant {tenant!r}. Check both.",
        )
    return indexes


def audit_archive(bucket: Bucket, tenant: str, anchor: str | None) -> AuditReport:
    """`anchor` is any number of heads, with spaces between them."""
    heads = [] if anchor is None else str(anchor).split() or [""]
    audit = _Audit({str(Anchor.parse(head)) for head in heads})
    with reaching(bucket):
        # Listed first, so that a batch which is added meanwhile is no stray.
        files = {name for name in bucket.names(tenant_folder(tenant)) if name.endswith(".parquet")}
        problems = [p for index in indexes_in(bucket, tenant) for p in audit.problems(index)]
    problems += (f"the anchor {head} names no batch that is here" for head in sorted(audit.anchors))
    problems += (f"{name} belongs to no batch" for name in sorted(files - audit.files))
    return AuditReport(
        ok=not problems,
        anchored=anchor is not None,
        problems=tuple(problems[:MOST_PROBLEMS]),
        head=" ".join(audit.heads.values()),
        runs=audit.runs,
        events=audit.events,
        payloads=audit.payloads,
    )


class _Audit:
    def __init__(self, anchors: set[str]) -> None:
        self.anchors = anchors
        """Those that have yet to be met."""
        self.files: set[str] = set()
        self.heads: dict[str, str] = {}
        self.runs = self.events = self.payloads = 0

    def problems(self, index: ArchiveIndex) -> Iterator[str]:
        length = index.length()
        link: tuple[str, int] | None = "", 0
        for number in range(1, length + 1):
            expected, link = link, None
            try:
                batch = index.batch(number)
                link, self.heads[index.store] = (batch.hash, batch.span.last), batch.head
                self.anchors.discard(batch.head)
                self.files.update(index.file_name(t, number, batch.span.day) for t in batch.files)
                if expected not in (None, (batch.previous, batch.span.after)):
                    yield f"batch {number} of store {index.store} doesn't follow the one before"
                Amendments.of(index, batch).check()
                contents = checked_contents(index, batch)
            except Damaged as damage:
                yield damage.what
                continue
            self.runs += len(contents.runs)
            self.events += sum(map(len, contents.runs.values()))
            self.payloads += len(contents.blobs)
        try:
            if begun := index.claimed(length + 1):
                tables = (*parquet.RECORD, *parquet.VIEWS)
                self.files.update(index.file_name(t, length + 1, begun.day) for t in tables)
        except Damaged as damage:
            yield damage.what


def batch_with(index: ArchiveIndex, run_id: str, newest: int) -> Batch | None:
    batches = map(index.batch, range(newest, 0, -1))
    return next((batch for batch in batches if run_id in batch.runs), None)


def find(bucket: Bucket, tenant: str, name: str) -> tuple[ArchiveIndex, Batch, str]:
    """`name` is a run's id. `STORE_ID~RUN` looks only among one store's."""
    store, _, run_id = name.rpartition(CHILD_MARK)
    found = [
        (index, batch, run_id)
        for index in indexes_in(bucket, tenant)
        if store in ("", index.store) and (batch := batch_with(index, run_id, index.length()))
    ]
    if not found:
        raise Refusal(
            "run.unknown",
            f"The archive {bucket.location} has no run {name!r:.300} of tenant {tenant!r}. "
            "Give its whole id.",
        )
    if len(found) > 1:
        names = ", ".join(f"{index.store}{CHILD_MARK}{run_id}" for index, *_ in found[:5])
        raise Refusal("run.ambiguous", f"Several stores had a run {run_id}. Name one: {names}.")
    return found[0]

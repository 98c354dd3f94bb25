"""One audit of a whole store."""

import duckdb

from affidavit.contracts.results import AuditReport
from affidavit.storage import failures
from affidavit.storage.audit_findings import Anchor, Problems, TooMany
from affidavit.storage.disk import Connection
from affidavit.storage.local.audit.commits import CommitAudit
from affidavit.storage.local.audit.payloads import PayloadAudit
from affidavit.storage.local.custody import Custody
from affidavit.storage.local.folder import Head
from affidavit.storage.local.integrity import Survey
from affidavit.storage.local.tables.commits import commit_hashes
from affidavit.storage.local.tables.erasures import CHAIN


def audit(
    connection: Connection,
    custody: Custody,
    state: Survey,
    saved: Head | None,
    tenant: str | None,
    anchor: str | None,
) -> AuditReport:
    """`saved` is the head that the file has now."""
    texts = [] if anchor is None else _against_anchor(connection, state.store_id, anchor)
    if saved != state.head:
        texts.append("the head file was changed while the store was open")
    problems = Problems(tenant)
    ending = []
    try:
        _check_rows(connection, custody, state, problems)
    except TooMany:
        ending = ["the audit stopped here, and there may be more problems"]
    except duckdb.Error as error:
        if not failures.is_corrupt(error):
            raise
        texts.append("store.duckdb is damaged: DuckDB can't read all of it")
        return _report(state, anchor, texts + problems.listed(), (0, 0, 0))
    if state.unfit and not (state.unfit.in_rows and problems):
        texts.append(f"the store runs nothing, because {state.unfit.what}")
    return _report(state, anchor, texts + problems.listed() + ending, _counts(connection, tenant))


def _check_rows(
    connection: Connection, custody: Custody, state: Survey, problems: Problems
) -> None:
    head = state.head
    last_commit = state.tip.commit
    if head and state.unfit:
        last_commit = max(head.commit, last_commit if head.journal else 0)
    payloads = PayloadAudit(connection, custody, problems)
    payloads.check_rows()
    CommitAudit(connection, problems, payloads, state.store_id).check(last_commit)
    # A database that is behind lacks payloads for the one reason that is already given.
    behind = head is not None and state.tip.commit < head.commit
    payloads.finish(0 if behind else state.tip.payloads)


def _against_anchor(connection: Connection, store_id: str, anchor: str) -> list[str]:
    owner, number, wanted = Anchor.parse(anchor)
    if owner != store_id:
        return [f"the anchor is that of store {owner}, and this is store {store_id}"]
    hashes = commit_hashes(connection, number) if number else [store_id]
    if not hashes:
        return [f"the anchor names commit {number}, which this store no longer has"]
    if wanted not in hashes:
        return [f"commit {number} is not the one that the anchor names: the record was rewritten"]
    return []


def _counts(connection: Connection, tenant: str | None) -> tuple[int, int, int]:
    query = f"""
        SELECT count(*) FILTER (seq = 1 AND run_id <> '{CHAIN}'), count(*),
            (SELECT count(*) FROM payloads WHERE $1::VARCHAR IS NULL OR tenant = $1)
        FROM events WHERE $1::VARCHAR IS NULL OR tenant = $1
    """
    [(runs, events, payloads)] = connection.execute(query, [tenant]).fetchall()
    return runs, events, payloads


def _report(
    state: Survey, anchor: str | None, problems: list[str], counts: tuple[int, int, int]
) -> AuditReport:
    runs, events, payloads = counts
    return AuditReport(
        ok=not problems,
        anchored=anchor is not None,
        problems=tuple(problems),
        head=str(Anchor(state.store_id, state.tip.commit, state.tip.hash)),
        runs=runs,
        events=events,
        payloads=payloads,
    )

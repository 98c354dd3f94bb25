"""Erasure: a new database without the payloads takes the old one's place in one rename.

DuckDB's `DELETE` neither scrubs nor frees. The file `erasing` names the tenant from before the
draft is begun until its payload store has been swept, so that the next open finishes the work.
"""

from collections.abc import Iterator
from contextlib import suppress

from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.chain import commit_hash
from affidavit.contracts.refusals import Refusal
from affidavit.storage import failures
from affidavit.storage.disk import Connection, literal
from affidavit.storage.local.folder import Folder
from affidavit.storage.local.maintenance.copies import attached, copy_database
from affidavit.storage.local.tables import erasures, events, payloads
from affidavit.storage.local.tables.commits import Tip, members
from affidavit.storage.orders import Archived, Erasure, ErasureReport
from affidavit.storage.payloads.protocol import PayloadStore
from affidavit.storage.payloads.spool import kind_of

_CHOSEN = "SELECT run_id FROM erasing_runs WHERE chosen"


def doomed_rows(connection: Connection) -> int:
    [(rows,)] = connection.execute("SELECT count(*) FROM erasing_rows").fetchall()
    return int(rows)


def doomed_refs(connection: Connection) -> Iterator[Ref]:
    query = "SELECT ref FROM payloads SEMI JOIN erasing_rows USING (position)"
    yield from (ref for (ref,) in connection.execute(query).fetchall())


def check_reach(connection: Connection, external: PayloadStore, tenant: str) -> None:
    """Through the wrong payload store, an erasure would be recorded and leave every byte."""
    away = payloads.external(connection, tenant)
    if away and away.isdisjoint(external.list(tenant)):
        raise Refusal(
            "payload.missing",
            f"Nothing was erased, because the payload store has none of the blobs that tenant "
            f"{tenant!r} put there. Open the store with the payload_store that it was written "
            "with, or audit it.",
        )


def begin(folder: Folder, external: PayloadStore, tenant: str) -> None:
    folder.disk.replace(folder.erasing, f"{kind_of(external)}\n{tenant}".encode())


def draft(
    folder: Folder, connection: Connection, tip: Tip, erasure: Erasure, report: ErasureReport
) -> None:
    """The database as it will be, with the erasure as its next commit."""
    tenant = erasure.tenant
    archive = erasure.choice.location if isinstance(erasure.choice, Archived) else None
    refs = connection.execute("SELECT ref FROM erasing_refs ORDER BY ref")
    seal = erasures.seal_of(
        ref for rows in iter(lambda: refs.fetchmany(2048), []) for (ref,) in rows
    )
    entry = erasures.next_erasure(
        connection,
        tenant,
        at_us=erasure.at_us,
        by=erasure.by,
        runs=report.runs,
        rows=doomed_rows(connection),
        seal=seal,
        payloads=report.payloads,
        archive=archive,
        secrets=events.secret_names(connection, tenant) if archive else (),
    )
    leaving = (
        "false" if archive is None else f"tenant = {literal(tenant)} AND run_id IN ({_CHOSEN})"
    )
    number, position = tip.commit + 1, tip.events + 1
    commit = [number, position, members([entry]), commit_hash(tip.hash, number, [entry.hash])]
    folder.remove_draft()
    try:
        with attached(connection, folder.draft):
            staying = "position NOT IN (SELECT position FROM erasing_rows)"
            copy_database(connection, payloads=staying, events=f"NOT ({leaving})")
            connection.execute(f"""
                INSERT INTO draft.dropped
                SELECT position, commit_number, tenant, run_id, seq, hash FROM events
                WHERE {leaving} ORDER BY position
            """)
            connection.execute(
                "INSERT INTO draft.events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [position, number, *entry],
            )
            connection.execute("INSERT INTO draft.commits VALUES (?, ?, ?, ?)", commit)
            connection.execute(
                "INSERT INTO draft.tombstones SELECT ?, ?, ref FROM erasing_refs",
                [tenant, entry.seq],
            )
    except failures.FAULTS:
        with suppress(OSError):
            folder.remove_draft()
        raise


def swap(folder: Folder) -> None:
    """The database must be checkpointed and closed, and the journal empty."""
    disk = folder.disk
    disk.remove(folder.write_ahead_log)
    if disk.exists(folder.spill):
        for name in disk.names(folder.spill):
            disk.remove(folder.spill / name)
    # The old write-ahead log must not come back beside the new database.
    disk.sync_folder(folder.path)
    disk.rename(folder.draft, folder.database)


def finish(folder: Folder, connection: Connection, external: PayloadStore) -> None:
    """Right whether or not the rename happened, once every commit has been folded."""
    if folder.disk.exists(unborn := folder.erasing.with_suffix(".new")):
        folder.disk.remove(unborn)
    if not folder.disk.exists(folder.erasing):
        return
    folder.remove_draft()
    kind, _, tenant = folder.disk.read(folder.erasing).decode(errors="replace").partition("\n")
    # The command line can open a store without the payload store that its host gives it.
    if kind == kind_of(external):
        sweep(connection, external, tenant)
        folder.disk.sync_folder(folder.path)
        folder.disk.remove(folder.erasing)


def sweep(connection: Connection, external: PayloadStore, tenant: str) -> None:
    """Deletes the blobs that have no row, those whose commit a crash lost among them."""
    external.delete(tenant, set(external.list(tenant)) - payloads.external(connection, tenant))

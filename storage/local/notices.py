"""The file `notices`, which keeps a `NoticeProgress`, and finding the events that lie past it."""

from collections.abc import Iterable, Mapping

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.values.typecheck import mismatch
from affidavit.storage.local.committer import Committer
from affidavit.storage.local.folder import Folder
from affidavit.storage.local.tables.indexes import placed
from affidavit.storage.notices import MOST_NEW, NOTICE_KINDS, NoticeProgress, Owed
from affidavit.storage.sql import Connection, literal, one_of

_SAVED = tuple[dict[str, int], tuple[tuple[int, str, str, int, int, int], ...]]


def saved_progress(folder: Folder) -> NoticeProgress:
    if not folder.disk.exists(folder.notices):
        return NoticeProgress()
    try:
        positions, rows = loads(folder.disk.read(folder.notices))
        failed = tuple(map(tuple, rows))
        if mismatch((positions, failed), _SAVED) is None:
            return NoticeProgress(positions, {row[0]: Owed(*row) for row in failed})
    except (Refusal, ValueError, TypeError):
        pass
    raise Refusal(
        "store.damaged",
        f"{folder.notices} is unreadable, so no one knows which notices are owed. Restore it from "
        "a backup, or remove it to be notified only of what happens from now on.",
    )


def save_progress(folder: Folder, progress: NoticeProgress) -> None:
    rows = [
        [o.position, o.tenant, o.run_id, o.seq, o.failures, o.retry_us]
        for o in progress.failed.values()
    ]
    folder.disk.replace(folder.notices, dumps([progress.positions, rows]))


def untried(connection: Connection, committer: Committer, after: Mapping[str, int]) -> list[Owed]:
    """The first events past each tenant's position, which for those not named is under `""`."""
    found: list[Owed] = []
    first, end = min(after.values(), default=2**63), committer.tip.events
    if first < end:
        query = f"""
            SELECT position, tenant, run_id, seq FROM events
            WHERE position > {first} AND position <= {end} AND {one_of("kind", NOTICE_KINDS)}
                AND position > CASE tenant {_cases(after.items())} ELSE {after.get("", end)} END
            ORDER BY position LIMIT {MOST_NEW}
        """
        found = [Owed(*row) for row in connection.execute(query).fetchall()]
    for position, entry in placed(committer.tail.commits, end, NOTICE_KINDS):
        if len(found) < MOST_NEW and position > after.get(entry.tenant, after.get("", position)):
            found.append(Owed(position, *entry[:3]))
    return found


def _cases(positions: Iterable[tuple[str, int]]) -> str:
    return " ".join(f"WHEN {literal(tenant)} THEN {position}" for tenant, position in positions)

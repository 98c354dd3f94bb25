"""The table `dropped`: what is left of events that went to an archive."""

from affidavit.contracts.refusals import Refusal
from affidavit.storage.disk import Connection


def has(connection: Connection, tenant: str, run_id: str) -> bool:
    query = "SELECT 1 FROM dropped WHERE run_id = ? AND tenant = ? LIMIT 1"
    return bool(connection.execute(query, [run_id, tenant]).fetchall())


def archived_run(run_id: str) -> Refusal:
    return Refusal(
        "run.archived",
        f"Run {run_id!r} has ended, and this store has dropped it. Its id can't be used again. "
        "The view `erasures` names the archive that has it.",
    )

"""The table `dropped`: what is left of events that went to an archive."""

from affidavit.contracts.refusals import Refusal
from affidavit.storage.disk import Connection


def tenant_of(connection: Connection, run_id: str) -> str | None:
    query = "SELECT tenant FROM dropped WHERE run_id = ? LIMIT 1"
    return next((tenant for (tenant,) in connection.execute(query, [run_id]).fetchall()), None)


def archived_run(run_id: str) -> Refusal:
    return Refusal(
        "run.archived",
        f"Run {run_id!r} has ended, and this store has dropped it. Its id can't be used again. "
        "The view `erasures` names the archive that has it.",
    )

"""Finding a run in an archive."""

from affidavit.contracts.names import CHILD_MARK
from affidavit.contracts.refusals import Refusal
from affidavit.storage.archive.auditing import ledgers_in
from affidavit.storage.archive.ledger import Batch, Ledger
from affidavit.storage.buckets.protocol import Bucket


def batch_with(ledger: Ledger, run_id: str, newest: int) -> Batch | None:
    batches = map(ledger.batch, range(newest, 0, -1))
    return next((batch for batch in batches if run_id in batch.runs), None)


def find(bucket: Bucket, tenant: str, name: str) -> tuple[Ledger, Batch, str]:
    """`name` is a run's id. `STORE_ID~RUN` looks only among one store's."""
    store, _, run_id = name.rpartition(CHILD_MARK)
    found = [
        (ledger, batch, run_id)
        for ledger in ledgers_in(bucket, tenant)
        if store in ("", ledger.store) and (batch := batch_with(ledger, run_id, ledger.length()))
    ]
    if not found:
        raise Refusal(
            "run.unknown",
            f"The archive {bucket.location} has no run {name!r:.300} of tenant {tenant!r}. "
            "Give its whole id.",
        )
    if len(found) > 1:
        names = ", ".join(f"{ledger.store}{CHILD_MARK}{run_id}" for ledger, *_ in found[:5])
        raise Refusal("run.ambiguous", f"Several stores had a run {run_id}. Name one: {names}.")
    return found[0]

"""The runs that went on in other runtimes while the store changed hands."""

from pathlib import Path

from affidavit.actors.store.presence import LIVE_AFTER
from affidavit.contracts.names import RunKey
from affidavit.contracts.reading.selection import Selection
from affidavit.contracts.vocabulary import Mode, Status
from affidavit.storage import owners
from affidavit.storage.store import Store


def surviving_runs(store: Store, folder: Path) -> tuple[RunKey, ...]:
    """Those that are on record as running and that still have an owner."""
    if store.unfit or not owners.is_in_use(folder):
        return ()
    found = []
    for tenant in store.tenants():
        unended = store.run_ids(
            tenant, Selection(statuses=(Status.INTERRUPTED,), modes=tuple(Mode))
        )
        owned = [run_id for _, run_id in owners.owned_among(folder, [(tenant, r) for r in unended])]
        for run_id, entries in store.entries_of(tenant, owned).items() if owned else ():
            if [LIVE_AFTER[entry.kind] for entry in entries if entry.kind in LIVE_AFTER][-1]:
                found.append((tenant, run_id))
    return tuple(found)

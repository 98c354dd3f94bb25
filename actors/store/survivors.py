"""The runs that went on in other runtimes while the store changed hands."""

from pathlib import Path

from affidavit.actors.store.presence import LIVE_AFTER
from affidavit.contracts.reading.selection import Selection
from affidavit.contracts.vocabulary import Mode, Status
from affidavit.storage import owners
from affidavit.storage.store import Store


def surviving_runs(store: Store, folder: Path) -> tuple[tuple[str, str], ...]:
    """By id and tenant, those that are on record as running and that still have an owner."""
    if store.unfit or not owners.is_in_use(folder):
        return ()
    found = []
    for tenant in store.tenants():
        unended = store.run_ids(
            tenant, Selection(statuses=(Status.INTERRUPTED,), modes=tuple(Mode))
        )
        owned = owners.owned_among(folder, unended)
        for run_id, entries in store.entries_of(tenant, owned).items() if owned else ():
            if [LIVE_AFTER[entry.kind] for entry in entries if entry.kind in LIVE_AFTER][-1]:
                found.append((run_id, tenant))
    return tuple(found)

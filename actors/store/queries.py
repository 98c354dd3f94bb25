"""What the store reads for each message that only asks. It runs on the store's thread."""

from typing import assert_never

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.store.presence import Presence
from affidavit.contracts.record import events as e
from affidavit.contracts.refusals import Refusal
from affidavit.storage.store import Store
from affidavit.storage.tables.dropped import archived_run


def answer(query: sm.Query, store: Store, presence: Presence) -> object:
    match query:
        case sm.Load(run_id):
            return _load(run_id, store)
        case sm.Read():
            return _read(query, store, presence)
        case sm.ListRuns(tenant=tenant, selection=selection, before=before, limit=limit):
            running = list(presence.live) if selection.statuses else ()
            return tuple(
                store.run_ids(tenant, selection, running=running, before=before, limit=limit)
            )
        case sm.ListReplays(tenant, run_id):
            return tuple(store.replay_ids(tenant, run_id))
        case sm.CountRuns(tenant, selection, after_position):
            return store.count(tenant, selection, after_position)
        case sm.Citers(tenant, artifact_ids):
            return tuple(store.citing_runs(tenant, artifact_ids))
        case sm.Tenants():
            return tuple(store.tenants())
        case sm.Audit():
            return store.audit(query.tenant, query.anchor)
        case sm.BackUp(target):
            return store.backup(target)
        case sm.Extract(tenant, scratch):
            return store.extract(tenant, scratch)
        case sm.FindSealed(tenant, after_position):
            return store.holdings(tenant, after_position)
        case sm.ExtractSealed(tenant, earlier, claimed, scratch):
            return store.extract_sealed(tenant, earlier, claimed, scratch)
        case sm.NoteArchive(tenant, location, span, at_us):
            return store.note_archive(tenant, location, span, at_us)
        case sm.FindLarge(tenant, refs, size_bytes):
            return tuple(store.larger_than(tenant, refs, size_bytes).items())
    assert_never(query)


def _load(run_id: str, store: Store) -> sm.Stored:
    tenant = store.tenant_of(run_id)
    if tenant is None and store.dropped_by(run_id):
        raise archived_run(run_id)
    if tenant is None:
        return sm.Stored((), live=False)
    entries = tuple(store.entries(tenant, run_id))
    if entries[-1].kind != e.RunSealed.kind and store.has_gap:
        message = "Events in this store were moved or deleted, so no run can go on. Audit it."
        raise Refusal("record.tampered", message)
    return sm.Stored(entries, live=False)


def _read(query: sm.Read, store: Store, presence: Presence) -> tuple[sm.Stored, ...]:
    found = store.entries_of(query.tenant, query.run_ids)
    return tuple(
        sm.Stored(
            tuple(found[run_id]),
            presence.is_live(query.tenant, run_id),
            not found[run_id] and store.dropped_by(run_id) == query.tenant,
        )
        for run_id in query.run_ids
    )

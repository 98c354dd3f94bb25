"""What the store reads for each message that only asks. It runs on the store's thread."""

from typing import assert_never

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.store.peers import Peers
from affidavit.contracts.record import events as e
from affidavit.contracts.refusals import Refusal, archived_run
from affidavit.storage.local.store import FolderStore


def answer(query: sm.Query, store: FolderStore, peers: Peers) -> object:
    match query:
        case sm.Load((tenant, run_id)):
            return _load(tenant, run_id, store)
        case sm.Read():
            return _read(query, store, peers)
        case sm.ListRuns(tenant=tenant, selection=selection, before=before, limit=limit):
            running = peers.running(tenant) if selection.statuses else ()
            return tuple(
                store.run_ids(tenant, selection, running=running, before=before, limit=limit)
            )
        case sm.ListReplays(tenant, run_id):
            return tuple(store.replay_ids(tenant, run_id))
        case sm.CountRuns(tenant, selection, after_position):
            return store.count(tenant, selection, after_position)
        case sm.Citers(tenant, artifact_ids):
            return tuple(store.citing_runs(tenant, artifact_ids))
        case sm.ListCited(tenant):
            return tuple(store.cited_by_open_runs(tenant))
        case sm.Tenants():
            return tuple(store.tenants())
        case sm.ListSecrets():
            return tuple(store.secret_names())
        case sm.Audit():
            return store.audit(query.tenant, query.anchor)
        case sm.BackUp(target):
            return store.backup(target)
        case sm.ConfirmRestore(tenant, by):
            return store.confirm_restore(tenant, by)
        case sm.Extract(tenant, scratch):
            return store.extract(tenant, scratch)
        case sm.FindSealed(tenant, after_position):
            return store.next_seal(tenant, after_position)
        case sm.ExtractSealed(tenant, earlier, claimed, scratch):
            return store.extract_sealed(tenant, earlier, claimed, scratch)
        case sm.NoteArchive(tenant, location, span, at_us):
            return store.note_archive(tenant, location, span, at_us)
        case sm.FindLarge(tenant, refs, size_bytes):
            return tuple(store.larger_than(tenant, refs, size_bytes).items())
    assert_never(query)


def _load(tenant: str, run_id: str, store: FolderStore) -> sm.Stored:
    entries = tuple(store.entries(tenant, run_id))
    if not entries and store.has_dropped(tenant, run_id):
        raise archived_run(run_id)
    if entries and entries[-1].kind != e.RunSealed.kind and store.has_gap:
        message = "Events in this store were moved or deleted, so no run can go on. Audit it."
        raise Refusal("record.tampered", message)
    return sm.Stored(
        entries, live=False, backed_up=store.backed_up(tenant, [run_id]).get(run_id, 0)
    )


def _read(query: sm.Read, store: FolderStore, peers: Peers) -> tuple[sm.Stored, ...]:
    found = store.entries_of(query.tenant, query.run_ids)
    backed_up = store.backed_up(query.tenant, query.run_ids)
    return tuple(
        sm.Stored(
            tuple(found[run_id]),
            (query.tenant, run_id) in peers.live,
            not found[run_id] and store.has_dropped(query.tenant, run_id),
            backed_up.get(run_id, 0),
        )
        for run_id in query.run_ids
    )

"""The store actor's decisions on intents, which it takes in the order of commits."""

from collections.abc import Iterable, Sequence

from attrs import evolve

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.store.quotas import QuotaKeeper
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry, next_entry
from affidavit.contracts.record.conditions import withheld_chain
from affidavit.contracts.record.indexes import read_field
from affidavit.storage.protocols import Store

_INTENT = e.CallIntent.kind
_ENDS = frozenset(
    each.kind for each in (e.CallReceipt, e.CallFailed, e.CallUnknown, e.CallVoid, e.CallWithheld)
)


def concerns_quotas(quotas: QuotaKeeper, commit: sm.Commit) -> bool:
    """Whether it must go through `amended`."""
    tenants = quotas.tally.quotas
    return bool(tenants) and any(entry.tenant in tenants for entry in commit.entries)


async def amended(quotas: QuotaKeeper, commit: sm.Commit) -> sm.Commit:
    """With a refusal after each intent that is withheld. It must be gathered next."""
    entries, refusals = [], []
    await quotas.prepare(commit.entries)
    ended = None
    for entry in commit.entries:
        entries.append(entry)
        if (reason := quotas.note(entry)) is None:
            continue
        ended = _ended(commit) if ended is None else ended
        if ended.get((*entry[:2], read_field(entry, str, "call", "id")), 0) < entry.seq:
            entries.append(refusal := _refusal(entry, reason))
            refusals.append(refusal)
            quotas.note(refusal)
    if not refusals:
        return commit
    return with_refusals(evolve(commit, entries=tuple(entries)), refusals)


def _ended(commit: sm.Commit) -> dict[tuple[str, str, str | None], int]:
    """The `seq` of each call's last outcome. An upgrade's trial commits calls that it has made."""
    ends = (entry for entry in commit.entries if entry.kind in _ENDS)
    return {(*entry[:2], read_field(entry, str, "id")): entry.seq for entry in ends}


def _refusal(intent: Entry, reason: e.Shortage) -> Entry:
    call = read_field(intent, str, "call", "id") or ""
    event = e.IntentWithheld(intent.run_id, intent.seq, call, reason)
    chain = withheld_chain(intent.run_id, intent.seq)
    return next_entry(None, intent.tenant, chain, event, intent.at_us, ())


def with_refusals(commit: sm.Commit, refusals: Sequence[Entry]) -> sm.Commit:
    """Its acks give each refusal in place of the grant. A client's one ack is given them all."""
    if not refusals:
        return commit
    if commit.peer != sm.HOLDER:
        return evolve(commit, acks=(evolve(commit.acks[0], value=tuple(refusals)),))
    by_chain = {refusal[:2]: refusal for refusal in refusals}
    acks = []
    for ack in commit.acks:
        refusal = ack.intent and by_chain.get((ack.intent[0], withheld_chain(*ack.intent[1:])))
        acks.append(evolve(ack, value=sm.Withheld(refusal)) if refusal else ack)
    return evolve(commit, acks=tuple(acks))


def stored_refusals(store: Store, entries: Iterable[Entry]) -> tuple[Entry, ...]:
    """Those of the intents among these entries."""
    chains: dict[str, list[str]] = {}
    for entry in entries:
        if entry.kind == _INTENT:
            chains.setdefault(entry.tenant, []).append(withheld_chain(entry.run_id, entry.seq))
    found = (store.entries_of(tenant, names).values() for tenant, names in chains.items())
    return tuple(chain[0] for of_tenant in found for chain in of_tenant if chain)


def unrecorded_refusals(store: Store, entries: Sequence[Entry]) -> tuple[Entry, ...]:
    """Those of a run's intents that its owner didn't live to take back."""
    if not entries or entries[-1].kind in (e.RunSealed.kind, e.RunPaused.kind):
        return ()
    undecided: dict[str | None, Entry] = {}
    for entry in entries:
        if entry.kind == _INTENT:
            undecided[read_field(entry, str, "call", "id")] = entry
        elif entry.kind in _ENDS:
            undecided.pop(read_field(entry, str, "id"), None)
    return stored_refusals(store, undecided.values())

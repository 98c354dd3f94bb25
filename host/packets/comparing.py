"""Whether a packet's index and groups say what its members and events do."""

from collections.abc import Iterator, Mapping
from hashlib import sha256

from affidavit.contracts.payloads import ref_of
from affidavit.contracts.values.jsontext import Json
from affidavit.packets.dossier import LINKED_MODES, Dossier, refs_of
from affidavit.packets.file.container import ATTESTATION, ENTRIES, GROUPS, INDEX
from affidavit.packets.file.layout import Index, member_of
from affidavit.packets.groups import groups_of
from affidavit.packets.visibility import visible_refs
from affidavit.storage.audit.anchors import ANCHOR


def member_problems(index: Index, members: Mapping[str, bytes]) -> Iterator[str]:
    for name in (ENTRIES, GROUPS):
        if name in members and sha256(members[name]).hexdigest() != index.files.get(name):
            yield f"{name} does not have the hash that {INDEX} gives it"
    payloads = {member_of(ref): ref for ref, held in index.payloads.items() if held == "included"}
    for name, data in members.items():
        if name in payloads and ref_of(data) != payloads[name]:
            yield f"payload {payloads[name]} was changed"
        elif name not in payloads and name not in (INDEX, ATTESTATION, ENTRIES, GROUPS):
            yield f"{name!r:.200} does not belong in the packet"


def scope_problems(index: Index, dossier: Dossier) -> Iterator[str]:
    run, *linked = records = [chain.record for chain in dossier.chains]
    if (run.tenant, run.run_id) != (index.tenant, index.run_id) or run.started.mode in LINKED_MODES:
        yield f"the entries do not begin with the run that {INDEX} names"
    if len({record.run_id for record in records}) != len(records):
        yield "a record is there twice"
    for record in linked:
        belongs = (record.tenant, record.started.parent) == (run.tenant, run.run_id)
        if not belongs or record.started.mode not in LINKED_MODES:
            yield f"record {record.run_id} is not a replay or a judgment of the run"
    if not ANCHOR.fullmatch(index.head):
        yield f"{index.head!r:.160} is not the head of a store"


def holding_problems(index: Index, dossier: Dossier) -> Iterator[str]:
    refs = set(refs_of(dossier.chains))
    for ref in sorted(refs - index.payloads.keys()):
        yield f"payload {ref} is not accounted for"
    for ref in sorted(index.payloads.keys() - refs):
        yield f"no entry refers to payload {ref!r:.80}"
    if withheld := {ref for ref, held in index.payloads.items() if held == "withheld"}:
        for ref in sorted(withheld & set().union(*map(visible_refs, dossier.chains))):
            yield f"payload {ref} is withheld, though an operator may see it"


def group_problems(index: Index, dossier: Dossier, given: Json) -> Iterator[str]:
    derived = groups_of(dossier, index.head, index.payloads)
    if not isinstance(given, dict) or given.keys() != derived.keys():
        yield f"{GROUPS} does not have the eight groups"
        return
    for name, group in derived.items():
        if place := _first_difference(group, given[name], name):
            yield f"group {name!r} is not what the entries and payloads give, at {place}"


def _first_difference(derived: Json, given: Json, place: str) -> str | None:
    """Unlike `==`, it tells `true` from `1`."""
    if type(derived) is not type(given):
        return place
    if isinstance(derived, dict) and derived.keys() == given.keys():
        parts = [(part, given[key], f"{place}.{key}") for key, part in derived.items()]
    elif isinstance(derived, list) and len(derived) == len(given):
        parts = [(part, given[n], f"{place}[{n}]") for n, part in enumerate(derived)]
    else:
        return None if derived == given else place
    return next(filter(None, (_first_difference(*part) for part in parts)), None)

"""Putting a packet together."""

from collections.abc import Mapping
from hashlib import sha256

from affidavit.contracts.limits import moment
from affidavit.contracts.payloads import Ref
from affidavit.contracts.vocabulary import Mode
from affidavit.packets.container import ATTESTATION, ENTRIES, GROUPS, INDEX
from affidavit.packets.dossier import Dossier
from affidavit.packets.groups import groups_of
from affidavit.packets.layout import (
    FORMAT,
    VERSION,
    Holding,
    Index,
    member_of,
    write_entries,
    write_index,
    write_json,
)
from affidavit.packets.results import PacketContents
from affidavit.packets.signatures import Signer, statement_of, write_envelope


def assemble(
    dossier: Dossier, holdings: Mapping[Ref, Holding], head: str, at_us: int, signer: Signer | None
) -> tuple[Index, dict[str, bytes]]:
    files = {
        GROUPS: write_json(groups_of(dossier, head, holdings)),
        ENTRIES: write_entries(entry for chain in dossier.chains for entry in chain.entries),
    }
    index = Index(
        format=FORMAT,
        version=VERSION,
        tenant=dossier.run.tenant,
        run_id=dossier.run.run_id,
        head=head,
        exported_at_us=at_us,
        signer=signer.id if signer else None,
        files={name: sha256(data).hexdigest() for name, data in files.items()},
        payloads=dict(holdings),
    )
    written = write_index(index)
    envelope = write_envelope(statement_of(written, dossier.run, head), signer)
    payloads = {member_of(ref): data for ref, data in dossier.payloads.items()}
    return index, {INDEX: written, ATTESTATION: envelope, **files, **payloads}


def contents_of(index: Index, dossier: Dossier) -> PacketContents:
    run = dossier.run
    return PacketContents(
        tenant=run.tenant,
        run_id=run.run_id,
        flow=run.started.flow.name,
        mode=run.started.mode,
        status=run.status,
        sealed=run.sealed is not None,
        warnings=tuple(warning.summary for warning in run.warnings),
        events=sum(len(chain.entries) for chain in dossier.chains),
        replays=tuple(record.run_id for record in dossier.linked(Mode.REPLAY)),
        judgments=tuple(record.run_id for record in dossier.linked(Mode.JUDGMENT)),
        payloads=len(dossier.payloads),
        withheld=tuple(ref for ref, held in index.payloads.items() if held == "withheld"),
        erased=tuple(ref for ref, held in index.payloads.items() if held == "erased"),
        head=index.head,
        exported_at=moment(index.exported_at_us),
        signer=index.signer,
    )

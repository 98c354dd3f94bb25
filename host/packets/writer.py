"""Making a packet's members from a run, and the summary of what a packet holds."""

from collections.abc import Mapping
from hashlib import sha256

from affidavit.contracts.limits import moment
from affidavit.contracts.payloads import Ref
from affidavit.contracts.vocabulary import Mode
from affidavit.packets.bundle import RunBundle
from affidavit.packets.container import ATTESTATION, ENTRIES, GROUPS, INDEX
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
from affidavit.packets.omissions import lacking_for_replay
from affidavit.packets.results import PacketContents
from affidavit.packets.signatures import Signer, statement_of, write_envelope


def assemble(
    bundle: RunBundle, holdings: Mapping[Ref, Holding], head: str, at_us: int, signer: Signer | None
) -> tuple[Index, dict[str, bytes]]:
    files = {
        GROUPS: write_json(groups_of(bundle, head, holdings)),
        ENTRIES: write_entries(entry for chain in bundle.chains for entry in chain.entries),
    }
    index = Index(
        format=FORMAT,
        version=VERSION,
        tenant=bundle.run.tenant,
        run_id=bundle.run.run_id,
        head=head,
        exported_at_us=at_us,
        signer=signer.id if signer else None,
        files={name: sha256(data).hexdigest() for name, data in files.items()},
        payloads=dict(holdings),
    )
    written = write_index(index)
    envelope = write_envelope(statement_of(written, bundle.run, head), signer)
    payloads = {member_of(ref): data for ref, data in bundle.payloads.items()}
    return index, {INDEX: written, ATTESTATION: envelope, **files, **payloads}


def contents_of(index: Index, bundle: RunBundle) -> PacketContents:
    run = bundle.run
    return PacketContents(
        tenant=run.tenant,
        run_id=run.run_id,
        flow=run.started.flow.name,
        mode=run.started.mode,
        status=run.status,
        sealed=run.sealed is not None,
        warnings=tuple(warning.summary for warning in run.warnings),
        events=sum(len(chain.entries) for chain in bundle.chains),
        replays=tuple(record.run_id for record in bundle.linked(Mode.REPLAY)),
        judgments=tuple(record.run_id for record in bundle.linked(Mode.JUDGMENT)),
        payloads=len(bundle.payloads),
        withheld=tuple(ref for ref, held in index.payloads.items() if held == "withheld"),
        erased=tuple(ref for ref, held in index.payloads.items() if held == "erased"),
        head=index.head,
        exported_at=moment(index.exported_at_us),
        signer=index.signer,
        lacks=tuple(lacking_for_replay(bundle.chains[0], index.payloads)),
    )

"""Exporting a run as an audit packet."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

import anyio

from affidavit.actors.system import System
from affidavit.contracts.names import CHILD_MARK
from affidavit.contracts.payloads import Ref, ref_of
from affidavit.contracts.record.chain import read_events
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.summaries.listings import Selection
from affidavit.contracts.vocabulary import Mode
from affidavit.packets.bundle import PACKED_MODES, Chain, RunBundle, refs_of, visible_refs
from affidavit.packets.container import FilePath, checked_path, write_members
from affidavit.packets.layout import Holding
from affidavit.packets.results import ExportReport
from affidavit.packets.signatures import Key, Signer, load_signer
from affidavit.packets.writer import assemble, contents_of
from affidavit.runtime import maintenance
from affidavit.runtime.reader import Reader, lost_payload

_PAGE = 100


async def export(
    system: System, reader: Reader, run_id: str, path: FilePath, key: Key | None
) -> ExportReport:
    target = _new_file(path)
    signer = None if key is None else await anyio.to_thread.run_sync(load_signer, key)
    run = await _own_chain(reader, run_id)
    chains = (run, *await _linked_chains(reader, run_id))
    bundle, holdings = await _gather(reader, chains)
    # Coming after the reads, the audit gives a head that covers all that was read.
    audit = await maintenance.audit(system, reader.tenant, None)
    if not audit.ok:
        raise Refusal(
            "record.tampered",
            f"Nothing was exported, because the store fails its audit: {audit.problems[0]}. "
            "Restore it from a backup.",
        )
    return await anyio.to_thread.run_sync(
        _write, target, bundle, holdings, audit.head, system.settings.now_us(), signer
    )


def _new_file(path: FilePath) -> Path:
    target = checked_path(path, "the packet")
    if os.path.lexists(target):
        raise Refusal("file.exists", f"{target} is already there. Name a new file for the packet.")
    return target


async def _own_chain(reader: Reader, run_id: str) -> Chain:
    owner, mark, _ = reader.checked_id(run_id).partition(CHILD_MARK)
    chain = Chain.of((await reader.stored_run(owner)).entries)
    started = chain.record.started
    if started.mode is Mode.EXPERIMENT:
        raise Refusal("option.invalid", f"{run_id} is part of an experiment, which has no packet.")
    if mark or started.mode in PACKED_MODES:
        raise Refusal(
            "option.invalid",
            f"{run_id} goes in the packet of run {owner if mark else started.parent}. Export that.",
        )
    return chain


async def _linked_chains(reader: Reader, run_id: str) -> list[Chain]:
    modes = tuple(mode.value for mode in PACKED_MODES)
    ids, linked = (await reader.ids(Selection(modes=modes)))[::-1], []
    for start in range(0, len(ids), _PAGE):
        for stored in await reader.still_stored(ids[start : start + _PAGE]):
            [(started, _)] = read_events(stored.entries[:1])
            if getattr(started, "parent", None) == run_id:
                linked.append(Chain.of(stored.entries))
    return linked


async def _gather(reader: Reader, chains: Sequence[Chain]) -> tuple[RunBundle, dict[Ref, Holding]]:
    """The run with the payloads that an operator may see, and how each payload is held."""
    refs = refs_of(chains)
    visible = set[Ref]().union(*map(visible_refs, chains))
    visible |= await _visible_before_fork(reader, chains[0], set(refs) - visible)
    holdings: dict[Ref, Holding] = {}
    included = {}
    for start in range(0, len(refs), _PAGE):
        found = await reader.payloads(page := refs[start : start + _PAGE], from_disk=True)
        for ref in page:
            if ref not in found:
                raise lost_payload(ref)
            if ref_of(found[ref]) != ref:  # The store gives a placeholder for a tombstone.
                holdings[ref] = "erased"
            elif ref in visible:
                holdings[ref], included[ref] = "included", found[ref]
            else:
                holdings[ref] = "withheld"
    return RunBundle(tuple(chains), included), holdings


async def _visible_before_fork(reader: Reader, chain: Chain, hidden: Collection[Ref]) -> set[Ref]:
    """What operators could see in a fork's ancestors, such as receipts that it never used."""
    visible: set[Ref] = set()
    seen = {None, chain.record.run_id}
    while hidden and (parent := chain.record.started.parent) not in seen:
        seen.add(parent)
        chain = Chain.of((await reader.stored_run(str(parent))).entries)
        visible |= visible_refs(chain)
    return visible


def _write(
    target: Path,
    bundle: RunBundle,
    holdings: dict[Ref, Holding],
    head: str,
    at_us: int,
    signer: Signer | None,
) -> ExportReport:
    index, members = assemble(bundle, holdings, head, at_us, signer)
    write_members(_new_file(target), members)
    size = sum(map(len, members.values()))
    return ExportReport(path=target, unpacked_bytes=size, contents=contents_of(index, bundle))

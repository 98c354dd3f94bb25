"""Replaying a packet, by way of a store that lasts only as long as it is needed."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, closing
from itertools import dropwhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio

from affidavit.actors.system import System
from affidavit.contracts.artifacts.records import split_id
from affidavit.contracts.judging.reports import ReplayReport
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.record.events import Cited, StepStarted
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.placeholders import withheld_bytes
from affidavit.declaring.flow import Flow
from affidavit.packets.dossier import Chain, Dossier, refs_of
from affidavit.packets.file.container import MAX_BYTES
from affidavit.packets.file.files import FilePath
from affidavit.packets.file.signing import Key
from affidavit.packets.results import PacketContents
from affidavit.packets.verifying import read_packet
from affidavit.running.opening import open_runtime
from affidavit.running.reader import Reader
from affidavit.running.replays.replayer import uncertifiable
from affidavit.running.runtime import Runtime
from affidavit.storage.store import Store


@asynccontextmanager
async def open_packet(
    path: FilePath, *, key: Key | None = None, max_bytes: int = MAX_BYTES, **options: Any
) -> AsyncIterator[tuple[Runtime, str]]:
    """A runtime that can read and replay the packet's run, and that run's id.

    A packet that doesn't verify is refused before anything is loaded. `options` are those of
    `open_runtime`. However the block ends, the temporary store is removed.
    """
    verified = await anyio.to_thread.run_sync(read_packet, path, key, max_bytes)
    dossier, contents = verified.dossier, verified.report.contents
    if dossier is None or contents is None:
        raise Refusal(
            "packet.tampered",
            f"The packet {path} can't be trusted: {verified.report.problems[0]}. "
            "Verify it to see every problem, and ask for a new export.",
        )
    with TemporaryDirectory(prefix="affidavit-packet-") as folder:
        await anyio.to_thread.run_sync(_load, Path(folder), dossier)
        async with open_runtime(folder, tenant=contents.tenant, **options) as runtime:
            yield _PacketRuntime(runtime, dossier, contents), contents.run_id


async def replay_packet(
    path: FilePath,
    flow: Flow,
    *,
    key: Key | None = None,
    max_bytes: int = MAX_BYTES,
    **options: Any,
) -> ReplayReport:
    """Verify a packet and replay its run. `options` are those of `Runtime.replay`."""
    async with open_packet(path, key=key, max_bytes=max_bytes) as (runtime, run_id):
        return await runtime.replay(run_id, flow, **options)


def _load(folder: Path, dossier: Dossier) -> None:
    tenant = dossier.run.tenant
    entries = [entry for chain in dossier.chains for entry in chain.entries]
    payloads = [(tenant, Payload(ref, data)) for ref, data in dossier.payloads.items()]
    with closing(Store.open(folder)) as store:
        store.write(entries, payloads, sync=False)


class _PacketReader(Reader):
    """Gives a placeholder for each payload that the packet came without."""

    def __init__(self, system: System, tenant: str, absent: Mapping[Ref, bytes]) -> None:
        super().__init__(system, tenant)
        self._absent = absent

    async def payloads(
        self, refs: Iterable[Ref], *, from_disk: bool = False
    ) -> Mapping[Ref, bytes]:
        wanted = set(refs)
        found = await super().payloads(wanted - self._absent.keys(), from_disk=from_disk)
        return {**found, **{ref: self._absent[ref] for ref in wanted & self._absent.keys()}}

    async def custody(self, refs: Iterable[Ref]) -> tuple[list[Ref], list[Ref]]:
        """What was withheld counts as erased: it is no damage, and no evidence either."""
        wanted = list(dict.fromkeys(refs))
        lost, _ = await super().custody(wanted)
        return lost, [ref for ref in wanted if ref in self._absent]


class _PacketRuntime(Runtime):
    def __init__(self, opened: Runtime, dossier: Dossier, contents: PacketContents) -> None:
        super().__init__(opened._system, contents.tenant)
        self._absent = dict.fromkeys(contents.withheld, withheld_bytes("secret"))
        self._absent |= dict.fromkeys(contents.erased, withheld_bytes("erased"))
        fates = dict.fromkeys(contents.withheld, "withheld from the packet")
        fates |= dict.fromkeys(contents.erased, "erased")
        gaps = [ref for ref in refs_of(dossier.chains[:1]) if ref in fates]
        self._gaps = [f"Payload {ref} was {fates[ref]}" for ref in gaps]
        self._gaps += [
            f"A step cited artifact {source}, whose run is not in the packet"
            for source in _read_elsewhere(dossier.chains[0])
        ]

    def _reader(self, tenant: str | None, *, to_write: bool = False) -> Reader:
        if to_write:
            raise Refusal(
                "packet.readonly",
                "A packet's run can be read and replayed, and nothing else: going on from a copy "
                "could repeat a write that the run has made since. Use the run's own store.",
            )
        return _PacketReader(self._system, super()._reader(tenant).tenant, self._absent)

    async def replay(self, run_id: str, flow: Flow, **options: Any) -> ReplayReport:
        if not self._gaps:
            return await super().replay(run_id, flow, **options)
        await self._reader(options.get("tenant")).one(run_id)
        return uncertifiable(run_id, self._gaps)


def _read_elsewhere(chain: Chain) -> list[str]:
    """The artifacts of other runs that its steps cited. An input's value is in its own record."""
    events = (event for event, _ in chain.events)
    in_steps = dropwhile(lambda event: not isinstance(event, StepStarted), events)
    cited = {event.source for event in in_steps if isinstance(event, Cited)}
    cited |= {
        c for step in chain.record.steps.values() if step.finished for c in step.finished.cites
    }
    return sorted(source for source in cited if split_id(source)[0] != chain.record.run_id)

"""A run that came without its store, in one that lasts only as long as it is needed."""

from collections.abc import AsyncIterator, Collection, Iterable, Mapping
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
from affidavit.running.opening import open_runtime
from affidavit.running.reader import Reader
from affidavit.running.replays.replayer import uncertifiable
from affidavit.running.runtime import Runtime
from affidavit.storage.store import Store


@asynccontextmanager
async def open_copy(
    dossier: Dossier, withheld: Collection[Ref], erased: Collection[Ref], options: Mapping[str, Any]
) -> AsyncIterator[Runtime]:
    with TemporaryDirectory(prefix="affidavit-packet-") as folder:
        await anyio.to_thread.run_sync(_load, Path(folder), dossier)
        async with open_runtime(folder, tenant=dossier.run.tenant, **options) as runtime:
            yield _CopyRuntime(runtime, dossier, withheld, erased)


def _load(folder: Path, dossier: Dossier) -> None:
    tenant = dossier.run.tenant
    entries = [entry for chain in dossier.chains for entry in chain.entries]
    payloads = [(tenant, Payload(ref, data)) for ref, data in dossier.payloads.items()]
    with closing(Store.open(folder)) as store:
        store.write(entries, payloads, sync=False)


class _CopyReader(Reader):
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


class _CopyRuntime(Runtime):
    def __init__(
        self, opened: Runtime, dossier: Dossier, withheld: Collection[Ref], erased: Collection[Ref]
    ) -> None:
        super().__init__(opened._system, dossier.run.tenant)
        self._absent = dict.fromkeys(withheld, withheld_bytes("secret"))
        self._absent |= dict.fromkeys(erased, withheld_bytes("erased"))
        fates = dict.fromkeys(withheld, "withheld from the packet")
        fates |= dict.fromkeys(erased, "erased")
        gaps = [ref for ref in refs_of(dossier.chains[:1]) if ref in fates]
        self._gaps = [f"Payload {ref} was {fates[ref]}" for ref in gaps]
        self._gaps += [
            f"A step cited artifact {source}, whose run is not in the packet"
            for source in read_elsewhere(dossier.chains[0])
            if all(chain.record.run_id != split_id(source)[0] for chain in dossier.chains)
        ]

    def _reader(self, tenant: str | None, *, to_write: bool = False) -> Reader:
        if to_write:
            raise Refusal(
                "packet.readonly",
                "A run from a packet or an archive can only be read and replayed: going on "
                "from a copy could repeat a write that the run has made since. Use its own store.",
            )
        return _CopyReader(self._system, super()._reader(tenant).tenant, self._absent)

    async def replay(self, run_id: str, flow: Flow, **options: Any) -> ReplayReport:
        if not self._gaps:
            return await super().replay(run_id, flow, **options)
        await self._reader(options.get("tenant")).one(run_id)
        return uncertifiable(run_id, self._gaps)


def read_elsewhere(chain: Chain) -> list[str]:
    """The artifacts of other runs that its steps cited. An input's value is in its own record."""
    events = (event for event, _ in chain.events)
    in_steps = dropwhile(lambda event: not isinstance(event, StepStarted), events)
    cited = {event.source for event in in_steps if isinstance(event, Cited)}
    cited |= {
        c for step in chain.record.steps.values() if step.finished for c in step.finished.cites
    }
    return sorted(source for source in cited if split_id(source)[0] != chain.record.run_id)

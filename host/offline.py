"""Opening and replaying a run that came without its store, from a packet or an archive."""

from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio

from affidavit.actors.system import System
from affidavit.buckets import Location, bucket_at
from affidavit.contracts.artifacts.records import split_id
from affidavit.contracts.names import as_printed, checked_name
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import AuditReport
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.values.placeholders import withheld_bytes
from affidavit.contracts.verdicts.reports import ReplayReport
from affidavit.defaults import PACKET_BYTES
from affidavit.flows.backends import last_backend
from affidavit.flows.flow import Flow
from affidavit.packets.bundle import Chain, RunBundle, refs_of
from affidavit.packets.container import FilePath
from affidavit.packets.omissions import cited_elsewhere
from affidavit.packets.signatures import Key
from affidavit.packets.verification import read_packet
from affidavit.runtime.reader import Reader
from affidavit.runtime.runtime import Runtime
from affidavit.runtime.startup import open_runtime
from affidavit.storage.archive import audit
from affidavit.storage.archive.audit import batch_with, find
from affidavit.storage.archive.batches import Contents, checked_contents
from affidavit.storage.archive.index import reaching
from affidavit.storage.buckets import Bucket
from affidavit.storage.local.store import FolderStore


@asynccontextmanager
async def _open_copy(
    bundle: RunBundle,
    withheld: Collection[Ref],
    erased: Collection[Ref],
    options: Mapping[str, Any],
) -> AsyncIterator[Runtime]:
    """A runtime on a temporary store that holds just this run."""
    if options.get("flows"):  # It would wake the run, if that was due when it was exported.
        raise _readonly()
    with TemporaryDirectory(prefix="affidavit-packet-") as folder:
        await anyio.to_thread.run_sync(_load, Path(folder), bundle)
        async with open_runtime(folder, tenant=bundle.run.tenant, **options) as runtime:
            yield _CopyRuntime(runtime, bundle, withheld, erased)


def _readonly() -> Refusal:
    return Refusal(
        "packet.readonly",
        "A run from a packet or an archive can only be read and replayed: going on from a copy "
        "could repeat a write that the run has made since. Use its own store.",
    )


def _load(folder: Path, bundle: RunBundle) -> None:
    tenant = bundle.run.tenant
    entries = [entry for chain in bundle.chains for entry in chain.entries]
    payloads = [(tenant, Payload(ref, data)) for ref, data in bundle.payloads.items()]
    with closing(FolderStore.open(folder)) as store:
        store.write(entries, payloads, sync=False)


class _CopyReader(Reader):
    """Gives a placeholder for each payload that the packet came without."""

    def __init__(
        self,
        system: System,
        tenant: str,
        absent: Mapping[Ref, bytes],
        gaps: Mapping[str, Sequence[str]],
    ) -> None:
        super().__init__(system, tenant)
        self._absent, self._gaps = absent, gaps

    def gaps(self, run_id: str) -> Sequence[str]:
        return self._gaps.get(run_id, ())

    async def payloads(
        self, refs: Iterable[Ref], *, from_disk: bool = False
    ) -> Mapping[Ref, bytes]:
        wanted = set(refs)
        found = await super().payloads(wanted - self._absent.keys(), from_disk=from_disk)
        return {**found, **{ref: self._absent[ref] for ref in wanted & self._absent.keys()}}

    async def lost_and_erased(self, refs: Iterable[Ref]) -> tuple[list[Ref], list[Ref]]:
        """What was withheld counts as erased: it is no damage, and no evidence either."""
        wanted = list(dict.fromkeys(refs))
        lost, _ = await super().lost_and_erased(wanted)
        return lost, [ref for ref in wanted if ref in self._absent]


class _CopyRuntime(Runtime):
    """Only reads and replays. A replay that lacks part of its record is non-certifiable."""

    def __init__(
        self, opened: Runtime, bundle: RunBundle, withheld: Collection[Ref], erased: Collection[Ref]
    ) -> None:
        super().__init__(opened._system, bundle.run.tenant)
        self._absent = dict.fromkeys(withheld, withheld_bytes("secret"))
        self._absent |= dict.fromkeys(erased, withheld_bytes("erased"))
        fates = dict.fromkeys(withheld, "withheld from the packet")
        fates |= dict.fromkeys(erased, "erased")
        held = {chain.record.run_id for chain in bundle.chains}

        def gaps_of(chain: Chain) -> Iterator[str]:
            yield from (f"Payload {r} was {fates[r]}" for r in refs_of([chain]) if r in fates)
            for source in cited_elsewhere(chain):
                if split_id(source)[0] not in held:
                    yield f"A step cited artifact {source}, whose run is not in the packet"

        self._gaps = {chain.record.run_id: list(gaps_of(chain)) for chain in bundle.chains}

    def _reader(self, tenant: str | None, *, to_write: bool = False) -> Reader:
        if to_write:
            raise _readonly()
        return _CopyReader(self._system, super()._reader(tenant).tenant, self._absent, self._gaps)


def audit_archive(
    location: Location, *, tenant: str = "default", anchor: str | None = None
) -> AuditReport:
    """Check every file, run and payload that the archive has for a tenant. It blocks.

    `anchor` is the `head` of an earlier audit or archiving, or several with spaces between.
    """
    return audit.audit_archive(
        bucket_at(location), checked_name("a tenant", as_printed(tenant)), anchor
    )


@asynccontextmanager
async def open_archived(
    location: Location, run_id: str, *, tenant: str = "default", **options: Any
) -> AsyncIterator[tuple[Runtime, str]]:
    """A runtime that can read and replay an archived run, and that run's id.

    Give `STORE_ID~RUN` if several stores had that id. `options` are those of `open_runtime`.
    However the block ends, the temporary store is removed.
    """
    name = str.__str__(run_id) if isinstance(run_id, str) else str(run_id)
    arguments = bucket_at(location), checked_name("a tenant", as_printed(tenant)), name
    bundle, erased = await anyio.to_thread.run_sync(_fetch, *arguments)
    async with _open_copy(bundle, (), erased, options) as runtime:
        yield runtime, bundle.run.run_id


def _fetch(bucket: Bucket, tenant: str, name: str) -> tuple[RunBundle, set[Ref]]:
    """An archived run with the runs whose artifacts it cites, and which payloads are erased."""
    chains: list[Chain] = []
    payloads: dict[Ref, bytes] = {}

    def take(contents: Contents, run_id: str) -> None:
        chains.append(Chain.of(contents.runs[run_id]))
        for ref in refs_of(chains[-1:]):
            if (data := contents.payload(ref)) is not None:
                payloads[ref] = data

    with reaching(bucket):
        index, batch, run_id = find(bucket, tenant, name)
        take(checked_contents(index, batch), run_id)
        for cited in {split_id(source)[0] for source in cited_elsewhere(chains[0])}:
            if other := batch_with(index, cited, index.length()):
                take(checked_contents(index, other), cited)
    return RunBundle(tuple(chains), payloads), set(refs_of(chains)) - payloads.keys()


@asynccontextmanager
async def open_packet(
    path: FilePath, *, key: Key | None = None, max_bytes: int = PACKET_BYTES, **options: Any
) -> AsyncIterator[tuple[Runtime, str]]:
    """A runtime that can read and replay the packet's run, and that run's id.

    A packet that doesn't verify is refused before anything is loaded. `options` are those of
    `open_runtime`, less `flows`. However the block ends, the temporary store is removed.
    """
    verified = await anyio.to_thread.run_sync(read_packet, path, key, max_bytes)
    bundle, contents = verified.bundle, verified.report.contents
    if bundle is None or contents is None:
        raise Refusal(
            "packet.tampered",
            f"The packet {path} can't be trusted: {verified.report.problems[0]}. "
            "Verify it to see every problem, and ask for a new export.",
        )
    async with _open_copy(bundle, contents.withheld, contents.erased, options) as runtime:
        yield runtime, contents.run_id


def recorded_backend(
    path: FilePath, key: Key | None = None, max_bytes: int = PACKET_BYTES
) -> str | None:
    """The event loop for the packet's run, if it verifies and says. It blocks."""
    bundle = read_packet(path, key, max_bytes).bundle
    entries = bundle.chains[0].entries if bundle else ()
    return last_backend((entry.kind, loads(entry.body)) for entry in entries)


async def replay_packet(
    path: FilePath,
    flow: Flow,
    *,
    key: Key | None = None,
    max_bytes: int = PACKET_BYTES,
    **options: Any,
) -> ReplayReport:
    """Verify a packet and replay its run. `options` are those of `Runtime.replay`.

    Cancelled or not, it leaves nothing behind: the replay's own record goes with its store.
    """
    async with open_packet(path, key=key, max_bytes=max_bytes) as (runtime, run_id):
        return await runtime.replay(run_id, flow, **options)

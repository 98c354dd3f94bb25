"""An actor's way to the payloads that the store keeps."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from affidavit.actors.aside import are_large, aside
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Inbox, Reply
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.record.entries import fold_run, read_events
from affidavit.contracts.record.state import Record
from affidavit.contracts.values.codec import read
from affidavit.contracts.values.placeholders import withheld_bytes

_ENTRY_OVERHEAD_BYTES = 300
_ERASED = withheld_bytes("erased")
_UNACKNOWLEDGED_BYTES = 128 * 1024


class RecentPayloads:
    """The payloads used last, up to a size. Each actor that wants one has its own."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._payloads: OrderedDict[tuple[str, Ref], bytes] = OrderedDict()

    def get(self, tenant: str, ref: Ref) -> bytes | None:
        data = self._payloads.get((tenant, ref))
        if data is not None:
            self._payloads.move_to_end((tenant, ref))
        return data

    def add(self, tenant: str, ref: Ref, data: bytes) -> None:
        if data == _ERASED or len(data) > self._max_bytes // 4 or (tenant, ref) in self._payloads:
            return
        self._payloads[tenant, ref] = data
        self._bytes += len(data) + _ENTRY_OVERHEAD_BYTES
        while self._bytes > self._max_bytes:
            self._bytes -= len(self._payloads.popitem(last=False)[1]) + _ENTRY_OVERHEAD_BYTES


class Custody:
    def __init__(self, store: Inbox[sm.ToStore], cache_bytes: int = 8 * 2**20) -> None:
        self._store = store
        self._recent = RecentPayloads(cache_bytes)

    async def keep(self, tenant: str, *payloads: Payload) -> None:
        """Hand payloads over, ahead of the event that will refer to them.

        Large ones are waited for, which bounds the bytes that are not yet on disk.
        """
        size = 0
        for payload in payloads:
            self._recent.add(tenant, payload.ref, payload.data)
            size += len(payload.data)
        reply: Reply[None] | None = Reply() if size > _UNACKNOWLEDGED_BYTES else None
        await self._store.send(sm.Keep(tenant, payloads, reply))
        if reply is not None:
            await reply.wait()

    async def fetch(
        self, tenant: str, refs: Iterable[Ref | None], *, secured: bool = False
    ) -> Mapping[Ref, bytes]:
        """Refuses if any is missing or corrupt."""
        found, wanted = {}, []
        for ref in filter(None, refs):
            data = self._recent.get(tenant, ref)
            if data is None:
                wanted.append(ref)
            else:
                found[ref] = data
        if wanted or secured:
            reply: Reply[Mapping[Ref, bytes]] = Reply()
            await self._store.send(sm.Fetch(tenant, frozenset(wanted), reply, secured=secured))
            for ref, data in (await self._fetched(reply)).items():
                found[ref] = data
                self._recent.add(tenant, ref, data)
        return found

    async def _fetched(self, reply: Reply[Mapping[Ref, bytes]]) -> Mapping[Ref, bytes]:
        return await reply.wait()

    async def values(
        self, tenant: str, refs: Collection[tuple[str, Ref]], types: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Fresh copies of outputs and inputs, by name."""
        payloads = await self.fetch(tenant, [ref for _, ref in refs])
        return await aside(
            are_large(payloads.values()),
            lambda: {name: read(payloads[ref], types[name]) for name, ref in refs},
        )

    async def record(self, tenant: str, run_id: str) -> Record | None:
        """Another run of the tenant's, as it is stored."""
        reply: Reply[tuple[sm.Stored, ...]] = Reply()
        await self._store.send(sm.Read(tenant, (run_id,), reply))
        entries = (await reply.wait())[0].entries
        return fold_run(tenant, run_id, read_events(entries)).freeze() if entries else None

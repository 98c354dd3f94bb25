"""An actor's way to the store: offering payloads, fetching them, and reading other runs."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Inbox, Reply
from affidavit.actors.offload import are_large, offload
from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.record.chain import fold_run, read_events
from affidavit.contracts.record.state import Record
from affidavit.contracts.values.codec import read
from affidavit.storage.protocols import ERASED

T = TypeVar("T")

_ENTRY_OVERHEAD_BYTES = 300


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
        if data == ERASED or len(data) > self._max_bytes // 4 or (tenant, ref) in self._payloads:
            return
        self._payloads[tenant, ref] = data
        self._bytes += len(data) + _ENTRY_OVERHEAD_BYTES
        while self._bytes > self._max_bytes:
            self._bytes -= len(self._payloads.popitem(last=False)[1]) + _ENTRY_OVERHEAD_BYTES


class StoreAccess:
    """Its requests go by way of the planner and the recorder, so they follow the run's events."""

    def __init__(self, planner: Inbox[m.ToPlanner], cache_bytes: int = 8 * 2**20) -> None:
        self._planner = planner
        self._recent = RecentPayloads(cache_bytes)

    async def offer(self, key: RunKey, *payloads: Payload) -> None:
        """Hand over payloads, just before the planner is told of the event that names them."""
        self.remember(key, payloads)
        await self._planner.send(m.OfferPayloads(key, payloads))

    def remember(self, key: RunKey, payloads: Iterable[Payload]) -> int:
        """Keep payloads that are on their way to the store for `fetch`. Gives their bytes."""
        size = 0
        for payload in payloads:
            self._recent.add(key[0], payload.ref, payload.data)
            size += len(payload.data)
        return size

    async def ask(self, key: RunKey, request_for: Callable[[Reply[T]], m.StoreRequest]) -> T:
        reply: Reply[T] = Reply()
        await self._planner.send(m.AskStore(key, request_for(reply)))
        return await reply.wait()

    async def written(self, key: RunKey) -> None:
        """Returns once all that the planner has been told so far is in the journal."""
        await self.ask(key, lambda reply: sm.Ack(sm.Durability.WRITTEN, reply, None))

    async def lease_end(self, key: RunKey) -> float | None:
        """See `CheckLease`."""
        return await self.ask(key, partial(sm.CheckLease, key))

    async def fetch(
        self, key: RunKey, refs: Iterable[Ref | None], *, require_delivered: bool = False
    ) -> Mapping[Ref, bytes]:
        """Refuses if any is missing or corrupt.

        With `require_delivered`, it also refuses unless all the tenant's payloads have reached the
        payload store.
        """
        tenant, found, wanted = key[0], {}, []
        for ref in filter(None, refs):
            data = self._recent.get(tenant, ref)
            if data is None:
                wanted.append(ref)
            else:
                found[ref] = data
        if wanted or require_delivered:
            reply: Reply[Mapping[Ref, bytes]] = Reply()
            fetch = sm.Fetch(tenant, frozenset(wanted), reply, require_delivered=require_delivered)
            await self._planner.send(m.AskStore(key, fetch))
            for ref, data in (await self.fetched(reply)).items():
                found[ref] = data
                self._recent.add(tenant, ref, data)
        return found

    async def fetched(self, reply: Reply[Mapping[Ref, bytes]]) -> Mapping[Ref, bytes]:
        return await reply.wait()

    async def values(
        self, key: RunKey, refs: Collection[tuple[str, Ref]], types: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Fresh copies of outputs and inputs, by name."""
        payloads = await self.fetch(key, [ref for _, ref in refs])
        return await offload(
            are_large(payloads.values()),
            lambda: {name: read(payloads[ref], types[name]) for name, ref in refs},
        )

    async def record(self, key: RunKey, run_id: str) -> Record | None:
        """Another run of the tenant's, as it is stored."""
        entries = (await self.ask(key, partial(sm.Read, key[0], (run_id,))))[0].entries
        return fold_run(key[0], run_id, read_events(entries)).freeze() if entries else None

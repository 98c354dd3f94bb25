"""`ctx.map`: each item runs on a path of its own, named for the item and not for its position."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeAlias

import anyio
from attrs import evolve

from affidavit.actors.executors.call_site import CallSite, Visit, current_site
from affidavit.actors.executors.calls.open_call import OpenCall
from affidavit.actors.executors.divergence import diverge
from affidavit.actors.executors.step_pass import PendingCall
from affidavit.actors.mail import loop
from affidavit.actors.usercode.cancellation import Canceller, Unwound
from affidavit.actors.usercode.containment import Error, Outcome, Value
from affidavit.contracts.matching.incoming import Action, IncomingCall
from affidavit.contracts.names import MAP_SEGMENT, branch_path
from affidavit.contracts.record.events import MapFailed
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import Forms, encode
from affidavit.contracts.values.jsontext import digest
from affidavit.contracts.values.stored.class_index import own_type

RunItem: TypeAlias = Callable[[int, CallSite, Canceller], Awaitable[Outcome]]


def item_identity(item: object) -> str:
    try:
        return digest(encode(item, own_type(item), forms=Forms.BASIC))
    except Refusal:
        # Such items are told apart only by their count, which is their position.
        return ""


async def map_items(
    site: CallSite, function: Callable[[Any], Any], items: Sequence[Any], limit: int
) -> list[Any]:
    containment = site.step_pass.services.containment
    is_async = inspect.iscoroutinefunction(function)

    async def run(index: int, here: CallSite, canceller: Canceller) -> Outcome:
        current_site.set(here)
        work = partial(function, items[index])
        return await here.visit.run(containment, work, canceller, is_async=is_async, depth=2)

    name = getattr(function, "__name__", "")
    return await fan_out(site, name, [item_identity(item) for item in items], run, limit)


async def fan_out(
    site: CallSite, name: str, items: Sequence[str], run: RunItem, limit: int
) -> list[Any]:
    """`run` each item on a path that is made from its identity in `items`."""
    results: list[Any] = await _Map(site, name, items, run, limit).result()
    return results


class _Map(OpenCall):
    def __init__(
        self, site: CallSite, name: str, items: Sequence[str], run: RunItem, limit: int
    ) -> None:
        counts, identities = site.visit.counts, [digest([name, item])[:16] for item in items]
        self._numbered = [(each, counts.take(MAP_SEGMENT, each)) for each in identities]
        self._run, self._limit = run, limit
        self._running: dict[Canceller, None] = {}
        self._results: list[Any] = [None] * len(items)
        self._errors: dict[int, BaseException] = {}
        self._item_ended: loop.Event | None = None
        self._ended = loop.new_event()
        self._left = False
        self._order: Sequence[int] = ()
        self._started_before: int | None = None
        incoming = IncomingCall(
            path=site.path,
            counts=counts,
            tool=MAP_SEGMENT,
            digest=digest(sorted(identities))[:16],
            effect=None,
            items=tuple(branch_path(site.path, MAP_SEGMENT, each, n) for each, n in self._numbered),
        )
        super().__init__(site, incoming)

    async def result(self) -> Any:
        try:
            return await super().result()
        except BaseException:
            if self._errors and not (self._left or self.step_pass.replaying):
                items = tuple(self.incoming.items[index] for index in sorted(self._errors))
                self.step_pass.unsent_events.append(MapFailed(items))
            if self._left:
                with anyio.CancelScope(shield=True):
                    await self._ended.wait()
            raise

    def leave(self) -> None:
        """Stop the items. Asked for again, the map has the same paths and so repeats no write."""
        super().leave()
        self._left = True
        for identity, number in self._numbered:
            self.incoming.counts.give_back(MAP_SEGMENT, identity, number)
        for canceller in list(self._running):
            canceller.cancel()

    def carry_out(self, action: Action) -> None:
        if action is Action.SEND:
            slot = self.incoming.slot
            self._order = self.driver.matcher.start_order(self.incoming)
            self._started_before = slot.end.count if slot and slot.end else None
            # It is no pending call: a pass that stops waits for its items' calls, not its items.
            self.context.run(self.step_pass.services.tasks.start_soon, self._run_items)
        else:
            super().carry_out(action)

    async def send(self, pending: PendingCall) -> NoReturn:
        raise AssertionError("a map is never sent")

    async def _run_items(self) -> None:
        matcher, paths, before = self.driver.matcher, self.incoming.items, self._started_before
        on_record = (n for n, index in enumerate(self._order, 1) if matcher.has_path(paths[index]))
        must_start = max((before or 0, *on_record))
        try:
            async with anyio.create_task_group() as tasks:
                for index in self._order:
                    # Where the run stopped starting items, wait to see if it is stopped again.
                    await self._until_fewer(1 if self.count == before else self._limit)
                    if self._left or (self._errors and self.count >= must_start):
                        break
                    canceller = Canceller()
                    self._running[canceller] = None
                    self.count += 1
                    tasks.start_soon(self._run_item, index, canceller)
        finally:
            self._ended.set()
        if not self._is_unwinding:
            errors = self._errors
            self.outcome = Error(errors[min(errors)]) if errors else Value(self._results)
            matcher.ready(self.incoming)
            self.driver.act()

    @property
    def _is_unwinding(self) -> bool:
        return self._left or not self.site.may_begin

    async def _until_fewer(self, than: int) -> None:
        while len(self._running) >= than:
            self._item_ended = loop.new_event()
            await self._item_ended.wait()

    async def _run_item(self, index: int, canceller: Canceller) -> None:
        path, matcher = self.incoming.items[index], self.driver.matcher
        matcher.visit(path)
        here = evolve(self.site, visit=Visit(path, self.site.visit, canceller))
        match await self._run(index, here, canceller):
            case Value(value):
                self._results[index] = value
                if (missed := matcher.unasked(path)) is not None and not self._is_unwinding:
                    await diverge(self.step_pass, None, missed)
            case Error(Unwound()):
                self._left = True
            case Error(error):
                self._errors[index] = error
        del self._running[canceller]
        if self._item_ended is not None:
            self._item_ended.set()

"""Reading a session as turns, a page at a time, and what was said before requests."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from attrs import evolve

from affidavit.actors.mail.store_messages import Stored
from affidavit.actors.offload import are_large, offload
from affidavit.actors.system import System
from affidavit.contracts.chats import messages_in
from affidavit.contracts.limits import checked_count, microseconds, moment
from affidavit.contracts.names import checked_name
from affidavit.contracts.payloads import Ref, shown
from affidavit.contracts.record.arguments import read_result, shown_arguments
from affidavit.contracts.record.calls import ITEMS
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.events import CallState, SessionAppended
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Request, Run
from affidavit.contracts.sessions import Append, rebuilt, refs_of, shown_items
from affidavit.contracts.summaries.listings import Selection
from affidavit.contracts.summaries.traces import shown_inputs
from affidavit.contracts.summaries.turns import (
    Place,
    RequestContext,
    Turn,
    Turns,
    latest_model_call,
    refs_of_inputs,
)
from affidavit.contracts.values.placeholders import Withheld
from affidavit.runtime.reader import Reader, folded
from affidavit.storage.protocols import Queries

_MOST_ITEMS = 50
"""In one turn. A longer append is given in parts."""
_ITEMS_A_TURN = 8
"""A page ends early once it has this many items for each turn asked for."""


class _Found(NamedTuple):
    run_id: str
    at_us: int
    event: SessionAppended | None = None
    erased: bool = False


class _Walk:
    """Goes back through a session's appends and through its runs' starts, the later first.

    The two are kept apart since a run may append long after later runs have started.
    """

    def __init__(self, system: System, reader: Reader, session: str, place: Place, size: int):
        self._system, self._reader, self._session, self._size = system, reader, session, size
        self.place = place
        self.stored: dict[str, Stored] = {}
        self._appends, self._starts = deque[Entry](), deque[Stored]()
        self._more_appends = self._more_starts = True
        self._seen: set[int] = set()

    async def next(self) -> list[_Found] | None:
        """The turns of one append or one start, which may be none, or `None` at the end."""
        if self._more_appends and not self._appends:
            await self._read_appends()
        if self._more_starts and not self._starts:
            await self._read_starts()
        if self._appends and not (
            self._starts and self._starts[0].entries[0].at_us > self._appends[0].at_us
        ):
            return [self._take_append()]
        return await self._take_start() if self._starts else None

    async def _read_appends(self) -> None:
        wanted = self._reader.tenant, self._session
        if not self._seen:
            length = await self._system.query(Queries.session_length, *wanted)
            if self.place.length is None or self.place.length > length:
                self.place = self.place._replace(length=length, items=None)
        found = await self._system.query(
            Queries.latest_appends, *wanted, 4 * self._size, self.place.length
        )
        self._appends += reversed(found)
        self._more_appends = bool(found)

    async def _read_starts(self) -> None:
        wanted = Selection(session=self._session)
        ids = await self._reader.ids(wanted, before=self.place.run_id, limit=self._size)
        self._starts += await self._reader.still_stored(ids)
        self.stored |= {stored.entries[0].run_id: stored for stored in self._starts}
        self._more_starts = len(ids) == self._size and bool(self._starts)

    def _take_append(self) -> _Found:
        entry = self._appends[0]
        event = Append.of(entry).event
        self._seen.add(event.number)
        items = event.items[: self.place.items if self.place.length == event.number + 1 else None]
        if left := max(0, len(items) - _MOST_ITEMS):
            self.place = self.place._replace(length=event.number + 1, items=left)
        else:
            self.place = self.place._replace(length=event.number, items=None)
            self._appends.popleft()
        part = evolve(event, items=items[left:], replace=event.replace and not left)
        return _Found(entry.run_id, entry.at_us, part)

    async def _take_start(self) -> list[_Found]:
        """A run that appended is given where it did, unless the session's list now skips that."""
        first, *rest = self._starts.popleft().entries
        self.place = self.place._replace(run_id=first.run_id)
        entries = (entry for entry in rest if entry.kind == SessionAppended.kind)
        own = [(e.at_us, event) for e in entries if not (event := Append.of(e).event).private]
        if not own:
            return [_Found(first.run_id, first.at_us)]
        numbers = [event.number for _, event in own]
        if not self._seen.isdisjoint(numbers):
            return []
        wanted = self._reader.tenant, self._session, ((numbers[0], numbers[0] + 1),)
        erased = not await self._system.query(Queries.appends_at, *wanted)
        # What an erased `replace` had replaced is beyond the end of the list.
        beyond = 0 if self._appends else self.place.length or 0
        skipped = [(at_us, event) for at_us, event in own if erased or event.number < beyond]
        return [_Found(first.run_id, at_us, event, erased) for at_us, event in reversed(skipped)]


async def session_turns(
    system: System, reader: Reader, session: str, limit: int, before: str | None
) -> Turns:
    limit = checked_count("limit", limit, least=1)
    place = Place() if before is None else Place.of(before)
    walk = _Walk(system, reader, checked_name("a session", session), place, limit + 2)
    found, items, older = list[_Found](), 0, None
    while (taken := await walk.next()) is not None:
        if taken and (len(found) >= limit or items >= limit * _ITEMS_A_TURN):
            older = str(place)
            break
        found += taken
        items += sum(len(each.event.items) for each in taken if each.event)
        place = walk.place
    return Turns(turns=await _turns(reader, found[::-1], walk.stored), older=older)


async def _turns(
    reader: Reader, found: Sequence[_Found], stored: Mapping[str, Stored]
) -> tuple[Turn, ...]:
    ids = list(dict.fromkeys(each.run_id for each in found))
    runs = {run.id: run for run in await reader.runs(ids)}
    records = _records(stored[each.run_id] for each in found if each.event is None)
    refs = {ref for each in found if each.event and not each.erased for ref in each.event.items}
    payloads = await reader.payloads(refs.union(*map(refs_of_inputs, records.values())))

    def build() -> tuple[Turn, ...]:
        kept = (each for each in found if each.run_id in runs)
        return tuple(_turn(each, runs[each.run_id], records, payloads) for each in kept)

    return await offload(are_large(payloads.values()), build)


def _turn(
    found: _Found, run: Run, records: Mapping[str, Record], payloads: Mapping[Ref, bytes]
) -> Turn:
    turn = partial(Turn, run=run, at=moment(found.at_us))
    if (event := found.event) is None:
        inputs = shown_inputs(records[run.id], payloads) if run.id in records else {}
        return turn(number=None, items=(), replace=False, inputs=inputs)
    items: Sequence[Any] = [Withheld("erased")] * len(event.items)
    if not found.erased:
        items = rebuilt(shown_items([Append(run.id, event)], payloads), None)
    return turn(number=event.number, items=tuple(items), replace=event.replace, inputs={})


def _records(runs: Iterable[Stored]) -> dict[str, Record]:
    """Less those that can't be trusted, which must not hide the others."""
    records = {}
    for stored in runs:
        try:
            records[stored.entries[0].run_id] = folded(stored).record
        except Refusal:
            continue
    return records


async def request_contexts(
    system: System, reader: Reader, requests: Iterable[Request], last: int
) -> list[RequestContext]:
    """It reads all the runs at once, and all the payloads. Only sessions take a query each."""
    requests, last = list(requests), checked_count("last", last, least=0)
    ids = list(dict.fromkeys(reader.checked_id(request.run_id) for request in requests))
    stored = {each.entries[0].run_id: each for each in await reader.still_stored(ids)}
    records = _records(stored.values())
    befores = {
        place: _Before.of(request, stored[request.run_id], records[request.run_id])
        for place, request in enumerate(requests)
        if request.run_id in records
    }
    payloads = await reader.payloads(ref for each in befores.values() for ref in each.refs())
    contexts = await offload(
        are_large(payloads.values()),
        lambda: {place: each.context(payloads) for place, each in befores.items()},
    )
    appends = {
        place: await _appends_until(system, each, last)
        for place, each in befores.items()
        if each.has_appended or not each.sent_its_session(contexts[place])
    }
    items = await reader.payloads(ref for each in appends.values() for ref in refs_of(each))
    for place, each in appends.items():
        read = partial(rebuilt, data := shown_items(each, items), None)
        found = await offload(are_large(data), read)
        contexts[place] = evolve(contexts[place], items=tuple(found))
    return [contexts.get(place, RequestContext(inputs={})) for place in range(len(requests))]


class _Before(NamedTuple):
    """A run as it was when it opened a request."""

    record: Record
    until_us: int
    call: CallState | None
    has_read: bool
    has_appended: bool

    @classmethod
    def of(cls, request: Request, stored: Stored, record: Record) -> "_Before":
        until_us = microseconds("created_at", request.created_at) if request.created_at else 2**62
        earlier = [entry for entry in stored.entries if entry.at_us <= until_us]
        own = (Append.of(entry).event for entry in earlier if entry.kind == SessionAppended.kind)
        call = latest_model_call(record, until_us)
        reads = (state for state in record.calls.values() if state.call.tool == ITEMS)
        has_read = call is not None and any(state.opened < call.opened for state in reads)
        return cls(record, until_us, call, has_read, any(not event.private for event in own))

    def refs(self) -> set[Ref]:
        state = self.call
        refs = (state.call.arguments, state.call.bound, state.edited, state.result) if state else ()
        return refs_of_inputs(self.record).union(filter(None, refs))

    def context(self, payloads: Mapping[Ref, bytes]) -> RequestContext:
        state, sent, reply = self.call, None, None
        if state is not None:
            visibility = self.record.steps[state.call.step].started.visibility
            sent = shown_arguments(state.call, payloads, visibility, state.edited)
            reply = state.result and read_result(shown(payloads, state.result, visibility), None)
        inputs = shown_inputs(self.record, payloads)
        return RequestContext(has_appended=self.has_appended, sent=sent, reply=reply, inputs=inputs)

    def sent_its_session(self, context: RequestContext) -> bool:
        return self.has_read and any(messages_in(context.sent))


async def _appends_until(system: System, before: _Before, last: int) -> list[Append]:
    """Those that held the session's `last` items at that time, less any earlier items."""
    tenant, session = before.record.tenant, before.record.started.session
    if session is None or not last:
        return []
    length, size, taken = None, last, list[Append]()
    while found := await system.query(Queries.latest_appends, tenant, session, size, length):
        for entry in reversed(found):
            run_id, event = Append.of(entry)
            length = event.number
            if taken or entry.at_us <= before.until_us:
                taken.append(Append(run_id, evolve(event, items=event.items[-last:])))
                if (last := last - len(event.items)) <= 0 or event.replace or not length:
                    return taken[::-1]
        size *= 4
    return taken[::-1]

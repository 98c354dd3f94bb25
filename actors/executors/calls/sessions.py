"""Reading a session and appending to it: calls that the runtime carries out in one commit each."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

from affidavit.actors.executors.call_site import CallSite
from affidavit.actors.executors.calls.authority import (
    check_authority,
    check_outside_tools,
    noting_refusals,
)
from affidavit.actors.executors.calls.open_call import OpenCall
from affidavit.actors.executors.divergence import diverge
from affidavit.actors.executors.step_pass import PendingCall
from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.offload import offload
from affidavit.actors.usercode.containment import Value
from affidavit.contracts.limits import MAX_APPENDED_ITEMS
from affidavit.contracts.matching.incoming import IncomingCall
from affidavit.contracts.names import join, step_name
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import APPEND, ITEMS
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.sessions import (
    Append,
    Reading,
    digest_of,
    latest,
    reading_of,
    refs_of,
    shown_items,
    takes_turns,
)
from affidavit.contracts.values.codec import is_large, write
from affidavit.contracts.values.converter import structure, unstructure
from affidavit.contracts.values.generated_fields import steady_items
from affidavit.contracts.values.jsontext import digest, dumps, loads
from affidavit.contracts.values.schemas import schema_of, schema_problem
from affidavit.contracts.values.stored.class_index import own_type
from affidavit.contracts.vocabulary import Effect, Mode, Scope
from affidavit.storage.protocols import ERASED, Queries, Store

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_NOTHING = Payload.of(dumps(None))


async def read(site: CallSite, last: int | None) -> list[bytes]:
    session = await _session_of(site, ITEMS)
    items: list[bytes] = await _Read(site, session, last).result()
    return items


async def append(site: CallSite, items: tuple[object, ...], replace: bool) -> None:
    session = await _session_of(site, APPEND)
    if items or replace:
        with noting_refusals(site, APPEND):
            site.before_write(APPEND)
            made = await offload(is_large(items), partial(_encoded, site, items, replace))
        await _Append(site, session, *made, replace).result()


async def _session_of(site: CallSite, what: str) -> str:
    await check_authority(site)
    with noting_refusals(site, what):
        if (session := site.step_pass.token.run.session) is None:
            raise Refusal(
                "session.missing",
                f"This run has no session, so it can't use {what}. Start it with session=.",
            )
        check_outside_tools(site, what)
    return session


def _encoded(
    site: CallSite, items: tuple[object, ...], replace: bool
) -> tuple[list[tuple[bytes, tuple[str, int]]], bytes]:
    """Each item with its schema, and the call's arguments.

    Those leave out the ids and times that a framework gives its messages anew on each pass.
    """
    limits = site.step_pass.limits
    if len(items) > MAX_APPENDED_ITEMS:
        raise Refusal(
            "value.limit",
            f"An append of {len(items):,} items is past the limit of {MAX_APPENDED_ITEMS:,}. "
            "Make several.",
        )
    encoded = []
    for index, item in enumerate(items):
        if problem := schema_problem(item):
            raise Refusal("artifact.schema", f"Item {index} doesn't fit its schema: {problem}.")
        data = write(item, own_type(item), path=f"items[{index}]", limits=limits)
        encoded.append((data, schema_of(item)))
    trees = steady_items([loads(data) for data, _ in encoded])
    arguments = dumps({"items": trees, "replace": replace})
    limits.check_payload("The items", len(arguments))
    return encoded, arguments


class _SessionCall(OpenCall):
    def __init__(
        self, site: CallSite, session: str, name: str, effect: Effect, data: bytes
    ) -> None:
        arguments = site.pack_as_asked(data, "a session's items")
        self.payloads, self._session = (arguments,), session
        incoming = IncomingCall(
            path=site.path,
            counts=site.visit.counts,
            tool=name,
            digest=digest(loads(arguments.data)),
            effect=effect,
            arguments=arguments.ref,
            repeatable=True,
        )
        super().__init__(site, incoming)

    @abstractmethod
    async def prepare(self, call: e.Call) -> tuple[Payload, m.Appending | None]:
        """The call's result, and what it appends."""

    async def send(self, pending: PendingCall) -> m.Ruling:
        step_pass, call = self.step_pass, self.incoming.call
        assert call is not None
        result, appending = await self.prepare(call)
        if pending.is_stopped:
            return m.Parked()
        pending.dispatched = True
        step_pass.unsent_payloads += *self.payloads, result
        reply: Reply[m.Ruling] = Reply()
        message = m.UseSession(step_pass.token, call, result.ref, appending, reply)
        await self.site.tell_planner(message)
        return await reply.wait()

    async def _query(
        self, method: Callable[[Store, str, str, *Arguments], T], *rest: *Arguments
    ) -> T:
        arguments = self.step_pass.token.tenant, self._session, *rest
        return await self._ask_store(lambda reply: sm.Query(method.__name__, arguments, reply))

    async def _ask_store(self, request_for: Callable[[Reply[T]], sm.Query | sm.Read]) -> T:
        """It follows all that this pass has recorded or queued."""
        step_pass = self.step_pass
        await step_pass.tell_planner(None)
        return await step_pass.services.store.ask(step_pass.token.key, request_for)


class _Append(_SessionCall):
    def __init__(
        self,
        site: CallSite,
        session: str,
        items: list[tuple[bytes, tuple[str, int]]],
        arguments: bytes,
        replace: bool,
    ) -> None:
        super().__init__(site, session, APPEND, Effect.WRITE, arguments)
        self._items, self._replace = items, replace

    async def prepare(self, call: e.Call) -> tuple[Payload, m.Appending]:
        token, made = self.step_pass.token, []
        for index, (data, schema) in enumerate(self._items):
            item = await self.step_pass.add_payload(data, "a session's items")
            made.append(
                e.ArtifactMade(
                    join(call.step, digest([call.id, index])[:16]),
                    call.step,
                    item.ref,
                    len(item.data),
                    *schema,
                    scope=Scope.SESSION,
                    visibility=token.visibility,
                )
            )
        # The store is asked once, since the planner counts this run's own appends from there.
        known = self.site.execution.locals
        if _Append not in known:
            known[_Append] = takes_turns(token.run) and await self._query(Queries.session_length)
        return _NOTHING, m.Appending(tuple(made), self._replace, int(known[_Append]))


class _Read(_SessionCall):
    def __init__(self, site: CallSite, session: str, last: int | None) -> None:
        super().__init__(site, session, ITEMS, Effect.READ, dumps({"last": last}))
        self._last = last
        self._loaded: tuple[Reading, list[bytes]] | None = None

    async def send(self, pending: PendingCall) -> m.Ruling:
        sampling = self.step_pass.assignment.sampling
        if sampling is None or sampling.script.session_length is not None:
            return await super().send(pending)
        because = "The run didn't use its session, so there is no telling what that held then"
        await diverge(self.step_pass, None, None, because=because)
        return m.Parked()

    async def prepare(self, call: e.Call) -> tuple[Payload, None]:
        token = self.step_pass.token
        mine = {token.run_id, *token.run.ancestors}
        sampling, reading = self.step_pass.assignment.sampling, None
        length = sampling.script.session_length if sampling else None
        while self._loaded is None:  # Again only if an erasure came before the read was on record.
            shared = map(Append.of, await self._query(Queries.latest_appends, self._last, length))
            taken = latest(reversed([*shared, *await self._private()]), self._last)
            private = [append for append in taken if append.event.private]
            missed, reading = reading, reading_of(taken[: len(taken) - len(private)], private, mine)
            if reading == missed:
                message = f"The index of session {self._session!r} was changed. Audit the store."
                raise Refusal("record.tampered", message)
            if (items := await self._load(reading)) is not None:
                self._loaded = reading, items
        return Payload.of(dumps(unstructure(self._loaded[0]))), None

    async def load_outcome(self, state: e.CallState) -> None:
        assert state.result is not None
        stored: Mapping[str, Any] = await self.driver.payloads.fetch(state)
        reading = structure(loads(stored[state.result]), Reading)
        if self._loaded is not None and self._loaded[0] == reading:
            self.outcome = Value(self._loaded[1])
        elif (items := await self._load(reading)) is not None:
            self.outcome = Value(items)
        else:
            because = (
                f"Step {step_name(state.call.step)!r} read items of session {self._session!r} "
                "that have been erased or dropped since, or are in another store"
            )
            await diverge(self.step_pass, None, None, because=because)

    async def _load(self, reading: Reading) -> list[bytes] | None:
        """The items, or `None` if some are gone. From here on, no erasure takes any."""
        step_pass = self.step_pass
        appends: list[Append] = []
        if reading.spans:
            if not step_pass.replaying:
                step_pass.unsent_events.append(e.SessionRead(self._session, reading.spans))
            appends += map(Append.of, await self._query(Queries.appends_at, reading.spans))
        if reading.private:
            appends += [a for a in await self._private() if a.event.number in reading.private]
        if digest_of(appends) != reading.digest:
            return None
        payloads = await step_pass.services.store.fetch(step_pass.token.key, refs_of(appends))
        if ERASED in payloads.values():
            raise Refusal("payload.missing", f"An item of session {self._session!r} was erased.")
        return shown_items(appends, payloads, reading.own)

    async def _private(self) -> list[Append]:
        """What a dry run or a sample has appended, which is in its own record only."""
        token = self.step_pass.token
        if token.run.mode not in (Mode.DRY_RUN, Mode.EXPERIMENT):
            return []
        stored: tuple[sm.Stored, ...] = await self._ask_store(
            lambda reply: sm.Read(token.tenant, (token.run_id,), reply)
        )
        return [
            Append.of(each) for each in stored[0].entries if each.kind == e.SessionAppended.kind
        ]

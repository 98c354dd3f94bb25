"""A call to a tool, whole or as a stream."""

from collections.abc import AsyncGenerator, Awaitable
from typing import Any

from attrs import evolve

from affidavit.actors.executors.arguments import bind
from affidavit.actors.executors.bound_call import BoundCall
from affidavit.actors.executors.call_site import CallSite
from affidavit.actors.executors.calls.authority import (
    check_authority,
    check_may_write,
    grant_of,
    noting_refusals,
)
from affidavit.actors.executors.calls.dispatch import dispatch
from affidavit.actors.executors.calls.edits import tell_of_edit
from affidavit.actors.executors.calls.open_call import OpenCall
from affidavit.actors.executors.calls.tool_runner import StreamBuffer, ToolRunner
from affidavit.actors.executors.object_labels import receiver_of
from affidavit.actors.executors.outcomes import result_type, stored_type
from affidavit.actors.executors.step_pass import PendingCall
from affidavit.actors.mail import messages as m
from affidavit.contracts.matching.incoming import Action, IncomingCall, Receiver
from affidavit.contracts.matching.receivers import base_label
from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.record.events import Call, CallState, Warned
from affidavit.contracts.values.codec import decode
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Effect


async def call_tool(
    site: CallSite, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Make the call from `site` and return its result: for a stream, the list of its chunks."""
    return await _ToolCall(site, await _check_and_bind(site, tool, args, kwargs)).result()


async def stream_tool(
    site: CallSite, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> AsyncGenerator[Any, None]:
    """A write's chunks come after its receipt, since a step never sees an unknown outcome."""
    if tool.spec.effect is Effect.WRITE or site.step_pass.simulates(tool.spec.name):
        for chunk in await call_tool(site, tool, args, kwargs) or ():
            yield chunk
        return
    stream = _Stream(site, await _check_and_bind(site, tool, args, kwargs))
    await stream.ask()
    try:
        while await stream.has_more():
            yield stream.next_chunk()
    except BaseException:
        stream.leave()
        raise
    stream.take_outcome()


async def _check_and_bind(
    site: CallSite, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> BoundCall:
    """Refuse a call that this code may not make. Encode, redact and hash the arguments."""
    step_pass, spec = site.step_pass, tool.spec
    await check_authority(site)
    with noting_refusals(site, spec.name):
        grant_of(step_pass.assignment.spec.id, step_pass.tools, tool, args)
        if spec.effect is Effect.WRITE:
            check_may_write(site, f"tool {spec.name!r}")
        bound = await bind(
            tool,
            args,
            kwargs,
            step_pass.limits,
            step_pass.services.vault,
            step_pass.token.run.redaction,
            site.visit.transcripts,
            site.awaits if site.execution.has_record else None,
        )
        step_pass.warn_of_redactions(f"the arguments of {spec.name}", bound.arguments)
        if spec.effect is Effect.WRITE:
            site.before_write(spec.name)
    return bound


def _context_of(site: CallSite, tool: Tool) -> Receiver | None:
    """The framework's context as the call's object, unless `identity` already tells calls apart."""
    given = site.on_behalf_of
    return None if given is None or tool.identity else receiver_of(given)


class _ToolCall(OpenCall):
    live_buffer: StreamBuffer | None = None

    def __init__(self, site: CallSite, bound: BoundCall) -> None:
        spec, returns = bound.tool.spec, ""
        if spec.effect is Effect.WRITE:
            returns, payloads = stored_type(
                result_type(bound.tool), site.step_pass.services.vault.redactor
            )
            bound = evolve(bound, returns=payloads) if payloads else bound
        if receiver := bound.receiver or _context_of(site, bound.tool):
            site.step_pass.receivers[receiver.identity] = bound.unrecorded, site.on_behalf_of
        undoing = site.step_pass.assignment.undoing
        incoming = IncomingCall(
            path=site.path,
            counts=site.visit.counts,
            tool=spec.name,
            digest=bound.digest + ("" if spec.effect is Effect.WRITE else site.salt),
            effect=spec.effect,
            arguments=bound.arguments.ref,
            bound=bound.preset.ref if bound.preset else None,
            receiver=receiver,
            returns=returns,
            undo=spec.undo.name if spec.undo else "",
            undoes=undoing.write.call.id if undoing and site.call is None else "",
            streams=self.live_buffer is not None,
            repeatable=bound.tool.repeatable,
        )
        super().__init__(site, incoming)
        self.bound, self.tool, self.payloads = bound, bound.tool, bound.payloads

    def carry_out(self, action: Action) -> None:
        call, receiver = self.incoming.call, self.incoming.receiver
        is_write = self.incoming.effect is Effect.WRITE and action in (Action.SEND, Action.RECALL)
        if is_write and call and receiver and base_label(call.receiver) not in ("", receiver.label):
            summary = (
                f"The object that {call.tool} is called on has other attributes than the record's, "
                "and was taken for it. If it can be another, give an identity= that takes self."
            )
            self.step_pass.unsent_events.append(Warned("call.object_changed", summary))
        super().carry_out(action)

    async def load_outcome(self, state: CallState) -> None:
        if state.edited is not None:
            await tell_of_edit(self.site, state)
        if state.reused_from:
            self.site.on_reuse(state.call.tool)
        await super().load_outcome(state)

    def send(self, pending: PendingCall) -> Awaitable[m.Ruling]:
        incoming, call = self.incoming, self.incoming.call
        assert call is not None
        recorded = (
            incoming.recorded.state
            if incoming.recorded and not incoming.recorded.inherited
            else None
        )
        pinned = recorded is not None and (
            call.effect is Effect.WRITE or recorded.approved or not recorded.tries
        )
        if recorded and pinned and recorded.call.arguments != call.arguments:
            return self._send_as_recorded(pending, recorded)
        return self._dispatch(pending, call, self.bound, recorded)

    async def _send_as_recorded(self, pending: PendingCall, recorded: CallState) -> m.Ruling:
        """`identity` lets arguments vary. What was approved, or sent before, is what is sent."""
        ref = recorded.call.arguments
        stored = await self.step_pass.services.store.fetch(self.step_pass.token.key, [ref])
        bound = evolve(self.bound, arguments=Payload(ref, stored[ref]))
        return await self._dispatch(pending, recorded.call, bound, recorded)

    def _dispatch(
        self, pending: PendingCall, call: Call, bound: BoundCall, recorded: CallState | None
    ) -> Awaitable[m.Ruling]:
        if self.site.unrecorded_tools:
            call = evolve(call, unrecorded_tools=self.site.unrecorded_tools)
        twin = self.incoming.duplicate_of
        first = twin.key if twin and twin.happened else None
        repeats = recorded.repeats if recorded else first
        return dispatch(ToolRunner(self, pending, call, bound, recorded, repeats, self.live_buffer))


class _Stream(_ToolCall):
    """Its reader can be busy between chunks, so it is ready only once the reader wants more."""

    def __init__(self, site: CallSite, bound: BoundCall) -> None:
        self.live_buffer = self._chunks = StreamBuffer(self.wake)
        super().__init__(site, bound)

    async def has_more(self) -> bool:
        chunks, incoming = self._chunks.trees, self.incoming
        await self.wait_until(lambda: self._has_chunk() or self.outcome)
        if self._has_chunk():
            return True
        left = incoming.slot is not None and incoming.slot.was_given_up
        await self.wait_until(lambda: not (left and incoming.slot) or self._has_chunk())
        if self.count < len(chunks):
            return True
        self.driver.matcher.ready(incoming)
        self.driver.act()
        await self.wait_until(self.is_delivering)
        return False

    def _has_chunk(self) -> bool:
        """A reader that left in the run gets no more than it had by then."""
        slot, given = self.incoming.slot, len(self._chunks.trees)
        had = slot.end.count if slot and slot.end and slot.was_given_up else 0
        return self.count < min(given, had or given)

    def next_chunk(self) -> Any:
        self.count += 1
        return decode(self._chunks.trees[self.count - 1], self.bound.tool.function.returns)

    async def load_outcome(self, state: CallState) -> None:
        if state.result is not None and not self._chunks.trees:
            stored = await self.driver.payloads.fetch(state)
            self._chunks.trees += loads(stored[state.result])
        await super().load_outcome(state)

    def on_outcome(self, state: CallState | None) -> None:
        self.wake()

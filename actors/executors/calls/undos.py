"""`ctx.undo` and `ctx.keep`, and the code of the step that undoes one write."""

from typing import Any

from affidavit.actors.executors.call_site import CallSite
from affidavit.actors.executors.calls.authority import (
    check_authority,
    check_outside_tools,
    noting_refusals,
)
from affidavit.actors.executors.calls.open_call import OpenCall
from affidavit.actors.executors.calls.tools import call_tool
from affidavit.actors.executors.step_pass import PendingCall
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.usercode.containment import Error, Value
from affidavit.contracts.matching.incoming import IncomingCall
from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.plans.undoing import RESULT, takes_object
from affidavit.contracts.record.arguments import read_arguments, read_result
from affidavit.contracts.record.calls import UNDO, arguments_of
from affidavit.contracts.record.events import CallState
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import digest, dumps
from affidavit.contracts.vocabulary import Effect
from affidavit.storage.protocols import ERASED

_NO_ARGUMENTS, _NO_RESULT = Payload.of(dumps({})), Payload.of(dumps(None))


async def mark(site: CallSite, name: str) -> None:
    """`name` is `UNDO` or `KEEP`."""
    await check_authority(site)
    with noting_refusals(site, name):
        check_outside_tools(site, name)
        if site.step_pass.assignment.verdict is not None:
            raise Refusal("call.undeclared", f"A check can't use {name}. Use it in a step.")
    await _Mark(site, name).result()


class _Mark(OpenCall):
    """It is matched as a write, and recorded before any undo that it leads to is sent.

    So no later pass can get past it, and take an undone write for one that stands.
    """

    payloads = (_NO_ARGUMENTS,)

    def __init__(self, site: CallSite, name: str) -> None:
        incoming = IncomingCall(
            path=site.path,
            counts=site.visit.counts,
            tool=name,
            digest=digest({}),
            effect=Effect.WRITE,
            arguments=_NO_ARGUMENTS.ref,
            repeatable=True,
        )
        super().__init__(site, incoming)

    async def send(self, pending: PendingCall) -> m.Ruling:
        step_pass, call = self.step_pass, self.incoming.call
        assert call is not None
        if pending.is_stopped:
            return m.Parked()
        pending.dispatched = True
        step_pass.unsent_payloads += _NO_ARGUMENTS, _NO_RESULT
        reply: Reply[m.Ruling] = Reply()
        await self.site.tell_planner(
            m.UseSession(step_pass.token, call, _NO_RESULT.ref, None, reply)
        )
        return await reply.wait()

    async def _apply_ruling(
        self, ruling: m.Ruling | Value | Error, pending: PendingCall
    ) -> CallState | None:
        """On every pass, since an earlier one may have ended before the undos did."""
        if isinstance(ruling, m.Recorded) and self.incoming.tool == UNDO:
            done: Reply[bool] = Reply()
            await self.site.tell_planner(m.AwaitUndos(self.step_pass.token, done))
            ruling = ruling if await done.wait() else m.Parked()
        return await super()._apply_ruling(ruling, pending)


async def undo_write(site: CallSite) -> None:
    """Call the undo with what it asks for, all of which is read from the write's record."""
    step_pass, undoing = site.step_pass, site.step_pass.assignment.undoing
    assert undoing is not None
    state, call = undoing.write, undoing.write.call
    write = step_pass.tools.get(call.tool)
    if write is None or write.tool.undo is None:
        raise Refusal("call.undeclared", f"The flow no longer has {call.tool} with an undo.")
    undo = step_pass.tools[write.tool.undo.tool.spec.name]
    assert state.result is not None
    refs = arguments_of(state), state.result
    stored = await step_pass.services.store.fetch(step_pass.token.key, refs)
    if ERASED in stored.values():
        raise Refusal("payload.missing", f"The record of the call to {call.tool} was erased.")
    parameters = write.tool.signature.parameters.values()
    offered = {
        **{p.name: p.default for p in parameters if p.default is not p.empty},
        **write.tool.preset,
        **read_arguments(stored[refs[0]], write.tool),
    }
    for name in write.tool.spec.unrecorded:
        offered.pop(name, None)
    if RESULT not in offered or RESULT in undo.tool.signature.parameters:
        offered[RESULT] = read_result(stored[refs[1]], write.tool, by_person=state.by is not None)
    skip = takes_object(undo)
    await call_tool(site, undo.tool, undo.receiver, _asked_for(undo.tool, offered, skip))


def _asked_for(undo: Tool, offered: dict[str, Any], is_method: bool) -> dict[str, Any]:
    names = list(undo.signature.parameters)[is_method:]
    wanted = offered if undo.function.takes_rest else [name for name in names if name in offered]
    return {name: offered[name] for name in wanted if name not in undo.preset}

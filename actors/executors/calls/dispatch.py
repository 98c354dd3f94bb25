"""Sending a call until it has an outcome: its intent, its retries, and a write's recovery."""

import anyio

from affidavit.actors.executors.arguments import BoundCall
from affidavit.actors.executors.call_site import CallSite
from affidavit.actors.executors.calls.authority import note_refusal
from affidavit.actors.executors.calls.tool_runner import OutcomeEvent, StreamBuffer, ToolRunner
from affidavit.actors.executors.step_pass import PendingCall
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.actors.usercode.containment import Value
from affidavit.actors.usercode.errors.payloads import record_error
from affidavit.actors.usercode.errors.writer import safe_text
from affidavit.contracts.budgets import Retry
from affidavit.contracts.calls import Happened, NotHappened
from affidavit.contracts.matching.history import has_outcome
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import (
    enclosing_calls,
    lease_left_seconds,
    may_have_written,
    settle_left_seconds,
)
from affidavit.contracts.record.state import is_unknown_write
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import CallStatus, Cut, Effect, RequestKind

RECOVERY_SECONDS = 30.0
"""How long `reconcile` may take, and how long it waits for a write's thread to end."""
_RESENDS = Retry()
_RECONCILE = "reconcile"


class CallDispatcher:
    """Proposes one call to the planner, and has a `ToolRunner` run it each time it is granted."""

    def __init__(
        self,
        site: CallSite,
        pending: PendingCall,
        call: e.Call,
        bound: BoundCall,
        recorded: e.CallState | None,
        repeats: str | None,
        live_buffer: StreamBuffer | None,
    ) -> None:
        """`repeats` is the identical write that happened while this one was held."""
        self._site, self._step_pass, self._pending = site, site.step_pass, pending
        self._call, self._bound, self._tool = call, bound, bound.tool
        self._settings = site.step_pass.services.settings
        self._retry = bound.tool.spec.retry or _RESENDS
        self._repeats = repeats
        self._runner = ToolRunner(site, pending, call, bound, recorded, live_buffer)

    async def send(self) -> m.Ruling:
        """Make the call until it has an outcome for the step, or can't get one."""
        step_pass, call = self._step_pass, self._call
        inside = self._pending.outer
        around = list(inside.lineage()) if inside and call.effect is Effect.WRITE else ()
        for outer in around:
            outer.writes_inside[call.id] = None
        step_pass.unsent_payloads += self._bound.payloads
        try:
            needs = self._apply_tool_rules()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            ruling = await self._refuse(error)
        else:
            ruling = await self._send_until_answered(needs)
        state = ruling.state if isinstance(ruling, m.Recorded) else self._runner.state
        for outer in around:
            if not (state and may_have_written(state)):
                outer.writes_inside.pop(call.id, None)
        return ruling

    def _apply_tool_rules(self) -> RequestKind | None:
        """Look up the call's secrets, and run the tool's `reserve` and `approval`.

        Gives the kind of request that a person must answer first, if any.
        """
        bound, runner = self._bound, self._runner
        for name in () if runner.simulated else bound.secrets:
            self._step_pass.services.vault.reveal(name)
            self._step_pass.unsent_events.append(e.SecretUsed(name))
        runner.reserve = bound.reserve()
        if self._repeats is not None:
            return RequestKind.REPEAT
        asked = runner.state is not None and runner.state.status is CallStatus.REQUESTED
        return RequestKind.APPROVAL if asked or bound.needs_approval() else None

    async def _refuse(self, error: BaseException) -> m.Ruling:
        """Record `error` as the call's failure, since a replay never runs the tool's rules."""
        step_pass, state = self._step_pass, self._runner.state
        if state is not None and is_unknown_write(state):
            # The step must not hear that a write failed which may have happened.
            raise error if isinstance(error, Refusal) else Refusal("tool.invalid", safe_text(error))
        if isinstance(error, Refusal):
            note_refusal(self._site, self._call.tool, error)
        record = record_error(error, self._bound.tool)
        detail = await step_pass.add_payload(record, f"an error of {self._call.tool}")
        reply: Reply[m.Ruling] = Reply()
        await self._site.tell_planner(m.RefuseCall(step_pass.token, self._call, detail.ref, reply))
        return await reply.wait()

    async def _send_until_answered(self, needs: RequestKind | None) -> m.Ruling:
        runner, pending = self._runner, self._pending
        while True:
            if runner.state is not None and is_unknown_write(runner.state):
                if (ruling := await self._recover()) is not None:
                    return ruling
            elif runner.sends and not await self._back_off():
                if pending.cut is Cut.ABANDONED and self._call.effect is not Effect.WRITE:
                    await runner.report_outcome(e.CallUnknown(self._call.id, Cut.ABANDONED))
                return m.Parked()
            try:
                ruling = await self._propose(needs)
            except Refusal as refusal:
                return await self._refuse(refusal)
            if not isinstance(ruling, m.Granted):
                return ruling
            recorded = await runner.execute(ruling)
            if recorded.overrun:
                return m.Parked()
            if has_outcome(recorded.state):
                return recorded
            if not (recorded.state.status is CallStatus.FAILED or is_unknown_write(recorded.state)):
                return m.Parked()

    async def _propose(self, needs: RequestKind | None) -> m.Ruling:
        """Ask the planner for the call. It grants a write only once the intent is on disk."""
        if self._pending.is_stopped:
            return m.Parked()
        runner, token = self._runner, self._step_pass.token
        reply: Reply[m.Ruling] = Reply()
        call, arguments = self._call, self._bound.arguments.data
        await self._site.tell_planner(
            m.ProposeCall(
                token, call, arguments, runner.reserve, needs, reply, runner.lease_us, self._repeats
            )
        )
        return await reply.wait()

    async def _back_off(self) -> bool:
        await self._sleep(self._retry.pause_after(self._runner.sends))
        return not self._pending.is_stopped and self._site.may_begin

    async def _sleep(self, seconds: float) -> bool:
        """Says whether it slept to the end."""
        with self._pending.canceller.scope() as scope:
            await anyio.sleep(seconds)
        return not scope.cancelled_caught

    # A write of unknown outcome

    async def _recover(self) -> m.Ruling | None:
        """Find out whether the write happened. `None` means that it is safe to send again."""
        tool, runner, pending = self._tool, self._runner, self._pending
        if not (tool.spec.idempotent or tool.reconcile):
            return m.Parked()
        with pending.canceller.scope():
            await self._step_pass.wait_for_children(pending)
        if runner.late is not None:
            with pending.canceller.scope(), anyio.move_on_after(RECOVERY_SECONDS):
                late = await runner.late.wait()
                runner.late = None
            if runner.late is not None:
                return m.Parked()
            if late is not None:
                return m.Parked() if late.overrun else late
        assert runner.state is not None
        lease_seconds = lease_left_seconds(runner.state, self._settings.now_us())
        if lease_seconds and not await self._sleep(lease_seconds):
            return m.Parked()
        spent = runner.sends >= self._retry.attempts
        if not tool.spec.idempotent or spent or pending.is_stopped:
            recorded = await self._reconcile_once_settled()
            if recorded is None or recorded.overrun:
                return m.Parked()
            if recorded.state.status is not CallStatus.VOID:
                return recorded
        return None if not runner.sends or await self._back_off() else m.Parked()

    async def _reconcile_once_settled(self) -> m.Recorded | None:
        """A request that was cut may still land, so "not happened" counts only after a while."""
        settings, state = self._settings, self._runner.state
        assert state is not None
        seconds = settle_left_seconds(state, settings.settle_seconds, settings.now_us())
        finding = await self._reconcile()
        if isinstance(finding, e.CallVoid) and seconds:
            # The tool around it is still executing, and unwinding that would cut it too.
            if not (enclosing_calls(self._call.path) and await self._sleep(seconds)):
                await self._step_pass.tell_planner(
                    m.WillReconcile(self._step_pass.token.key, self._call)
                )
                self._step_pass.unknown_writes[self._call.id] = None
                self._step_pass.services.tasks.start_soon(self._reconcile_after, seconds)
                return None
            finding = await self._reconcile()
        return await self._report_finding(finding) if finding else None

    async def _reconcile_after(self, seconds: float) -> None:
        """Its pass has ended by then, so that the wait counts against no deadline."""
        await anyio.sleep(seconds)
        if finding := await self._ask_reconcile(Canceller(), RECOVERY_SECONDS):
            await self._report_finding(finding)
        else:
            key = self._step_pass.token.key
            await self._step_pass.services.planner.send(m.ToolExited(key, self._call.id))

    async def _report_finding(self, finding: OutcomeEvent) -> m.Recorded:
        """A write that didn't happen fails once it has had all its tries."""
        state = self._runner.state
        assert state is not None
        if isinstance(finding, e.CallVoid) and state.tries - state.stops >= self._retry.attempts:
            error = state.error
            if state.cut is Cut.ABANDONED:
                gave_up = f"the step gave up on {self._call.tool} each time that it was sent"
                error = (
                    await self._step_pass.add_payload(
                        record_error(TimeoutError(gave_up)), "an error"
                    )
                ).ref
            finding = e.CallFailed(self._call.id, error) if error else finding
        return await self._runner.report_outcome(finding)

    async def _reconcile(self) -> OutcomeEvent | None:
        pending = self._pending
        if self._tool.reconcile is None or self._runner.simulated:
            return None
        if not pending.is_stopped:
            finding = await self._ask_reconcile(pending.canceller, RECOVERY_SECONDS)
            if finding is not None or not pending.is_stopped:
                return finding
        # Also after a stop: otherwise the run could not be sealed without a person.
        return await self._ask_reconcile(Canceller(), self._settings.grace_seconds)

    async def _ask_reconcile(self, canceller: Canceller, seconds: float) -> OutcomeEvent | None:
        with canceller.within(seconds):
            outcome = await self._runner.reconcile(canceller)
        match outcome:
            case Value(NotHappened()):
                return e.CallVoid(self._call.id, _RECONCILE)
            case Value(Happened(result)):
                try:
                    return await self._runner.receipt(result, streamed=False, by=_RECONCILE)
                except Exception:
                    return None
        return None

"""Finding out whether a write of unknown outcome happened."""

from functools import partial

import anyio

from affidavit.actors.executors.calls.tool_runner import OutcomeEvent, ToolRunner
from affidavit.actors.mail import messages as m
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.actors.usercode.containment import Value
from affidavit.actors.usercode.errors.payloads import record_error
from affidavit.contracts.calls import Happened, NotHappened
from affidavit.contracts.matching.history import has_outcome
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import (
    enclosing_calls,
    lease_left_seconds,
    settle_left_seconds,
)
from affidavit.contracts.record.state import is_unknown_write
from affidavit.contracts.vocabulary import CallStatus, Cut

RECOVERY_SECONDS = 30.0
"""How long `reconcile` may take, and how long it waits for a write's thread to end."""
_RECONCILE = "reconcile"


class Recovery:
    def __init__(self, runner: ToolRunner) -> None:
        self._runner, self._step_pass, self._pending = runner, runner.step_pass, runner.pending
        self._call, self._tool = runner.call, runner.tool
        self._settings = runner.step_pass.services.settings

    async def recover(self) -> m.Ruling | None:
        """Find out whether the write happened. `None` means that it is safe to send again."""
        tool, runner, pending = self._tool, self._runner, self._pending
        may_resend = tool.spec.idempotent and not runner.is_key_in_doubt
        if not (may_resend or tool.reconcile):
            return m.Parked()
        assert runner.state is not None
        recovered = self._step_pass.recovered
        recovered.setdefault(self._call.id, runner.state)
        with pending.canceller.scope():
            await self._step_pass.wait_for_work_inside(pending)
        if runner.late is not None:
            with pending.canceller.scope(), anyio.move_on_after(RECOVERY_SECONDS):
                late = await runner.late.wait()
                runner.late = None
            if runner.late is not None:
                return m.Parked()
            if late is not None:
                return m.Parked() if late.overrun else late
        # Once stopped, it is only reconciled, which needn't wait for the writes inside it.
        if not (await self._follow_ups_end(pending.canceller) or pending.is_stopped):
            return m.Parked()
        if self._call.id in self._step_pass.follow_ups_under(self._call.id).values():
            return m.Parked()
        runner.state = recovered[self._call.id]
        if not is_unknown_write(runner.state):
            return m.Recorded(runner.state) if has_outcome(runner.state) else None
        lease_seconds = lease_left_seconds(runner.state, self._settings.now_us())
        if lease_seconds and not await self._runner.sleep(lease_seconds):
            return m.Parked()
        spent = runner.sends >= self._runner.retry.attempts
        if not may_resend or spent or pending.is_stopped:
            recorded = await self._reconcile_once_settled()
            if recorded is None or recorded.overrun:
                return m.Parked()
            if recorded.state.status is not CallStatus.VOID:
                return recorded
        return None if not runner.sends or await runner.back_off() else m.Parked()

    async def _follow_ups_end(self, canceller: Canceller, *, but: str = "") -> bool:
        """Wait while this write, or one inside it, may yet get an outcome. False if one may."""
        follow_ups = self._step_pass.follow_ups_under(self._call.id)
        ends = [ended for ended, write in follow_ups.items() if write != but]
        with canceller.scope(), anyio.move_on_after(RECOVERY_SECONDS):
            for ended in ends:
                await ended.wait()
        return all(ended.is_set() for ended in ends)

    async def _reconcile_once_settled(self) -> m.Recorded | None:
        """A request that was cut may still land, so "not happened" counts only after a while."""
        settings, state = self._settings, self._runner.state
        assert state is not None
        timeout = self._tool.spec.timeout_seconds
        seconds = settle_left_seconds(state, settings.settle_seconds, timeout, settings.now_us())
        finding = await self._reconcile()
        if isinstance(finding, e.CallVoid) and seconds is None:
            return None
        if isinstance(finding, e.CallVoid) and seconds:
            # The tool around it is still executing, and unwinding that would cut it too.
            if not (enclosing_calls(self._call.path) and await self._runner.sleep(seconds)):
                await self._step_pass.tell_planner(
                    m.WillReconcile(self._step_pass.token.key, self._call)
                )
                self._step_pass.unknown_writes[self._call.id] = None
                self._step_pass.follow_up(self._call, partial(self._reconcile_after, seconds))
                return None
            finding = await self._reconcile()
        return await self._report_finding(finding) if finding else None

    async def _reconcile_after(self, seconds: float) -> None:
        """Its pass has ended by then, so that the wait counts against no deadline."""
        await anyio.sleep(seconds)
        is_quiet = await self._follow_ups_end(Canceller(), but=self._call.id)
        if is_quiet and (finding := await self._ask_reconcile(Canceller(), RECOVERY_SECONDS)):
            await self._report_finding(finding)
        else:
            key = self._step_pass.token.key
            await self._step_pass.services.planner.send(m.ToolExited(key, self._call.id))

    async def _report_finding(self, finding: OutcomeEvent) -> m.Recorded:
        """A write that didn't happen fails once it has had all its tries."""
        state = self._runner.state
        assert state is not None
        if (
            isinstance(finding, e.CallVoid)
            and state.tries - state.stops >= self._runner.retry.attempts
        ):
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

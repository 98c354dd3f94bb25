"""The gate's part in an experiment: answering a sample's calls from the record of its run."""

from collections.abc import Callable
from types import NoneType

from attrs import evolve

from affidavit.actors.mail import messages as m
from affidavit.actors.planner.log import RunLog
from affidavit.actors.planner.state import ActivePass, FlowControl
from affidavit.contracts.experiments.script import Answers, Asking, Line, Script
from affidavit.contracts.limits import MAX_TIMEOUT_SECONDS
from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import SLEEP, SLEEP_UNTIL, moved_inside
from affidavit.contracts.record.fold import DISPATCH, WAIT
from affidavit.contracts.record.ledger import amounts_of
from affidavit.contracts.record.waits import Terms, as_microseconds
from affidavit.contracts.values.jsontext import dumps
from affidavit.contracts.vocabulary import CallStatus, Effect, RequestKind

_NOTHING = Payload.of(dumps(None))
_FOR_EVER_US = as_microseconds(MAX_TIMEOUT_SECONDS)


class SampleGate:
    def __init__(
        self,
        log: RunLog,
        control: FlowControl,
        script: Script,
        ask: Callable[[ActivePass, m.ProposeCall], None],
    ) -> None:
        """`ask` opens a call's request. No one is ever shown a sample's."""
        self._log, self._fold, self._control, self._ask = log, log.fold, control, ask
        self._script = script
        pairs = {p.id: p.source for p in log.fold.noted if isinstance(p, e.CallPaired)}
        self._answers = Answers(script, pairs)

    def is_to_run(self, by: ActivePass, message: m.ProposeCall, tool: Tool | None) -> bool:
        """Whether the tool, or what simulates it, is run. Otherwise this sends the reply."""
        call, state = message.call, self._fold.calls.get(message.call.id)
        is_fresh = call.tool in self._fold.started.fresh
        if call.undoes or (is_fresh and message.needs is None):
            return True
        if tool is not None and not tool.in_plan and call.effect is Effect.WRITE:
            return True
        line = self._answers.line_of(call.id) or self._pair(by, message, tool)
        was = line.state if line else None
        if tool is None:
            self._wait(by, message, line)
        elif was and was.status is CallStatus.DENIED:
            self._log.emit(e.CallDenied(call, was.by or "", was.error))
            message.reply.send(m.Recorded(self._fold.calls[call.id]))
        elif was and was.status is CallStatus.REQUESTED:
            self._leave_open(by, message)
        elif was and was.edited and not (state and state.approved):
            self._approve_edit(by, message, was.edited)
        elif is_fresh and was:
            return True
        elif line and line.state.status in (CallStatus.RETURNED, CallStatus.FAILED):
            self._answer(message, line)
        elif not is_fresh and _can_be_simulated(tool):
            return True
        else:
            self._log.note([e.CallUnanswered(call)])
            message.reply.send(m.Parked())
        return False

    def _pair(self, by: ActivePass, message: m.ProposeCall, tool: Tool | None) -> Line | None:
        calls = (state.call for state in self._fold.calls.values())
        asking = Asking(
            call=message.call,
            arguments=message.arguments,
            defaulted=message.defaulted,
            visibility=by.token.visibility,
            asks_a_person=message.needs is not None,
            is_memory=tool is not None and not tool.in_plan,
            follows_a_model=self._script.leeway.is_observed
            and any(call.effect is Effect.MODEL for call in calls),
        )
        if line := self._answers.pair(asking):
            self._log.emit(e.CallPaired(message.call.id, line.state.call.id))
        return line

    def _wait(self, by: ActivePass, message: m.ProposeCall, line: Line | None) -> None:
        """One that the run gave up stays open, so that it loses the same race."""
        call, status = message.call, line and line.state.status
        has_timed_out = status is CallStatus.FAILED and message.terms.timeout_us is not None
        if line and (status is CallStatus.RETURNED or has_timed_out):
            self._answer(message, line)
        elif line is None and call.tool in (SLEEP, SLEEP_UNTIL):
            self._log.outbox.offer(self._fold.key, (_NOTHING,))
            self._record(message, e.CallReceipt(call.id, _NOTHING.ref))
        else:
            self._leave_open(by, message)

    def _leave_open(self, by: ActivePass, message: m.ProposeCall) -> None:
        terms = Terms(_FOR_EVER_US, signal=message.terms.signal)
        self._ask(by, evolve(message, needs=message.needs or RequestKind.TIMER, terms=terms))

    def _approve_edit(self, by: ActivePass, message: m.ProposeCall, edited: str) -> None:
        self._leave_open(by, message)
        asked = self._fold.request_for(message.call.id)
        assert asked is not None
        if asked.request.why is None:  # Or else it is asked again, since the edit was refused.
            self._log.emit(e.RequestAnswered(asked.request.id, "record", True, edited=edited))

    def _answer(self, message: m.ProposeCall, line: Line) -> None:
        """It costs the flow's own budgets what it cost the run."""
        was, call, made = line.state, message.call, self._script.payloads
        self._log.outbox.offer(
            self._fold.key,
            tuple(made[ref] for ref in (was.result, was.error) if ref and ref in made),
        )
        outcome: e.CallReceipt | e.CallFailed
        if was.status is CallStatus.RETURNED:
            assert was.result is not None
            outcome = e.CallReceipt(call.id, was.result, was.cost, was.estimated, was.by)
        else:
            assert was.error is not None
            outcome = e.CallFailed(call.id, was.error, was.cost, was.estimated, chunks=was.result)
        inside = [state for state in line.inside if state.call.id not in self._fold.calls]
        self._record(message, outcome, moved_inside(inside, was.call.id, call))

    def _record(
        self,
        message: m.ProposeCall,
        outcome: e.CallReceipt | e.CallFailed,
        inside: list[e.CallState] | None = None,
    ) -> None:
        call = message.call
        need = {**(WAIT if call.effect is Effect.WAIT else DISPATCH), **amounts_of(outcome.cost)}
        shortfall = self._fold.accounts[call.step].shortfall(need)
        if shortfall is not None and not shortfall.for_now:
            message.reply.send(m.Parked())
            return self._control.exhaust(evolve(shortfall, tool=call.tool))
        edited = message.edit.arguments.ref if message.edit else None
        self._log.emit(e.CallIntent(call, edited=edited, simulated=True))
        for state in inside or ():
            self._log.emit(e.CallReused(state))
        self._log.emit(outcome)
        message.reply.send(m.Recorded(self._fold.calls[call.id]))


def _can_be_simulated(tool: Tool) -> bool:
    """Nothing stands in for a model. A tool that returns nothing needs no simulator."""
    is_silent = tool.function.returns in (None, NoneType) and not tool.streams
    return tool.spec.effect is not Effect.MODEL and (tool.simulate is not None or is_silent)

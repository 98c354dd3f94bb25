"""The gate between a proposed call and its intent: token, guards, approval, then the budget."""

from functools import cached_property
from typing import TypeGuard

from attrs import evolve, frozen

from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.planner import doubts, key_claims
from affidavit.actors.planner.budget_queue import BudgetQueue
from affidavit.actors.planner.earlier_calls import EarlierCallTracker
from affidavit.actors.planner.inherited_calls import InheritedCalls
from affidavit.actors.planner.quota_waits import QuotaWaits
from affidavit.actors.planner.samples import SampleGate
from affidavit.actors.planner.state import ActivePass, ActiveRun, Authority, FlowControl
from affidavit.actors.planner.waits import Waits
from affidavit.contracts.budgets import NO_COST, Cost
from affidavit.contracts.names import CALL_SEGMENT, last_segment
from affidavit.contracts.payloads import Ref
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import (
    MARKS,
    covers,
    entropy_source,
    is_tool_call,
    may_have_written,
)
from affidavit.contracts.record.fold import DISPATCH, WAIT
from affidavit.contracts.record.ledger import amounts_of
from affidavit.contracts.record.state import is_unknown_write
from affidavit.contracts.record.waits import Terms
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import (
    CallStatus,
    Effect,
    Guarantee,
    Lack,
    Mode,
    RequestKind,
    Result,
    Visibility,
)

_NO_PASSES: frozenset[ActivePass] = frozenset()


@frozen(eq=False)
class _Proposal:
    by: ActivePass
    message: m.Proposal


class CallGate:
    """Takes each proposed call through `_consider`, `_admit`, `_reserve` and `_grant`.

    Every proposal gets one reply: it may be sent, it has an outcome, or its step must stop.
    """

    def __init__(self, run: ActiveRun, control: FlowControl, inherited: InheritedCalls) -> None:
        log = self._log = run.log
        self._fold = run.fold
        self._inherited = inherited
        self._check_ids = run.check_ids
        self._control = control
        self._replaying = log.fold.started.mode is Mode.REPLAY
        # One call at a time is guarded, so that each guard sees every call sent before it.
        self._guard_queue: list[_Proposal] = []
        self._guarding: int | None = None
        self._earlier: EarlierCallTracker | None = None
        self._has_reserved = False
        self._granted_at = 0
        """The sequence number by which the latest call was granted."""
        self._woken: _Proposal | None = None
        """A call that waited for a budget, and is with its guards again."""
        self._waking = False
        self._run = run
        self.waits: Waits | None = None
        """Made at the first wait."""
        self.quota_waits: QuotaWaits[_Proposal] | None = None
        self._stuck_passes = _NO_PASSES
        script = run.sampling.script if run.sampling else None
        self._sample = SampleGate(log, control, script, self._ask) if script else None

    @cached_property
    def _budget_queue(self) -> BudgetQueue[_Proposal]:
        return BudgetQueue()

    @property
    def is_guarding(self) -> bool:
        return bool(self._guard_queue)

    def propose(self, by: ActivePass | None, message: m.Proposal) -> None:
        if by is None:
            message.reply.send(m.Parked())
        elif self._awaits_release(by, message):
            message.reply.send(self.open_waits().hold(by, message.call))
        else:
            self._consider(_Proposal(by, message))

    def open_waits(self) -> Waits:
        self.waits = self.waits or Waits(self._run, self._control.wake)
        return self.waits

    def at_rest(self, by: ActivePass | None, message: m.AtRest) -> None:
        message.reply.send(self.open_waits().release(by, message) if by else m.Parked())

    def _awaits_release(self, by: ActivePass, message: m.Proposal) -> bool:
        """An answered call gets to its guards only in its turn, so they see all before it."""
        return (
            bool(self._fold.requests)
            and isinstance(message, m.ProposeCall)
            and not self._is_ordered(message.call)
            and self.open_waits().awaits_release(by, message.call)
        )

    def guarded(self, message: m.GuardsEnded) -> None:
        """The verifier has run the guards of the call at the head of the queue."""
        if message.check_id != self._guarding:
            return
        proposal = self._take_guarded()
        call, reply, objection = proposal.message.call, proposal.message.reply, message.objection
        self._log.note(message.warnings)
        if message.out_of_time:
            reply.send(m.Parked())
            proposal.by.reenter |= not self._control.out_of_time(proposal.by.deadline)
        elif not self._reply_unless_undecided(proposal):
            pass
        elif objection is None:
            self._admit(proposal)
        elif self._has_unsent_edit(proposal.message):
            shown = objection.visibility == proposal.by.token.visibility
            why = f"guard {objection.rule!r} refused the edit"
            self._ask(proposal.by, proposal.message, why, objection.reason if shown else None)
        elif objection.result is Result.ERROR and not call.undoes:
            # The call is neither sent nor denied, so the record may have none to name.
            known = tuple(each for each in objection.calls if each in self._fold.calls)
            self._log.emit(evolve(objection, calls=known))
            reply.send(m.Parked())
            self._control.stop_for_finding(objection)
        else:
            self._log.emit(objection)
            # The step and its readers get the reason only if it is no more hidden than the step.
            shown = objection.visibility == proposal.by.token.visibility
            self._log.emit(e.CallDenied(call, objection.rule, objection.reason if shown else None))
            reply.send(m.Recorded(self._fold.calls[call.id]))
        self._advance_queues()

    def postpone(self, check_id: int) -> None:
        """The guards can't be run for now, so the call is left for a resume."""
        if check_id == self._guarding:
            self._take_guarded().message.reply.send(m.Parked())
            self._advance_queues()

    def settled(self, call: str) -> None:
        """The call has its outcome, so what it reserved and didn't spend is free for others."""
        if self._has_reserved and self._budget_queue.release(call):
            self._advance_queues()

    def stuck(self, by: ActivePass | None, path: str) -> None:
        if by is not None and self._fold.tenant in self._log.outbox.quota_tenants:
            self._stuck_passes = self._stuck_passes.union(by.enclosing())
        if self.quota_waits is not None:
            self.quota_waits.keep_only(self._may_wait_in_line)
        self._budget_queue.mark_stuck(path)
        self._advance_queues()

    def withdraw(self) -> None:
        """Turn away the waiting calls whose tokens no longer allow them."""
        if self._guarding is not None and not self._reply_unless_undecided(self._guard_queue[0]):
            self._log.outbox.verifier.append(m.CancelCheck(self._guarding))
            self._guarding = None
        self._guard_queue = list(filter(self._reply_unless_undecided, self._guard_queue))
        if self._woken not in self._guard_queue:
            self._woken = None
        self._budget_queue.keep_only(self._reply_unless_undecided)
        if self.quota_waits is not None:
            self.quota_waits.keep_only(self._reply_unless_undecided)
        self._advance_queues()

    def _take_guarded(self) -> _Proposal:
        self._guarding = None
        proposal = self._guard_queue.pop(0)
        if proposal is self._woken:
            self._woken = None
        return proposal

    def _advance_queues(self) -> None:
        """Guard the next call, and wake one that waits for a budget, which may fit only one."""
        self._guard_next()
        # A woken call may exhaust its budget, and the stop that follows comes back here.
        if self._waking:
            return
        self._waking = True
        while self._woken is None and (proposal := self._budget_queue.take_next()):
            self._consider(proposal)
            if self._guard_queue and self._guard_queue[-1] is proposal:
                self._woken = proposal
        self._waking = False

    def _reply_unless_undecided(self, proposal: _Proposal) -> bool:
        """True if the call is still to be decided. Otherwise this sends its reply."""
        by, call, reply = proposal.by, proposal.message.call, proposal.message.reply
        nested = f"/{CALL_SEGMENT}" in call.path.removeprefix(call.step)
        needed = Authority.FINISHING if nested else Authority.FULL
        allowed = call.effect is Effect.WAIT or call.tool in by.token.tools or call.tool in MARKS
        state = self._fold.calls.get(call.id)
        is_reused = state and state.source and isinstance(proposal.message, m.ReuseCall)
        if by.authority < needed or not allowed or (state and state.status is CallStatus.SENT):
            reply.send(m.Parked())
        elif self._awaits_release(by, proposal.message):  # It was answered while guards ran.
            reply.send(self.open_waits().hold(by, call))
        elif state and (state.status in (CallStatus.RETURNED, CallStatus.DENIED) or is_reused):
            reply.send(m.Recorded(state))
        elif state and is_unknown_write(state) and not self._may_resend(proposal):
            reply.send(m.Parked())
        elif state and _lacks_edit(proposal.message, state):
            reply.send(m.Edited(state))
        else:
            return True
        return False

    def _may_resend(self, proposal: _Proposal) -> bool:
        """For a write of unknown outcome. Its last send must be past giving one."""
        is_executing = proposal.message.call.id in self._run.executing
        return self._tool(proposal).spec.idempotent and not is_executing

    def _has_unsent_edit(self, message: m.Proposal) -> TypeGuard[m.ProposeCall]:
        """If so, an objection goes back to the person who made it, and the step sees none."""
        is_edited = isinstance(message, m.ProposeCall) and message.edit is not None
        return is_edited and not self._fold.calls[message.call.id].tries

    def _edited(self, message: m.ProposeCall | m.ReuseCall) -> bytes | Ref | None:
        if isinstance(message, m.ReuseCall):
            return self._inherited.sent_edit(message.source)
        return message.edit.arguments.data if message.edit else None

    def _ask(
        self,
        by: ActivePass,
        message: m.ProposeCall,
        why: str | None = None,
        objection: Ref | None = None,
    ) -> None:
        """Open the call's request. If it is asked again, it keeps its first deadline."""
        assert message.needs is not None
        call, kind, terms = message.call, message.needs, message.terms
        account = self._fold.accounts[call.step]
        if not kind.needs_a_person and (shortfall := account.shortfall(WAIT)):
            message.reply.send(m.Parked())
            return self._control.exhaust(evolve(shortfall, tool=call.tool))
        if why is not None and (first := self._fold.request_for(call.id)):
            terms = Terms(until_us=first.request.expires_us)
        self._log.ask(
            kind,
            call.step,
            call,
            repeats=message.repeats,
            editable=message.editable,
            why=why,
            objection=objection,
            terms=terms,
        )
        message.reply.send(self.open_waits().hold(by, call) if kind.is_a_wait else m.Parked())

    def _tool(self, proposal: _Proposal) -> Tool:
        by = proposal.by
        return by.frame.program.tools[by.work.spec.id][proposal.message.call.tool].tool

    def _consider(self, proposal: _Proposal) -> None:
        """First the token, then the guards."""
        if not self._reply_unless_undecided(proposal):
            return
        if isinstance(message := proposal.message, m.RefuseCall):
            self._log.emit(e.CallRefused(message.call, message.error))
            return message.reply.send(m.Recorded(self._fold.calls[message.call.id]))
        if isinstance(message, m.ProposeCall) and message.edit and message.edit.objection:
            return self._ask(proposal.by, message, "the edit doesn't fit", message.edit.objection)
        # It is too late for a guard to refuse a write that may have happened or is inherited.
        made = proposal.message.call.id in self._fold.unknown_writes or (
            isinstance(proposal.message, m.ReuseCall) and not self._replaying
        )
        made |= self._is_ordered(message.call)
        is_new_undo, undoing = message.call.undoes and not made, proposal.by.frame.undoing
        if is_new_undo and (why := doubts.about_undo(self._log, undoing)):
            self._log.ask(RequestKind.UNDO, message.call.step, message.call, why=why)
            return message.reply.send(m.Parked())
        for by in () if made else proposal.by.enclosing():
            if message.call.tool in by.frame.guards:
                self._guard_queue.append(proposal)
                return self._guard_next()
        self._admit(proposal)

    def _is_ordered(self, call: e.Call) -> bool:
        """Whether it is an undo that a person, told why it was held back, has said to send."""
        return bool(call.undoes) and self._fold.was_ordered(call)

    def _guard_next(self) -> None:
        if self._guarding is not None or not self._guard_queue:
            return
        proposal = self._guard_queue[0]
        assert not isinstance(proposal.message, m.RefuseCall)
        call = proposal.message.call
        scopes, visibility = [], proposal.by.token.visibility
        for by in proposal.by.enclosing():
            if guards := by.frame.guards.get(call.tool):
                self._earlier = self._earlier or EarlierCallTracker(self._fold, self._inherited)
                earlier, shown = self._earlier.before(call, by.token)
                step = last_segment(by.token.step)
                frame, payloads = by.frame, by.take_for_guards()
                scopes.append(
                    m.GuardScope(frame.path, step, frame.program, guards, earlier, payloads)
                )
                visibility = Visibility.narrowest(visibility, shown)
        self._guarding = next(self._check_ids)
        self._log.outbox.verifier.append(
            m.RunGuards(
                key=self._fold.key,
                check_id=self._guarding,
                call=call,
                arguments=proposal.message.arguments,
                edited=self._edited(proposal.message),
                visibility=visibility,
                scopes=tuple(scopes),
                context=proposal.by.frame.context,
                deadline=proposal.by.deadline.at,
            )
        )

    def _admit(self, proposal: _Proposal) -> None:
        """The guards have passed. Answer from another run, ask a person, or go on to the budget."""
        message = proposal.message
        assert not isinstance(message, m.RefuseCall)
        call, state = message.call, self._fold.calls.get(message.call.id)
        has_new_code = self._fold.upgrades.at or self._fold.started.edited
        has_new_code = has_new_code and not call.undoes
        if has_new_code and isinstance(message, m.ProposeCall) and not (state and state.tries):
            tool = self._tool(proposal) if is_tool_call(call) else None
            message = doubts.about_new_code(message, state, tool, self._inherited)
        why = doubts.about_backup(self._log, call) if self._log.backed_up else None
        if why and isinstance(message, m.ProposeCall):
            message = evolve(message, needs=message.needs or RequestKind.APPROVAL)
        if not (state or self._control.allows_entropy(proposal.by, entropy_source(call))):
            message.reply.send(m.Parked())
        elif isinstance(message, m.ReuseCall):
            reused = self._inherited.take(call, message.source)
            if self._has_lost_a_signal(reused):
                reused = []
            for event in reused:
                self._log.emit(event)
            message.reply.send(m.Recorded(self._fold.calls[call.id]) if reused else m.Unrecorded())
        elif self._replaying and call.tool not in self._fold.started.fresh:
            message.reply.send(m.Unrecorded())
        elif self._sample is not None:
            tool = None if call.effect is Effect.WAIT else self._tool(proposal)
            if self._sample.is_to_run(proposal.by, message, tool):
                self._reserve(proposal, message)
        elif (message.once or call.undoes) and (
            key := key_claims.unclaimed_key(self._log, message)
        ):
            asks = message.needs is not None and self._needs_a_person(message, state)
            key_claims.claim(self._log, message, key, needs_approval=asks)
        elif message.needs is not None and self._needs_a_person(message, state):
            self._ask(proposal.by, message, why)
        else:
            self._reserve(proposal, message)

    def key_found(self, by: ActivePass | None, answer: m.KeyFound) -> None:
        """The store has said who holds the key that a call claimed once its guards had passed."""
        if by is None:
            return answer.reply.send(m.Parked())
        if not self._reply_unless_undecided(_Proposal(by, answer.proposal)):
            return
        if (message := key_claims.act_on(self._log, answer, by.frame.undoing)) is None:
            return
        # Each guard must see every call that is sent before its own.
        if self._guard_queue or self._granted_at > answer.seq:
            self._consider(_Proposal(by, message))
        else:
            self._admit(_Proposal(by, message))

    def _has_lost_a_signal(self, reused: list[e.CallReused]) -> bool:
        """Whether another call of this fork has a signal that these received. A write stands."""
        signals = [event.state.signal for event in reused if event.state.signal]
        return (
            bool(signals)
            and not may_have_written(reused[0].state)
            and any(map(self.open_waits().is_taken, signals))
        )

    def _needs_a_person(self, message: m.ProposeCall, state: e.CallState | None) -> bool:
        started = self._fold.started
        # `identity` can give other arguments the same id, and no one has approved those.
        if state and (state.approved or state.tries) and covers(state, message.call):
            return False
        dropped = Guarantee.APPROVALS in started.drops and message.needs is RequestKind.APPROVAL
        if dropped or (started.mode is Mode.DRY_RUN and message.needs is not RequestKind.QUESTION):
            summary = f"A live run would wait for approval of a call to {message.call.tool}."
            self._log.note([e.Warned("approval.skipped", summary)])
            return False
        return True

    def _reserve(self, proposal: _Proposal, message: m.ProposeCall) -> None:
        """Grant the call if its budgets have room. Otherwise queue it, or exhaust the budget."""
        call, reserve = message.call, message.reserve
        account = self._fold.accounts[call.step]
        tool = None if call.effect is Effect.WAIT else self._tool(proposal)
        is_bound = tool and tool.spec.is_paid and not account.is_exempt
        if is_bound and (refusal := self._missing_reserve(message)):
            message.reply.fail(refusal)
            return
        amounts = amounts_of(reserve)
        need = {**(DISPATCH if tool else WAIT), **amounts}
        shortfall = account.shortfall(need)
        if shortfall is None:
            is_priced = tool is not None and tool.cost is not None
            streams = tool is not None and tool.streams
            self._grant(message, by=proposal.by, streams=streams, is_priced=is_priced)
            if tool is None:
                ends_us = message.terms.deadline_us(self._fold.calls[call.id].started_us)
                self.open_waits().note_sleep(proposal.by, call, ends_us or 0)
            if amounts:
                self._has_reserved = True
                self._budget_queue.reserve(call.id)
        elif shortfall.for_now and self._budget_queue.can_settle(call):
            self._budget_queue.add(proposal, call, account, need, shortfall)
        elif shortfall.for_now and self._budget_queue.has_stuck_reservations:
            message.reply.send(m.Parked())
        else:
            message.reply.send(m.Parked())
            self._control.exhaust(evolve(shortfall, tool=call.tool))

    def _missing_reserve(self, message: m.ProposeCall) -> Refusal | None:
        for account in self._fold.accounts[message.call.step].enclosing():
            for dimension in ("tokens", "usd"):
                if dimension in account.limits and (getattr(message.reserve, dimension) is None):
                    return Refusal(
                        "budget.unreserved",
                        f"The reserve of tool {message.call.tool!r} gives no {dimension}, and the "
                        f"call is under a {dimension} budget. Give an upper bound, or 0 if free.",
                    )
        return None

    def _grant(
        self, message: m.ProposeCall, *, by: ActivePass, streams: bool, is_priced: bool
    ) -> None:
        """Record the intent. A write's or a paid call's grant is sent only once that is synced."""
        call, is_new = message.call, message.call.id not in self._fold.calls
        is_write = call.effect is Effect.WRITE
        doubted = is_write and doubts.may_be_sent_before_restore(self._log, message)
        if call.undo and (children := _children_that_guard(by, call.undo)):
            call = evolve(call, undo_guarded_in=children)
        edited = message.edit.arguments.ref if message.edit else None
        is_synced = has_consequences(call.effect, message.reserve)
        outbox = self._log.outbox
        is_decided = outbox.is_leased or self._fold.tenant in outbox.quota_tenants
        is_decided = is_decided and is_tool_call(call)
        gated, paid = is_decided and not is_synced, is_decided and is_priced
        simulated = self._sample is not None and call.tool not in self._fold.started.fresh
        flags = gated, paid, doubted, simulated
        self._log.emit(
            e.CallIntent(call, message.reserve, streams, message.lease_us, edited, *flags)
        )
        self._granted_at = self._fold.seq
        state, inside = self._fold.calls[call.id], self._inherited.inside(call, is_new=is_new)
        is_raced = call.effect is Effect.WAIT and not is_new and self.open_waits().is_raced(call)
        granted = m.Granted(state, self._fold.at_us, inside, is_raced)
        if is_synced or gated:
            durability = sm.Durability.SYNCED if is_synced else sm.Durability.WRITTEN
            intent = *self._fold.key, state.resent or state.opened
            self._log.acknowledge(message.reply, granted, durability, intent)
        else:
            message.reply.send(granted)

    def withheld(self, by: ActivePass | None, message: m.TakeBack) -> None:
        """The store withheld the call's intent, and the run has taken that back."""
        if by is None:
            message.proposal.reply.send(m.Parked())
        else:
            self._on_withheld(_Proposal(by, message.proposal), message.reason)
        self.settled(message.proposal.call.id)

    def _on_withheld(self, proposal: _Proposal, shortage: e.Shortage) -> None:
        if not self._reply_unless_undecided(proposal):
            return
        message = proposal.message
        assert isinstance(message, m.ProposeCall)
        self.quota_waits = self.quota_waits or QuotaWaits(self._log, self._control, self._consider)
        if shortage.lack is not Lack.RESERVED:
            message.reply.send(m.Parked())
            key = message.once.key if message.once else None
            self.quota_waits.exhaust(proposal.by, message.call, shortage, key)
        elif self._may_wait_in_line(proposal):
            self.quota_waits.wait_in_line(proposal, shortage)

    def _may_wait_in_line(self, proposal: _Proposal) -> bool:
        """A stuck tool's reservation stays open until its step is unwound, which this would delay.

        If not, this sends its reply.
        """
        if self._stuck_passes.isdisjoint(proposal.by.enclosing()):
            return True
        proposal.message.reply.send(m.Parked())
        return False


def _children_that_guard(by: ActivePass, tool: str) -> tuple[str, ...]:
    frames = (each.frame for each in by.enclosing())
    return tuple(frame.path for frame in frames if frame.caller and tool in frame.guards)


def _lacks_edit(message: m.Proposal, state: e.CallState) -> bool:
    """Whether a proposal has other arguments than a person last approved."""
    if not isinstance(message, m.ProposeCall):
        return False
    if message.edit is None:
        return state.edited is not None
    return state.edited not in (message.edit.approved, message.edit.arguments.ref)


def has_consequences(effect: Effect, cost: Cost) -> bool:
    """Whether a call changes the world or is paid for, so that a crash must not forget it."""
    return effect in (Effect.WRITE, Effect.MODEL) or cost != NO_COST
